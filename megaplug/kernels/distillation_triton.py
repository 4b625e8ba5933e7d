"""One program a row: both online softmaxes and the KL divergence, and then the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaplug.kernels.head_loss import ChunkLoss

LARGEST_BLOCK = 4096


@triton.jit
def distillation_kernel(
    student_ptr: tl.tensor,
    teacher_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    divergences_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    share: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own_ptr, taught_ptr = student_ptr + row * VOCAB, teacher_ptr + row * VOCAB
    own_top, taught_top = float("-inf"), float("-inf")
    own_mass, taught_mass, gaps = 0.0, 0.0, 0.0
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        own = tl.load(own_ptr + columns, columns < VOCAB, -1e30)
        taught = tl.load(taught_ptr + columns, columns < VOCAB, -1e30)
        top = tl.maximum(own_top, tl.max(own, 0))
        own_top, own_mass = top, own_mass * tl.exp(own_top - top) + tl.sum(tl.exp(own - top), 0)
        top = tl.maximum(taught_top, tl.max(taught, 0))
        shrink, weights = tl.exp(taught_top - top), tl.exp(taught - top)
        gaps = gaps * shrink + tl.sum(weights * (taught - own), 0)
        taught_top, taught_mass = top, taught_mass * shrink + tl.sum(weights, 0)
    own_sum, taught_sum = own_top + tl.log(own_mass), taught_top + tl.log(taught_mass)

    label = tl.load(labels_ptr + row)
    target = tl.load(own_ptr + label, (label >= 0) & (label < VOCAB), float("nan"))
    tl.store(losses_ptr + row, tl.where(label >= 0, own_sum - target, 0.0))
    divergence = gaps / taught_mass + own_sum - taught_sum
    tl.store(divergences_ptr + row, tl.where(label >= 0, divergence, 0.0))
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        own = tl.exp(tl.load(own_ptr + columns, columns < VOCAB, 0.0) - own_sum)
        taught = tl.exp(tl.load(taught_ptr + columns, columns < VOCAB, 0.0) - taught_sum)
        gradient = own - share * taught - tl.where(columns == label, 1 - share, 0.0)
        gradient = tl.where(label >= 0, gradient, 0.0)
        tl.store(directions_ptr + row * VOCAB + columns, gradient, columns < VOCAB)


def launch(
    student: Tensor, teacher: Tensor, labels: Tensor, share: float, dtype: torch.dtype
) -> tuple[ChunkLoss, Tensor]:
    """The logits are fp32."""
    rows, vocab = student.shape
    losses, divergences = student.new_empty(2, rows)
    directions = student.new_empty(rows, vocab, dtype=dtype)
    with torch.cuda.device_of(student):
        distillation_kernel[(rows,)](
            *(student.contiguous(), teacher.contiguous(), labels.contiguous()),
            *(losses, divergences, directions, float(share)),
            *(vocab, min(LARGEST_BLOCK, triton.next_power_of_2(vocab))),
            num_warps=8,
        )
    totals = losses.lerp(divergences, share)
    return ChunkLoss(losses, totals, directions, torch.ones_like(losses)), divergences
