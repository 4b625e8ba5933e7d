"""The matmuls of stacked experts, with their gathers and activations fused in.

A row is one of a token's k copies, and the rows are sorted by expert. The copies are never made: a
kernel reads row i from token `sources[i]`. A tile's rows all belong to one expert, and a table
made on the device says where each tile lies. The design is that of SonicMoE (Guo et al., 2025).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels import tiles
from megaplug.kernels.experts import TILE_ROWS
from megaplug.kernels.tiles import Tiling, add_gathered, fast_sigmoid

# For each kernel, a fast one on an H200, and then those that need less shared memory.
_SMALL = (Tiling(TILE_ROWS, 128, 64, 8, 3), Tiling(TILE_ROWS, 128, 32, 8, 3))
TILINGS = {
    "product": (Tiling(TILE_ROWS, 256, 64, 8, 4), *_SMALL),
    "swiglu": (Tiling(TILE_ROWS, 256, 64, 8, 4), *_SMALL),
    "swiglu_backward": _SMALL,
    "weight_gradient": (Tiling(128, 256, 64, 8, 3), *_SMALL),
}


@triton.jit
def _tile_of(
    table_ptr: tl.tensor, sources_ptr: tl.tensor, ACROSS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, how many rows it has, those rows, their sources, and its column."""
    entry = table_ptr + 3 * (tl.program_id(0) // ACROSS)
    expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    rows = tl.maximum(tl.minimum(first + tl.arange(0, ROWS), end - 1), 0).to(tl.int64)
    sources = rows
    if sources_ptr is not None:
        sources = tl.load(sources_ptr + rows)
    return expert.to(tl.int64), end - first, rows, sources, tl.program_id(0) % ACROSS


@triton.jit
def _halves_of(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    second_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    expert, height, rows, sources, column = _tile_of(table_ptr, sources_ptr, ACROSS, ROWS)
    if height <= 0:
        return
    columns = column * COLUMNS + tl.arange(0, COLUMNS)
    has_column = (columns < OUTPUTS) | (OUTPUTS % COLUMNS == 0)
    lefts = x_ptr + sources * (WIDTH if second_ptr is None else 2 * WIDTH)
    starts = expert * EXPERT_STRIDE + columns * OUTPUT_STRIDE
    out = tl.zeros((ROWS, COLUMNS), tl.float32)
    out = add_gathered(out, lefts, weight_ptr + starts, has_column, WIDTH, INPUT_STRIDE, DEPTH)
    if second_ptr is not None:
        rights = second_ptr + starts
        out = add_gathered(out, lefts + WIDTH, rights, has_column, WIDTH, INPUT_STRIDE, DEPTH)
    written = (tl.arange(0, ROWS) < height)[:, None] & has_column[None, :]
    tl.store(out_ptr + rows[:, None] * OUTPUTS + columns[None, :], out, written)


@triton.jit
def swiglu_kernel(
    tokens_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    table_ptr: tl.tensor,
    halves_ptr: tl.tensor,
    inner_ptr: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    HALF: tl.constexpr = COLUMNS // 2  # a tile holds the gate's columns, and then the same of up's
    ACROSS: tl.constexpr = (INNER + HALF - 1) // HALF
    expert, height, rows, sources, column = _tile_of(table_ptr, sources_ptr, ACROSS, ROWS)
    if height <= 0:
        return
    both = tl.arange(0, COLUMNS)
    read = column * HALF + both % HALF
    starts = expert * EXPERT_STRIDE + read * WIDTH
    rights = tl.where(both < HALF, gate_ptr + starts, up_ptr + starts)
    out, has_column = tl.zeros((ROWS, COLUMNS), tl.float32), (read < INNER) | (INNER % HALF == 0)
    out = add_gathered(out, tokens_ptr + sources * WIDTH, rights, has_column, WIDTH, 1, DEPTH)
    gate, up = _halves_of(out)

    columns = column * HALF + tl.arange(0, HALF)[None, :]
    written = (tl.arange(0, ROWS) < height)[:, None] & (columns < INNER)
    tl.store(halves_ptr + rows[:, None] * (2 * INNER) + columns, gate, written)
    tl.store(halves_ptr + rows[:, None] * (2 * INNER) + INNER + columns, up, written)
    inner = gate * fast_sigmoid(gate) * up * tl.load(row_weights_ptr + rows)[:, None]
    tl.store(inner_ptr + rows[:, None] * INNER + columns, inner, written)


@triton.jit
def swiglu_backward_kernel(
    gradient_ptr: tl.tensor,
    down_ptr: tl.tensor,
    halves_ptr: tl.tensor,
    row_weights_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    table_ptr: tl.tensor,
    for_halves_ptr: tl.tensor,
    for_row_weights_ptr: tl.tensor,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (INNER + COLUMNS - 1) // COLUMNS
    expert, height, rows, sources, column = _tile_of(table_ptr, sources_ptr, ACROSS, ROWS)
    if height <= 0:
        return
    columns = column * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = tl.arange(0, ROWS) < height, (columns < INNER) | (INNER % COLUMNS == 0)
    lefts, rights = gradient_ptr + sources * WIDTH, down_ptr + expert * (WIDTH * INNER) + columns
    for_inner = tl.zeros((ROWS, COLUMNS), tl.float32)
    for_inner = add_gathered(for_inner, lefts, rights, has_column, WIDTH, INNER, DEPTH)

    # A quarter at a time, or the registers would spill.
    first, second = _halves_of(for_inner.to(halves_ptr.dtype.element_ty))
    quarters = _halves_of(first) + _halves_of(second)
    row_weights = tl.load(row_weights_ptr + rows)[:, None]
    for_row_weights = tl.zeros((ROWS,), tl.float32)
    for quarter in tl.static_range(4):
        written = column * COLUMNS + quarter * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        places = rows[:, None] * (2 * INNER) + written
        inside = has_row[:, None] & (written < INNER)
        gate = tl.load(halves_ptr + places, inside, 0.0).to(tl.float32)
        up = tl.load(halves_ptr + INNER + places, inside, 0.0).to(tl.float32)
        sigmoid = fast_sigmoid(gate)
        scaled = quarters[quarter] * sigmoid
        for_row_weights += tl.sum(scaled * gate * up, 1)
        scaled *= row_weights
        tl.store(for_halves_ptr + places, scaled * up * (1 + gate - gate * sigmoid), inside)
        tl.store(for_halves_ptr + INNER + places, scaled * gate, inside)
    tl.store(for_row_weights_ptr + rows * ACROSS + column, for_row_weights, has_row)


@triton.jit
def weight_gradient_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LEFT_STRIDE: tl.constexpr,
    GATHERS_LEFT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    expert = tl.program_id(1)
    outputs = tl.program_id(0) // ACROSS * ROWS + tl.arange(0, ROWS)
    inputs = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    has_output = (outputs < OUTPUTS) | (OUTPUTS % ROWS == 0)
    has_input = (inputs < INPUTS) | (INPUTS % COLUMNS == 0)
    first, end = tl.load(ends_ptr + expert - 1, expert > 0, 0), tl.load(ends_ptr + expert)
    out = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, end, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        inside = rows < end
        sources = tl.load(sources_ptr + rows, inside, 0)
        lefts = left_ptr + (sources if GATHERS_LEFT else rows.to(tl.int64)) * LEFT_STRIDE
        rights = right_ptr + (rows.to(tl.int64) if GATHERS_LEFT else sources) * INPUTS
        left = tl.load(lefts[None, :] + outputs[:, None], inside[None] & has_output[:, None], 0.0)
        right = tl.load(rights[:, None] + inputs[None, :], inside[:, None] & has_input[None], 0.0)
        out = tl.dot(left, right, out, input_precision="ieee")
    places = (expert.to(tl.int64) * OUTPUTS + outputs)[:, None] * INPUTS + inputs[None, :]
    tl.store(out_ptr + places, out, has_output[:, None] & has_input[None, :])


@triton.jit
def sum_kernel(
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for copy in tl.static_range(COPIES):
        row = tl.load(slots_ptr + token * COPIES + copy)
        total += tl.load(rows_ptr + row * WIDTH + columns, columns < WIDTH)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)


def launch_sum(rows: Tensor, slots: Tensor) -> Tensor:
    (tokens, copies), width = slots.shape, rows.shape[1]
    out, block = rows.new_empty(tokens, width), min(1024, triton.next_power_of_2(width))
    with torch.cuda.device_of(rows):
        sum_kernel[tokens, triton.cdiv(width, block)](
            rows.contiguous(), slots.contiguous(), out, copies, width, block
        )
    return out


def launch_product(
    x: Tensor, weights: list[Tensor], sources: Tensor | None, table: Tensor
) -> Tensor:
    if weights[0].stride() != weights[-1].stride():
        weights = [weight.contiguous() for weight in weights]
    weight, second = weights[0], weights[1] if len(weights) > 1 else None
    out = x.new_empty(len(x if sources is None else sources), weight.shape[1])
    tiling = _tiling("product", x)
    with torch.cuda.device_of(x):
        product_kernel[(len(table) * triton.cdiv(weight.shape[1], tiling.columns),)](
            *(x.contiguous(), weight, second, sources, table, out),
            *(*weight.shape[1:], *weight.stride(), *tiling.shape),
            **tiling.options,
        )
    return out


def launch_swiglu(
    tokens: Tensor, ups: list[Tensor], row_weights: Tensor, sources: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    ups = [weight.contiguous() for weight in ups]
    gate, up = ups if len(ups) > 1 else ups[0].chunk(2, dim=1)
    size, tiling = gate.shape[1], _tiling("swiglu", tokens)
    halves, inner = (tokens.new_empty(len(sources), width) for width in (2 * size, size))
    with torch.cuda.device_of(tokens):
        swiglu_kernel[(len(table) * triton.cdiv(2 * size, tiling.columns),)](
            *(tokens.contiguous(), gate, up, row_weights, sources, table, halves, inner),
            *(*gate.shape[1:], gate.stride(0), *tiling.shape),
            **tiling.options,
        )
    return halves, inner


def launch_swiglu_backward(
    gradient: Tensor,
    down: Tensor,
    halves: Tensor,
    row_weights: Tensor,
    sources: Tensor,
    table: Tensor,
) -> tuple[Tensor, Tensor]:
    (_, width, size), tiling = down.shape, _tiling("swiglu_backward", gradient)
    across = triton.cdiv(size, tiling.columns)
    for_halves, parts = torch.empty_like(halves), row_weights.new_empty(len(sources), across)
    with torch.cuda.device_of(gradient):
        swiglu_backward_kernel[(len(table) * across,)](
            *(gradient.contiguous(), down.contiguous(), halves, row_weights, sources, table),
            *(for_halves, parts, size, width, *tiling.shape),
            **tiling.options,
        )
    return for_halves, parts.sum(1)


def launch_weight_gradient(
    left: Tensor, right: Tensor, sources: Tensor, ends: Tensor, gathers_left: bool
) -> Tensor:
    left = left if left.stride(1) == 1 else left.contiguous()
    shape, tiling = (left.shape[1], right.shape[1]), _tiling("weight_gradient", left)
    out = left.new_empty(len(ends), *shape)
    count = triton.cdiv(shape[0], tiling.rows) * triton.cdiv(shape[1], tiling.columns)
    with torch.cuda.device_of(left):
        weight_gradient_kernel[(count, len(ends))](
            *(left, right.contiguous(), sources, ends, out),
            *(*shape, left.stride(0), gathers_left, *tiling.shape),
            num_warps=tiling.warps,
            num_stages=2 * tiling.stages - 1,  # half of them go to loading the sources
        )
    return out


def _tiling(kernel: str, x: Tensor) -> Tiling:
    return tiles.first_to_fit(TILINGS[kernel], x)
