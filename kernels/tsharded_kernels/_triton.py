"""Everything that the kernels use of Triton's private API. Check this file with each release."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface

# Kernel code reads this as true under the interpreter: see `_interpretable`.
INTERPRETED = tl.constexpr(False)

# With TRITON_INTERPRET set, `triton.jit` makes functions that can only be interpreted.
CAN_COMPILE = not triton.knobs.runtime.interpret

# For `tl.reduce`. The interpreter runs a reduction in numpy only if it is given these very
# functions. `tl.sum` and `tl.max` pass them too, but the interpreter cannot call those unless the
# process was started with TRITON_INTERPRET.
ADD = tl.standard._sum_combine
MAX = tl.standard._elementwise_max

# Triton specialises on each integer of a tuple, even under `do_not_specialize`: on whether it is 1,
# is a multiple of 16, or fits in 32 bits. Code that is compiled for this one takes any int64.
_ANY_INT64 = 2**62 + 1


def name_of(source: KernelInterface) -> str:
    return source.fn.__name__


def constexpr_flags(source: KernelInterface) -> list[bool]:
    """Whether each of the kernel's parameters is a constexpr."""
    return [param.is_constexpr for param in source.params]


def specialization(arg: Any) -> object:
    """All that Triton specialises a kernel on, of an argument that is not a constexpr."""
    if type(arg) is int:
        return arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31
    if type(arg) is tuple:
        return tuple, len(arg)
    if arg is None or type(arg) is float or type(arg) is bool:
        return type(arg)
    if type(arg) is tl.constexpr:
        return arg.value
    if isinstance(arg, tuple):  # A named tuple, whose fields are like arguments of their own.
        return tuple(map(specialization, arg))
    return arg.dtype, arg.data_ptr() % 16 == 0


def compile_variant(
    source: KernelInterface, args: Sequence[Any], options: dict[str, Any]
) -> CompiledKernel:
    """Compile the variant that serves all arguments with the `specialization` of these."""
    general = [
        (_ANY_INT64,) * len(arg) if type(arg) is tuple and not is_constexpr else arg
        for arg, is_constexpr in zip(args, constexpr_flags(source), strict=True)
    ]
    return source.warmup(*general, grid=(1,), **options)


def spills(variant: CompiledKernel) -> bool:
    """Whether a variant that has been launched keeps some of its values in local memory."""
    return variant.n_spills > 0


def current_stream(device_index: int) -> int:
    """The handle of torch's current stream, without the cost of making a `torch.cuda.Stream`."""
    return driver.active.get_current_stream(device_index)


@triton.jit
def python_int(scalar: tl.tensor) -> int:
    """The value of an integer scalar. Only interpreted code can call this."""
    return scalar.handle.data.item()


def interpreted(source: KernelInterface) -> KernelInterface:
    """The same kernel, run by Triton's interpreter."""
    return InterpretedFunction(_interpretable(source.fn))


def _interpretable(function: Any) -> Callable[..., Any]:
    """A copy of `function` whose Triton helpers are interpreted too.

    Triton chooses between compiling and interpreting for the whole process, when a kernel is
    defined. Copies with globals of their own let the device choose, and change nothing in Triton.
    """
    scope = dict(function.__globals__, INTERPRETED=tl.constexpr(True), triton=triton, tl=tl)
    for name in function.__code__.co_names:
        helper = scope.get(name)
        if not isinstance(helper, KernelInterface) or helper is ADD or helper is MAX:
            continue
        if helper.fn is not function:  # Only compiled code calls itself.
            scope[name] = InterpretedFunction(_interpretable(helper.fn)).rewrite()
    copy = types.FunctionType(function.__code__, scope, function.__name__)
    copy.__annotations__ = function.__annotations__
    return copy
