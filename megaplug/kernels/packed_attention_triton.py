"""Causal attention within each document of a packed batch, in the manner of FlashAttention-2.

Tiles ignore where documents begin. A tile of queries walks the keys from its first document's start
to its own end, and needs a mask only at either end of that walk. The backward pass has one kernel
for the queries and one for the keys and values, so that nothing is added atomically.

Queries, keys and values are (tokens, heads x size) matrices, and statistics are (heads, tokens).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.tiles import LOG2_E, descriptor_of

TILE = tl.constexpr(64)  # tokens, of queries and of keys
# By head size, each kernel's pipeline stages, as was fastest on an H200.
STAGES = {64: {"forward": 2, "backward": 3}, 128: {"forward": 3, "backward": 2}}


@triton.jit
def _walk_of_queries(
    starts_ptr: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile and its keys.

    Returns its first row, its head, its rows, their documents' starts, its first key, and the first
    key that all rows see.
    """
    # A document's last tiles have the most to do, so they start first.
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * TILE
    head = tl.program_id(0) % HEADS
    rows = first + tl.arange(0, TILE)
    starts = tl.load(starts_ptr + tl.minimum(rows, tokens - 1))
    latest = tl.load(starts_ptr + tl.minimum(first + TILE, tokens) - 1)
    clear = tl.minimum(tl.cdiv(latest, TILE) * TILE, first)
    return first, head, rows, starts, tl.load(starts_ptr + first) // TILE * TILE, clear


@triton.jit
def _within(scores: tl.tensor, at: tl.tensor, firsts: tl.tensor, lasts: tl.tensor) -> tl.tensor:
    """Keeps each row's scores for the tokens from its first to its last. The columns start `at`."""
    columns = at + tl.arange(0, scores.shape[1])[None, :]
    return tl.where(
        (columns >= firsts[:, None]) & (columns <= lasts[:, None]), scores, -float("inf")
    )


@triton.jit
def attention_forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = key.block_shape[1]
    first, head, rows, starts, earliest, clear = _walk_of_queries(starts_ptr, tokens, HEADS)
    queries, shared = query.load([first, head * SIZE]), head // GROUP * SIZE
    top, mass = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    mixed, factor = tl.zeros((TILE, SIZE), tl.float32), scale * LOG2_E
    for masked in tl.static_range(2):
        for place in range(earliest if masked else clear, clear + TILE if masked else first, TILE):
            at = place + tl.where(place < clear, 0, first - clear) if masked else place
            scores = tl.dot(queries, key.load([at, shared]).T)
            if masked:
                scores = _within(scores, at, starts, rows)
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            shrink, weights = tl.exp2(top - new_top), tl.exp2(scores * factor - new_top[:, None])
            top, mass = new_top, mass * shrink + tl.sum(weights, 1)
            mixed *= shrink[:, None]
            mixed = tl.dot(weights.to(queries.dtype), value.load([at, shared]), mixed)
    out.store([first, head * SIZE], (mixed / mass[:, None]).to(queries.dtype))
    tl.store(sums_ptr + head * tokens + rows, top + tl.log2(mass), rows < tokens)


@triton.jit
def attention_queries_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    for_query: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    means_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Also stores each query's mean, under its softmax, of the gradients of its weights."""
    SIZE: tl.constexpr = key.block_shape[1]
    first, head, rows, starts, earliest, clear = _walk_of_queries(starts_ptr, tokens, HEADS)
    queries, gradients = query.load([first, head * SIZE]), gradient.load([first, head * SIZE])
    means = tl.sum(out.load([first, head * SIZE]).to(tl.float32) * gradients, 1)
    tl.store(means_ptr + head * tokens + rows, means, rows < tokens)
    sums = tl.load(sums_ptr + head * tokens + rows, rows < tokens, 0.0)
    total, shared = tl.zeros((TILE, SIZE), tl.float32), head // GROUP * SIZE
    for masked in tl.static_range(2):
        for place in range(earliest if masked else clear, clear + TILE if masked else first, TILE):
            at = place + tl.where(place < clear, 0, first - clear) if masked else place
            keys = key.load([at, shared])
            scores = tl.dot(queries, keys.T)
            for_weights = tl.dot(gradients, value.load([at, shared]).T)
            if masked:
                scores = _within(scores, at, starts, rows)
            weights = tl.exp2(scores * (scale * LOG2_E) - sums[:, None])
            total = tl.dot((weights * (for_weights - means[:, None])).to(keys.dtype), keys, total)
    for_query.store([first, head * SIZE], (total * scale).to(queries.dtype))


