"""Matmuls that read no weights for the rows that a gate has skipped.

For one row, each program reads the row's scale before it touches the weight. For many, a list has
the kept rows first. One program a multiprocessor walks as many tiles as the list's count asks for,
gathering rows as it loads and scattering them as it stores.
"""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels import tiles
from megaplug.kernels.kept_rows import NORM_EPS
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
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(residual_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    product = tl.sum(x * tl.load(weight_ptr + columns, columns < WIDTH, 0.0))
    logit = product * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) + tl.load(bias_ptr)
    kept = (logit >= tl.load(threshold_ptr)) | (tl.load(forced_ptr + row) != 0)
    tl.store(scales_ptr + row, tl.where(kept, tl.sigmoid(logit), 0.0))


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
    tl.store(listed_ptr + height + 1 + rows, before * kept, rows < height)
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
def one_row_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    out = tl.zeros((COLUMNS,), tl.float32)
    kept = True
    if scales_ptr is not None:
        kept = tl.load(scales_ptr) != 0
    if kept:
        starts = (columns % OUTPUTS).to(tl.int64)[:, None] * OUTPUT_STRIDE
        sums, gate_sums = (
            tl.zeros((COLUMNS, DEPTH), tl.float32),
            tl.zeros((COLUMNS, DEPTH), tl.float32),
        )
        for start in tl.static_range(0, WIDTH, DEPTH):
            depths = start + tl.arange(0, DEPTH)[None, :]
            x = tl.load(x_ptr + depths, depths < WIDTH, 0.0).to(tl.float32)
            offsets = starts + depths * INPUT_STRIDE
            sums += x * tl.load(weight_ptr + offsets, depths < WIDTH, 0.0).to(tl.float32)
            if gate_ptr is not None:
                gate_sums += x * tl.load(gate_ptr + offsets, depths < WIDTH, 0.0).to(tl.float32)
        out = tl.sum(sums, 1)
        if bias_ptr is not None:
            out += tl.load(bias_ptr + columns % OUTPUTS)
        if gate_ptr is not None:
            gate = tl.sum(gate_sums, 1)
            out *= _silu(gate)
    tl.store(out_ptr + columns, out, columns < OUTPUTS)


@triton.jit
def _place(tile: tl.tensor, down: tl.tensor, across: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.cast(tile, tl.int32) // (ROW_TILES_TOGETHER * across) * ROW_TILES_TOGETHER
    together = tl.minimum(down - first, ROW_TILES_TOGETHER)
    within = tile - first * across
    return first + within % together, within // together


@triton.jit
def rows_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # With a gate, a tile's columns are the weight's and the gate's by turns.
    PAIR: tl.constexpr = 1 if gate_ptr is None else 2
    WRITTEN: tl.constexpr = COLUMNS // PAIR
    ACROSS: tl.constexpr = (OUTPUTS + WRITTEN - 1) // WRITTEN
    count = tl.load(listed_ptr + height)
    down = tl.cdiv(count, ROWS)
    for tile in range(tl.program_id(0), down * ACROSS, tl.num_programs(0)):
        row_tile, column_tile = _place(tile, down, ACROSS)
        rows = tl.load(listed_ptr + tl.minimum(row_tile * ROWS + tl.arange(0, ROWS), count - 1))
        lefts = x_ptr + rows.to(tl.int64) * WIDTH
        turns = tl.arange(0, COLUMNS)
        starts = ((column_tile * WRITTEN + turns // PAIR) % OUTPUTS).to(tl.int64) * OUTPUT_STRIDE
        rights = weight_ptr + starts
        if gate_ptr is not None:
            rights = tl.where(turns % 2 == 0, rights, gate_ptr + starts)
        out = tl.zeros((ROWS, COLUMNS), tl.float32)
        out = add_gathered(out, lefts, rights, None, WIDTH, INPUT_STRIDE, DEPTH)

        places = row_tile * ROWS + tl.arange(0, ROWS)
        columns = column_tile * WRITTEN + tl.arange(0, WRITTEN)
        product = out
        if gate_ptr is not None:
            product, gate = out.reshape(ROWS, WRITTEN, 2).split()
        if bias_ptr is not None:
            product += tl.load(bias_ptr + columns % OUTPUTS)[None, :]
        if gate_ptr is not None:
            product *= _silu(gate)
        written = (places < count)[:, None] & (columns < OUTPUTS)[None, :]
        tl.store(
            out_ptr + rows.to(tl.int64)[:, None] * OUTPUTS + columns[None, :], product, written
        )

    for place in range(count + tl.program_id(0), height, tl.num_programs(0)):
        row_ptr = out_ptr + tl.load(listed_ptr + place).to(tl.int64) * OUTPUTS
        for first in range(0, OUTPUTS, 2048):
            line = first + tl.arange(0, 2048)
            tl.store(row_ptr + line, 0.0, line < OUTPUTS)


def launch_gate(
    residual: Tensor, weight: Tensor, bias: Tensor, threshold: Tensor, forced: Tensor
) -> Tensor:
    height, width = residual.shape
    scales = residual.new_empty(height)
    with torch.cuda.device_of(residual):
        gate_kernel[(height,)](
            *(residual.contiguous(), weight, bias, threshold, forced.contiguous(), scales),
            *(width, triton.next_power_of_2(width), NORM_EPS),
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


def launch_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    listed: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    if gate is not None and gate.stride() != weight.stride():
        weight, gate = weight.contiguous(), gate.contiguous()
    x, out = x.contiguous(), x.new_empty(len(x), len(weight))
    shape, pair = (*weight.shape, *weight.stride()), 1 if gate is None else 2
    with torch.cuda.device_of(x):
        if listed is None:
            columns, depth, warps = _one_row_tiling(weight, pair)
            one_row_kernel[(triton.cdiv(len(weight), columns),)](
                x, weight, gate, bias, scales, out, *shape, columns, depth, num_warps=warps
            )
            return out
        tiling = _rows_tiling(x, len(weight) * pair)
        most = triton.cdiv(len(x), tiling.rows) * triton.cdiv(len(weight) * pair, tiling.columns)
        rows_kernel[(min(most, tiles.limits(x.device)[0]),)](
            *(x, weight, gate, bias, listed, out, len(x), *shape),
            *tiling.shape,
            **tiling.options,
        )
    return out


def _one_row_tiling(weight: Tensor, pair: int) -> tuple[int, int, int]:
    """Columns, depth and warps, as was fastest on an H100."""
    if weight.stride(1) != 1:
        return 16, 512, 8
    return 4 // pair, min(2048, triton.next_power_of_2(weight.shape[1])), 8 // pair


def _rows_tiling(x: Tensor, columns: int) -> Tiling:
    """With few rows and columns, wide tiles would leave most multiprocessors idle."""
    tiling = Tiling.of(x)
    if len(x) <= 64 and columns // tiling.columns < tiles.limits(x.device)[0] // 2:
        return dataclasses.replace(tiling, columns=32, depth=2 * tiling.depth)
    return tiling
