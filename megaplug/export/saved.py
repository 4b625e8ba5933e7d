"""A saved model, in one of the forms in which it may be exported. Its weights stay on disk."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from megaplug.attachment import model_folder
from megaplug.attachment.model_folder import Constants
from megaplug.base.causal_lm import CausalLM
from megaplug.config import ModelArguments
from megaplug.export import pruning
from megaplug.export.folding import folds_for
from megaplug.export.narrowing import Narrowing
from megaplug.export.streaming import Weights, stream_weights
from megaplug.export.weights import Edit, ModelWeights
from megaplug.gateskip.gates import remove_gates
from megaplug.models.experts.routers import ADDED_BIAS, add_selection_biases, find_routers
from megaplug.models.io import loading
from megaplug.models.io.matching import GATES
from megaplug.models.io.weight_files import WeightFiles
from megaplug.models.structure import find_branches


@dataclass(frozen=True, eq=False)
class SavedModel:
    arguments: ModelArguments
    config: Any
    checkpoint: WeightFiles
    constants: Constants | None = None  # what is folded in for its gates. None drops them.
    removed_layers: Sequence[int] = ()
    narrowing: Narrowing | None = None  # or else the heads and neurons that are removed
    blocks: Path | None = None  # its weights as packed blocks, if it was trained through rounding

    @classmethod
    def open(cls, arguments: ModelArguments, blocks: Path | None = None) -> Self:
        config = loading.load_config(arguments)
        checkpoint = WeightFiles.at(str(arguments.model_name_or_path), config)
        return cls(arguments, config, checkpoint, blocks=blocks)

    def changed(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def added_biases(self) -> bool:
        return any(name.endswith(ADDED_BIAS) for name in self.checkpoint.names)

    def gate_constants(self, settled: bool) -> Constants | None:
        """The gates' means, or any settled constants in their place. None if it has no gates."""
        model = self._whole_meta_model()
        constants = model_folder.saved_constants(self.arguments, model, settled)
        means, has_stand_ins = f"{GATES}means", f"{GATES}stand_ins.offset" in self.checkpoint.names
        if constants is None and means in self.checkpoint.names and not has_stand_ins:
            names = [branch.name for branch in find_branches(model)]  # it is a state dict's
            self.checkpoint.require({means: (len(names),)}, ignorable=lambda _: True)
            return Constants(dict(zip(names, self.checkpoint.read(means).tolist(), strict=True)))
        return constants

    def edits(self, model: CausalLM) -> dict[str, Edit]:
        """What this form does to the weights of `model`, which has all its layers, by name."""
        folds: dict[str, Edit] = {**folds_for(model, self.constants)} if self.constants else {}
        return self.narrowing.edits(model, folds) if self.narrowing else folds

    @torch.no_grad()
    def apply_to(self, model: CausalLM) -> None:
        """Gives this form to the saved model as it was loaded, but for removing layers. Weights on
        the meta device need their `edits` when they are read."""
        remove_gates(model)
        for name, edit in self.edits(model).items():
            if not (weight := model.get_parameter(name)).is_meta:
                weight.copy_(edit(weight.data.float()))
        if self.narrowing is not None:
            self.narrowing.record_in(model.config)

    def weights(self) -> ModelWeights:
        model, cut_short = self._whole_meta_model(), self.arguments.cut_short
        edits = self.edits(model)
        return ModelWeights(self.checkpoint, model, edits, self.removed_layers, cut_short)

    def meta_model(self) -> CausalLM:
        model = self._whole_meta_model()
        if self.narrowing is not None:
            self.narrowing.record_in(model.config)
        if self.removed_layers:
            pruning.remove_layers(model, self.removed_layers)
        return model

    @contextmanager
    def running(self, device: torch.device, weights: Weights | None = None) -> Iterator[CausalLM]:
        """The model's own class, computing with its own weights or with an exported file's."""
        stream_weights(model := self.meta_model(), weights or self.weights(), device)
        yield model
        model.to("meta")  # hooks keep it in a cycle, with the weights that it has kept

    def _whole_meta_model(self) -> CausalLM:
        model = loading.build_meta_model(self.arguments, self.config)
        if self.added_biases:
            add_selection_biases(model, find_routers(model))
        return model
