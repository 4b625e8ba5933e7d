"""Puts a recovery's student on the grids of one file type."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from megaplug.base import distributed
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
from megaplug.models.structure import find_blocks
from megaplug.quantization.grids import GRIDS
from megaplug.quantization.importance import Importance
from megaplug.quantization.technique import Rounding, Target

CURVATURE_TOKENS = {"cpu": 8192, "cuda": 2**18}
# A wide model has use for more, and a long recovery can afford a share of its own tokens.
TOKENS_PER_CHANNEL, CURVATURE_SHARE = 512, 1 / 8
LONGEST = {"cpu": 1024, "cuda": 4096}  # tokens of a sequence, since its logits are held whole
# A GPU takes more at once if this share of it holds their logits and their blocks' inputs.
PASS_MEMORY_SHARE = 0.02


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
    wanted, longest = max(CURVATURE_TOKENS[device.type], afforded), LONGEST[device.type]
    shape = context.job.data.seq_len, wanted, model.config.vocab_size
    more = general_sequences("calibrating", context.tokenizer, *shape)
    order = np.random.default_rng(0).permutation(len(training))
    sample: list[TokenSequence] = []
    for sequence in itertools.chain((training[at] for at in order), more):
        sample.append(ids_of(sequence[:longest]))  # unmasked, since a prompt may fill all of it
        if (wanted := wanted - len(sample[-1])) <= 0:
            break
    size = min(context.micro_batch_size, _tokens_at_once(model, device) // max(map(len, sample)))
    return micro_batches(sample, size, device)


def _tokens_at_once(model: CausalLM, device: torch.device) -> int:
    """The more, the less a small model's passes wait for the host. All ranks get the same."""
    if device.type != "cuda":
        return LONGEST[device.type]
    vocab, width = model.get_input_embeddings().weight.shape
    token_bytes = 2 * (vocab + 2 * len(find_blocks(model)[1]) * width)
    room = PASS_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
    mine = max(LONGEST[device.type], int(room // token_bytes))
    return distributed.all_reduce_min(mine)
