"""Chooses among the forms of an export, so that it is never worse than the obvious one.

A form that fits the user's text can have forgotten much else. So each is scored on general text
too, and must hold its own on both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megaplug.attachment.attach import attach
from megaplug.base.causal_lm import CausalLM
from megaplug.config import ChunkLossPlanConfig, LossArguments
from megaplug.data.sequences import TokenSequence
from megaplug.evaluation.perplexity import Score, score
from megaplug.export.saved import SavedModel
from megaplug.export.streaming import Weights
from megaplug.jobs.context import JobContext

Texts = Sequence[Sequence[TokenSequence]]

CPU_CHUNK_SIZE = 128  # 128 MB of logits at K2-Horizon's vocabulary
NOISE = 0.002  # a difference in loss that so little text cannot tell from none


@dataclass(frozen=True)
class Starts:
    """The model without its gates, before any weight is trained or rounded."""

    obvious: SavedModel  # with the gates dropped, unless the user has asked for them folded
    untrained: SavedModel  # the better of that and the gates' means folded in
    best: SavedModel  # the best of those and any settled constants folded in


def choose_starts(
    context: JobContext, saved: SavedModel, texts: Texts, device: torch.device
) -> Starts:
    wanted, means = context.job.export.gates, saved.gate_constants(settled=False)
    if means is None or wanted == "drop":
        return Starts(saved, saved, saved)
    constants = saved.gate_constants(settled=True)
    if constants == means and set(means.outputs.values()) == {1}:  # there is nothing to fold
        return Starts(saved, saved, saved)
    forms = [saved, saved.changed(constants=means)]
    if constants != means:
        forms.append(saved.changed(constants=constants))
    if wanted == "fold":
        return Starts(forms[-1], forms[-1], forms[-1])
    losses = [losses_of(context, form, texts, device) for form in forms]
    return Starts(saved, forms[best_of(losses[:2])], forms[best_of(losses)])


def best_of(losses: Sequence[Sequence[float]]) -> int:
    """The place of the best, among those that are no worse than the first on any text."""
    eligible = [
        at
        for at, found in enumerate(losses)
        if not at
        or all(loss <= first + NOISE for loss, first in zip(found, losses[0], strict=True))
    ]
    return min(eligible, key=lambda at: sum(losses[at]))


def losses_of(
    context: JobContext,
    form: SavedModel,
    texts: Texts,
    device: torch.device,
    file: Weights | None = None,
) -> list[float]:
    """The loss on each text, with the form's own weights or those of a `file` made from it."""
    with form.running(device, file) as model:
        return [one.loss for one in scores_of(context, model, texts, device)]


def scores_of(
    context: JobContext, model: CausalLM, texts: Texts, device: torch.device
) -> list[Score]:
    chunks = ChunkLossPlanConfig(chunk_size=CPU_CHUNK_SIZE if device.type == "cpu" else None)
    handle = attach(model, chunk_loss=chunks, loss=LossArguments("default"))
    return [score(handle, context.batches(text, device)) for text in texts]
