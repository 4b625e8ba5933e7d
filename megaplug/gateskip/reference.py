"""Tells a pass of the reference model from one of the model that is being trained.

Preference training compares the two. To save memory it often gets the reference from the same
module, by turning its adapters off. Gates that learn are then turned off too.
"""

import sys
import traceback

import torch
from torch import nn

_TRL_ADAPTER = "ref"  # its copy of an adapter that was trained before


def is_reference_pass(model: nn.Module) -> bool:
    if getattr(model, "peft_config", None):
        for layer in model.modules():
            if hasattr(layer, "base_layer"):
                return bool(layer.disable_adapters or layer.active_adapters == [_TRL_ADAPTER])
    return "trl" in sys.modules and not torch.is_grad_enabled() and _trl_precomputes()


@torch.compiler.disable
def _trl_precomputes() -> bool:
    """Without adapters, TRL may run the model itself before training, and tells it nothing."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "compute_ref_log_probs" for frame in frames)
