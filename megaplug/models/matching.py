"""Holds a checkpoint against the model that its config describes, before any weight is used."""

import logging
import math
import re
from typing import Any

import torch

from megaplug.errors import ModelError
from megaplug.models.checkpoint import Checkpoint, Shapes

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
GATES = "gateskip."  # where save_pretrained puts them
_OWN = ("model.", "lm_head.")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def require_model(checkpoint: Checkpoint, config: Any, shapes: Shapes, cut_short: bool) -> None:
    """Refuses whatever of the language model is missing, or would be dropped.

    `cut_short` says that the user has asked for fewer layers than the checkpoint has.
    """
    tied, names = config.tie_word_embeddings, checkpoint.names
    if tied and HEAD in names and EMBEDDING not in names:
        checkpoint.rename(HEAD, EMBEDDING)
    # The publisher's multi-token prediction modules are stored as further layers.
    spare_layers = math.inf if cut_short else getattr(config, "num_nextn_predict_layers", 0) or 0

    def is_spare(name: str) -> bool:
        if ".rotary_emb." in name or not name.startswith(_OWN):
            return True
        if layer := _LAYER.match(name):
            return bool(0 <= int(layer[1]) - config.num_hidden_layers < spare_layers)
        return bool(tied and name == HEAD)

    checkpoint.require(shapes, is_spare)
    if tied and HEAD in names and not torch.equal(*map(checkpoint.read, (EMBEDDING, HEAD))):
        raise ModelError(
            f"{checkpoint.label} holds a head that differs from its embedding, though its config "
            "ties them. Set model.tie_word_embeddings=false."
        )
    if beside := [name for name in names if not name.startswith((*_OWN, GATES))]:
        log.warning("Left out, as no part of the language model: %s.", ", ".join(beside))
