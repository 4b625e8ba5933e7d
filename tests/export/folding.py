"""Folds the gates of a model that a test holds in memory."""

import torch

from megaplug.attachment.model_folder import Constants
from megaplug.export.folding import folds_for
from megaplug.gateskip.gates import remove_gates


@torch.no_grad()
def fold_gates(model, constants=None):
    if not hasattr(model, "gateskip"):
        return
    gates = model.gateskip
    constants = constants or Constants(
        dict.fromkeys(gates.names, 1.0) if gates.stand_ins else gates.means_by_branch()
    )
    remove_gates(model)
    for name, fold in folds_for(model, constants).items():
        fold(model.get_parameter(name))