@triton.jit
def attention_keys_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    for_key: tl.tensor,
    for_value: tl.tensor,
    ends_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    means_ptr: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A tile of keys walks the queries of all its heads, from itself to its last document's end."""
    SIZE: tl.constexpr = key.block_shape[1]
    first, shared = tl.program_id(0) // (HEADS // GROUP) * TILE, tl.program_id(0) % (HEADS // GROUP)
    rows, past = first + tl.arange(0, TILE), first + TILE
    lasts = tl.load(ends_ptr + tl.minimum(rows, tokens - 1)) - 1
    clear = tl.maximum(tl.load(ends_ptr + first) // TILE * TILE - past, 0)  # queries that see all
    reach = tl.load(ends_ptr + tl.minimum(past, tokens) - 1) - first
    keys, values = key.load([first, shared * SIZE]), value.load([first, shared * SIZE])
    for_keys, for_values = tl.zeros((TILE, SIZE), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    for masked in tl.static_range(2):
        for number in range(GROUP * tl.cdiv(reach - clear if masked else clear, TILE)):
            head, place = shared * GROUP + number % GROUP, number // GROUP * TILE
            at = first + place + tl.where(place < TILE, 0, clear) if masked else past + place
            columns = tl.multiple_of(at, TILE) + tl.arange(0, TILE)
            sums = tl.load(sums_ptr + head * tokens + columns, columns < tokens, 0.0)
            means = tl.load(means_ptr + head * tokens + columns, columns < tokens, 0.0)
            queries, gradients = query.load([at, head * SIZE]), gradient.load([at, head * SIZE])
            scores, for_weights = tl.dot(keys, queries.T), tl.dot(values, gradients.T)
            if masked:
                scores = _within(scores, at, rows, lasts)
            weights = tl.exp2(scores * (scale * LOG2_E) - sums[None, :])
            for_values = tl.dot(weights.to(keys.dtype), gradients, for_values)
            for_scores = weights * (for_weights - means[None, :])
            for_keys = tl.dot(for_scores.to(keys.dtype), queries, for_keys)
    for_key.store([first, shared * SIZE], (for_keys * scale).to(keys.dtype))
    for_value.store([first, shared * SIZE], for_values.to(keys.dtype))


def launch_forward(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Also returns the softmaxes' log-sum-exps, in base 2."""
    tokens, heads, size = query.shape
    out, sums = query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)
    with torch.cuda.device_of(query):
        attention_forward_kernel[(triton.cdiv(tokens, TILE.value) * heads,)](
            *map(_tiles_of, (query, key, value, out)),
            *(starts, sums, scale, tokens, heads, heads // key.shape[1]),
            num_stages=STAGES[size]["forward"],
        )
    return out, sums


def launch_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    sums: Tensor,
    starts: Tensor,
    ends: Tensor,
    scale: float,
    means: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`means` is filled in, for a caller that has more keys for these queries."""
    (tokens, heads, size), means = query.shape, torch.empty_like(sums) if means is None else means
    for_query, for_key, for_value = (part.new_empty(part.shape) for part in (query, key, value))
    tiles, stages = triton.cdiv(tokens, TILE.value), STAGES[size]["backward"]
    inputs = [*map(_tiles_of, (query, key, value, gradient))]
    common = sums, means, scale, tokens, heads, heads // key.shape[1]
    with torch.cuda.device_of(query):
        attention_queries_kernel[(tiles * heads,)](
            *inputs, _tiles_of(out), _tiles_of(for_query), starts, *common, num_stages=stages
        )
        attention_keys_kernel[(tiles * key.shape[1],)](
            *inputs, _tiles_of(for_key), _tiles_of(for_value), ends, *common, num_stages=stages
        )
    return for_query, for_key, for_value


def _tiles_of(part: Tensor) -> object:
    """Of (tokens, heads, size), blocks of one head."""
    return descriptor_of(part.flatten(1), TILE.value, part.shape[2])
