"""Rounds a model's weights to the dtype that they are saved in.

A model is rounded in place before it is calibrated or scored, so that those see the saved weights.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.models.experts.routers import find_routers
from megaplug.models.modes import reshard
from megaplug.models.nf4 import CODES, SCALES, Nf4Linear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# An adapter is also saved apart, as it is. NF4's parameters only look like numbers.
_EXACT = re.compile(rf"^gateskip\.(weight|bias)|\.lora_[AB]\.|\.({CODES}|{SCALES})$")


def unrounded_names(model: CausalLM) -> set[str]:
    """The tensors that keep their dtype: gates, selection biases, and what transformers keeps."""
    biases = {id(router.bias) for router in find_routers(model)}
    strict = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    return {name for name, _ in model.named_buffers(remove_duplicate=False)} | {
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if id(weight) in biases
        or not weight.is_floating_point()
        or _EXACT.search(name)
        or any(re.search(pattern, name) for pattern in strict)
    }


@torch.no_grad()
def round_weights(model: CausalLM, dtype: torch.dtype) -> None:
    """Merges any LoRA adapters, and then rounds. The tensors keep their dtype and their sharding.

    Every rank must call it. It ends training, since merged adapters take no part in a pass.
    Those on a layer in NF4 are merged only as they are saved.
    """
    if dtype == torch.float32:
        return
    reshard(model)  # a pass may have left a gathered copy
    for module in model.modules():
        if hasattr(module, "lora_A") and not isinstance(module.base_layer, Nf4Linear):
            _merge(module)
    unrounded = unrounded_names(model)
    for name, weight in model.named_parameters():
        if name not in unrounded:
            _local(weight).copy_(_local(weight).to(dtype))


def _merge(layer: Any) -> None:
    """peft's own merge cannot add to a shard."""
    weight = layer.base_layer.weight
    for adapter in sorted(set(layer.lora_A) - set(layer.merged_adapters)):
        down, up = (_whole(factor[adapter].weight) for factor in (layer.lora_A, layer.lora_B))
        change = up.float() @ down.float() * layer.scaling[adapter]
        change = change.T if layer.fan_in_fan_out else change
        if isinstance(weight, DTensor):
            mesh, placements = weight.device_mesh, weight.placements
            change = _local(distribute_tensor(change, mesh, placements, src_data_rank=None))
        _local(weight).add_(change.to(_local(weight).device))
        layer.merged_adapters.append(adapter)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _whole(tensor: Any) -> Any:
    """An offloaded shard is on the CPU, where NCCL cannot gather it."""
    if isinstance(tensor, DTensor):
        moved: Any = tensor.to(tensor.device_mesh.device_type)
        return moved.full_tensor()
    return tensor
