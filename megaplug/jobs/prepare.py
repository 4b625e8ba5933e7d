"""Checks a training job, and says what it will do, before any weights load.

The dry run does to a model on the meta device what the ranks will do to the real one. So a wrong
key, or a model that a technique cannot serve, is an error within seconds.
"""

import dataclasses
import logging
from dataclasses import dataclass

import torch

from megaplug.base.causal_lm import CausalLM
from megaplug.base.stopwatch import Stopwatch
from megaplug.config import JobConfig, LoraConfig, LossArguments, ModelArguments, ParallelConfig
from megaplug.data.corpus import require_scorable
from megaplug.data.overlap import overlap_share
from megaplug.data.sequences import Scored
from megaplug.energy import PowerPredictor
from megaplug.errors import ConfigError
from megaplug.jobs import gates
from megaplug.jobs.build import prepare_model
from megaplug.jobs.context import (
    JobContext,
    check_extension,
    check_prompts,
    check_seq_len,
    check_token_ids,
    make_context,
)
from megaplug.jobs.export_checks import check_pruning, export_unsupported_reason
from megaplug.jobs.held_out import corpus_for_training
from megaplug.jobs.resume import ResumeState
from megaplug.jobs.teacher import check_recovery_teacher, check_teacher, resolve_distillation
from megaplug.jobs.training_data import TrainingData, pools_of
from megaplug.kernels.support import is_supported
from megaplug.launch.launcher import count_ranks, local_device
from megaplug.models.fast.attention import check_sparse
from megaplug.models.fast.native_sparse import pattern_of
from megaplug.models.io.meta_model import MetaModel
from megaplug.models.io.weight_files import fingerprint
from megaplug.models.structure import find_blocks
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.acceleration import check_packing, check_precision
from megaplug.training.callbacks.user import check_targets

log = logging.getLogger(__name__)

DEMONSTRATION_TOKENS = 1_000_000


@dataclass(frozen=True)
class PreparedJob:
    """All that the ranks need. Spawned ranks are each handed a copy."""

    context: JobContext
    data: TrainingData
    resume: ResumeState
    digests: dict[str, str]  # of the sequences to train on, those to score, and the models' files
    world_size: int
    export_unsupported_reason: str | None

    @property
    def settle_steps(self) -> int:
        gateskip, export = self.context.job.gateskip, self.context.job.export
        settles = gateskip.enabled and export.recover_steps != 0 and export.gates != "drop"
        return gateskip.settle_steps * settles

    @property
    def recovers(self) -> bool:
        """Whether anything is trained for the export's sake."""
        export = self.context.job.export
        exports = export.enabled and not self.export_unsupported_reason
        return exports and bool(self.settle_steps or export.trains)


def prepare_training(
    job: JobConfig,
    folder: RunFolder,
    resume: ResumeState | None = None,
    stopwatch: Stopwatch | None = None,
) -> PreparedJob:
    resume, world_size = resume or ResumeState(), count_ranks(job.parallel.nproc)
    _check_ranks(world_size, job.parallel, job.train.batch_size, job.model.loss_cfg)
    if job.throttle.enabled and job.throttle.predictor_path:
        PowerPredictor.pretrained(job.throttle)
    check_targets(job.callbacks)
    distill = resolve_distillation(job.distill, job.gateskip, job.model.from_scratch)
    context, meta_model = make_context(job, folder, world_size)
    context = dataclasses.replace(context, distill=distill, stopwatch=stopwatch or Stopwatch())
    if resume.checkpoint is None and not resume.trained:
        check_extension(job.data.seq_len, job.model)
    _dry_run(context, meta_model)
    if reason := export_unsupported_reason(context, meta_model) if job.export.enabled else None:
        log.warning("This run will write model/ but no GGUF: %s.", reason)

    corpus, history = corpus_for_training(job, context.tokenizer, resume.checkpoint)
    scored = Scored()
    if job.eval.enabled and resume.checkpoint and not corpus.held_out:
        log.warning("This run is not scored: it may have seen all of the text. Set data.eval.")
    elif job.eval.enabled:
        scored = Scored(require_scorable(corpus.held_out, job.data), job.eval.max_rows)
    check_token_ids(max(corpus.train.highest, corpus.held_out.highest), meta_model)
    pools = pools_of(corpus.train, job.data)
    weights = job.data.weights if len(pools) > 1 else []
    overlaps = {name: overlap_share(own, corpus.train) for name, own in scored.by_source.items()}
    data = TrainingData(corpus.train, scored, job.data, pools, weights, overlaps, history)

    digests = {
        "train": corpus.train.digest(),
        "eval": f"{corpus.held_out.digest()}:{len(scored)}",
        "model": "" if job.model.from_scratch else fingerprint(str(job.model.model_name_or_path)),
        **({"teacher": fingerprint(distill.teacher)} if distill.teacher else {}),
    }
    context = dataclasses.replace(context, special_tokens=corpus.special_tokens)
    _announce(context, data, world_size, meta_model)
    return PreparedJob(context, data, resume, digests, world_size, reason)


