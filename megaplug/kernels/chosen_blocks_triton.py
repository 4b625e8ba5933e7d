"""Attention to the blocks that each query has chosen, as a correction to that within its window.

Neighbouring queries choose different blocks, so a tile of queries has no keys in common. The loops
are therefore turned round, as in FSA (Yan et al., 2025): a program holds one block, and gathers the
queries that chose it. Each *visit* of a query's head to a block leaves a partial result, and a
second kernel merges them. Nothing is added atomically, so the results repeat bit for bit.

All of it is for a span of one row's queries, which are contiguous (queries, heads, size).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.block_choice import NO_BLOCK
from megaplug.kernels.tiles import LOG2_E, descriptor_of, limits

# By head size: the visits in a tile, the warps and the pipeline stages.
FORWARD = {64: (64, 4, 5), 128: (64, 4, 3)}
BACKWARD = {64: (64, 8, 5), 128: (32, 8, 3)}
MERGED_ROWS = 16
MOST_PARTS = 4  # of a block's visits, since each has fp32 totals for the whole row


@triton.jit
def _tile_of_visits(
    order_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Their rows among the queries, and among the partial results. The last fills up the tile."""
    visits = tl.minimum(first + tl.arange(0, ROWS), end - 1)
    choices, members = tl.load(order_ptr + visits // GROUP), visits % GROUP
    return choices // CHOICES * GROUP + members, choices * GROUP + members


@triton.jit
def chosen_forward_kernel(
    key: tl.tensor,
    value: tl.tensor,
    block_starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    query_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = key.block_shape[1]
    part, shared, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    bounds_ptr += slot * tl.num_programs(1) + shared
    start, end = tl.load(bounds_ptr) * GROUP + part * ROWS, tl.load(bounds_ptr + 1) * GROUP
    if start < end:
        at, channels = tl.load(block_starts_ptr + slot), tl.arange(0, SIZE)[None, :]
        keys, values = key.load([at, shared * SIZE]), value.load([at, shared * SIZE])
        for first in range(start, end, tl.num_programs(0) * ROWS):
            rows, places = _tile_of_visits(order_ptr, first, end, ROWS, GROUP, CHOICES)
            scores = tl.dot(tl.load(query_ptr + rows[:, None] * SIZE + channels), keys.T)
            top = tl.max(scores, 1) * (scale * LOG2_E)
            weights = tl.exp2(scores * (scale * LOG2_E) - top[:, None])
            mass = tl.sum(weights, 1)
            mixed = tl.dot(weights.to(keys.dtype), values) * (1 / mass)[:, None]
            tl.store(partial_ptr + places[:, None] * SIZE + channels, mixed.to(keys.dtype))
            tl.store(partial_sums_ptr + places, top + tl.log2(mass))


@triton.jit
def chosen_backward_kernel(
    key: tl.tensor,
    value: tl.tensor,
    block_starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    query_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    means_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each part of a block's visits adds to totals of its own, for the keys and for the values."""
    BLOCK: tl.constexpr = key.block_shape[0]
    SIZE: tl.constexpr = key.block_shape[1]
    part, shared, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    bounds_ptr += slot * tl.num_programs(1) + shared
    start, end = tl.load(bounds_ptr) * GROUP + part * ROWS, tl.load(bounds_ptr + 1) * GROUP
    if start < end:
        at, channels = tl.load(block_starts_ptr + slot), tl.arange(0, SIZE)[None, :]
        keys, values = key.load([at, shared * SIZE]), value.load([at, shared * SIZE])
        for_keys = tl.zeros((BLOCK, SIZE), tl.float32)
        for_values = tl.zeros((BLOCK, SIZE), tl.float32)
        for first in range(start, end, tl.num_programs(0) * ROWS):
            rows, places = _tile_of_visits(order_ptr, first, end, ROWS, GROUP, CHOICES)
            queries = tl.load(query_ptr + rows[:, None] * SIZE + channels)
            gradients = tl.load(gradient_ptr + rows[:, None] * SIZE + channels)
            is_visit = first + tl.arange(0, ROWS) < end
            sums = tl.where(is_visit, tl.load(sums_ptr + rows), float("inf"))
            scores, for_weights = tl.dot(keys, queries.T), tl.dot(values, gradients.T)
            weights = tl.exp2(scores * (scale * LOG2_E) - sums[None, :])
            for_values = tl.dot(weights.to(keys.dtype), gradients, for_values)
            for_scores = weights * (for_weights - tl.load(means_ptr + rows)[None, :])
            for_scores = for_scores.to(keys.dtype)
            for_keys = tl.dot(for_scores, queries, for_keys)
            for_queries = (tl.dot(for_scores.T, keys) * scale).to(keys.dtype)
            tl.store(
                partial_ptr + places[:, None] * SIZE + channels, for_queries, is_visit[:, None]
            )
        tokens_here = (part * tokens + at).to(tl.int64) + tl.arange(0, BLOCK)[:, None]
        totals = totals_ptr + (tokens_here * tl.num_programs(1) + shared) * 2 * SIZE + channels
        tl.store(totals, tl.load(totals) + for_keys * scale)
        tl.store(totals + SIZE, tl.load(totals + SIZE) + for_values)


@triton.jit
def chosen_sum_kernel(
    chosen_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    count: tl.tensor,
    sums_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Adds the partial results to `out`. With log-sum-exps, it makes one softmax of them all."""
    rows, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    has_blocks = tl.load(chosen_ptr + rows // GROUP * CHOICES, rows < count, -1) >= 0
    outs = out_ptr + rows[:, None] * SIZE + channels
    total = tl.load(outs, has_blocks[:, None], 0.0).to(tl.float32)
    if sums_ptr is not None:
        sums_ptr += rows % HEADS * sums_stride + rows // HEADS
        top, mass = tl.load(sums_ptr, has_blocks, 0.0), tl.full((ROWS,), 1.0, tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=4):
        places = (rows // GROUP * CHOICES + choice) * GROUP + rows % GROUP
        partial = tl.load(partial_ptr + places[:, None] * SIZE + channels, has_blocks[:, None], 0.0)
        if sums_ptr is None:
            total += partial
        else:
            sums = tl.load(partial_sums_ptr + places, has_blocks, 0.0)
            new_top = tl.maximum(top, sums)
            shrink, weight = tl.exp2(top - new_top), tl.exp2(sums - new_top)
            top, mass = new_top, mass * shrink + weight
            total = total * shrink[:, None] + partial * weight[:, None]
    if sums_ptr is not None:
        total /= mass[:, None]
        tl.store(sums_ptr, top + tl.log2(mass), has_blocks)
    tl.store(outs, total, has_blocks[:, None])


@triton.jit
def totals_sum_kernel(
    totals_ptr: tl.tensor,
    for_key_ptr: tl.tensor,
    for_value_ptr: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, inside = tl.arange(0, SIZE)[None, :], rows < count
    for half in tl.static_range(2):
        outs = (for_value_ptr if half else for_key_ptr) + rows * SIZE + channels
        total, totals = tl.load(outs, inside).to(tl.float32), totals_ptr + half * SIZE + channels
        for part in range(PARTS):
            total += tl.load(totals + (part * count + rows) * 2 * SIZE, inside)
        tl.store(outs, total, inside)


class Blocks(NamedTuple):
    """A row's keys and values, (seq, key heads, size) each, and where its blocks begin."""

    key: Tensor
    value: Tensor
    starts: Tensor
    size: int

    def parts(self, choices: int) -> int:
        """Into how many a block's visits are dealt. A block may get one from every query, and the
        device should not have to wait for that."""
        wanted = -(-limits(self.key.device)[0] // (self.key.shape[1] * choices))
        return min(wanted, MOST_PARTS)

    def arguments(self, chosen: Tensor) -> tuple[object, ...]:
        """With the places in `chosen` sorted by block, and each block's bounds among them."""
        heads, size = self.key.shape[1:]
        count = len(self.starts) * heads
        # Narrow numbers take fewer passes to sort.
        dtype = torch.int16 if count < 2**15 - 1 else torch.int32
        numbers = torch.arange(count + 1, device=chosen.device, dtype=dtype)
        blocks = chosen.to(dtype) * heads + numbers[:heads, None]
        blocks, order = blocks.masked_fill_(chosen == NO_BLOCK, count).flatten().sort(stable=True)
        tiles = (descriptor_of(part.flatten(1), self.size, size) for part in (self.key, self.value))
        return *tiles, self.starts, order.int(), torch.searchsorted(blocks, numbers, out_int32=True)


def launch_forward(
    blocks: Blocks, chosen: Tensor, query: Tensor, out: Tensor, sums: Tensor, scale: float
) -> None:
    """`out` and `sums`, which is (heads, queries), come from the window, and are updated."""
    (_, heads, size), (_, key_heads, choices) = query.shape, chosen.shape
    partial = query.new_empty(len(query) * heads * choices, size)
    partial_sums, (rows, warps, stages) = sums.new_empty(len(partial)), FORWARD[size]
    with torch.cuda.device_of(query):
        chosen_forward_kernel[4 * blocks.parts(choices), key_heads, len(blocks.starts)](
            *blocks.arguments(chosen),
            *(query, partial, partial_sums, scale, heads // key_heads, choices, rows),
            num_warps=warps,
            num_stages=stages,
        )
        _merge(chosen, partial, partial_sums, out, sums)


def new_totals(blocks: Blocks, choices: int) -> Tensor:
    """(parts, seq, key heads, 2, size), for the gradients of the keys and of the values."""
    tokens, heads, size = blocks.key.shape
    return blocks.key.new_zeros(blocks.parts(choices), tokens, heads, 2, size, dtype=torch.float32)


def launch_backward(
    blocks: Blocks,
    chosen: Tensor,
    query: Tensor,
    gradient: Tensor,
    statistics: tuple[Tensor, Tensor],
    for_query: Tensor,
    totals: Tensor,
    scale: float,
) -> None:
    """Adds to `for_query` and `totals`. `statistics` are the window's sums and means."""
    (_, heads, size), (_, key_heads, choices) = query.shape, chosen.shape
    partial = query.new_empty(len(query) * heads * choices, size)
    rows, warps, stages = BACKWARD[size]
    with torch.cuda.device_of(query):
        chosen_backward_kernel[len(totals), key_heads, len(blocks.starts)](
            *blocks.arguments(chosen),
            *(query, gradient, *(part.T.contiguous() for part in statistics), partial, totals),
            *(scale, totals.shape[1], heads // key_heads, choices, rows),
            num_warps=warps if blocks.size > 64 else 4,
            num_stages=stages,
        )
        _merge(chosen, partial, None, for_query, None)


def add_totals(totals: Tensor, for_key: Tensor, for_value: Tensor) -> None:
    parts, tokens, heads, _, size = totals.shape
    with torch.cuda.device_of(totals):
        totals_sum_kernel[(triton.cdiv(tokens * heads, MERGED_ROWS),)](
            totals, for_key, for_value, tokens * heads, parts, size, MERGED_ROWS
        )


def _merge(
    chosen: Tensor, partial: Tensor, partial_sums: Tensor | None, out: Tensor, sums: Tensor | None
) -> None:
    (queries, heads, size), (_, key_heads, choices) = out.shape, chosen.shape
    chosen_sum_kernel[(triton.cdiv(queries * heads, MERGED_ROWS),)](
        *(chosen, partial, partial_sums, out, sums, queries * heads),
        0 if sums is None else sums.stride(0),
        *(heads, heads // key_heads, choices, size, MERGED_ROWS),
    )
