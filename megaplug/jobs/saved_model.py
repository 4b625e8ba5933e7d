"""The commands that run one stage on a saved model: `eval`, `generate` and `export`."""

import logging
from pathlib import Path

from megaplug.attachment import model_folder
from megaplug.base.stopwatch import Stopwatch
from megaplug.config import JobConfig
from megaplug.errors import ConfigError
from megaplug.jobs import export_command
from megaplug.jobs.context import check_prompts, make_context
from megaplug.jobs.evaluate import evaluate
from megaplug.jobs.generate import write_samples
from megaplug.jobs.held_out import sequences_to_score
from megaplug.jobs.run_setup import claim_folder, logging_if
from megaplug.launch.launcher import local_device
from megaplug.reporting.reporter import Reporter

log = logging.getLogger(__name__)

_OTHER_BUDGETS = {
    "eval": " eval.budgets adds others.",
    "generate": " generate.budget sets another.",
}


def run(command: str, job: JobConfig, path: Path, stopwatch: Stopwatch | None = None) -> None:
    """Runs `eval`, `generate` or `export` alone."""
    if job.model.from_scratch:
        raise ConfigError(
            f"model.model_name_or_path is not set, and {command} needs trained weights. "
            "Allowed: a run's model/ folder, another model's folder, or a hub id."
        )
    if command == "export":
        export_command.run(job, path, stopwatch or Stopwatch())
        return
    with (
        claim_folder(command, job, path) as folder,
        logging_if(True, folder),
        Reporter(folder, writes_report=job.report.enabled) as reporter,
    ):
        context, meta_model = make_context(job, folder)
        device = local_device()
        if saved := model_folder.saved_gates(job.model):
            budget = saved.config.budget_end
            advice = _OTHER_BUDGETS.get(command, "")
            log.info("The model has gates, saved at budget %.3g.%s", budget, advice)
        for key, budgets in job.asked_budgets().items():
            if key.startswith(command):
                model_folder.require_budgets(job.model, budgets, key)
        if command == "eval":
            sequences = sequences_to_score(job, context.tokenizer, meta_model)
            handle = context.attach_to_score(context.model_on(device))
            evaluate(context, handle, sequences, reporter)
        else:
            check_prompts(job.generate, context.tokenizer, meta_model)
            write_samples(context, context.model_on(device), reporter)
