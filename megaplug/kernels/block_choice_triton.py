"""Scores blocks for `block_choice`, without storing any head's weights.

One kernel finds each head's log-sum-exp, and the other adds the weights up. The means lie run by
run, so a tile has one run of many blocks, and adding up needs no exchange between threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.tiles import LOG2_E, descriptor_of

QUERIES, SLOTS, WARPS, STAGES = 128, 64, 4, 3


@triton.jit
def _candidates(
    lows_ptr: tl.tensor, highs_ptr: tl.tensor, rows: tl.tensor, queries: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's first slot and the one after its last, and then the same for all of them."""
    lows = tl.load(lows_ptr + rows, rows < queries, 1)
    highs = tl.load(highs_ptr + rows, rows < queries, 0)
    lowest = tl.min(tl.where(lows < highs, lows, 2**30))
    return lows[:, None], highs[:, None], lowest, tl.max(tl.where(lows < highs, highs, 0))


@triton.jit
def choice_sums_kernel(
    query: tl.tensor,
    pooled: tl.tensor,
    lows_ptr: tl.tensor,
    highs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    all_slots: tl.tensor,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = query.block_shape[0]
    SLOTS: tl.constexpr = pooled.block_shape[0]
    SIZE: tl.constexpr = query.block_shape[1]
    head, first = tl.program_id(0), tl.program_id(1) * QUERIES
    rows, factor = first + tl.arange(0, QUERIES), scale * LOG2_E
    lows, highs, lowest, highest = _candidates(lows_ptr, highs_ptr, rows, queries)
    tile, lowest = query.load([first, head * SIZE]), lowest // SLOTS * SLOTS
    top, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for number in range(RUNS * tl.cdiv(tl.maximum(highest - lowest, 0), SLOTS)):
        at = lowest + number // RUNS * SLOTS
        means = pooled.load([number % RUNS * all_slots + at, head // GROUP * SIZE])
        slots = at + tl.arange(0, SLOTS)[None, :]
        scores = tl.where((slots >= lows) & (slots < highs), tl.dot(tile, means.T), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        mass = mass * tl.exp2(top - new_top) + tl.sum(
            tl.exp2(scores * factor - new_top[:, None]), 1
        )
        top = new_top
    tl.store(sums_ptr + head * queries + rows, top + tl.log2(tl.maximum(mass, 1.0)), rows < queries)


@triton.jit
def choice_scores_kernel(
    query: tl.tensor,
    pooled: tl.tensor,
    lows_ptr: tl.tensor,
    highs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    all_slots: tl.tensor,
    width: tl.tensor,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = query.block_shape[0]
    SLOTS: tl.constexpr = pooled.block_shape[0]
    SIZE: tl.constexpr = query.block_shape[1]
    at, shared, first = tl.program_id(0) * SLOTS, tl.program_id(1), tl.program_id(2) * QUERIES
    rows, slots = first + tl.arange(0, QUERIES), at + tl.arange(0, SLOTS)[None, :]
    lows, highs, lowest, highest = _candidates(lows_ptr, highs_ptr, rows, queries)
    total = tl.zeros((QUERIES, SLOTS), tl.float32)
    if (at < highest) & (at + SLOTS > lowest):
        for member in range(GROUP):
            head = shared * GROUP + member
            tile = query.load([first, head * SIZE])
            sums = tl.load(sums_ptr + head * queries + rows, rows < queries, 0.0)[:, None]
            for run in range(RUNS):
                means = pooled.load([run * all_slots + at, shared * SIZE])
                total += tl.exp2(tl.minimum(tl.dot(tile, means.T) * (scale * LOG2_E) - sums, 1.0))
    places = (rows[:, None].to(tl.int64) * tl.num_programs(1) + shared) * width + slots
    total = tl.where((slots >= lows) & (slots < highs), total, -1.0)
    tl.store(scores_ptr + places, total, (rows[:, None] < queries) & (slots < width))


@triton.jit
def choice_best_kernel(
    scores_ptr: tl.tensor,
    best_ptr: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, slots = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    # Positive numbers have the order of their bits, and a warp reduces integers in one step.
    scores = tl.load(scores_ptr + row * width + slots, slots < width, -1.0).to(
        tl.int32, bitcast=True
    )
    for place in range(COUNT):
        best = tl.min(tl.where(scores == tl.max(scores), slots, WIDTH))
        tl.store(best_ptr + row * COUNT + place, best)
        scores = tl.where(slots == best, -(2**31), scores)


def launch_best(scores: Tensor, count: int) -> Tensor:
    """On so many short rows, PyTorch's top-k takes longer than the scoring."""
    best = scores.new_empty(*scores.shape[:2], count, dtype=torch.int32)
    width = max(triton.next_power_of_2(scores.shape[2]), 32)
    with torch.cuda.device_of(scores):
        choice_best_kernel[(scores[..., 0].numel(),)](
            scores, best, scores.shape[2], count, width, num_warps=min(max(width // 1024, 1), 16)
        )
    return best


def launch_scores(
    query: Tensor, pooled: Tensor, lows: Tensor, highs: Tensor, slots: int, scale: float
) -> Tensor:
    (queries, heads, size), (runs, all_slots, key_heads, _) = query.shape, pooled.shape
    sums = query.new_empty(heads, queries, dtype=torch.float32)
    scores, tiles = sums.new_empty(queries, key_heads, slots), triton.cdiv(queries, QUERIES)
    inputs = (
        descriptor_of(query.flatten(1), QUERIES, size),
        descriptor_of(pooled.view(runs * all_slots, -1), SLOTS, size),
        *(lows, highs, sums),
    )
    sizes, shape = (scale, queries, all_slots), (heads // key_heads, runs)
    options = {"num_warps": WARPS, "num_stages": STAGES}
    with torch.cuda.device_of(query):
        choice_sums_kernel[heads, tiles](*inputs, *sizes, *shape, **options)
        choice_scores_kernel[triton.cdiv(slots, SLOTS), key_heads, tiles](
            *inputs, scores, *sizes, slots, *shape, **options
        )
    return scores
