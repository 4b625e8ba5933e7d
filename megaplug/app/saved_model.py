"""The stages that start from a saved model, and the commands that run each alone.

A training run ends with the same stages, on the `model/` that it has just written. So its figures
are those of the model as saved, and no failure here can cost the trained weights.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megaplug.app.launch import local_device
from megaplug.app.setting import (
    Setting,
    check_row_length,
    check_token_ids,
    context_of,
    opened_run,
    settle,
)
from megaplug.config import JobConfig
from megaplug.data.corpus import build_corpus
from megaplug.data.readers import read_documents
from megaplug.data.rows import Row, spread, tokenise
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
    """Writes the GGUF, checks it in llama.cpp, and scores it on `rows` if there are any."""
    job, tokenizer, path = setting.job, setting.tokenizer, setting.folder.gguf
    log.info("Exporting to GGUF.")
    model = setting.load_model(torch.float32, attention="sdpa")
    folded = gates_of(model) is not None
    fold_gates(model)
    write_gguf(model, tokenizer, str(job.model.model_id), job.export.dtype, path)

    tokens = max(rows, key=len).tolist() if rows else tokenizer(PROBE_TEXT)["input_ids"]
    tokens = tokens[: min(CHECKED_TOKENS, model.config.max_position_embeddings)]
    verdict = check_in_llama_cpp(path, model, tokenizer, tokens, job.export.dtype)
    reporter.record(
        {
            "export/dtype": job.export.dtype,
            "export/folded": folded,
            "export/status": verdict.status,
            "export/detail": verdict.detail,
            **verdict.figures,
        }
    )
    if rows:
        setting.attach(model.to(device))
        reporter.record(
            {"export/perplexity": score(model, setting.batches(rows, device)).perplexity}
        )
    if verdict.status == "failed":
        raise ExportError(
            f"{path} has failed its check ({verdict.detail}). "
            f"The model in {job.model.model_name_or_path} is unharmed."
        )


def _held_out(setting: Setting, skeleton: Any) -> list[Row]:
    """The rows that a training run with the same `data` and `eval` keys is scored on."""
    job = setting.job
    check_row_length(job, skeleton)
    if job.data.eval is None:
        rows = build_corpus(job.data, setting.tokenizer).held_out
    else:
        documents = read_documents(job.data.eval, "data.eval", job.data.text_field)
        rows = tokenise(documents, setting.tokenizer, job.data.seq_len)
    check_token_ids(rows, skeleton)
    return spread(rows, job.eval.max_rows)


def eval_command(job: JobConfig, path: Path) -> None:
    with opened_run("eval", job, path) as folder, Reporter(folder) as reporter:
        setting, skeleton = settle(job, folder)
        rows = _held_out(setting, skeleton)
        evaluate(setting, open_model(setting, local_device()), rows, reporter)


def generate_command(job: JobConfig, path: Path) -> None:
    with opened_run("generate", job, path) as folder, Reporter(folder):
        setting, skeleton = settle(job, folder)
        encode_prompts(job.generate, setting.tokenizer, context_of(skeleton))
        write_samples(setting, setting.load_model(setting.dtype).to(local_device()))


def export_command(job: JobConfig, path: Path) -> None:
    with opened_run("export", job, path) as folder, Reporter(folder) as reporter:
        setting, skeleton = settle(job, folder)
        if reason := obstacle(skeleton.config, setting.tokenizer):
            raise ExportError(f"{job.model.model_name_or_path} does not export: {reason}.")
        rows = _held_out(setting, skeleton) if job.eval.enabled else []
        export(setting, rows, local_device(), reporter)


COMMANDS = {"eval": eval_command, "generate": generate_command, "export": export_command}
