"""The head and its cross-entropy, a chunk of tokens at a time, so that logits never exist whole.

Each chunk's gradients are computed while its logits are at hand, during the forward pass. Backward
only scales them, which is why the result is one number and not a loss for each token. Rows with a
target are sorted to the front, and the rest are never multiplied.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megaplug.base.async_copy import AsyncCopy, to_device
from megaplug.kernels.distillation import TeacherOutput, distillation_loss
from megaplug.kernels.head_loss import LogitRule, head_loss
from megaplug.kernels.rescale import FP8_SIZE_STEP, rescaled
from megaplug.losses.products import Fp8Products, Products, head_logits, product

# Every chunk reads and writes the head's whole gradient, so larger ones are faster.
CHUNK_SIZES = (1024, 2048, 4096, 8192)
CHUNK_MEMORY_SHARE = 1 / 72


@dataclass(frozen=True)
class LossOptions:
    rule: LogitRule = field(default_factory=LogitRule)
    z_loss: float = 0.0
    fp8: bool = False  # for the gradients' matmuls, where the head's sizes allow it


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    chunk_size: int | None = None,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Mean cross-entropy of `hidden @ weight.T`: (n, hidden), (vocab, hidden), (n,) -> ().

    Labels are not shifted, and negative ones are left out. With no target at all the loss and its
    gradients are zero, where PyTorch's mean gives NaN.

    Args:
        labels: may stay on the CPU. Otherwise the host waits once, to count the targets.
        chunk_size: the tokens whose logits are held at once. If None, it suits the GPU's memory.
        bias: (vocab,), added to the logits.
        token_weights: (n,) factors on the tokens' losses. The divisor stays the number of targets.
        logit_scale: multiplies the logits, after the bias.
        softcap: then makes them softcap x tanh(logits / softcap).
        z_loss: times each target's squared log-sum-exp, joins its loss.
    """
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and at least 0, not {z_loss}")
    options = LossOptions(LogitRule(logit_scale, softcap), z_loss)
    count = async_count(labels)
    labels = to_device(labels, hidden.device)
    counted = labels >= 0
    weights = counted.float() if token_weights is None else to_device(token_weights, hidden.device)
    total, *_ = weighted_cross_entropy(
        hidden, weight, labels, weights, chunk_size, bias=bias, options=options, count=count
    )
    return total / counted.sum().clamp(min=1)


