"""Runs a model without holding it: each module reads its weights when it is called."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megaplug.base.causal_lm import CausalLM
from megaplug.models.placing import free_bytes

RESIDENT_CPU_BYTES = 2**28


class Weights(Protocol):
    def as_parameter(self, parameter: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """A new fp32 tensor, for the model's parameter of this name."""


def stream_weights(meta_model: CausalLM, reader: Weights, device: torch.device) -> None:
    """Makes a model on the meta device runnable on `device`, in fp32, for inference."""
    for module in meta_model.modules():
        buffers = dict(module.named_buffers(recurse=False))  # such as RoPE's frequencies
        for name, buffer in buffers.items():
            setattr(module, name, torch.empty_like(buffer, device=device))
        if buffers:
            meta_model._init_weights(module)
    names = {parameter: name for name, parameter in meta_model.named_parameters()}
    loader = _Loader(reader, names, device)
    for module in meta_model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            module.register_forward_pre_hook(loader.load)
    capped = getattr(meta_model.config, "attn_logit_softcapping", None)  # sdpa would leave it out
    meta_model.set_attn_implementation("eager" if capped else "sdpa")
    meta_model.eval()


class _Loader:
    """Keeps loaded weights while there is room. Any others are evicted only when the next module
    loads, so the head's outlast the pass, as the chunked loss needs."""

    def __init__(
        self, reader: Weights, names: Mapping[nn.Parameter, str], device: torch.device
    ) -> None:
        self._reader, self._names, self._device = reader, names, device
        on_gpu = device.type == "cuda"
        self._free_bytes = free_bytes(device) // 2 if on_gpu else RESIDENT_CPU_BYTES
        self._evictable: list[tuple[nn.Module, str, nn.Parameter]] = []

    def load(self, module: nn.Module, _: Any) -> None:
        while self._evictable:
            setattr(*self._evictable.pop())
        for name, empty in list(module.named_parameters(recurse=False)):
            if not empty.is_meta:
                continue
            weight = self._reader.as_parameter(self._names[empty], empty.shape, self._device)
            setattr(module, name, nn.Parameter(weight, requires_grad=False))
            if weight.nbytes <= self._free_bytes:
                self._free_bytes -= weight.nbytes
            else:
                self._evictable.append((module, name, empty))
