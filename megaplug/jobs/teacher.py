"""Works out whether a training job has a teacher, and checks one that `distill.teacher` names."""

import dataclasses
import logging

from megaplug.base.causal_lm import CausalLM
from megaplug.config import DistillConfig, ExportConfig, GateSkipConfig, ModelArguments
from megaplug.distillation.technique import distill_weight
from megaplug.errors import ConfigError, MegaplugError
from megaplug.jobs.context import JobContext, check_seq_len
from megaplug.launch.launcher import local_device
from megaplug.models.fast.attention import usable_attention
from megaplug.models.io import loading
from megaplug.training.acceleration import check_packing

log = logging.getLogger(__name__)


def resolve_distillation(
    distill: DistillConfig, gateskip: GateSkipConfig, from_scratch: bool
) -> DistillConfig:
    """The `distill` block with its weight filled in, and with a teacher only if that is used."""
    weight = distill_weight(distill, gateskip, bool(distill.teacher))
    if weight and from_scratch and not distill.teacher:
        log.info("A new model has nothing to teach, so it is not distilled from itself.")
        weight = 0
    return DistillConfig(weight, distill.teacher if weight else None)


def check_recovery_teacher(export: ExportConfig, distill: DistillConfig) -> None:
    """`distill` is resolved."""
    is_from_start = export.keeps_teacher and not distill.teacher
    learns_text = 0 < (distill.weight or 0) < 1
    if is_from_start and learns_text and export.recover_distill_weight == 1:
        raise ConfigError(
            "export.recover_distill_weight cannot be 1 with export.recover_teacher=training: the "
            "recovery would undo the fine-tuning. Allowed: less, such as 0.5, or "
            "export.recover_teacher=exported."
        )


def open_teacher(context: JobContext) -> tuple[ModelArguments, CausalLM, str]:
    """The named teacher's arguments, its model on the meta device, and its attention kernel."""
    trusted = context.job.model.trust_remote_code
    arguments = ModelArguments(context.distill.teacher, trust_remote_code=trusted)
    meta_model = loading.build_meta_model(arguments, loading.load_config(arguments))
    attention = usable_attention(context.attention, meta_model, local_device(), context.dtype)
    return arguments, meta_model, attention


def teacher_context(context: JobContext) -> JobContext:
    """The same job with its teacher as the model. Without a named one, that is the job's own."""
    if not context.distill.teacher:
        return context
    arguments, _, attention = open_teacher(context)
    return dataclasses.replace(context.with_job(model=arguments), attention=attention)


def check_teacher(context: JobContext) -> CausalLM:
    """Refuses a teacher that cannot read the student's batches, or returns its meta model."""
    try:
        arguments, meta_model, attention = open_teacher(context)
        tokenizer = loading.load_tokenizer(arguments, meta_model.config)
    except MegaplugError as error:
        raise ConfigError(f"distill.teacher cannot be opened. {error}") from error
    if tokenizer.get_vocab() != context.tokenizer.get_vocab():
        raise ConfigError(
            f"distill.teacher cannot be {arguments.model_name_or_path}: its tokenizer is not the "
            "student's. Allowed: a model with the same tokens. A student that is trained from "
            "scratch can take the teacher's, as model.tokenizer_name_or_path."
        )
    check_seq_len(context.job.data.seq_len, meta_model, "teacher")
    if context.job.data.packing:
        try:
            check_packing(meta_model, attention, context.job.model.loss_cfg)
        except MegaplugError as error:
            raise ConfigError(f"With this distill.teacher, {error}") from error
    return meta_model
