"""Builds a model on the meta device, and materializes its parameters one module at a time.

A large model does not fit in one rank's memory before it is sharded. So it is built without values,
and each FSDP unit reads its own from the checkpoint, or draws them, just before it is sharded.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.base.causal_lm import CausalLM
from megaplug.config import ModelArguments
from megaplug.errors import ModelError
from megaplug.models.experts.routers import ADDED_BIAS, add_selection_biases, find_routers
from megaplug.models.io import loading
from megaplug.models.io.checkpoint import open_checkpoint
from megaplug.models.io.matching import ignorable_among, require_model
from megaplug.models.io.names import renaming_of
from megaplug.models.io.weight_files import WeightFiles, canonical_names
from megaplug.models.io.weights import refuse_stray_gates, restore_companions
from megaplug.models.k2_horizon import K2HorizonConfig
from megaplug.models.rounding import unrounded_names
from megaplug.models.structure import unique_state

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MetaModel:
    model: CausalLM
    read: Callable[[str, torch.Size, torch.dtype], Tensor | None] | None  # None for new weights

    def materializer(
        self, model: CausalLM, dtype: torch.dtype = torch.float32, frozen: torch.dtype | None = None
    ) -> Callable[[nn.Module], None]:
        """A function that materializes one unit of `model`, this one or a copy. Ties are kept.

        With `frozen`, the weights that are frozen by then get that dtype, if rounding suits them.
        """
        names = {weight: name for name, weight in model.named_parameters() if weight.is_meta}
        biases = {router.bias for router in find_routers(model)}
        exact = unrounded_names(model)

        def dtype_of(weight: Any) -> torch.dtype:
            if weight in biases:
                return torch.float32
            is_narrowed = not (weight.requires_grad or names[weight] in exact)
            return frozen if frozen and is_narrowed else dtype

        return functools.partial(self._materialize, model, names, biases, dtype_of)

    def value_of(self, name: str, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A saved weight, whole. The model stays as it is."""
        value = self.read(name, weight.shape, dtype) if self.read else None
        return weight if value is None else value

    def _materialize(
        self,
        model: CausalLM,
        names: Mapping[Any, str],
        biases: Any,
        dtype_of: Callable[[Any], torch.dtype],
        unit: nn.Module,
    ) -> None:
        made: dict[Tensor, nn.Parameter] = {}
        owners = [m for m in unit.modules() if any(w.is_meta for w in m.parameters())]
        for module in owners:
            for key, weight in module._parameters.items():
                if weight is None or not weight.is_meta:
                    continue
                if weight not in made:
                    dtype = dtype_of(weight)
                    value = self.read(names[weight], weight.shape, dtype) if self.read else None
                    if value is None:  # a router's added bias starts from zero
                        value = torch.full(weight.shape, 0.0 if weight in biases else math.nan)
                    made[weight] = nn.Parameter(value.to(dtype), weight.requires_grad)
                module._parameters[key] = made[weight]
        if self.read is None:
            with torch.no_grad():
                for module in reversed(owners):  # a parent may scale what its children drew
                    model._init_weights(module)
        if unset := [names[old] for old, new in made.items() if new.flatten()[:1].isnan().any()]:
            raise ModelError(f"{unset[0]} has no value, or is not a number.")


def new_meta_model(arguments: ModelArguments, config: Any, attention: str) -> MetaModel:
    return MetaModel(_build_on_meta(arguments, config, attention), None)


def saved_meta_model(arguments: ModelArguments, config: Any, attention: str) -> MetaModel | None:
    """The saved model, or None unless its files hold exactly it and can be read piece by piece.

    transformers then has to load it whole, or say what is wrong with it.
    """
    path, own = str(arguments.model_name_or_path), isinstance(config, K2HorizonConfig)
    if arguments.trust_remote_code:
        return None
    model = _build_on_meta(arguments, config, attention)
    try:
        opened = open_checkpoint(path, config)
        checkpoint = WeightFiles(path, opened.tensors, str if own else renaming_of(model))
        if not checkpoint.mappable:
            raise ModelError("its format is one that can only be read whole")
        refuse_stray_gates(path, checkpoint.names)
        if not own and any(name.endswith(ADDED_BIAS) for name in checkpoint.names):
            add_selection_biases(model, find_routers(model))
        state = unique_state(model)
        if own:
            shapes = {name: tensor.shape for name, tensor in state.items()}
            require_model(checkpoint, config, shapes, arguments.cut_short)
            saved_as = {name: name for name in state}
        else:
            saved_as = _checkpoint_names(model, checkpoint, state, arguments.cut_short)
    except ModelError as error:
        log.debug("Not loaded piece by piece: %s", error)
        return None

    def read(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        return checkpoint.read(saved_as[name], shape, dtype) if name in saved_as else None

    for name, buffer in state.items():
        if not buffer.is_meta:
            buffer.copy_(checkpoint.read(saved_as[name]))
    restore_companions(model, opened)
    return MetaModel(model.eval(), read)


def _build_on_meta(arguments: ModelArguments, config: Any, attention: str) -> CausalLM:
    """Only the parameters go to the meta device: buffers like RoPE's are computed, never saved."""

    def to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return loading.build_new(arguments, config, torch.float32, attention)


def _checkpoint_names(
    model: CausalLM, checkpoint: WeightFiles, state: Mapping[str, Tensor], cut_short: bool
) -> dict[str, str]:
    """Maps each of the model's tensor names to the checkpoint's, or refuses the checkpoint."""
    every, prefix = list(model.state_dict()), f"{model.base_model_prefix}."
    saved_as = {
        name: plain
        if plain in checkpoint.names or "experts" in plain
        else name.removeprefix(prefix)
        for name, plain in zip(every, canonical_names(every), strict=True)
    }
    held = model.state_dict(keep_vars=True)
    aliases = {saved_as[name]: held[name] for name in every if name not in state}
    for alias in aliases.keys() & checkpoint.names:  # a tied weight may be under either name
        first = next(saved_as[name] for name in state if held[name] is aliases[alias])
        if first not in checkpoint.names:
            checkpoint.rename(alias, first)
        elif not torch.equal(checkpoint.read(alias), checkpoint.read(first)):
            raise ModelError(f"{alias} is tied to {first}, but differs")
    is_ignorable = ignorable_among(checkpoint.names, model.config, cut_short)
    checkpoint.require(
        {saved_as[name]: tensor.shape for name, tensor in state.items()},
        ignorable=lambda name: name in aliases or is_ignorable(name),
    )
    if any(not tensor.is_floating_point() for tensor in state.values()):
        raise ModelError("it holds whole numbers")
    return {name: saved_as[name] for name in state}
