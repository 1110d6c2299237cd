"""A kernel that is decoded once and launched many times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import accesses, arithmetic, control, native
from .draft import Draft
from .errors import PtxError
from .parser import VARIABLES_ADDRESS, Statement, parse
from .registers import Registers

_RULES = arithmetic.RULES | accesses.RULES | control.RULES
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_SHARED_BYTES = 227 << 10

# The warp instructions that one block may execute. That takes a few seconds.
MAX_STEPS = 100_000_000


@dataclass(frozen=True)
class Footprint:
    """The global memory that a launch touched. Atomics count as writes."""

    reads: list[tuple[int, int]]  # The start and end of each run of bytes, in ascending order.
    writes: list[tuple[int, int]]
    bytes_read: int  # Over all threads, so a byte that two of them read counts twice.
    bytes_written: int


class Program:
    """The one kernel of a PTX module. Raises `PtxError` for anything in it that is not known."""

    def __init__(self, text: str) -> None:
        kernel = self._kernel = parse(text)
        self.name = kernel.name
        self.parameter_sizes = [size for _, size in kernel.parameters]
        registers = Registers()
        code = [self._decode(statement, registers) for statement in kernel.statements]
        self._native = native.Kernel(
            code=(native.Instruction * len(code))(*code),
            register_count=registers.count,
            constants=(native.Pair * len(registers.constants))(*registers.constants),
            constant_count=len(registers.constants),
            parameters=(native.Pair * len(kernel.parameters))(*kernel.parameters),
            parameter_count=len(kernel.parameters),
            variables=bytes(kernel.variables),
            variable_bytes=len(kernel.variables),
            variables_address=VARIABLES_ADDRESS,
            local_bytes=kernel.local_bytes,
        )

    def launch(
        self,
        params: int,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        is_mapped: Callable[[int, int], bool],
        max_steps: int = MAX_STEPS,
    ) -> Footprint:
        """Runs the kernel to its end, on this thread and without the GIL.

        `params` is the address of cuLaunchKernel's array of pointers to the arguments.

        `is_mapped(start, end)` says whether the kernel may touch all of those bytes. To save calls,
        it is first asked about up to 32 KiB around an access, so a refusal is not yet a fault.
        """
        self._check_shape(grid, threads, shared_bytes)
        raised: list[BaseException] = []

        def ask(start: int, end: int) -> bool:
            # ctypes would print an exception, and give the interpreter an arbitrary answer.
            try:
                return not raised and bool(is_mapped(start, end))
            except BaseException as error:
                raised.append(error)
                return False

        launch = native.Launch(
            params, tuple(grid), threads, shared_bytes, max_steps, native.IsMapped(ask)
        )
        report = native.Report()
        finished = native.library().ptx_launch(self._native, launch, report)
        if raised:
            raise raised[0]
        if not finished:
            raise PtxError(
                f"{self.name}: {report.fault.decode(errors='replace')}, in block "
                f"{tuple(report.block)}, warp {report.warp}, at "
                f"{self._kernel.statements[report.instruction]}"
            )
        reads, writes = map(_ranges, report.bounds, report.bound_count)
        return Footprint(reads, writes, *report.total_bytes)

    def _decode(self, statement: Statement, registers: Registers) -> native.Instruction:
        try:
            if statement.opcode not in _RULES:
                raise PtxError("unknown instruction")
            draft = Draft(statement, registers)
            return draft.finish(_RULES[statement.opcode](draft))
        except PtxError as error:
            raise PtxError(f"{self.name}: {error}, in {statement}") from None

    def _check_shape(self, grid: Sequence[int], threads: int, shared_bytes: int) -> None:
        kernel = self._kernel
        if not all(1 <= size <= most for size, most in zip(grid, _MAX_GRID, strict=True)):
            raise PtxError(f"{self.name}: the grid {tuple(grid)} must be from 1 to {_MAX_GRID}")
        if kernel.required_threads not in (None, threads):
            raise PtxError(f"{self.name} needs {kernel.required_threads} threads, not {threads}")
        if threads % 32 or not 0 < threads <= kernel.max_threads:
            raise PtxError(
                f"{self.name}: {threads} threads must be whole warps, {kernel.max_threads} at most"
            )
        if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
            raise PtxError(
                f"{self.name}: a block cannot have {shared_bytes} bytes of shared memory"
            )


def _ranges(pointer: Sequence[int], count: int) -> list[tuple[int, int]]:
    bounds = pointer[:count]
    return list(zip(bounds[::2], bounds[1::2], strict=True))