def async_count(labels: Tensor) -> AsyncCopy | None:
    """None where the host cannot learn the count: in a CUDA graph or a compiled function."""
    if torch.compiler.is_compiling() or (
        labels.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return None
    return AsyncCopy((labels >= 0).sum())


def weighted_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    token_weights: Tensor,
    chunk_size: int | None,
    *,
    bias: Tensor | None = None,
    options: LossOptions | None = None,
    count: AsyncCopy | int | None = None,
    teacher: TeacherOutput | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of the tokens' losses, and without gradient their (n,) cross-entropies and
    their (n,) KL divergences from the `teacher`.

    `count` is the number of targets, and without it every row is computed. Keep the weights near 1
    and scale the sum afterwards: they multiply half-precision numbers.
    """
    _check(hidden, weight, bias, labels, token_weights, chunk_size)
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        weight = weight.to(torch.get_autocast_dtype(device_type))
    chunk_size = chunk_size or chunk_size_for(weight, distilled=teacher is not None)
    head = [None if part is None else part.to(weight.dtype) for part in (hidden, weight, bias)]
    if not torch.is_grad_enabled():
        head = [None if part is None else part.detach() for part in head]
    with torch.autocast(device_type, enabled=False):
        total, losses, divergences = _ChunkedCrossEntropy.apply(
            *head,
            token_weights,
            labels.long(),
            count,
            chunk_size,
            options or LossOptions(),
            teacher,
        )
    return total, losses, divergences


def chunk_size_for(weight: Tensor, distilled: bool) -> int:
    """Goes by the memory that the process may use and not by what is free, so that a run can be
    repeated."""
    if not weight.is_cuda:
        return CHUNK_SIZES[0]
    room = CHUNK_MEMORY_SHARE * torch.cuda.get_device_properties(weight.device).total_memory
    room *= torch.cuda.get_per_process_memory_fraction(weight.device)
    token_bytes = len(weight) * (weight.element_size() + 8 * distilled)  # two fp32 logits more
    return max(size for size in CHUNK_SIZES if size == CHUNK_SIZES[0] or size * token_bytes <= room)


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token_weights: Tensor,
        labels: Tensor,
        count: AsyncCopy | int | None,
        chunk_size: int,
        options: LossOptions,
        teacher: TeacherOutput | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        for_hidden, for_weight, for_bias, for_token_weights = ctx.needs_input_grad[:4]
        fp8 = options.fp8 and not any(size % FP8_SIZE_STEP for size in weight.shape)
        products = (Fp8Products if fp8 else Products)(weight, for_hidden, for_weight)
        wide, gradient = products.wide, for_hidden or for_weight or for_bias
        losses, totals, divergences = hidden.new_zeros((3, len(hidden)), dtype=wide)
        hidden_grad = hidden.new_zeros(hidden.shape) if for_hidden else None
        bias_grad = weight.new_zeros(len(weight), dtype=wide) if for_bias else None
        token_weights = torch.where(labels >= 0, token_weights, 0).to(wide)

        targets_first = (labels < 0).argsort(stable=True)
        count = int(count.read()) if isinstance(count, AsyncCopy) else count  # as late as can be
        for rows in targets_first[:count].split(chunk_size) if len(labels) and count != 0 else ():
            states, targets, weights = hidden[rows], labels[rows], token_weights[rows]
            if fp8:
                states, targets, weights = _padded(states, targets, weights)
            rules = options.rule, options.z_loss
            if teacher is None:
                chunk = head_loss(states, weight, bias, targets, *rules, gradient)
            else:
                padded_rows = torch.nn.functional.pad(rows, (0, len(states) - len(rows)))
                chunk, gaps = distillation_loss(
                    head_logits(states, weight, bias),
                    teacher.logits(padded_rows, weight.dtype),
                    *(targets, teacher.weight, *rules, weight.dtype),
                )
                divergences[rows] = gaps[: len(rows)]
            losses[rows], totals[rows] = chunk.cross_entropy[: len(rows)], chunk.total[: len(rows)]
            if chunk.directions is not None:
                part = products.add(states, chunk.directions, chunk.row_scales, weights)
                if hidden_grad is not None and part is not None:
                    hidden_grad[rows] = part[: len(rows)]
                del part
                if bias_grad is not None:
                    scales = (chunk.row_scales * weights).to(hidden.dtype)
                    bias_grad += product(scales[None], chunk.directions, wide)[0]
            del chunk  # or two chunks' logits would be held at once

        weight_grad = products.weight_grad
        if for_weight and weight_grad is None:
            weight_grad = torch.zeros_like(weight)
        ctx.save_for_backward(
            hidden_grad, weight_grad, bias_grad, totals if for_token_weights else None
        )
        ctx.dtypes = (*[weight.dtype] * 3, wide)
        ctx.mark_non_differentiable(losses, divergences)
        return (totals * token_weights).sum(), losses, divergences

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None
            if grad is None
            else rescaled(torch.atleast_2d(grad), scale, dtype).view(grad.shape)
            for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None, None


def _padded(states: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A chunk with as many more rows, without targets, as an FP8 matmul needs."""
    pad, extra = torch.nn.functional.pad, -len(states) % FP8_SIZE_STEP
    return (
        pad(states, (0, 0, 0, extra)),
        pad(targets, (0, extra), value=-1),
        pad(weights, (0, extra)),
    )


def _check(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor,
    chunk_size: int | None,
) -> None:
    if hidden.ndim != 2 or hidden.shape[1:] != weight.shape[1:] or labels.shape != hidden.shape[:1]:
        raise ValueError(
            "hidden, weight and labels must be (n, hidden), (vocab, hidden) and (n,), "
            f"not {tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(labels.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be ({len(weight)},), not {tuple(bias.shape)}")
    if token_weights.shape != labels.shape:
        raise ValueError(
            f"token_weights must be ({len(labels)},), not {tuple(token_weights.shape)}"
        )
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
