"""Replaces each gate by its mean, for runtimes that have no gates."""

import re
from typing import Any

import torch

from megaplug.errors import ExportError
from megaplug.gateskip.gates import gates_of, remove_gates
from megaplug.models.structure import find_branches

# The weight and bias of whatever writes a branch's output, every expert's included.
_LAST_PROJECTION = re.compile(
    r"(^|\.)(o_proj|out_proj|c_proj|dense|dense_4h_to_h|down_proj|w2)(\.weight|\.bias|_bias)?$"
)


@torch.no_grad()
def fold_gates(model: Any) -> None:
    """Scales each branch's last projection by its gate's mean, and removes the gates.

    The result skips nothing, and scales every token alike. It is a different model, to be scored.
    """
    if (gates := gates_of(model)) is None:
        return
    for branch, mean in zip(find_branches(model), gates.means.tolist(), strict=True):
        last = [p for name, p in branch.body.named_parameters() if _LAST_PROJECTION.search(name)]
        if not last:
            raise ExportError(f"Found no output projection in {type(branch.body).__name__}.")
        for parameter in last:
            parameter.mul_(mean)
    remove_gates(model)
