"""Quantize rows that are sorted into groups, as the operands of scaled grouped matmuls.

Group g is the rows from `ends[g - 1]` up to `ends[g]`, and every row is in one. The plain layout
has a scale for each row. The transposed layout has one for each column of each group, since a
weight's gradient adds up over one group's rows.

The rows may be given as the tokens that they are copies of, and then never exist in 16 bits. For a
single layout of those with no fold, which is what an input needs, the amax pass reads each token
once and not once for each copy. All groups then share a column's scale, as in a linear layer.

Note [Padding the groups]
In the transposed layout, CUDA needs each group to start at a multiple of 16 and not to be empty.
Only the device knows the groups' sizes, so the padding must have a bound that does not depend on
them. Row r of group g goes to column r + 16 g, and the group ends at floor16(ends[g]) + 16 (g + 1).
That puts from 1 to 31 columns of zeros around each group, and needs no running sum.

Programs are numbered by the same rule. The tile at row t * ROWS, for the rows of group g in it, is
tile t + g. So no tile holds rows of two groups, and each group has at least one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD, MAX
from tsharded_kernels.access import BF16, widen
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.fp8.emit import FOLDED_FLOOR
from tsharded_kernels.fp8.rounding import (
    Scaling,
    encode,
    encode_twin,
    inverse_of,
    magnitude,
    scale_of,
)
from tsharded_kernels.fp8.scaled_tensor import MULTIPLE, SIDE
from tsharded_kernels.launch import Kernel, check_dense
from tsharded_kernels.registry import register

# e4m3 is the only format that the matmul takes. The floor is that of the rowwise recipe.
SCALING = Scaling(torch.float8_e4m3fn, power_of_two=True, floor=1e-12)
_FOLDED_SCALING = SCALING._replace(floor=FOLDED_FLOOR)

_MULTIPLE = tl.constexpr(MULTIPLE)


class GroupedRows(NamedTuple):
    """A [rows, width] matrix. Row r is `matrix[r]`, or with `pairs` `matrix[pairs[r] // top_k]`."""

    matrix: Tensor  # In bf16.
    ends: Tensor  # For each group, in int32.
    pairs: Tensor | None = None  # A permutation of range(tokens * top_k).

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrix if self.pairs is None else self.pairs), self.matrix.shape[1]

    @property
    def top_k(self) -> int:
        return self.shape[0] // len(self.matrix) if len(self.matrix) else 1

    def sample(self, rows: slice) -> Tensor:
        """Return some of the rows."""
        if self.pairs is None:
            return self.matrix[rows]
        return self.matrix[self.pairs[rows] // self.top_k]


class GroupedFp8(NamedTuple):
    """One layout of grouped rows."""

    data: Tensor  # [rows, width], or transposed [width, padded rows].
    scales: Tensor  # Those that dequantize: [rows], or transposed [groups * width].
    ends: Tensor  # Of the groups in `data`.


GroupedPair = tuple[GroupedFp8 | None, GroupedFp8 | None]  # Plain, and transposed.


@triton.jit
def _find_tile(
    ends: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """This program's group, that group's first row and end, and its tile's first row and column.

    A program that is left over gets the group `groups`. Without `ends`, all `count` rows are one.
    """
    across = (width + COLUMNS - 1) // COLUMNS
    number = tl.program_id(0) // across
    if ends is None:
        group = number * 0
        begin = group
        end = count
    else:
        each = tl.arange(0, GROUPS)
        last_tiles = tl.load(ends + each, each < groups, 0) // ROWS + each
        group = tl.reduce(((each < groups) & (last_tiles < number)).to(tl.int32), 0, ADD)
        begin = tl.load(ends + group - 1, group > 0, 0)
        end = tl.load(ends + group, group < groups, 0)
    return group, begin, end, (number - group) * ROWS, tl.program_id(0) % across * COLUMNS


@triton.jit
def _read(
    matrix: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    live_rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tuple:
    """A tile in fp32 with zeros outside the group, and the rows of `matrix` that it is from."""
    if pairs is not None:
        rows = tl.load(pairs + rows, live_rows, 0) // TOP_K
    pointers = matrix + rows.to(tl.int64)[:, None] * width + columns[None, :]
    bits = tl.load(pointers, live_rows[:, None] & (columns < width)[None, :], 0)
    return widen(bits, BF16), rows


@triton.jit
def _folded(
    values: tl.tensor, fold: tl.tensor, group: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    if fold is not None:
        values *= tl.load(fold + group * width + columns, columns < width, 0)[None, :]
    return values


@triton.jit(do_not_specialize=["groups", "count"])
def _group_amax(
    matrix: tl.tensor,
    pairs: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    fold: tl.tensor,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Raise the amax of each row, and of each group's columns. 2 bytes move for each element."""
    tile = _find_tile(ends, groups, count, width, GROUPS, ROWS, COLUMNS)
    group, begin, end, first_row, first_column = tile
    if group < groups:
        rows = first_row + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        live_rows = (rows >= begin) & (rows < end)
        values, _tokens = _read(matrix, pairs, rows, live_rows, columns, width, TOP_K)
        if row_amax is not None:
            by_row = tl.reduce(magnitude(_folded(values, fold, group, columns, width)), 1, MAX)
            tl.atomic_max(row_amax + rows, by_row, live_rows, sem="relaxed")
        if column_amax is not None:
            by_column = tl.reduce(magnitude(values), 0, MAX)
            cells = column_amax + group * width + columns
            tl.atomic_max(cells, by_column, columns < width, sem="relaxed")


