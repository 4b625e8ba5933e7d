"""The stages that start from a saved model, and the commands that run each alone.

A training run ends with the same stages, on the `model/` that it has just written. So its figures
are those of the model as saved, and no failure here can cost the trained weights.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megaplug import model_folder
from megaplug.app.launch import local_device
from megaplug.app.opening import claimed_folder, logging_if
from megaplug.app.setting import (
    Setting,
    check_row_length,
    check_token_ids,
    context_of,
    settle,
)
from megaplug.config import JobConfig
from megaplug.data.corpus import held_out_rows
from megaplug.data.rows import Row, spread
from megaplug.errors import ExportError
from megaplug.evaluation.generation import encode_prompts, generate
from megaplug.evaluation.perplexity import score
from megaplug.export.folding import fold_gates
from megaplug.export.llama_check import PROBE_TEXT, check_in_llama_cpp
from megaplug.export.writer import obstacle, write_gguf
from megaplug.gateskip.gates import gates_of
from megaplug.reporting.reporter import Reporter

log = logging.getLogger(__name__)

CHECKED_TOKENS = 256


def open_model(setting: Setting, device: torch.device) -> Any:
    model = setting.load_model(setting.dtype).to(device)
    setting.attach(model)
    return model


def evaluate(setting: Setting, model: Any, rows: Sequence[Row], reporter: Reporter) -> None:
    log.info("Scoring the saved model.")
    result = score(model, setting.batches(rows, model.device))
    figures = {"eval/perplexity": result.perplexity, "eval/tokens": result.tokens}
    if (gates := gates_of(model)) is not None:
        figures |= {"gateskip/kept": result.kept, "gateskip/budget": gates.budget}
    reporter.record(figures)


def write_samples(setting: Setting, model: Any) -> None:
    config = setting.job.generate
    texts = generate(model, setting.tokenizer, config, setting.job.train.seed)
    if samples := list(zip(config.prompts, texts, strict=True)):
        setting.folder.write_samples(samples)
    for prompt, text in samples:
        log.info("Sample: %s%s", prompt, text)


def export(setting: Setting, rows: Sequence[Row], device: torch.device, reporter: Reporter) -> None:
    """Writes the model with its gates folded in, and scores that on `rows` if there are any."""
    job, folder = setting.job, setting.folder
    log.info("Exporting.")
    model = setting.load_model(
        torch.float32, attention="sdpa" if job.export.format == "gguf" else "eager"
    )
    reporter.record({"export/folded": gates_of(model) is not None})
    fold_gates(model)
    if job.export.format == "hf":
        model_folder.save(model, folder.folded, tokenizer=setting.tokenizer)
    else:
        reporter.record(_write_checked_gguf(setting, model, rows))
    if rows:
        setting.attach(model.to(device))
        result = score(model, setting.batches(rows, device))
        reporter.record({"export/perplexity": result.perplexity})
    if reporter.summary.get("export/status") == "failed":
        raise ExportError(
            f"{folder.gguf} has failed its check ({reporter.summary['export/detail']}). "
            f"The model in {job.model.model_name_or_path} is unharmed."
        )


def export_obstacle(setting: Setting, skeleton: Any) -> str | None:
    """Why the job's export cannot be written, or None if it can."""
    if setting.job.export.format == "hf":
        return None
    reason = obstacle(skeleton.config, setting.tokenizer)
    return reason and f"{reason}. export.format=hf writes a plain folder instead"


def _write_checked_gguf(setting: Setting, model: Any, rows: Sequence[Row]) -> dict[str, Any]:
    tokenizer, path, dtype = setting.tokenizer, setting.folder.gguf, setting.job.export.dtype
    write_gguf(model, tokenizer, str(setting.job.model.model_id), dtype, path)
    tokens = max(rows, key=len).tolist() if rows else tokenizer(PROBE_TEXT)["input_ids"]
    tokens = tokens[: min(CHECKED_TOKENS, model.config.max_position_embeddings)]
    verdict = check_in_llama_cpp(path, model, tokenizer, tokens, dtype)
    return {
        "export/dtype": dtype,
        "export/status": verdict.status,
        "export/detail": verdict.detail,
        **verdict.figures,
    }


def _held_out(setting: Setting, skeleton: Any) -> list[Row]:
    """The rows that a training run with the same `data` and `eval` keys is scored on."""
    check_row_length(setting.job, skeleton)
    rows = held_out_rows(setting.job.data, setting.tokenizer)
    check_token_ids(rows, skeleton)
    return spread(rows, setting.job.eval.max_rows)


def run(command: str, job: JobConfig, path: Path) -> None:
    """Runs `eval`, `generate` or `export` alone."""
    with (
        claimed_folder(command, job, path) as folder,
        logging_if(True, folder),
        Reporter(folder) as reporter,
    ):
        setting, skeleton = settle(job, folder)
        device = local_device()
        if saved := model_folder.saved_gates(job.model):
            budget = saved.config.budget_end
            log.info("The model has gates, at budget %.3g. Only training changes that.", budget)
        if command == "eval":
            rows = _held_out(setting, skeleton)
            evaluate(setting, open_model(setting, device), rows, reporter)
        elif command == "generate":
            encode_prompts(job.generate, setting.tokenizer, context_of(skeleton))
            write_samples(setting, setting.load_model(setting.dtype).to(device))
        elif reason := export_obstacle(setting, skeleton):
            raise ExportError(f"{job.model.model_name_or_path} has no GGUF form: {reason}.")
        else:
            rows = _held_out(setting, skeleton) if job.eval.enabled else []
            export(setting, rows, device, reporter)
