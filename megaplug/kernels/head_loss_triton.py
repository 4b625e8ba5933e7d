"""The head's matmul with the softmax inside it, so that no pass over the logits follows.

The gradient of the logits is exp(z - shift) / sum, less 1 at the target. bf16 has fp32's range, so
the shift need not be the row's maximum, and the target's own logit serves: the matmul can store
exp(z - shift) at once. Dividing by the sum scales whole rows, which the two matmuls of the backward
pass take on their narrow side. Only the target's entry is mended afterwards.

A row whose best logit is far above its target's would overflow. Its block is computed again with
the maximum as the shift, by a launch that otherwise leaves at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.head_loss import ChunkLoss, LogitRule
from megaplug.kernels.tiles import LOG2_E, Tiling, add_product, aligned_empty, descriptor_of, limits

_HIGHEST_EXPONENT = tl.constexpr(40.0)
_GROUP = 32


@triton.jit
def _capped(z: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The capped logits and their slope."""
    tanh = 2 * tl.sigmoid(z * (2 / softcap)) - 1
    return softcap * tanh, 1 - tanh * tanh


@triton.jit
def target_kernel(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    target_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row: its target's logit, which is also its first shift."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    label = tl.minimum(tl.maximum(tl.load(labels_ptr + row), 0), vocab - 1)
    hidden = tl.load(hidden_ptr + row * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    weight = tl.load(weight_ptr + label * WIDTH + columns, mask=columns < WIDTH, other=0.0)
    z, slope = tl.sum(hidden.to(tl.float32) * weight.to(tl.float32), 0), 1.0
    if bias_ptr is not None:
        z += tl.load(bias_ptr + label).to(tl.float32)
    z *= scale
    if softcap is not None:
        z, slope = _capped(z, softcap)
    tl.store(target_ptr + row, z)
    tl.store(slope_ptr + row, slope)
    tl.store(shift_ptr + row, z)


@triton.jit
def _exponentiate(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    higher_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    first_row: tl.tensor,
    tile: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Stores one tile's exponentials and their sums, the targets left out."""
    TILE: tl.constexpr = weight.block_shape[0]
    ROWS: tl.constexpr = hidden.block_shape[0]
    rows, columns = first_row + tl.arange(0, ROWS), tile * TILE + tl.arange(0, TILE)
    real = rows < count
    # From zeros: any other start would hold a second tile's worth of registers in the loop.
    z = add_product(
        tl.zeros((ROWS, TILE), tl.float32), hidden, weight, first_row, tile * TILE, WIDTH
    )
    if bias_ptr is not None:
        z += tl.load(bias_ptr + columns, mask=columns < vocab, other=0.0).to(tl.float32)[None, :]
    if softcap is not None:
        z, slope = _capped(z * scale, softcap)
        scale = 1.0
    z += tl.where(columns < vocab, 0.0, float("-inf"))[None, :]

    # The scale is applied last, where it costs no instruction of its own.
    shift = tl.load(shift_ptr + rows, mask=real, other=0.0)
    if higher_ptr is not None:
        top = tl.max(z, 1) * scale
        too_high = real & (top > shift + _HIGHEST_EXPONENT)
        tl.atomic_max(higher_ptr + rows, top, mask=too_high, sem="relaxed")
    targets = tl.load(labels_ptr + rows, mask=real, other=0).to(tl.int32) - tile * TILE
    e = tl.exp2(z * (scale * LOG2_E) - (shift * LOG2_E)[:, None])
    e = tl.where(tl.arange(0, TILE)[None, :] == targets[:, None], 0.0, e)
    tl.store(mass_ptr + rows.to(tl.int64) * tl.cdiv(vocab, TILE) + tile, tl.sum(e, 1), mask=real)
    if out is not None:
        if softcap is not None:
            e *= slope
        out.store([first_row, tile * TILE], e.to(out.dtype))


@triton.jit(do_not_specialize=["count"])
def sweep_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    target_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """One program a multiprocessor, which loads its next tile while it finishes the last.

    A group of row blocks stays in cache while the whole weight passes it.
    """
    ROWS: tl.constexpr = hidden.block_shape[0]
    blocks, tiles = tl.cdiv(count, ROWS), tl.cdiv(vocab, weight.block_shape[0])
    for job in tl.range(tl.program_id(0), blocks * tiles, tl.num_programs(0), flatten=True):
        first_block, place = job // (tiles * GROUP) * GROUP, job % (tiles * GROUP)
        size = tl.minimum(GROUP, blocks - first_block)
        _exponentiate(
            hidden, weight, out, bias_ptr, labels_ptr, target_ptr, shift_ptr, mass_ptr,
            (first_block + place % size) * ROWS, place // size, count, vocab, scale, softcap, WIDTH,
        )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def second_sweep_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    target_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """The row blocks in which a shift was raised. Few programs, so that leaving is cheap."""
    ROWS: tl.constexpr = hidden.block_shape[0]
    first_row, tiles = 0, tl.cdiv(vocab, weight.block_shape[0])
    while first_row < count:
        rows = first_row + tl.arange(0, ROWS)
        shifts = tl.load(shift_ptr + rows, mask=rows < count, other=0.0)
        raised = shifts > tl.load(target_ptr + rows, mask=rows < count, other=0.0)
        tile = tl.where(tl.max(raised.to(tl.int32), 0) > 0, tl.program_id(0), tiles)
        while tile < tiles:
            _exponentiate(
                hidden, weight, out, bias_ptr, labels_ptr, shift_ptr, None, mass_ptr,
                first_row, tile, count, vocab, scale, softcap, WIDTH,
            )  # fmt: skip
            tile += tl.num_programs(0)
        first_row += ROWS


@triton.jit
def finish_kernel(
    out_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    target_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    total_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    out_stride: tl.tensor,
    vocab: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    z_loss: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """One program a row: its losses, its scale, and its target's entry."""
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)
    label, shift = tl.load(labels_ptr + row), tl.load(shift_ptr + row)
    gap = tl.load(target_ptr + row) - shift
    others = tl.sum(tl.load(mass_ptr + row * tiles + numbers, mask=numbers < tiles, other=0.0), 0)
    mass = others + tl.exp(gap)
    loss = tl.where(label < vocab, tl.log(mass) - gap, float("nan"))
    log_sum = shift + tl.log(mass)
    tl.store(loss_ptr + row, tl.where(label >= 0, loss, 0.0))
    tl.store(total_ptr + row, tl.where(label >= 0, loss + z_loss * log_sum * log_sum, 0.0))

    # With the z-loss, the gradient is (1 + extra) x softmax, less 1 at the target.
    extra = 2 * z_loss * log_sum
    factor = tl.where(tl.abs(1 + extra) < 1e-6, 1e-6, 1 + extra)
    tl.store(row_scale_ptr + row, tl.where(label >= 0, scale * factor / mass, 0.0))
    if out_ptr is not None:
        entry = (extra * tl.exp(gap) - others) / factor * tl.load(slope_ptr + row)
        tl.store(out_ptr + row * out_stride + label, entry, mask=(label >= 0) & (label < vocab))


def launch(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    rule: LogitRule,
    z_loss: float,
    gradient: bool,
) -> ChunkLoss:
    """Takes and returns what `head_loss.reference` does. fp16 has too little range for it."""
    hidden, weight, labels = hidden.contiguous(), weight.contiguous(), labels.contiguous()
    bias = None if bias is None else bias.contiguous()
    (count, width), vocab, tiling = hidden.shape, len(weight), Tiling.of(hidden, gradient)
    tiles = triton.cdiv(vocab, tiling.columns)
    targets, slopes, shifts, losses, totals, row_scales = (
        hidden.new_empty(count, dtype=torch.float32) for _ in range(6)
    )
    masses = hidden.new_empty((count, tiles), dtype=torch.float32)
    out = aligned_empty(hidden, count, vocab, hidden.dtype) if gradient else None
    scalars = (vocab, float(rule.scale), rule.softcap and float(rule.softcap))
    sweep = (
        *tiling.operands(hidden, weight),
        None if out is None else descriptor_of(out, tiling.rows, tiling.columns),
        *(bias, labels, targets, shifts, masses, count, *scalars, width),
    )

    with torch.cuda.device_of(hidden):
        target_kernel[(count,)](
            *(hidden, weight, bias, labels, targets, slopes, shifts, *scalars),
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
        )
        programs = (limits(hidden.device)[0],)
        sweep_kernel[programs](*sweep, _GROUP, **tiling.options)
        second_sweep_kernel[programs](*sweep, **tiling.options | {"num_stages": 2})
        finish_kernel[(count,)](
            *(out, labels, targets, slopes, shifts, masses, losses, totals, row_scales),
            *(0 if out is None else out.stride(0), vocab, tiles, float(rule.scale), float(z_loss)),
            TILES=triton.next_power_of_2(tiles),
        )
    return ChunkLoss(losses, totals, out, row_scales)