@triton.jit(do_not_specialize=["groups", "count"])
def _quantize_groups(
    matrix: tl.tensor,
    pairs: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    fold: tl.tensor,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    plain: tl.tensor,
    row_inverses: tl.tensor,
    row_cap: tl.tensor,
    transposed: tl.tensor,
    column_inverses: tl.tensor,
    column_cap: tl.tensor,
    padded_ends: tl.tensor,
    padded: tl.tensor,
    BY_TOKEN: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """plain[r, c] = e4m3(value * fold[g, c] * scale[r]), and
    transposed[c, r + 16 g] = e4m3(value * scale[g, c]). 4 bytes move for each element.
    """
    tile = _find_tile(ends, groups, count, width, GROUPS, ROWS, COLUMNS)
    group, begin, end, first_row, first_column = tile
    if group < groups:
        rows = first_row + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        live_rows = (rows >= begin) & (rows < end)
        live_columns = columns < width
        values, tokens = _read(matrix, pairs, rows, live_rows, columns, width, TOP_K)

        if plain is not None:
            of_rows = tl.load(row_amax + (tokens if BY_TOKEN else rows), live_rows, 0)
            row_scales = scale_of(of_rows, row_cap, False, True)
            if first_column == 0:
                tl.store(row_inverses + rows, inverse_of(row_scales, True), live_rows)
            scaled = _folded(values, fold, group, columns, width) * row_scales[:, None]
            pointers = plain + rows.to(tl.int64)[:, None] * width + columns[None, :]
            tl.store(pointers, encode(scaled, False), live_rows[:, None] & live_columns[None, :])

        if transposed is not None:  # See Note [Padding the groups].
            padded_begin = begin // _MULTIPLE * _MULTIPLE
            padded_end = end // _MULTIPLE * _MULTIPLE + _MULTIPLE
            shift = group * _MULTIPLE
            cells = group * width + columns
            of_columns = tl.load(column_amax + (columns if BY_TOKEN else cells), live_columns, 0)
            column_scales = scale_of(of_columns, column_cap, False, True)
            if first_row <= begin:  # The group's first tile.
                tl.store(column_inverses + cells, inverse_of(column_scales, True), live_columns)
                if first_column == 0:
                    tl.store(padded_ends + group, padded_end + shift)
            scaled = tl.where(live_rows[:, None], values * column_scales[None, :], 0.0)
            codes = tl.trans(encode(scaled, False))
            places = transposed + columns.to(tl.int64)[:, None] * padded + (rows + shift)[None, :]
            in_group = (rows >= padded_begin) & (rows < padded_end)
            tl.store(places, codes, live_columns[:, None] & in_group[None, :])


AMAX_KERNEL = Kernel(_group_amax)
KERNEL = Kernel(_quantize_groups)


def padded_rows(rows: int, groups: int) -> int:
    """The columns of the transposed layout. See Note [Padding the groups]."""
    return (rows // MULTIPLE + groups) * MULTIPLE


def empty_layouts(grouped: GroupedRows, plain: bool, transposed: bool) -> GroupedPair:
    """Allocate what `quantize_groups` returns."""
    rows, width = grouped.shape
    groups = len(grouped.ends)

    def layout(shape: tuple[int, int], scales: int, ends: Tensor) -> GroupedFp8:
        data = grouped.matrix.new_empty(shape, dtype=SCALING.dtype)
        return GroupedFp8(data, data.new_empty(scales, dtype=torch.float32), ends)

    by_row = by_column = None
    if plain:
        by_row = layout((rows, width), rows, grouped.ends)
    if transposed:
        shape = (width, padded_rows(rows, groups))
        by_column = layout(shape, groups * width, torch.empty_like(grouped.ends))
    return by_row, by_column


def _check(grouped: GroupedRows, fold: Tensor | None) -> None:
    matrix, ends, _ = grouped
    rows, width = grouped.shape
    for tensor in (*grouped, fold):
        if tensor is not None:
            check_dense(tensor, matrix.device)
    if matrix.dtype != torch.bfloat16 or width % MULTIPLE or ends.dtype != torch.int32:
        raise ValueError(
            f"cannot quantize {width} columns of {matrix.dtype} in groups with {ends.dtype} ends"
        )
    if rows != len(matrix) * grouped.top_k:
        raise ValueError(f"{rows} rows are not equally many copies of {len(matrix)} tokens")
    if fold is not None and (fold.dtype, fold.numel()) != (torch.float32, len(ends) * width):
        raise ValueError(f"{list(fold.shape)} factors do not fit {len(ends)} x {width} columns")


def _amax_by_token(
    grouped: GroupedRows, plain: bool, transposed: bool, fold: Tensor | None
) -> bool:
    return grouped.pairs is not None and fold is None and plain != transposed


def quantize_groups(
    grouped: GroupedRows, plain: bool, transposed: bool, fold: Tensor | None
) -> GroupedPair:
    """Return the layouts that are asked for. `fold[g]` multiplies the plain rows of group g."""
    _check(grouped, fold)
    matrix, ends, pairs = grouped
    rows, width = grouped.shape
    by_row, by_column = empty_layouts(grouped, plain, transposed)
    by_token = _amax_by_token(grouped, plain, transposed, fold)
    # The pairs, the groups' ends, and the numbers of groups and of rows, for each pass.
    write_pass = (pairs, ends, len(ends), rows)
    amax_pass = (None, None, 1, len(matrix)) if by_token else write_pass
    _, _, amax_groups, amax_rows = amax_pass
    cells = amax_groups * width if transposed else 0
    amax = ends.new_zeros(cells + (amax_rows if plain else 0))
    amaxes = (amax[cells:] if plain else None, amax[:cells] if transposed else None)

    def run(kernel: Kernel, over: tuple[object, object, int, int], *outputs: object) -> None:
        _, _, groups, count = over
        columns = kernel.tiling.block // SIDE
        grid = ((count // SIDE + groups) * triton.cdiv(width, columns),)
        inputs = (matrix.view(torch.uint16), *over, width, fold, *amaxes)
        constexprs = (grouped.top_k, triton.next_power_of_2(groups), SIDE, columns)
        kernel.run(matrix.device, grid, *inputs, *outputs, *constexprs)

    plain_outputs: tuple[object, ...] = (None,) * 3
    if by_row is not None:
        plain_outputs = (by_row.data.view(torch.uint8), by_row.scales, _plain_scaling(fold).cap)
    transposed_outputs: tuple[object, ...] = (None,) * 5
    if by_column is not None:
        data, scales, padded_ends = by_column
        padded = data.shape[1]
        transposed_outputs = (data.view(torch.uint8), scales, SCALING.cap, padded_ends, padded)
    run(AMAX_KERNEL, amax_pass)
    run(KERNEL, write_pass, *plain_outputs, *transposed_outputs, by_token)
    return by_row, by_column


def _plain_scaling(fold: Tensor | None) -> Scaling:
    return SCALING if fold is None else _FOLDED_SCALING


def quantize_groups_twin(
    grouped: GroupedRows, plain: bool, transposed: bool, fold: Tensor | None
) -> GroupedPair:
    matrix, ends, _ = grouped
    rows, width = grouped.shape
    groups = len(ends)
    by_row, by_column = empty_layouts(grouped, plain, transposed)
    row_numbers = torch.arange(rows, dtype=torch.int32, device=matrix.device)
    group_of = torch.searchsorted(ends, row_numbers, right=True)
    values = grouped.sample(slice(None)).float()

    if by_row is not None:
        folded = values if fold is None else values * fold.view(groups, width)[group_of]
        scales = _plain_scaling(fold).scale(folded.abs().amax(1))
        by_row.data.copy_(encode_twin(folded * scales[:, None], SCALING.dtype))
        by_row.scales.copy_(scales.reciprocal())
    if by_column is not None:
        bits = values.abs().view(torch.int32)  # Among these, a NaN is the largest.
        amax = bits.new_zeros(groups, width)
        amax.scatter_reduce_(0, group_of[:, None].expand(rows, width), bits, "amax")
        if _amax_by_token(grouped, plain, transposed, fold):
            amax = amax.amax(0).expand(groups, width)
        scales = SCALING.scale(amax.view(torch.float32))
        codes = encode_twin(values * scales[group_of], SCALING.dtype).view(torch.uint8)
        padded = by_column.data.view(torch.uint8).zero_()
        padded.index_copy_(1, row_numbers + MULTIPLE * group_of, codes.t())
        by_column.scales.copy_(scales.reciprocal().flatten())
        numbers = torch.arange(1, groups + 1, device=matrix.device)
        by_column.ends.copy_((ends // MULTIPLE + numbers) * MULTIPLE)
    return by_row, by_column


def quantize_groups_cost(
    meter: Meter, grouped: GroupedRows, plain: bool, transposed: bool, fold: Tensor | None
) -> GroupedPair:
    rows, width = grouped.shape
    layouts = empty_layouts(grouped, plain, transposed)

    def move(
        kernel: Kernel, rows: int, groups: int, indexed: bool, amax: int, written: int
    ) -> None:
        # Each tile also moves four-byte numbers for its rows and its columns.
        per_row = amax * plain + 4 * indexed
        per_column = amax * transposed + 4 * (fold is not None)
        across = triton.cdiv(width, kernel.tiling.block // SIDE)
        beside = rows * across * per_row + (rows // SIDE + groups - 1) * width * per_column
        meter.move(rows * width * grouped.matrix.itemsize + beside + written)

    every_row = (rows, len(grouped.ends), grouped.pairs is not None)
    by_token = _amax_by_token(grouped, plain, transposed, fold)
    # An atomic update of an amax reads and writes it.
    move(AMAX_KERNEL, *((len(grouped.matrix), 1, False) if by_token else every_row), 8, 0)
    written = total_bytes(part for layout in layouts if layout for part in layout[:2])
    move(KERNEL, *every_row, 4, written)
    return layouts


QUANTIZE_GROUPS = register(quantize_groups, quantize_groups_twin, quantize_groups_cost)
