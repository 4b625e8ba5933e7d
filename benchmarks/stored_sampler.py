"""The sampler's strongest baseline: cuBLAS stores the logits, and three small kernels draw."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096


@triton.jit
def _scaled(
    logits_ptr: tl.tensor, tile: tl.tensor, vocab: tl.tensor, beta: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    columns = tile * TILE + tl.arange(0, TILE)
    row_ptr = logits_ptr + tl.program_id(0).to(tl.int64) * vocab
    return tl.load(row_ptr + columns, columns < vocab, float("-inf")).to(tl.float32) * beta


@triton.jit
def _sums_kernel(
    logits_ptr: tl.tensor,
    top_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    vocab: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    """FIRST writes each tile's top; the second launch, its kept mass."""
    first, tile = tl.program_id(0) * TILES, tl.program_id(1)
    z = _scaled(logits_ptr, tile, vocab, beta, TILE)
    if FIRST:
        tl.store(top_ptr + first + tile, tl.max(z, 0))
    else:
        z -= tl.max(tl.load(top_ptr + first + tl.arange(0, TILES)), 0)
        tl.store(kept_ptr + first + tile, tl.sum(tl.where(z >= cut, tl.exp(z), 0.0), 0))


@triton.jit
def _draw_kernel(
    logits_ptr: tl.tensor,
    top_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    u_ptr: tl.tensor,
    token_ptr: tl.tensor,
    vocab: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row, tiles, columns = tl.program_id(0), tl.arange(0, TILES), tl.arange(0, TILE)
    kept = tl.load(kept_ptr + row * TILES + tiles)
    goal = tl.load(u_ptr + row) * tl.sum(kept, 0)
    tile = tl.max(tl.where((kept > 0) & (tl.cumsum(kept, 0) - kept <= goal), tiles, 0), 0)
    goal -= tl.sum(tl.where(tiles < tile, kept, 0.0), 0)
    z = _scaled(logits_ptr, tile, vocab, beta, TILE)
    z -= tl.max(tl.load(top_ptr + row * TILES + tiles), 0)
    e = tl.where(z >= cut, tl.exp(z), 0.0)
    column = tl.max(tl.where((e > 0) & (tl.cumsum(e, 0) - e <= goal), columns, 0), 0)
    tl.store(token_ptr + row, tile * TILE + column)


def draw(logits: Tensor, u: Tensor, temperature: float, min_p: float) -> Tensor:
    batch, vocab = logits.shape
    tiles = triton.next_power_of_2(triton.cdiv(vocab, TILE))
    tops, kept = logits.new_empty((2, batch, tiles), dtype=torch.float32)
    tokens = logits.new_empty(batch, dtype=torch.int64)
    settings = (vocab, 1 / temperature, math.log(min_p), TILE, tiles)
    for first in (True, False):
        _sums_kernel[batch, tiles](logits, tops, kept, *settings, first)
    _draw_kernel[(batch,)](logits, tops, kept, u, tokens, *settings)
    return tokens
