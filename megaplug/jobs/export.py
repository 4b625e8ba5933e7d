"""The export stage: write the model without its gates, in each type, then check and score it."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megaplug.data.sequences import TokenSequence, count_targets
from megaplug.errors import ExportError
from megaplug.export import runtime
from megaplug.export.llama_check import FAILED, UNCHECKED, CheckResult
from megaplug.export.pruning import remove_layers
from megaplug.jobs import serving
from megaplug.jobs.context import JobContext, load_model
from megaplug.jobs.evaluate import general_text
from megaplug.jobs.export_files import GgufFile, recipes_for, write_best
from megaplug.jobs.recovery import choosing, workspace
from megaplug.jobs.recovery.stage import UNROUNDED, Recovered
from megaplug.models.io.loading import load_config
from megaplug.models.placing import place
from megaplug.models.rounding import DTYPES
from megaplug.reporting.reporter import Reporter

log = logging.getLogger(__name__)

_SCORES = ("perplexity", "general_perplexity")


def export(
    context: JobContext,
    made: Recovered,
    held_out: Sequence[TokenSequence],
    device: torch.device,
    reporter: Reporter,
) -> None:
    """Scores what it writes if there is any `held_out` text."""
    options, folder = context.job.export, context.folder
    reporter.record(made.metrics)
    log.info("Exporting.")
    if held_out and "eval/tokens" not in reporter.summary:
        reporter.record(_what_is_scored(context, made, held_out, device))
    if options.format == "hf":
        _export_folder(context, made, held_out, device, reporter)
    for number, dtype in enumerate(options.dtypes if options.format == "gguf" else ()):
        path = folder.gguf_of(dtype) if number else folder.gguf
        _export_gguf(context, made, dtype, path, held_out, device, reporter)
    if options.gates == "prune":
        Path(str(made.trained[UNROUNDED].arguments.model_name_or_path)).rename(folder.pruned)
    workspace.clear(folder.recovery, made.workspace)
    serving.write_modelfile(context, reporter.summary)
    serving.write_cards(context, reporter.summary)


def _what_is_scored(
    context: JobContext, made: Recovered, held_out: Sequence[TokenSequence], device: torch.device
) -> dict[str, float]:
    """Without a training run's scores, a file of few bits needs the unrounded model's beside it."""
    form = made.starts.untrained.changed(removed_layers=(), narrowing=None)
    general = general_text(context, held_out, form.config.vocab_size)
    texts = [held_out, general] if general else [held_out]
    keys = ("eval/tokens", "eval/general_tokens")
    found: dict[str, float] = dict(zip(keys, map(count_targets, texts), strict=False))
    if context.job.export.lossy_dtypes:
        _announce_scoring("the unrounded model", held_out)
        losses = choosing.losses_of(context, form, texts, device)
        for key, loss in zip(_SCORES, losses, strict=False):
            found[f"export/{key}_unrounded"] = math.exp(loss)
    return found


def _export_folder(
    context: JobContext,
    made: Recovered,
    held_out: Sequence[TokenSequence],
    device: torch.device,
    reporter: Reporter,
) -> None:
    recipes = recipes_for("f32", context, made, device)
    recipe, texts = recipes[0], made.texts.choosing
    if len(recipes) > 1:
        losses = [choosing.losses_of(context, one.form, texts, device) for one in recipes]
        recipe = recipes[choosing.best_of(losses)]
        if held_out:
            (loss,) = choosing.losses_of(context, recipes[0].form, [held_out], device)
            reporter.record({"export/perplexity_unrecovered": math.exp(loss)})
    form = recipe.form
    # A folder that is to be in bf16 need not be held in fp32, where the device computes in bf16.
    saved = DTYPES.get(context.job.train.save_dtype) or load_config(context.job.model).dtype
    dtype = context.dtype if saved == context.dtype else torch.float32
    attention = "eager" if context.attention == "eager" else "sdpa"  # flash cannot run in fp32
    model = load_model(form.arguments, context.tokenizer, dtype, attention)
    form.apply_to(model)
    if form.removed_layers:
        remove_layers(model, form.removed_layers)
    reporter.record({"export/folded": recipe.folded})
    context.save_derived(model, context.folder.folded)
    if held_out:
        reported = _texts_to_report(context, held_out, form.config.vocab_size)
        scores = choosing.scores_of(context, place(model, device), reported, device)
        reporter.record(
            {f"export/{k}": s.perplexity for k, s in zip(_SCORES, scores, strict=False)}
        )


def _export_gguf(
    context: JobContext,
    made: Recovered,
    dtype: str,
    path: Path,
    held_out: Sequence[TokenSequence],
    device: torch.device,
    reporter: Reporter,
) -> None:
    """Adds the file to `export/files`. The first one's results are keys of their own too."""
    file, unrecovered = write_best(context, made, dtype, path, held_out, device)
    recipe, is_first = file.recipe, path == context.folder.gguf
    earlier, entry = reporter.summary.get("export/files", []), dict[str, Any]()

    def record(results: dict[str, Any]) -> None:
        entry.update(results)
        named = {f"export/{key}": value for key, value in results.items() if is_first}
        reporter.record({**named, "export/files": [*earlier, {"file": path.name, **entry}]})

    choice = recipe.architectures(context.job.export.architecture)
    record({"dtype": dtype, "architecture": choice.main.name, "size_mb": path.stat().st_size / 1e6})
    record({"method": recipe.method, "folded": recipe.folded})
    if choice.main.short_context:
        record({"context": choice.main.short_context})
    result = file.check(held_out)
    metrics = {key.removeprefix("export/"): value for key, value in result.metrics.items()}
    record({"status": result.status, "detail": result.detail, **metrics})
    _refuse_failed(result, path, context)
    if held_out:
        texts = _texts_to_report(context, held_out, recipe.form.config.vocab_size)
        record(dict(zip(_SCORES, map(math.exp, file.losses(texts, device)), strict=False)))
        if result.status != UNCHECKED:
            record({"tokens_per_s": runtime.decoding_speed(path)})
    if unrecovered is not None:
        record({"perplexity_unrecovered": math.exp(unrecovered)})

    if is_first and choice.beside is not None:
        beside = context.folder.k2_gguf
        result = GgufFile(context, recipe, choice.beside, dtype, beside).check(held_out)
        reporter.record(
            {"export/k2_horizon_status": result.status, "export/k2_horizon_detail": result.detail}
        )
        _refuse_failed(result, beside, context)
    elif is_first and choice.why_not_beside:
        reporter.record({"export/k2_horizon_skipped": choice.why_not_beside})


def _texts_to_report(
    context: JobContext, held_out: Sequence[TokenSequence], vocab_size: int
) -> choosing.Texts:
    _announce_scoring("the export", held_out)
    return [text for text in (held_out, general_text(context, held_out, vocab_size)) if text]


def _announce_scoring(what: str, held_out: Sequence[TokenSequence]) -> None:
    log.info(
        "Scoring %s on %s tokens. eval.max_rows shortens it; eval.enabled=false skips it.",
        *(what, f"{count_targets(held_out):,}"),
    )


def _refuse_failed(result: CheckResult, path: Path, context: JobContext) -> None:
    if result.status == FAILED:
        raise ExportError(
            f"{path} has failed its check ({result.detail}). "
            f"The model in {context.job.model.model_name_or_path} is unharmed."
        )
