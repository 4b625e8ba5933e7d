"""Whether transformers' `Trainer` will read the logits of the call that is being made.

It does for `compute_metrics` and `predict`, and drops them otherwise. It tells neither the model
nor its callbacks which, so the answer is read from the arguments of its running `prediction_step`.
"""

import sys

import torch

from megaplug.base.callers import frames_of


def trainer_wants_logits() -> bool:
    return "transformers.trainer" in sys.modules and not torch.is_grad_enabled() and _is_asked()


@torch.compiler.disable
def _is_asked() -> bool:
    steps = frames_of("prediction_step")
    return any(not step.f_locals.get("prediction_loss_only", True) for step in steps)
