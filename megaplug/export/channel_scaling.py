"""Gives a matrix's largest inputs finer steps on the grid. The model computes the same as before.

The weights of a block share one step. So the columns that meet large inputs are multiplied up, and
whatever makes those inputs is divided by as much, as in AWQ. That is a norm, or an MLP's `up_proj`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.export.folding import Fold, offset_of
from megaplug.models.structure import find_branches
from megaplug.quantization.importance import Importance

EXPONENT = 0.125  # on an input's mean square. More would coarsen the other columns too much.
LARGEST_FACTOR = 8.0

# The branches in which it is known what reads the norm: those layers, and the one that ends it.
_READERS = {
    ("q_proj", "k_proj", "v_proj"): "o_proj",
    ("qkv_proj",): "o_proj",
    ("gate_proj", "up_proj"): "down_proj",
    ("gate_up_proj",): "down_proj",
}


@torch.no_grad()
def scale_channels(model: CausalLM, importance: Importance) -> None:
    """Changes the weights in place, sharded or not. It serves the matrices in `importance`."""
    names = {module: name for name, module in model.named_modules()}
    for source, readers in _pairs(model):
        matrices = [f"{names[reader]}.weight" for reader in readers]
        if not all(name in importance for name in matrices):
            continue
        factors = _factors_for(importance[matrices[0]])
        for reader in readers:
            _multiply(reader.weight, factors)
        for kind, weight in source.named_parameters(recurse=False):
            by_row = (1 / factors).view(-1, *[1] * (weight.ndim - 1))
            _multiply(weight, by_row, offset_of(source, kind))


def _pairs(model: CausalLM) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Modules whose output goes to some linear layers, channel by channel, and nowhere else."""
    for branch in find_branches(model):
        body = dict(branch.body.named_children())
        matrices = {name for name, weight in branch.body.state_dict().items() if weight.ndim > 1}
        for readers, last in _READERS.items():
            if matrices == {f"{name}.weight" for name in (*readers, last)}:
                yield branch.norm, [body[name] for name in readers]
                if "up_proj" in readers:
                    yield body["up_proj"], [body[last]]


def _factors_for(mean_squares: Tensor) -> Tensor:
    """A typical channel's is 1. The least used are not trusted to stay so small."""
    relative = (mean_squares / mean_squares.median()).nan_to_num(1)
    return ((relative + 0.1) / 1.1).pow(EXPONENT).clamp(max=LARGEST_FACTOR)


def _multiply(weight: Tensor, factors: Tensor, offset: float = 0) -> None:
    if isinstance(weight, DTensor):
        whole = factors.to(weight.device_mesh.device_type).expand(weight.shape)
        layout = weight.device_mesh, weight.placements
        factors = distribute_tensor(whole, *layout, src_data_rank=None).to_local()
        weight = weight.to_local()
    Fold(factors.to(weight.device), offset)(weight)
