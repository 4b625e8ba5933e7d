"""Exact min-p sampling in one sweep over the head, without storing the logits.

The cut depends on a row's largest logit, which is known only at the end. But any lower bound on it
gives a cut that keeps too much, never too little. So the sweep raises a bound as it goes, and puts
the logits that pass it in the row's pool, with a bitmap of their columns. Once the maximum is known
the pool is filtered again, which gives each tile's kept mass. The draw picks a tile, then a token.

A row whose pool overflows gets its tiles' masses from a second sweep, and its chosen tile is
computed once more. Which rows overflow depends on scheduling, so both ways must agree to the bit:
they use the same tile shape, and add masses as integers. With min_p = 0 there is no pool, since the
first sweep's masses are the kept ones. Every kernel is always launched, as a CUDA graph needs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.sampler_pool import append, read_tile
from megaplug.kernels.tiles import LOG2_E, Tiling, aligned_empty, limits, logits_tile

POOL_SHARE = 5  # a row's pool holds a fifth of the vocabulary
SMALLEST_POOL = 2048
LOWEST_LOG = -87.0  # under this, fp32 has no mass to give a token
TALLY_TILES = 32
_UNIT = tl.constexpr(2.0**40)  # the best token's mass, which leaves room to add 2^23 of them


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer of the same order, and back. Integers have one atomic."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _top(key: tl.tensor) -> tl.tensor:
    return _ordered(key).to(tl.float32, bitcast=True)


@triton.jit
def kept_mass(logits: tl.tensor, top: tl.tensor, beta: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """At least 1 if kept. `beta` is 1 / temperature, and `top + cut` the lowest kept logit."""
    mass = tl.maximum(tl.exp2((logits - top) * (beta * LOG2_E)) * _UNIT, 1.0)
    return tl.where(logits >= top + cut, mass, 0.0).to(tl.int64)


@triton.jit
def first_past(masses: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The first entry with mass whose running sum passes `goal`, or else the last with mass."""
    places = tl.arange(0, masses.shape[0])
    last = tl.max(tl.where(masses > 0, places, 0), 0)
    return tl.min(tl.where((masses > 0) & (tl.cumsum(masses, 0) > goal), places, last), 0)


