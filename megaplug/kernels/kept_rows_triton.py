"""Matmuls that read no weights for the rows that a gate has skipped.

For one row, each program reads the row's scale before it touches the weight. A few rows are one
tile, which is left out if none of them needs it. For many, a list has the kept rows first. One
program a multiprocessor walks as many tiles as the list's count asks for, gathering rows as it
loads and scattering them as it stores.

A stand-in's narrow weights run in the same launch. A `LAYOUT` is a weight's shape and its strides.
"""

import dataclasses
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels import tiles
from megaplug.kernels.kept_rows import FEW_ROWS, NORM_EPS
from megaplug.kernels.tiles import Tiling, add_gathered, fast_sigmoid

LISTING_BLOCK = 512
ROW_TILES_TOGETHER = tl.constexpr(8)  # they share each part of the weight while it is in the cache


@triton.jit
def gate_kernel(
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    threshold_ptr: tl.tensor,
    forced_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(residual_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    product = tl.sum(x * tl.load(weight_ptr + columns, columns < WIDTH, 0.0))
    logit = product * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) + tl.load(bias_ptr)
    kept = (logit >= tl.load(threshold_ptr)) | (tl.load(forced_ptr + row) != 0)
    tl.store(scales_ptr + row, tl.where(kept, tl.sigmoid(logit) if SCALED else 1.0, 0.0))


@triton.jit
def listing_kernel(
    scales_ptr: tl.tensor, listed_ptr: tl.tensor, height: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Each program counts the rows before its own again, which is quicker than to wait for others.
    first, start = tl.program_id(0) * BLOCK, 0
    earlier = tl.zeros((8 * BLOCK,), tl.int32)
    while start < first:
        others = start + tl.arange(0, 8 * BLOCK)
        earlier += tl.load(scales_ptr + others, others < first, 0.0) != 0
        start += 8 * BLOCK
    rows = first + tl.arange(0, BLOCK)
    kept = (tl.load(scales_ptr + rows, rows < height, 0.0) != 0).to(tl.int32)
    before = tl.sum(earlier) + tl.cumsum(kept, 0) - kept
    places = tl.where(kept > 0, before, height - 1 - (rows - before))
    tl.store(listed_ptr + places, rows, rows < height)
    tl.store(listed_ptr + height + 1 + rows, places, rows < height)
    tl.store(listed_ptr + 1 + rows, before + kept, rows == height - 1)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * fast_sigmoid(x)


@triton.jit
def gating_kernel(
    inner_ptr: tl.tensor, gates_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gates_ptr + places, places < size).to(tl.float32)
    inner = tl.load(inner_ptr + places, places < size)
    tl.store(inner_ptr + places, inner * _silu(gates), places < size)


@triton.jit
def _row_product(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    columns: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = LAYOUT[1]
    starts = (columns % LAYOUT[0]).to(tl.int64)[:, None] * LAYOUT[2]
    sums = tl.zeros((columns.shape[0], DEPTH), tl.float32)
    gate_sums = tl.zeros((columns.shape[0], DEPTH), tl.float32)
    for start in tl.static_range(0, WIDTH, DEPTH):
        depths = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(x_ptr + depths, depths < WIDTH, 0.0).to(tl.float32)
        offsets = starts + depths * LAYOUT[3]
        sums += x * tl.load(weight_ptr + offsets, depths < WIDTH, 0.0).to(tl.float32)
        if gate_ptr is not None:
            gate_sums += x * tl.load(gate_ptr + offsets, depths < WIDTH, 0.0).to(tl.float32)
    out = tl.sum(sums, 1)
    if bias_ptr is not None:
        out += tl.load(bias_ptr + columns % LAYOUT[0])
    if gate_ptr is not None:
        out *= _silu(tl.sum(gate_sums, 1))
    return out


@triton.jit
def one_row_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    narrow_gate_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    LAYOUT: tl.constexpr,
    NARROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * COLUMNS
    columns, out = first + tl.arange(0, COLUMNS), tl.zeros((COLUMNS,), tl.float32)
    kept = True
    if scales_ptr is not None:
        kept = tl.load(scales_ptr) != 0
    if kept:
        out = _row_product(x_ptr, weight_ptr, gate_ptr, bias_ptr, columns, LAYOUT, DEPTH)
    elif narrow_ptr is not None:  # noqa: SIM102  (only this half is known when it compiles)
        if first < NARROW[0]:
            out = _row_product(x_ptr, narrow_ptr, narrow_gate_ptr, None, columns, NARROW, DEPTH)
    tl.store(out_ptr + columns, out, columns < LAYOUT[0])


@triton.jit
def _write_tile(
    lefts: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    outs: tl.tensor,
    is_written: tl.tensor,
    column_tile: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`lefts` and `outs` point to the tile's rows of the input and of the output."""
    # With a gate, a tile's columns are the weight's and the gate's by turns.
    PAIR: tl.constexpr = 1 if gate_ptr is None else 2
    WRITTEN: tl.constexpr = COLUMNS // PAIR
    turns = tl.arange(0, COLUMNS)
    starts = ((column_tile * WRITTEN + turns // PAIR) % LAYOUT[0]).to(tl.int64) * LAYOUT[2]
    rights = weight_ptr + starts
    if gate_ptr is not None:
        rights = tl.where(turns % 2 == 0, rights, gate_ptr + starts)
    out = tl.zeros((lefts.shape[0], COLUMNS), tl.float32)
    out = add_gathered(out, lefts, rights, None, LAYOUT[1], LAYOUT[3], DEPTH, is_written)

    columns, product = column_tile * WRITTEN + tl.arange(0, WRITTEN), out
    if gate_ptr is not None:
        product, gate = out.reshape(lefts.shape[0], WRITTEN, 2).split()
    if bias_ptr is not None:
        product += tl.load(bias_ptr + columns % LAYOUT[0])[None, :]
    if gate_ptr is not None:
        product *= _silu(gate)
    written = is_written[:, None] & (columns < LAYOUT[0])[None, :]
    tl.store(outs[:, None] + columns[None, :], product, written)


@triton.jit
def few_rows_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    narrow_gate_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    LAYOUT: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    WRITTEN: tl.constexpr = COLUMNS if gate_ptr is None else COLUMNS // 2
    ACROSS: tl.constexpr = (LAYOUT[0] + WRITTEN - 1) // WRITTEN
    tile, rows = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    kept = tl.load(scales_ptr + rows, rows < height, 0.0) != 0
    skipped = (rows < height) & ~kept
    part, starts = tl.program_id(2), x_ptr + rows % height * (tl.num_programs(2) * LAYOUT[1])
    outs = out_ptr + (part * height + rows) * LAYOUT[0]
    if (tile < ACROSS) & (tl.sum(kept.to(tl.int32)) > 0):
        lefts, rights = starts + part * LAYOUT[1], weight_ptr + part * LAYOUT[1] * LAYOUT[3]
        _write_tile(lefts, rights, gate_ptr, bias_ptr, outs, kept, tile, LAYOUT, COLUMNS, DEPTH)
    if narrow_ptr is None:
        columns = tile * WRITTEN + tl.arange(0, WRITTEN)[None, :]
        tl.store(outs[:, None] + columns, 0.0, skipped[:, None] & (columns < LAYOUT[0]))
    elif (tile >= ACROSS) & (tl.sum(skipped.to(tl.int32)) > 0):
        own = tile - ACROSS
        lefts, rights = starts + part * NARROW[1], narrow_ptr + part * NARROW[1] * NARROW[3]
        _write_tile(
            lefts, rights, narrow_gate_ptr, None, outs, skipped, own, NARROW, COLUMNS, DEPTH
        )


@triton.jit
def _write_listed(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    count: tl.tensor,
    out_ptr: tl.tensor,
    first_tile: tl.tensor,
    WHOLE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Walks the tiles of a list's first `count` rows, which are as long as the `WHOLE` layer's."""
    WRITTEN: tl.constexpr = COLUMNS if gate_ptr is None else COLUMNS // 2
    ACROSS: tl.constexpr = (LAYOUT[0] + WRITTEN - 1) // WRITTEN
    down = tl.cdiv(count, ROWS)
    for tile in range(first_tile, down * ACROSS, tl.num_programs(0)):
        first = tl.cast(tile, tl.int32) // (ROW_TILES_TOGETHER * ACROSS) * ROW_TILES_TOGETHER
        together, within = tl.minimum(down - first, ROW_TILES_TOGETHER), tile - first * ACROSS
        places = (first + within % together) * ROWS + tl.arange(0, ROWS)
        rows = tl.load(listed_ptr + tl.minimum(places, count - 1)).to(tl.int64)
        lefts, outs, real = x_ptr + rows * WHOLE[1], out_ptr + rows * WHOLE[0], places < count
        column = within // together
        _write_tile(
            lefts, weight_ptr, gate_ptr, bias_ptr, outs, real, column, LAYOUT, COLUMNS, DEPTH
        )


@triton.jit
def rows_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    narrow_gate_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    LAYOUT: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    count, program = tl.load(listed_ptr + height), tl.program_id(0)
    _write_listed(
        x_ptr, weight_ptr, gate_ptr, bias_ptr, listed_ptr, count, out_ptr, program,
        LAYOUT, LAYOUT, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    if narrow_ptr is not None:  # the last programs have had the fewest tiles, so they go first
        _write_listed(
            x_ptr, narrow_ptr, narrow_gate_ptr, None, listed_ptr + count, height - count, out_ptr,
            tl.num_programs(0) - 1 - program, LAYOUT, NARROW, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
    else:
        for place in range(count + program, height, tl.num_programs(0)):
            row_ptr = out_ptr + tl.load(listed_ptr + place).to(tl.int64) * LAYOUT[0]
            for first in range(0, LAYOUT[0], 2048):
                line = first + tl.arange(0, 2048)
                tl.store(row_ptr + line, 0.0, line < LAYOUT[0])


def launch_gate(
    residual: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor, forced: Tensor, scaled: bool
) -> Tensor:
    height, width = residual.shape
    scales = residual.new_empty(height)
    with torch.cuda.device_of(residual):
        gate_kernel[(height,)](
            *(residual.contiguous(), weight, bias, threshold, forced.contiguous(), scales),
            *(width, triton.next_power_of_2(width), NORM_EPS, scaled),
        )
    return scales


def launch_listing(scales: Tensor) -> Tensor:
    listed = scales.new_empty(2 * len(scales) + 1, dtype=torch.int32)
    grid = (triton.cdiv(len(scales), LISTING_BLOCK),)
    with torch.cuda.device_of(scales):
        listing_kernel[grid](scales.contiguous(), listed, len(scales), LISTING_BLOCK)
    return listed


def launch_gating(inner: Tensor, gates: Tensor) -> None:
    """`inner *= silu(gates)` in one pass. Both are contiguous."""
    with torch.cuda.device_of(inner):
        gating_kernel[(triton.cdiv(inner.numel(), 2048),)](inner, gates, inner.numel(), 2048)


def launch_swiglu(
    x: Tensor, weights: list[Tensor], scales: Tensor, listed: Tensor | None, parts: int = 1
) -> Tensor:
    gate, up, down, *narrow = weights
    inner = launch_linear(x, up, None, scales, listed, gate, narrow[1::-1])
    return launch_linear(inner, down, None, scales, listed, None, narrow[2:], parts)


def launch_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    listed: Tensor | None,
    gate: Tensor | None,
    narrow: Sequence[Tensor] = (),
    parts: int = 1,
) -> Tensor:
    """`narrow` is a smaller weight, and its gate, for the skipped rows. They then read and write
    only as many columns as that has. A few rows' sums may be left in several `parts`, which are
    stacked in fp32."""
    if gate is not None and gate.stride() != weight.stride():
        weight, gate = weight.contiguous(), gate.contiguous()
    x, dtype = x.contiguous(), x.dtype if parts == 1 else torch.float32
    out = x.new_empty(parts * len(x), len(weight), dtype=dtype)
    small, small_gate, *_ = *(matrix.contiguous() for matrix in narrow), None, None
    operands, pair = (x, weight, gate, bias, small, small_gate), 1 if gate is None else 2
    layouts = [
        (len(one), one.shape[1] // parts, *one.stride())
        for one in (weight, weight if small is None else small)
    ]
    with torch.cuda.device_of(x):
        if listed is None and len(x) == 1:
            columns, depth, warps = _one_row_tiling(weight, pair)
            one_row_kernel[(triton.cdiv(len(weight), columns),)](
                *operands, scales, out, *layouts, columns, depth, num_warps=warps
            )
            return out
        tiling = _rows_tiling(x, len(weight) * pair * parts, pair)
        tiles_across = [triton.cdiv(len(w) * pair, tiling.columns) for w in (weight, *narrow[:1])]
        if listed is None:
            few_rows_kernel[(triton.cdiv(len(x), tiling.rows), sum(tiles_across), parts)](
                *operands,
                scales,
                out,
                len(x),
                *layouts,
                *tiling.shape,
                **tiling.options,
            )
            return out
        most = triton.cdiv(len(x), tiling.rows) * sum(tiles_across)
        rows_kernel[(min(most, tiles.limits(x.device)[0]),)](
            *operands, listed, out, len(x), *layouts, *tiling.shape, **tiling.options
        )
    return out


def _one_row_tiling(weight: Tensor, pair: int) -> tuple[int, int, int]:
    """Columns, depth and warps, as was fastest on an H100."""
    if weight.stride(1) != 1:
        return 16, 512, 8
    return 4 // pair, min(2048, triton.next_power_of_2(weight.shape[1])), 8 // pair


def _rows_tiling(x: Tensor, columns: int, pair: int) -> Tiling:
    """With few rows and columns, wide tiles would leave most multiprocessors idle. With many
    columns, shallow tiles let two programs share one, so a stand-in's few need no second round."""
    tiling, processors = Tiling.of(x), tiles.limits(x.device)[0]
    if len(x) > FEW_ROWS:
        smaller = [Tiling(128, 128, 64, 8, 4), Tiling(64, 64, 128, 4, 5), Tiling(64, 32, 256, 4, 4)]
        least = len(x) * columns * pair / (0.75 * processors)
        small_enough = [one for one in (tiling, *smaller) if one.rows * one.columns <= least]
        return tiles.first_to_fit([*small_enough, smaller[-1], tiling], x)
    if columns // tiling.columns < processors // 2:
        depth = 256 if tiling.rows == 16 else 128
        return dataclasses.replace(tiling, columns=16, depth=min(depth, 2 * tiling.depth))
    if pair == 2 and tiling.rows > 16:
        tiling = dataclasses.replace(tiling, columns=64)
    return dataclasses.replace(tiling, depth=min(tiling.depth, 64))
