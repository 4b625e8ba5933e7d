"""The weights to export: a checkpoint's, as K2-Horizon's, with the gates' means folded in."""

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megaplug.errors import ExportError
from megaplug.export import architecture
from megaplug.export.folding import folded_scales
from megaplug.export.translation import as_k2_horizon
from megaplug.gateskip.gates import ATTRIBUTE
from megaplug.models.checkpoint import Checkpoint
from megaplug.models.routers import ADDED_BIAS
from megaplug.models.structure import find_branches

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_HEAD_NORM = re.compile(r"\.[qk]_norm\.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class Source:
    """Making one checks every name and shape, so that nothing is written for a wrong checkpoint."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        means: Mapping[str, float] | None = None,
        cut_short: bool = False,
    ) -> None:
        """`means` are the gates', by branch. `cut_short` allows layers past the config's last."""
        self._checkpoint = checkpoint
        self.config = copy.deepcopy(as_k2_horizon(config))
        self.added_biases = any(name.endswith(ADDED_BIAS) for name in checkpoint.names)
        self.config.moe_gate_bias |= self.added_biases
        self.places = architecture.places(self.config)
        self._one_norm_for_all_heads = config.model_type.startswith("qwen3")
        # The publisher's multi-token prediction modules are stored as further layers.
        predictors = getattr(config, "num_nextn_predict_layers", None) or 0
        self._spare_layers = math.inf if cut_short else predictors
        checkpoint.require(dict(map(self._stored, self.places)), self._is_spare)

        both = self.config.tie_word_embeddings and {EMBEDDING, HEAD} <= set(checkpoint.names)
        if both and not torch.equal(checkpoint.read(EMBEDDING), checkpoint.read(HEAD)):
            raise ExportError(
                f"{checkpoint.label} holds a head that differs from its embedding, though its "
                "config ties them. Set model.tie_word_embeddings=false."
            )
        skeleton = architecture.skeleton_of(self.config)
        if means is None and (among := f"{ATTRIBUTE}.means") in checkpoint.names:
            names = [branch.name for branch in find_branches(skeleton)]
            checkpoint.require({among: (len(names),)}, spare=lambda _: True)
            means = dict(zip(names, checkpoint.read(among).tolist(), strict=True))
        self._scales = folded_scales(skeleton, means) if means else {}
        self.folded = bool(means)

    def read(self, name: str) -> Tensor:
        """A new fp32 tensor, by its name in a K2-Horizon model."""
        weight = self._checkpoint.read(*self._stored(name))
        if self._one_norm_for_all_heads and _HEAD_NORM.search(name):
            weight = weight.repeat(self.places[name].shape[0] // len(weight))
        return weight.mul_(self._scales[name]) if name in self._scales else weight

    def _stored(self, name: str) -> tuple[str, tuple[int, ...]]:
        """A parameter's name and shape in the checkpoint."""
        shape, names = self.places[name].shape, self._checkpoint.names
        if self._one_norm_for_all_heads and _HEAD_NORM.search(name):
            return name, (self.config.head_dim,)
        if self.added_biases and name.endswith(".bias"):
            return name.removesuffix("bias") + ADDED_BIAS, shape
        if name == EMBEDDING and self.config.tie_word_embeddings and name not in names:
            return HEAD if HEAD in names else name, shape
        return name, shape

    def _is_spare(self, name: str) -> bool:
        layer = _LAYER.match(name)
        past_the_last = int(layer[1]) - self.config.num_hidden_layers if layer else -1
        return (
            name.startswith(f"{ATTRIBUTE}.")
            or ".rotary_emb." in name
            or (name == HEAD and self.config.tie_word_embeddings)
            or 0 <= past_the_last < self._spare_layers
        )