@triton.jit
def pick(kept: tl.tensor, u: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From the kept masses of a row's parts: the part drawn, the goal within it, and the total."""
    total = tl.sum(kept, 0)
    goal = (u.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
    part = first_past(kept, goal)
    return part, goal - tl.sum(tl.where(tl.arange(0, kept.shape[0]) < part, kept, 0), 0), total


@triton.jit
def store_draw(
    token_ptr: tl.tensor,
    aux_ptr: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    kept: tl.tensor,
) -> tl.tensor:
    """Stores one row's results, and returns whether its logits were finite."""
    log_mass = tl.log(mass)
    log_kept = tl.minimum(tl.log(kept.to(tl.float32) / _UNIT) - log_mass, 0.0)
    is_finite = tl.abs(top + log_mass) < float("inf")
    tl.store(token_ptr, tl.where(is_finite, token, 0))
    tl.store(aux_ptr, tl.where(is_finite, top, float("nan")))
    tl.store(aux_ptr + 1, tl.where(is_finite, top + log_mass, float("nan")))
    tl.store(aux_ptr + 2, tl.where(is_finite, log_kept, float("nan")))
    return is_finite


@triton.jit
def prepare_kernel(
    x_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    bound_ptr: tl.tensor,
    used_ptr: tl.tensor,
    x_stride: tl.tensor,
    normed_stride: tl.tensor,
    eps: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each group of a row: RMSNorm, and an empty pool."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    inside = tl.arange(0, BLOCK) < GROUP
    columns = group * GROUP + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + columns, mask=inside, other=0.0).to(tl.float32)
    if gain_ptr is not None:
        gain = tl.load(gain_ptr + columns, mask=inside).to(tl.float32)
        x = x * tl.rsqrt(tl.sum(x * x, 0) / GROUP + eps) * gain
    tl.store(normed_ptr + row * normed_stride + columns, x, mask=inside)
    tl.store(bound_ptr + row, -(2**31) + 0x7FFFFF)  # minus infinity's key
    tl.store(used_ptr + row, 0)


@triton.jit
def sweep_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bound_ptr: tl.tensor,
    used_ptr: tl.tensor,
    top_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    span_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    capacity: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    WIDTH: tl.constexpr,
    POOLED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """One program a tile: its rows' tops and masses, and their candidates."""
    ROWS: tl.constexpr = x.block_shape[0]
    TILE: tl.constexpr = weight.block_shape[0]
    # Row blocks vary fastest, so programs that run together share a weight tile in cache.
    tile = tl.program_id(0) // tl.cdiv(batch, ROWS)
    first_row = tl.program_id(0) % tl.cdiv(batch, ROWS) * ROWS
    logits = logits_tile(x, weight, first_row, tile * TILE, vocab, WIDTH)

    rows = first_row + tl.arange(0, ROWS)
    real, slots = rows < batch, rows.to(tl.int64) * tl.cdiv(vocab, TILE) + tile
    top = tl.max(logits, 1)
    tl.atomic_max(bound_ptr + rows, _ordered(top.to(tl.int32, bitcast=True)), real, "relaxed")
    tl.store(top_ptr + slots, top, mask=real)
    mass = tl.sum(tl.exp2((logits - top[:, None]) * (beta * LOG2_E)), 1)
    tl.store(mass_ptr + slots, mass, mask=real)
    if POOLED:
        # Read late, when the tiles that ran beside this one have raised it too.
        bound = _top(tl.load(bound_ptr + rows, mask=real, other=0, volatile=True))
        floor = tl.where(real, tl.maximum(bound, top) + cut, float("nan"))
        append(
            logits, floor, rows, real, slots,
            used_ptr, span_ptr, bitmap_ptr, pool_ptr, capacity, PTX,
        )  # fmt: skip


@triton.jit
def tally_kernel(
    bound_ptr: tl.tensor,
    top_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    span_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    tiles: tl.tensor,
    capacity: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    TILES: tl.constexpr,
    POOLED: tl.constexpr,
) -> None:
    """One program for some tiles of a row: their kept masses."""
    row = tl.program_id(0).to(tl.int64)
    numbers = tl.program_id(1) * TILES + tl.arange(0, TILES)
    real, slots = numbers < tiles, row * tiles + numbers
    top = _top(tl.load(bound_ptr + row))
    tops = tl.load(top_ptr + slots, mask=real, other=float("-inf"))
    if POOLED:
        starts = tl.load(span_ptr + 2 * slots, mask=real, other=0)
        counts = tl.load(span_ptr + 2 * slots + 1, mask=real, other=0)
        counts = tl.where(tops >= top + cut, counts, 0)
        sums = tl.zeros((TILES, 16), tl.int64)
        done, most = 0, tl.max(counts, 0)
        while done < most:
            places = done + tl.arange(0, 16)[None, :]
            pointers = pool_ptr + row * capacity + starts[:, None] + places
            logits = tl.load(pointers, mask=places < counts[:, None], other=float("-inf"))
            sums += kept_mass(logits, top, beta, cut)
            done += 16
        kept = tl.sum(sums, 1)
    else:
        masses = tl.load(mass_ptr + slots, mask=real, other=0.0) * tl.exp((tops - top) * beta)
        kept = tl.where(tops >= top + cut, tl.maximum(masses * _UNIT, 1.0), 0.0).to(tl.int64)
    tl.store(kept_ptr + slots, kept, mask=real)


@triton.jit
def second_sweep_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bound_ptr: tl.tensor,
    used_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    capacity: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """The kept masses of row blocks with a full pool. Few programs, so that leaving is cheap."""
    ROWS: tl.constexpr = x.block_shape[0]
    TILE: tl.constexpr = weight.block_shape[0]
    first_row, tiles = 0, tl.cdiv(vocab, TILE)
    while first_row < batch:
        rows = first_row + tl.arange(0, ROWS)
        real = rows < batch
        overflows = tl.max(tl.load(used_ptr + rows, mask=real, other=0), 0) > capacity
        tile = tl.where(overflows, tl.program_id(0), tiles)
        while tile < tiles:
            logits = logits_tile(x, weight, first_row, tile * TILE, vocab, WIDTH)
            top = _top(tl.load(bound_ptr + rows, mask=real, other=0))
            kept = tl.sum(kept_mass(logits, top[:, None], beta, cut), 1)
            tl.store(kept_ptr + rows.to(tl.int64) * tiles + tile, kept, mask=real)
            tile += tl.num_programs(0)
        first_row += ROWS


@triton.jit
def draw_kernel(
    u_ptr: tl.tensor,
    bound_ptr: tl.tensor,
    used_ptr: tl.tensor,
    top_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    span_ptr: tl.tensor,
    bitmap_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    token_ptr: tl.tensor,
    aux_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    vocab: tl.tensor,
    capacity: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    POOLED: tl.constexpr,
) -> None:
    """One program a row: its three aux values, and its token or else the tile that holds it."""
    row, tiles, numbers = tl.program_id(0), tl.cdiv(vocab, TILE), tl.arange(0, TILES)
    real, first_slot = numbers < tiles, row.to(tl.int64) * tiles
    top, u, used = _top(tl.load(bound_ptr + row)), tl.load(u_ptr + row), tl.load(used_ptr + row)
    tops = tl.load(top_ptr + first_slot + numbers, mask=real, other=float("-inf"))
    masses = tl.load(mass_ptr + first_slot + numbers, mask=real, other=0.0)
    kept = tl.load(kept_ptr + first_slot + numbers, mask=real, other=0)

    tile, goal, total = pick(kept, u)
    token, in_pool = tile * TILE, POOLED & (used <= capacity)
    if in_pool:
        pool_ptr += row.to(tl.int64) * capacity
        logits = read_tile(first_slot + tile, span_ptr, bitmap_ptr, pool_ptr, TILE)
        token += first_past(kept_mass(logits, top, beta, cut), goal)

    mass = tl.sum(masses * tl.exp((tops - top) * beta), 0)
    is_finite = store_draw(token_ptr + row, aux_ptr + 3 * row, token, top * beta, mass, total)
    tl.store(pending_ptr + row, tl.where(is_finite & ~in_pool, goal, -1))


@triton.jit
def second_draw_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bound_ptr: tl.tensor,
    token_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    line_ptr: tl.tensor,
    batch: tl.tensor,
    vocab: tl.tensor,
    beta: tl.tensor,
    cut: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Computes the chosen tile of each row that has a goal pending, and finds the token in it."""
    ROWS: tl.constexpr = x.block_shape[0]
    row = tl.program_id(0)
    while row < batch:
        goal = tl.load(pending_ptr + row)
        if goal >= 0:
            first = tl.load(token_ptr + row).to(tl.int32)
            block = logits_tile(x, weight, row // ROWS * ROWS, first, vocab, WIDTH)
            mine = tl.arange(0, ROWS)[:, None] == row % ROWS
            # The row goes through memory, which gives it a plain layout. Straight from a product,
            # Triton 3.7 cannot reduce it for sm_100, and 3.6 cannot scan it as a matrix.
            line = line_ptr + row * block.shape[1] + tl.arange(0, block.shape[1])
            tl.store(line, tl.max(tl.where(mine, block, float("-inf")), 0))
            tl.debug_barrier()
            masses = kept_mass(tl.load(line), _top(tl.load(bound_ptr + row)), beta, cut)
            tl.store(token_ptr + row, first + first_past(masses, goal))
        row += tl.num_programs(0)


def lowest_kept(temperature: float, min_p: float) -> float:
    """The lowest logit that is kept, less the row's largest."""
    return temperature * (max(math.log(min_p), LOWEST_LOG) if min_p > 0 else LOWEST_LOG)


def launch(
    x: Tensor,
    weight: Tensor,
    u: Tensor,
    temperature: float,
    min_p: float,
    norm: tuple[Tensor | None, float, int] = (None, 0.0, 1),
) -> tuple[Tensor, Tensor]:
    """Takes and returns what `sampler.reference` does. `norm` is its weight, eps and groups."""
    (batch, width), vocab, (gain, eps, groups) = x.shape, len(weight), norm
    x, gain = x if x.stride(1) == 1 else x.contiguous(), None if gain is None else gain.contiguous()
    normed = aligned_empty(x, batch, width, weight.dtype)
    tiling = Tiling.of(normed)
    operands, tiles = tiling.operands(normed, weight), triton.cdiv(vocab, tiling.columns)
    pooled = min_p > 0
    capacity = max(SMALLEST_POOL, vocab // POOL_SHARE) if pooled else 0
    scalars = (capacity, 1 / temperature, lowest_kept(temperature, min_p))

    def scratch(dtype: torch.dtype, *shape: int) -> Tensor:
        return x.new_empty((batch, *shape), dtype=dtype)

    bounds, used = scratch(torch.int32), scratch(torch.int32)
    tops, masses = scratch(torch.float32, tiles), scratch(torch.float32, tiles)
    spans, kept = scratch(torch.int32, tiles, 2), scratch(torch.int64, tiles)
    bitmaps = scratch(torch.int32, tiles * tiling.columns // 32 if pooled else 1)
    pool = scratch(torch.float32, max(1, capacity))
    tables = (bounds, used, tops, masses, spans, bitmaps, pool)
    tokens, aux, pending = scratch(torch.int64), scratch(torch.float32, 3), scratch(torch.int64)
    programs, may_miss = limits(x.device)[0], capacity < vocab
    shape = {"WIDTH": width, **tiling.options}

    with torch.cuda.device_of(x):
        prepare_kernel[batch, groups](
            *(x, gain, normed, bounds, used, x.stride(0), normed.stride(0), eps),
            GROUP=width // groups,
            BLOCK=triton.next_power_of_2(width // groups),
        )
        sweep_kernel[(tiles * triton.cdiv(batch, tiling.rows),)](
            *operands, *tables, batch, vocab, *scalars, POOLED=pooled, PTX=x.is_cuda, **shape
        )
        tally_kernel[batch, triton.cdiv(tiles, TALLY_TILES)](
            *(bounds, tops, masses, spans, pool, kept, tiles, *scalars),
            TILES=TALLY_TILES,
            POOLED=pooled,
        )
        if pooled and may_miss:
            second_sweep_kernel[(programs,)](
                *operands, bounds, used, kept, batch, vocab, *scalars, **shape
            )
        draw_kernel[(batch,)](
            *(u.contiguous(), *tables, kept, tokens, aux, pending, vocab, *scalars),
            TILE=tiling.columns,
            TILES=triton.next_power_of_2(tiles),
            POOLED=pooled,
        )
        if may_miss:
            lines = scratch(torch.float32, tiling.columns)
            second_draw_kernel[(min(batch, programs),)](
                *operands, bounds, tokens, pending, lines, batch, vocab, *scalars[1:], **shape
            )
    return tokens, aux
