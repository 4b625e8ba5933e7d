"""Replaces each gate by its mean, since llama.cpp has no gates."""

from typing import Any

import torch

from megaplug.gateskip.gates import remove_gates
from megaplug.models.structure import find_branches


@torch.no_grad()
def fold_gates(model: Any) -> None:
    """Scales each branch's last projection by its gate's calibrated mean, and removes the gates.

    The result skips nothing, and scales every token alike. It is a different model, to be scored.
    """
    if (gates := remove_gates(model)) is None:
        return
    for branch, mean in zip(find_branches(model), gates.means.tolist(), strict=True):
        last = "o_proj" if hasattr(branch.body, "o_proj") else "down_proj"
        branch.body.get_parameter(f"{last}.weight").mul_(mean)
