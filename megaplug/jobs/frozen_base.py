"""How the frozen weights under LoRA are held: `lora.base`."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from megaplug.base.causal_lm import CausalLM
from megaplug.errors import ConfigError, MegaplugError, import_extra
from megaplug.jobs.context import JobContext
from megaplug.kernels.nf4 import BLOCK
from megaplug.models import nf4
from megaplug.models.experts.routers import modules_beside_routers
from megaplug.models.io.meta_model import MetaModel
from megaplug.models.rounding import DTYPES, unrounded_names
from megaplug.models.structure import find_blocks

log = logging.getLogger(__name__)

Materialize = Callable[[nn.Module], None]


def held_dtype(context: JobContext) -> torch.dtype:
    """That of the frozen weights which are not in NF4."""
    lora = context.job.lora
    keeps_fp32 = lora.base == "auto" and context.job.train.save_dtype == "fp32"
    return (
        context.dtype if lora.enabled and lora.base != "fp32" and not keeps_fp32 else torch.float32
    )


def check_base(context: JobContext, model: CausalLM) -> None:
    """`model` has its adapters, and may be on the meta device."""
    base = context.job.lora.base
    if base == "bf16" and context.dtype != torch.bfloat16:
        raise ConfigError(
            "lora.base cannot be 'bf16' in a run that computes in fp32, where it would save "
            "nothing. Allowed: auto, fp32 or nf4, or train.precision=bf16."
        )
    if base != "nf4":
        return
    import_extra("bitsandbytes", "nf4", "lora.base=nf4")
    if context.job.train.precision == "fp8":
        raise ConfigError("lora.base cannot be 'nf4' with train.precision=fp8.")
    quantized = sum(layer.weight.numel() for layer in _layers_to_quantize(model))
    blocks = find_blocks(model)[1].parameters()
    if 2 * quantized < sum(weight.numel() for weight in blocks if not weight.requires_grad):
        raise ConfigError(
            "lora.base cannot be 'nf4': most of this model's weights are not in linear layers "
            f"whose inputs are a multiple of {BLOCK}. Experts and GPT-2's layers are of other "
            "kinds. Allowed: auto, fp32 or bf16."
        )


def holding(
    context: JobContext,
    source: MetaModel,
    names: dict[nn.Module, str],
    materialize: Materialize,
    device: torch.device,
) -> Materialize:
    """Also narrows each unit's frozen weights. `names` are the layers' own, without adapters."""
    model, dtype = source.model, held_dtype(context)
    layers = _layers_to_quantize(model) if context.job.lora.base == "nf4" else set()
    originals = _Originals(source, DTYPES.get(context.job.train.save_dtype, context.dtype))

    def hold(unit: nn.Module) -> None:
        materialize(unit)
        own: list[Any] = [module for module in unit.modules() if module in layers]
        for layer in own:
            read = originals.reader(f"{names[layer]}.weight", layer.weight.detach())
            nf4.quantize(layer, read, device, dtype)
            layers.remove(layer)
        for module in unit.modules():
            if getattr(module, "base_layer", None) in own:
                nf4.fuse_adapter(module)

    return narrowing(model, hold, dtype)


def narrowing(model: CausalLM, materialize: Materialize, dtype: torch.dtype) -> Materialize:
    """Also casts each unit's frozen weights to `dtype`."""
    prefixes = {module: name for name, module in model.named_modules()}

    def narrow(unit: nn.Module) -> None:
        materialize(unit)
        exact = unrounded_names(model)
        for name, weight in unit.named_parameters(prefixes[unit]):
            if not (weight.requires_grad or name in exact or isinstance(weight, DTensor)):
                weight.data = weight.data.to(dtype)

    return narrow


class _Originals:
    """Reads weights from the model's files again, which may have changed during the run."""

    def __init__(self, source: MetaModel, dtype: torch.dtype) -> None:
        self._source, self._dtype, self._has_warned = source, dtype, False

    def reader(self, name: str, weight: Tensor) -> Callable[[], Tensor | None]:
        # A model that was loaded whole has nothing to read it from again.
        held = weight.to("meta") if self._source.read else weight
        return functools.partial(self._read, name, held, _sample_of(weight))

    def _read(self, name: str, held: Tensor, sample: Tensor) -> Tensor | None:
        with suppress(OSError, SafetensorError, MegaplugError):
            weight = self._source.value_of(name, held, torch.promote_types(held.dtype, self._dtype))
            if torch.equal(_sample_of(weight), sample):
                return weight.to(self._dtype)
        if not self._has_warned:
            log.warning(
                "The files of the model that this run began with have changed, so the adapters "
                "are merged into its weights as NF4 has rounded them."
            )
        self._has_warned = True
        return None


def _sample_of(weight: Tensor) -> Tensor:
    return weight.flatten()[:: max(1, weight.numel() // 1021)].to(torch.bfloat16, copy=True)


def _layers_to_quantize(model: CausalLM) -> set[Any]:
    return set(filter(nf4.can_quantize, modules_beside_routers(model)))