def _check_ranks(
    ranks: int, parallel: ParallelConfig, batch_size: int, loss: LossArguments
) -> None:
    # Some ranks then get fewer sequences, and only this loss weighs them by what they have.
    if batch_size % ranks and loss.loss_type != "per_token_loss":
        raise ConfigError(
            f"train.batch_size cannot be {batch_size}. Allowed: a multiple of the "
            f"{ranks} ranks, or any with model.loss_cfg.loss_type=per_token_loss."
        )
    if ranks % parallel.replicas:
        raise ConfigError(
            f"parallel.replicas cannot be {parallel.replicas}. "
            f"Allowed: a divisor of the {ranks} ranks."
        )


def _dry_run(context: JobContext, meta_model: CausalLM) -> None:
    job = context.job
    check_seq_len(job.data.seq_len, meta_model)
    if job.eval.enabled:
        check_prompts(job.generate, context.tokenizer, meta_model)
    asked = job.asked_budgets() if job.eval.enabled else {}
    last_budget = gates.check_budgets(job.gateskip, job.train.length, asked)
    if job.export.enabled:
        check_pruning(job.export, meta_model, last_budget)
        check_recovery_teacher(job.export, context.distill)
    gates.check_saved_gates(job.gateskip, job.model)
    find_blocks(meta_model)
    if context.is_sparse:
        check_sparse(meta_model, training=True)
    if job.data.packing:
        check_packing(meta_model, context.attention, job.model.loss_cfg)
    check_precision(job.train.precision, local_device())
    _check_lora(job.lora, job.model)
    teacher = MetaModel(check_teacher(context), None) if context.distill.teacher else None
    prepare_model(context, MetaModel(meta_model, None), teacher, device=None)
    if not any(parameter.requires_grad for parameter in meta_model.parameters()):
        raise ConfigError("model.freeze leaves nothing to train. Allowed: narrower patterns.")


def _check_lora(lora: LoraConfig, model: ModelArguments) -> None:
    if lora.enabled and model.from_scratch:
        raise ConfigError("lora.enabled cannot be true for a new model, whose weights are random.")
    if lora.enabled and model.loss_cfg.router_bias_update_rate:
        raise ConfigError(
            "model.loss_cfg.router_bias_update_rate must be 0 with LoRA, which freezes the routers."
        )


def _announce(context: JobContext, data: TrainingData, ranks: int, meta_model: CausalLM) -> None:
    job, device = context.job, local_device()
    steps, batch_size = job.train.length, job.train.batch_size
    unit = "packed sequences" if job.data.packing else "sequences"
    log.info(
        "Training %s on %s: %s, %s, %s kernels.",
        job.model.model_id,
        torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        "1 rank" if ranks == 1 else f"{ranks} ranks",
        job.train.precision.replace("auto", "bf16" if context.dtype.itemsize == 2 else "fp32"),
        "Triton" if is_supported(device) else "PyTorch reference",
    )
    if job.lora.enabled:
        trained, total = meta_model.num_parameters(only_trainable=True), meta_model.num_parameters()
        log.info("With LoRA, %s of %s weights are trained.", f"{trained:,}", f"{total:,}")
    if context.is_sparse:
        seen, lengths = pattern_of(meta_model.config).dense_length, data.train.lengths
        log.info(
            "With native-sparse, a token sees up to %s keys, so %.0f%% of tokens skip some.",
            *(f"{seen:,}", 100 * (lengths - seen).clip(min=0).sum() / lengths.sum()),
        )
    if job.model.from_scratch:
        log.info("The model is new: %s random weights.", f"{meta_model.num_parameters():,}")
    if context.distill.teacher:
        log.info(
            "The teacher is %s, at weight %g.", context.distill.teacher, context.distill.weight
        )
    log.info(
        "Size: %d steps of %d %s of up to %d tokens, in micro-batches of %d (%.3g epochs).",
        *(steps, batch_size, unit, job.data.seq_len, context.micro_batch_size),
        steps * batch_size / (data.size + context.synthetic_sequences),
    )
    drawn = steps * batch_size * data.size / (data.size + context.synthetic_sequences)
    for name, pool, weight in zip(data.train.by_source(), data.pools, data.weights, strict=False):
        share = weight / sum(data.weights)
        log.info("From %s: %.0f%% (%.3g epochs).", name, 100 * share, share * drawn / len(pool))
        if share * drawn < 0.5:
            log.warning("So short a run never draws from %s. Raise its weight.", name)
    if job.data.packing:
        full = data.train.lengths.sum() / (data.size * job.data.seq_len)
        log.info("Packed sequences: %s, %.1f%% full.", f"{data.size:,}", 100 * full)
    if device.type == "cpu" and steps * batch_size * job.data.seq_len < DEMONSTRATION_TOKENS:
        log.info("So short a run is a demonstration: every stage is real, but expect a poor model.")
