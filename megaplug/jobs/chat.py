"""Opens a saved model for `megaplug chat`. It writes no run folder."""

from pathlib import Path

import transformers

from megaplug.attachment import model_folder
from megaplug.config import JobConfig
from megaplug.errors import ConfigError
from megaplug.evaluation.conversation import Conversation
from megaplug.gateskip.gates import gates_of
from megaplug.jobs.context import make_context
from megaplug.launch.launcher import local_device
from megaplug.reporting.run_folder import RunFolder


def open_conversation(job: JobConfig, system: str | None) -> Conversation:
    transformers.logging.disable_progress_bar()
    context, _ = make_context(job, RunFolder(Path()))
    if system and not context.tokenizer.chat_template:
        raise ConfigError(f"--system needs a chat template, and {job.model.model_id} has none.")
    if (budget := job.generate.budget) is not None:
        model_folder.require_budgets(job.model, [budget], "--budget")
    model = context.model_on(local_device())
    if budget is not None and (gates := gates_of(model)) is not None:
        gates.set_budget(budget)
    return Conversation(model, context.tokenizer, job.generate, job.train.seed, system)
