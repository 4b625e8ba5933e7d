"""The head and its cross-entropy, a chunk of tokens at a time, so that logits never exist whole.

Each chunk's gradients are computed while its logits are at hand, during the forward pass. Backward
only scales them, which is why the result is one number and not a loss for each token.
"""

from typing import Any

import torch
from torch import Tensor

from megaplug.kernels.cross_entropy import cross_entropy_


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, chunk_size: int = 1024
) -> Tensor:
    """Mean cross-entropy of `hidden @ weight.T`: (n, hidden), (vocab, hidden), (n,) -> ().

    Labels are not shifted, and negative ones are left out. With no target at all the loss and its
    gradients are zero, where PyTorch's mean gives NaN.
    """
    counted = labels >= 0
    total, _ = weighted_cross_entropy(hidden, weight, labels, counted.float(), chunk_size)
    return total / counted.sum().clamp(min=1)


def weighted_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, token_weights: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the tokens' losses, and the (n,) losses themselves without gradient.

    Keep the weights near 1 and scale the sum afterwards: they multiply half-precision gradients.
    """
    if hidden.ndim != 2 or hidden.shape[1:] != weight.shape[1:] or labels.shape != hidden.shape[:1]:
        raise ValueError(
            "hidden, weight and labels must be (n, hidden), (vocab, hidden) and (n,), "
            f"not {tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(labels.shape)}"
        )
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    device_type = hidden.device.type
    if torch.is_autocast_enabled(device_type):
        weight = weight.to(torch.get_autocast_dtype(device_type))
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    with torch.autocast(device_type, enabled=False):
        total, losses = _ChunkedCrossEntropy.apply(
            hidden.to(weight.dtype), weight, labels.long(), token_weights, chunk_size
        )
    return total, losses


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        chunk_size: int,
    ) -> tuple[Tensor, Tensor]:
        for_hidden, for_weight = ctx.needs_input_grad[:2]
        wide = torch.promote_types(weight.dtype, torch.float32)
        losses = hidden.new_empty(len(hidden), dtype=wide)
        hidden_grad = hidden.new_empty(hidden.shape) if for_hidden else None
        weight_grad = weight.new_zeros(weight.shape, dtype=wide) if for_weight else None

        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = hidden[chunk] @ weight.T
            weights = token_weights[chunk] if for_hidden or for_weight else None
            losses[chunk] = cross_entropy_(logits, labels[chunk], weights)
            if hidden_grad is not None:
                torch.mm(logits, weight, out=hidden_grad[chunk])
            if weight_grad is not None:
                _add_product_(weight_grad, logits.T, hidden[chunk])

        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.dtype = weight.dtype
        ctx.mark_non_differentiable(losses)
        return (losses * token_weights).sum(), losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = (
            None if grad is None else (grad.to(scale.dtype) * scale).to(ctx.dtype)
            for grad in ctx.saved_tensors
        )
        return hidden_grad, weight_grad, None, None, None


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, never rounded to half precision, so error does not grow by chunk."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
