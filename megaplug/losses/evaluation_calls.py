"""Whether transformers' `Trainer` will read the logits of the call that is being made.

It does for `compute_metrics` and `predict`, and drops them otherwise. It tells neither the model
nor its callbacks which, so the answer is read from the arguments of its running `prediction_step`.
"""

import sys
import traceback

import torch


def trainer_wants_logits() -> bool:
    return "transformers.trainer" in sys.modules and not torch.is_grad_enabled() and _is_asked()


@torch.compiler.disable
def _is_asked() -> bool:
    return any(
        frame.f_code.co_name == "prediction_step"
        and not frame.f_locals.get("prediction_loss_only", True)
        for frame, _ in traceback.walk_stack(None)
    )
