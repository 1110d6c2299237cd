"""Moves tokens to their rows in the experts' order, and back.

`rows` is `Sorting.rows`. A program has some tokens and visits each of their rows, so every element
is read once and written once, and a token's sum has the same order in every run. The derivatives
of each of the three operations are the other two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD
from tsharded_kernels.access import load_floats, store_floats
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.experts.sort import Sorting
from tsharded_kernels.experts.tiles import check_shape, floats, tile_of
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


@triton.jit
def _these_tokens(count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's tokens as a column, and which of them exist."""
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    return token, token < count


@triton.jit(do_not_specialize=["count"])
def _spread(
    tokens: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    spread: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """spread[rows[t, k]] = weights[t, k] * tokens[t]. 2 + 2 top_k bytes move for each element."""
    token, exists = _these_tokens(count, ROWS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = exists & (columns < width)
    values = load_floats(tokens + token * width + columns, live)
    for slot in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + slot, exists, 0).to(tl.int64)
        scaled = values
        if weights is not None:
            scaled = values * load_floats(weights + token * TOP_K + slot, exists)
        store_floats(spread + row * width + columns, scaled, live)


@triton.jit(do_not_specialize=["count"])
def _combine(
    spread: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """tokens[t] = the sum over k of weights[t, k] * spread[rows[t, k]], in fp32.

    2 + 2 top_k bytes move for each element.
    """
    token, exists = _these_tokens(count, ROWS)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = exists & (columns < width)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for slot in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + slot, exists, 0).to(tl.int64)
        values = load_floats(spread + row * width + columns, live)
        if weights is not None:
            values *= load_floats(weights + token * TOP_K + slot, exists)
        total += values
    store_floats(tokens + token * width + columns, total, live)


@triton.jit
def _pair_dots(
    tokens: tl.tensor,
    spread: tl.tensor,
    rows: tl.tensor,
    dots: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """dots[t, k] = tokens[t] . spread[rows[t, k]]. 2 + 2 top_k bytes move for each element."""
    token = tl.program_id(0).to(tl.int64)
    slots = tl.arange(0, SLOTS)
    row = tl.load(rows + token * TOP_K + slots, slots < TOP_K, 0).to(tl.int64)[:, None]
    total = tl.full((SLOTS, COLUMNS), 0, tl.float32)
    step = 0
    while step * COLUMNS < width:
        columns = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        values = load_floats(tokens + token * width + columns, columns < width)
        live = (slots < TOP_K)[:, None] & (columns < width)
        total += values * load_floats(spread + row * width + columns, live)
        step += 1
    tl.store(dots + token * TOP_K + slots, tl.reduce(total, 1, ADD), slots < TOP_K)


SPREAD_KERNEL = Kernel(_spread)
COMBINE_KERNEL = Kernel(_combine)
DOTS_KERNEL = Kernel(_pair_dots)


def _move(
    kernel: Kernel, source: Tensor, sorting: Sorting, weights: Tensor | None, target: Tensor
) -> Tensor:
    count, top_k = sorting.rows.shape
    check_shape("the routing weights", weights, count, top_k)
    width = source.shape[1]
    device = source.device
    tile = tile_of(kernel)
    grid = (triton.cdiv(count, tile[0]), triton.cdiv(width, tile[1]))
    tensors = floats(source, device), sorting.rows, floats(weights, device), floats(target, device)
    if target.numel():
        kernel.run(device, grid, *tensors, count, width, top_k, *tile)
    return target


def _new_rows(tokens: Tensor, sorting: Sorting) -> Tensor:
    check_shape("the tokens", tokens, len(sorting.rows), tokens.shape[-1])
    return tokens.new_empty(len(sorting.pairs), tokens.shape[1])


def _new_tokens(spread: Tensor, sorting: Sorting) -> Tensor:
    check_shape("the rows", spread, len(sorting.pairs), spread.shape[-1])
    return spread.new_empty(len(sorting.rows), spread.shape[1])


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def spread_tokens(tokens: Tensor, sorting: Sorting, weights: Tensor | None) -> Tensor:
    """Return a row for each pair: its token, times its weight if there are `weights`."""
    return _move(SPREAD_KERNEL, tokens, sorting, weights, _new_rows(tokens, sorting))


def spread_tokens_twin(tokens: Tensor, sorting: Sorting, weights: Tensor | None) -> Tensor:
    spread = _widened(tokens)[sorting.pairs // sorting.rows.shape[1]]
    if weights is not None:
        spread = spread * weights.reshape(-1, 1)[sorting.pairs]
    return spread.to(tokens.dtype)


def spread_tokens_cost(
    meter: Meter, tokens: Tensor, sorting: Sorting, weights: Tensor | None
) -> Tensor:
    spread = _new_rows(tokens, sorting)
    meter.move(total_bytes([tokens, sorting.rows, weights, spread]))
    return spread


def combine_rows(spread: Tensor, sorting: Sorting, weights: Tensor | None) -> Tensor:
    """Return for each token the sum of its rows, each times its weight if there are `weights`."""
    return _move(COMBINE_KERNEL, spread, sorting, weights, _new_tokens(spread, sorting))


def combine_rows_twin(spread: Tensor, sorting: Sorting, weights: Tensor | None) -> Tensor:
    by_token = _widened(spread)[sorting.rows]
    if weights is not None:
        by_token = by_token * weights.unsqueeze(-1)
    return by_token.sum(1).to(spread.dtype)


def combine_rows_cost(
    meter: Meter, spread: Tensor, sorting: Sorting, weights: Tensor | None
) -> Tensor:
    tokens = _new_tokens(spread, sorting)
    meter.move(total_bytes([spread, sorting.rows, weights, tokens]))
    return tokens


def pair_dots(tokens: Tensor, spread: Tensor, sorting: Sorting) -> Tensor:
    """Return the dot product of each pair's token and row, as [tokens, top_k] in fp32."""
    count, top_k = sorting.rows.shape
    width = tokens.shape[-1]
    check_shape("the tokens", tokens, count, width)
    check_shape("the rows", spread, count * top_k, width)
    dots = torch.empty_like(sorting.rows, dtype=torch.float32)
    slots = triton.next_power_of_2(top_k)
    columns = max(DOTS_KERNEL.tiling.block // slots, 16)
    device = tokens.device
    tensors = floats(tokens, device), floats(spread, device), sorting.rows, dots
    if dots.numel():
        DOTS_KERNEL.run(device, (count,), *tensors, width, top_k, slots, columns)
    return dots


def pair_dots_twin(tokens: Tensor, spread: Tensor, sorting: Sorting) -> Tensor:
    return (_widened(tokens).unsqueeze(1) * _widened(spread)[sorting.rows]).sum(-1)


def pair_dots_cost(meter: Meter, tokens: Tensor, spread: Tensor, sorting: Sorting) -> Tensor:
    dots = torch.empty_like(sorting.rows, dtype=torch.float32)
    meter.move(total_bytes([tokens, spread, sorting.rows, dots]))
    return dots


SPREAD_TOKENS = register(spread_tokens, spread_tokens_twin, spread_tokens_cost)
COMBINE_ROWS = register(combine_rows, combine_rows_twin, combine_rows_cost)
PAIR_DOTS = register(pair_dots, pair_dots_twin, pair_dots_cost)
