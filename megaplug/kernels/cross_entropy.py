"""Cross-entropy of one chunk of logits, leaving the gradient in the logits' own memory."""

import torch
from torch import Tensor

from megaplug.kernels.support import has_kernels


def cross_entropy_(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Each row's loss: (rows, vocab), (rows,) -> (rows,), in at least fp32.

    A negative label gives zero loss and gradient. With `weights` (rows,), `logits` is overwritten
    by the gradient of the weighted sum of the losses; without, it is left alone.
    """
    if has_kernels(logits):
        from megaplug.kernels import cross_entropy_triton

        return cross_entropy_triton.launch(logits, labels, weights)
    return reference(logits, labels, weights)


def reference(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    counted = labels >= 0
    targets = labels.clamp(min=0)[:, None]
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    losses = torch.where(counted, -log_probs.gather(1, targets)[:, 0], 0.0)
    if weights is not None:
        gradient = log_probs.exp_()
        gradient.scatter_add_(1, targets, gradient.new_full(targets.shape, -1.0))
        logits.copy_(gradient.mul_((weights * counted)[:, None]))
    return losses
