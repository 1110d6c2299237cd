"""Times each kernel at other block sizes and warps. With --write, the winners become defaults."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from unittest import mock

from perf.kernels import build, checked, jobs
from perf.report import Row, add_out, print_table, save
from perf.timing import DEVICE, ON_GPU, measure
from tsharded_kernels import adamw, cast_pack, grad_norm, grad_pack, grad_sum, unflatten
from tsharded_kernels.fp8 import quantize, quantize_pack, shard_amax, transpose
from tsharded_kernels.launch import TILINGS, Kernel, TileKernel, Tiling
from tsharded_kernels.small import adamw as small_adamw

# Each kernel, the job that times it, and the bytes of its narrowest elements.
KERNELS: list[tuple[Kernel, str, int]] = [
    (cast_pack.KERNEL, "cast and pack", 2),
    (unflatten.KERNEL, "unflatten", 1),
    (grad_pack.KERNEL, "gradient pack", 2),
    (grad_sum.KERNEL, "gradient sum", 2),
    (grad_norm.KERNEL, "gradient norm", 4),
    (adamw.KERNEL, "AdamW", 4),
    (small_adamw.KERNEL, "small AdamW", 2),
    (shard_amax.KERNEL, "fp8 amax and pack", 4),
    (quantize_pack.KERNEL, "fp8 amax and pack", 1),
    (transpose.KERNEL, "fp8 unflatten, transposed", 1),
    (quantize.AMAX_KERNEL, "fp8 quantize, tensorwise", 2),
    (quantize.KERNEL, "fp8 quantize, tensorwise", 1),
]

MARGIN = 0.98  # A winner must beat the default by more than noise.


def candidates(kernel: Kernel, itemsize: int) -> Iterator[Tiling]:
    """A thread takes one to eight 16-byte accesses. A tile's side is fixed by its scales."""
    if isinstance(kernel, TileKernel):
        yield from (dataclasses.replace(kernel.tiling, warps=warps) for warps in (8, 16, 32))
        return
    for warps in (2, 4, 8, 16):
        for accesses in (1, 2, 4, 8):
            block = 32 * warps * accesses * 16 // itemsize
            yield Tiling(block, max(32 * warps, block // 8), warps)


def sweep(kernel: Kernel, job: str, itemsize: int) -> list[Row]:
    """The default comes first. Without a GPU, one other tiling keeps this code in use."""
    others = [tiling for tiling in candidates(kernel, itemsize) if tiling != kernel.tiling]
    rows: list[Row] = []
    for tiling in [kernel.tiling, *(others if ON_GPU else others[-1:])]:
        with mock.patch.object(kernel, "tiling", tiling):
            call = checked(build(job, *(("llama-8b", 8) if ON_GPU else ("minute", 2))))
            timing = {"us": measure(call).device * 1e6, "spills": kernel.spills()}
        rows.append({"kernel": kernel.name, **dataclasses.asdict(tiling), **timing})
    return rows


def winner(rows: list[Row]) -> Row:
    best = min(
        (row for row in rows if not row["spills"]), key=lambda row: row["us"], default=rows[0]
    )
    return best if best["us"] < MARGIN * rows[0]["us"] else rows[0]


def with_winners(text: str, winners: list[Row]) -> str:
    tilings = json.loads(text)
    for row in winners:
        tilings[row["kernel"]] = {key: row[key] for key in ("block", "edge", "warps")}
    lines = (f" {json.dumps(name)}: {json.dumps(tiling)}" for name, tiling in tilings.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--write", action="store_true", help=f"put the winners in {TILINGS.name}")
    options = parser.parse_args()
    if options.write and not ON_GPU:
        parser.error("--write needs a GPU: the interpreter's times say nothing of speed")
    results = [sweep(*entry) for entry in KERNELS if entry[1] in jobs()]
    winners = [winner(rows) for rows in results]
    print_table(
        [{**best, "default us": rows[0]["us"]} for best, rows in zip(winners, results, strict=True)]
    )
    save("sweep", DEVICE, options.out, rows=[row for rows in results for row in rows])
    if options.write:
        TILINGS.write_text(with_winners(TILINGS.read_text("utf-8"), winners), "utf-8")


if __name__ == "__main__":
    main()
