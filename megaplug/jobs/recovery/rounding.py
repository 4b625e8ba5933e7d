"""Puts a recovery's student on the grids of one file type."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from megaplug.base.causal_lm import CausalLM
from megaplug.data.batches import Batch, micro_batches
from megaplug.data.general import general_sequences
from megaplug.data.sequences import TokenSequence, ids_of
from megaplug.export.channel_scaling import scale_channels
from megaplug.export.gguf import architectures
from megaplug.export.gguf.layout import Layout
from megaplug.export.gguf.transforms import Affine, Transposed
from megaplug.export.saved import SavedModel
from megaplug.jobs.context import JobContext
from megaplug.quantization.grids import GRIDS
from megaplug.quantization.importance import Importance
from megaplug.quantization.technique import Rounding, Target

CURVATURE_TOKENS = {"cpu": 8192, "cuda": 2**18}
# A wide model has use for more, and a long recovery can afford a share of its own tokens.
TOKENS_PER_CHANNEL, CURVATURE_SHARE = 512, 1 / 8
TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 4096}  # at most, since their logits are held whole


def targets_for(
    form: SavedModel, architecture: str, dtype: str, importance: Importance
) -> dict[str, Target]:
    """A weight that the file holds rescaled cannot lie on the grid on both sides."""
    choice = architectures.choose(form.meta_model().config, architecture, form.added_biases)
    layout = Layout(form.weights(), choice.main, dtype)
    return {
        part.parameter: Target(
            GRIDS[layout.types[name]],
            isinstance(layout.transforms[name], Transposed),
            importance.get(part.parameter),
        )
        for name, part in layout.parts.items()
        if layout.types[name] in GRIDS and not isinstance(layout.transforms[name], Affine)
    }


def start_with_feedback(technique: Rounding, model: CausalLM, batches: Sequence[Batch]) -> None:
    targets = technique.targets.items()
    scale_channels(model, {n: one.importance for n, one in targets if one.importance is not None})
    technique.start(model.eval(), batches)


def curvature_batches(
    context: JobContext,
    model: CausalLM,
    training: Sequence[TokenSequence],
    device: torch.device,
    trained_tokens: float = 0,
) -> list[Batch]:
    """A sample of the recovery's text, filled up with general text if that is short."""
    useful = TOKENS_PER_CHANNEL * model.get_input_embeddings().weight.shape[1]
    afforded = min(useful, int(CURVATURE_SHARE * trained_tokens))
    wanted, at_once = max(CURVATURE_TOKENS[device.type], afforded), TOKENS_AT_ONCE[device.type]
    shape = context.job.data.seq_len, wanted, model.config.vocab_size
    more = general_sequences("calibrating", context.tokenizer, *shape)
    order = np.random.default_rng(0).permutation(len(training))
    sample: list[TokenSequence] = []
    for sequence in itertools.chain((training[at] for at in order), more):
        sample.append(ids_of(sequence[:at_once]))  # unmasked, since a prompt may fill all of it
        if (wanted := wanted - len(sample[-1])) <= 0:
            break
    size = min(context.micro_batch_size, at_once // max(map(len, sample)))
    return micro_batches(sample, size, device)
