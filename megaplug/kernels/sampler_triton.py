"""Min-p sampling in two sweeps over the head, keeping only a few numbers for each tile of logits.

The first sweep finds each tile's maximum and mass, which give the row's. The second, now that the
min-p cut is known, finds each tile's kept mass. The draw then picks a tile, and only that tile is
computed a third time to pick the token. All three use `_logits` with the same tile shape, so they
see the same bits and agree on which tokens are kept.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.sampler import inverse_cdf


@triton.jit
def _logits(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """(ROWS, TILE) logits before temperature, with minus infinity past the vocabulary."""
    depth = tl.arange(0, DEPTH)
    x_ptrs = x_ptr + (rows % batch).to(tl.int64)[:, None] * WIDTH + depth[None, :]
    weight_ptrs = weight_ptr + (columns % vocab).to(tl.int64)[None, :] * WIDTH + depth[:, None]
    logits = tl.zeros((ROWS, TILE), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        inside = start + depth < WIDTH
        x = tl.load(x_ptrs + start, mask=inside[None, :], other=0.0)
        weight = tl.load(weight_ptrs + start, mask=inside[:, None], other=0.0)
        logits = tl.dot(x, weight, logits, input_precision="ieee")
    return tl.where(columns[None, :] < vocab, logits, float("-inf"))


@triton.jit
def _kept_mass(gap: tl.tensor, inverse_temperature: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    # Scaling the gap, not the logit, keeps the best token at exactly 0, so min_p = 1 keeps it.
    log_e = gap * inverse_temperature
    return tl.where(log_e >= log_min_p, tl.exp(log_e), 0.0)


@triton.jit
def sweep_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    top_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    inverse_temperature: tl.tensor,
    log_min_p: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """FIRST writes the tiles' tops and masses; otherwise reads the rows' tops, writes kept mass."""
    # Row blocks vary fastest, so programs that run together share a weight tile in cache.
    row_blocks = tl.cdiv(batch, ROWS)
    tile = tl.program_id(0) // row_blocks
    rows = (tl.program_id(0) % row_blocks) * ROWS + tl.arange(0, ROWS)
    columns = tile * TILE + tl.arange(0, TILE)
    logits = _logits(x_ptr, weight_ptr, rows, columns, batch, vocab, WIDTH, ROWS, TILE, DEPTH)
    slots = rows.to(tl.int64) * tl.cdiv(vocab, TILE) + tile
    if FIRST:
        top = tl.max(logits, 1)
        tl.store(top_ptr + slots, top, mask=rows < batch)
        masses = tl.exp((logits - top[:, None]) * inverse_temperature)
    else:
        top = tl.load(top_ptr + rows % batch)
        masses = _kept_mass(logits - top[:, None], inverse_temperature, log_min_p)
    tl.store(mass_ptr + slots, tl.sum(masses, 1), mask=rows < batch)


@triton.jit
def pick_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    top_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    goal_ptr: tl.tensor,
    token_ptr: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    inverse_temperature: tl.tensor,
    log_min_p: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program a row: the first kept token of its tile whose cumulative mass passes the goal."""
    row = tl.program_id(0)
    rows = row // ROWS * ROWS + tl.arange(0, ROWS)
    columns = tl.load(tile_ptr + row).to(tl.int32) * TILE + tl.arange(0, TILE)
    block = _logits(x_ptr, weight_ptr, rows, columns, batch, vocab, WIDTH, ROWS, TILE, DEPTH)
    logits = tl.max(tl.where(rows[:, None] == row, block, float("-inf")), 0)
    masses = _kept_mass(logits - tl.load(top_ptr + row), inverse_temperature, log_min_p)
    passed = (masses > 0) & (tl.cumsum(masses, 0) > tl.load(goal_ptr + row))
    last_kept = tl.max(tl.where(masses > 0, columns, 0), 0)  # where rounding leaves none passed
    tl.store(token_ptr + row, tl.min(tl.where(passed, columns, last_kept), 0))


def tile_shape(batch: int, dtype: torch.dtype) -> dict[str, int]:
    """Tiles whose three pipeline stages fit in 96 KiB of shared memory."""
    rows = 16 if batch <= 16 else 64 if batch <= 64 or dtype == torch.float32 else 128
    return {"ROWS": rows, "TILE": 128, "DEPTH": 32 if dtype == torch.float32 else 64}


def launch(
    x: Tensor, weight: Tensor, u: Tensor, temperature: float, min_p: float
) -> tuple[Tensor, Tensor]:
    """The draw for normalised states. It takes and returns what `sampler.reference` does."""
    x, weight = x.contiguous(), weight.contiguous()
    (batch, width), vocab = x.shape, len(weight)
    shape = tile_shape(batch, x.dtype)
    tiles = triton.cdiv(vocab, shape["TILE"])
    grid = (tiles * triton.cdiv(batch, shape["ROWS"]),)
    scalars = (batch, vocab, 1 / temperature, math.log(min_p) if min_p > 0 else -math.inf)
    settings = {"WIDTH": width, **shape, "num_warps": 8 if shape["ROWS"] == 128 else 4}
    tile_tops, tile_masses = x.new_empty((2, batch, tiles), dtype=torch.float32)
    tokens = x.new_empty(batch, dtype=torch.int64)

    with torch.cuda.device_of(x):
        sweep_kernel[grid](x, weight, tile_tops, tile_masses, *scalars, FIRST=True, **settings)
        top = tile_tops.amax(1)
        mass = (tile_masses * ((tile_tops - top[:, None]) / temperature).exp()).sum(1)
        sweep_kernel[grid](x, weight, top, tile_masses, *scalars, FIRST=False, **settings)
        tile, goal = inverse_cdf(tile_masses, u)
        pick_kernel[(batch,)](x, weight, top, tile, goal, tokens, *scalars, **settings)

    top = top / temperature
    return tokens, torch.stack([top, top + mass.log(), (tile_masses.sum(1) / mass).log()], dim=1)
