"""Makes one GGUF: writes each way of making it, keeps the best, and checks that in llama.cpp."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megaplug.base.atomic import scratch_beside
from megaplug.data.sequences import TokenSequence, encode_opening, ids_of
from megaplug.export.gguf import architectures
from megaplug.export.gguf.architectures.base import Architecture
from megaplug.export.gguf.layout import Layout
from megaplug.export.gguf.reader import GgufReader
from megaplug.export.gguf.vocabulary import Vocabulary
from megaplug.export.gguf.writer import Quantizer, stream_gguf
from megaplug.export.llama_check import (
    FAILED,
    UNCHECKED,
    CheckResult,
    check_in_llama_cpp,
)
from megaplug.export.saved import SavedModel
from megaplug.export.token_check import PROBE_TEXT
from megaplug.jobs.context import JobContext
from megaplug.jobs.recovery import choosing
from megaplug.jobs.recovery.stage import UNROUNDED, Recovered, rounding_of
from megaplug.models.io import loading

log = logging.getLogger(__name__)

CHECKED_TOKENS = 256
PLAIN, SEARCHED, RECOVERED = "plain rounding", "searched scales", "recovered"


@dataclass(frozen=True)
class Recipe:
    """One way to make a file of a given type."""

    method: str
    form: SavedModel
    quantizer: Quantizer
    folded: bool

    def architectures(self, wanted: str) -> architectures.Choice:
        return architectures.choose(self.form.meta_model().config, wanted, self.form.added_biases)


def recipes_for(
    dtype: str, context: JobContext, made: Recovered, device: torch.device
) -> list[Recipe]:
    """The obvious one first, and any recovered one last."""
    options, starts = context.job.export, made.starts
    is_lossy = dtype in options.lossy_dtypes

    def recipe(method: str, form: SavedModel, start: SavedModel) -> Recipe:
        importance = made.importance if is_lossy and method != PLAIN else None
        quantizer = Quantizer(importance, form.blocks, device)
        return Recipe(method, form, quantizer, start.constants is not None)

    # Where rounding costs nothing, the untrained start has been compared with the obvious already.
    recipes = [recipe(PLAIN, starts.obvious, starts.obvious)] if is_lossy else []
    if is_lossy and options.gates == "prune" and options.steps:
        recipes.append(recipe(SEARCHED, made.trained[UNROUNDED], starts.best))
    else:
        recipes.append(recipe(SEARCHED if is_lossy else PLAIN, starts.untrained, starts.untrained))
    if options.steps and (trained := made.trained.get(rounding_of(dtype, options))):
        recipes.append(recipe(RECOVERED, trained, starts.best))
    elif starts.best is not starts.untrained:
        recipes.append(recipe(RECOVERED, starts.best, starts.best))
    return recipes


class GgufFile:
    def __init__(
        self,
        context: JobContext,
        recipe: Recipe,
        architecture: Architecture,
        dtype: str,
        path: Path,
    ) -> None:
        """Writes the file."""
        self._context, self.recipe, arguments = context, recipe, context.job.model
        layout, config = Layout(recipe.form.weights(), architecture, dtype), recipe.form.config
        self._stops = loading.stop_token_ids(arguments, config)
        vocabulary = Vocabulary.of(context.tokenizer, config.vocab_size, self._stops)
        name = str(arguments.model_id)
        if dtype in context.job.export.lossy_dtypes:  # it takes minutes for a large model
            log.info("Writing the %s file: %s.", dtype, recipe.method)
        self._trained = stream_gguf(layout, vocabulary, name, path, recipe.quantizer)
        self.reader = GgufReader(path, layout)

    def losses(self, texts: choosing.Texts, device: torch.device) -> list[float]:
        return choosing.losses_of(self._context, self.recipe.form, texts, device, self.reader)

    def check(self, sequences: Sequence[TokenSequence]) -> CheckResult:
        context, layout = self._context, self.reader.layout
        if not context.job.export.check:
            return CheckResult(UNCHECKED, "export.check is false")
        if name := self.reader.first_mismatch(self._trained):
            return CheckResult(FAILED, f"{name} in the file is not the model's")
        tokens = _tokens_to_check(context.tokenizer, sequences, layout.architecture)
        dtype = layout.architecture.computed_in(layout.dtype)
        path, tokenizer = self.reader.path, context.tokenizer
        with self.recipe.form.running(torch.device("cpu"), self.reader) as model:
            return check_in_llama_cpp(path, model, tokenizer, tokens, dtype, self._stops)


def write_best(
    context: JobContext,
    made: Recovered,
    dtype: str,
    path: Path,
    held_out: Sequence[TokenSequence],
    device: torch.device,
) -> tuple[GgufFile, float | None]:
    """Also returns the loss on `held_out` of the best file without recovery, if there was one."""
    recipes, wanted = recipes_for(dtype, context, made, device), context.job.export.architecture
    with ExitStack() as scratch:
        files = [
            GgufFile(
                *(context, recipe, recipe.architectures(wanted).main, dtype),
                scratch.enter_context(scratch_beside(path, f"candidate-{number}")),
            )
            for number, recipe in enumerate(recipes)
        ]
        texts, best, unrecovered = made.texts.choosing, files[0], None
        losses = [file.losses(texts, device) for file in files] if len(files) > 1 else []
        if losses:
            best = files[choosing.best_of(losses)]
        if recipes[-1].method == RECOVERED and held_out:
            (unrecovered,) = files[choosing.best_of(losses[:-1])].losses([held_out], device)
        if best is not files[-1] and recipes[-1].method == RECOVERED:
            log.info(
                "The %s file has %s, whose perplexity is %s. The recovered one has %s.",
                *(dtype, best.recipe.method),
                *(_perplexities(losses[at]) for at in (files.index(best), -1)),
            )
        best.reader.path = best.reader.path.replace(path)
    return best, unrecovered


def _perplexities(losses: Sequence[float]) -> str:
    names = ("your text", "general text")[-len(losses) :]
    pairs = zip(torch.tensor(losses).exp().tolist(), names, strict=True)
    return " and ".join(f"{perplexity:.2f} on {name}" for perplexity, name in pairs)


def _tokens_to_check(
    tokenizer: Any, sequences: Sequence[TokenSequence], architecture: Architecture
) -> list[int]:
    """The start of the longest held-out sequence, or else the probe text."""
    tokens = encode_opening(tokenizer, PROBE_TEXT)
    tokens = ids_of(max(sequences, key=len)).tolist() if sequences else tokens
    # A model piles huge activations on its first token. If that is a word from mid-text, fp32's
    # rounding alone can part the two sides' logits there by more than the limit.
    if (opening := tokenizer.bos_token_id) not in (None, tokens[0]):
        tokens = [opening, *tokens]
    # llama.cpp's context is never under CHECKED_TOKENS. If that is a long one, so must the text be.
    while len(tokens) <= architecture.short_context < CHECKED_TOKENS:
        tokens = tokens * 2
    return tokens[: min(CHECKED_TOKENS, architecture.context_length)]
