"""One program a row: an online log-sum-exp, then the gradient written over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST_BLOCK = 8192


@triton.jit
def cross_entropy_kernel(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # rows x vocab passes 2^31 in large chunks
    row_ptr = logits_ptr + row * row_stride
    label = tl.load(labels_ptr + row)

    top = float("-inf")
    mass = 0.0
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.load(row_ptr + columns, mask=columns < VOCAB, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(z, 0))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top), 0)
        top = new_top
    log_sum = top + tl.log(mass)

    # A label past the vocabulary gives a NaN loss, not a read of another row.
    in_range = (label >= 0) & (label < VOCAB)
    target = tl.load(row_ptr + label, mask=in_range, other=float("nan")).to(tl.float32)
    tl.store(losses_ptr + row, tl.where(label >= 0, log_sum - target, 0.0))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target before any overwrites it
        weight = tl.where(label >= 0, tl.load(weights_ptr + row), 0.0)
        for start in range(0, VOCAB, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            z = tl.load(row_ptr + columns, mask=columns < VOCAB, other=0.0).to(tl.float32)
            gradient = (tl.exp(z - log_sum) - tl.where(columns == label, 1.0, 0.0)) * weight
            tl.store(row_ptr + columns, gradient, mask=columns < VOCAB)


def launch(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    rows, vocab = logits.shape
    if logits.stride(1) != 1:
        raise ValueError("each row of logits must be contiguous")
    losses = logits.new_empty(rows, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        cross_entropy_kernel[(rows,)](
            logits,
            labels.contiguous(),
            losses if weights is None else weights.float().contiguous(),
            losses,
            logits.stride(0),
            VOCAB=vocab,
            BLOCK=min(LARGEST_BLOCK, triton.next_power_of_2(vocab)),
            GRADIENT=weights is not None,
            num_warps=16,
        )
    return losses
