"""The evaluation stage: a saved model's perplexity, at its own budget and at others."""

import logging
from collections.abc import Sequence

from megaplug.attachment.handle import Handle
from megaplug.data.general import general_sequences
from megaplug.data.sequences import Scored, TokenSequence, count_targets
from megaplug.evaluation.budget_curve import budget_curve
from megaplug.evaluation.perplexity import Score, score, score_sources
from megaplug.jobs.context import JobContext
from megaplug.models.fast import backends, native_sparse
from megaplug.moe.loads import load_metrics
from megaplug.reporting.reporter import Reporter

log = logging.getLogger(__name__)

LEAST_GENERAL_TOKENS, MOST_GENERAL_TOKENS = 1024, 32768


def general_text(
    context: JobContext, held_out: Sequence[TokenSequence], vocab_size: int
) -> list[TokenSequence]:
    """About half as much as is held out, so that `eval.max_rows` shortens both."""
    tokens = min(max(count_targets(held_out) // 2, LEAST_GENERAL_TOKENS), MOST_GENERAL_TOKENS)
    seq_len = context.job.data.seq_len
    return general_sequences("reported", context.tokenizer, seq_len, tokens, vocab_size)


def score_general_text(
    context: JobContext, handle: Handle, held_out: Sequence[TokenSequence]
) -> Score | None:
    """Every rank must call it. None if the model has no tokens for that text."""
    model = handle.model
    text = general_text(context, held_out, model.get_input_embeddings().num_embeddings)
    return score(handle, context.batches(text, model.device)) if text else None


def score_held_out(context: JobContext, handle: Handle, sequences: Scored) -> Score:
    """Every rank must call it."""
    parts, device = sequences.by_source.items(), handle.model.device
    return score_sources(handle, {name: context.batches(part, device) for name, part in parts})


def scores_before_training(
    context: JobContext, handle: Handle, sequences: Scored
) -> dict[str, float]:
    """Every rank must call it."""
    log.info("Scoring the model before training.")
    metrics = score_held_out(context, handle, sequences).named("eval/perplexity_before")
    if general := score_general_text(context, handle, sequences):
        metrics["eval/general_perplexity_before"] = general.perplexity
    return metrics


def evaluate(context: JobContext, handle: Handle, sequences: Scored, reporter: Reporter) -> None:
    log.info("Scoring the saved model.")
    result = score_held_out(context, handle, sequences)
    metrics = {**result.named("eval/perplexity"), "eval/tokens": result.tokens}
    if context.is_sparse:
        with backends.using(handle.model, native_sparse.OWN_BATCHES):
            sparse = score_held_out(context, handle, sequences)
        metrics["eval/perplexity_sparse"] = sparse.perplexity
    if general := score_general_text(context, handle, sequences):
        metrics["eval/general_perplexity"] = general.perplexity
        metrics["eval/general_tokens"] = general.tokens
    if (gates := handle.gates) is not None:
        metrics |= {"gateskip/kept": result.kept, "gateskip/budget": gates.budget}
    reporter.record(metrics | load_metrics(result.expert_loads))
    if loads := {name: part.tolist() for name, part in result.expert_loads.items()}:
        context.folder.write_expert_loads(loads)
    if gates is not None and (budgets := sorted(set(context.job.eval.budgets), reverse=True)):
        log.info("Scoring and timing it at %d budgets.", len(budgets))
        batches = context.batches(sequences, handle.model.device)
        reporter.record(budget_curve(handle, gates, batches, budgets, context.job.generate))
