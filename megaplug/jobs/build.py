"""Builds the model to be trained. `prepare_model` is the one place that has the order of things.

The weights stay on the meta device while the model is changed. Each block is then read from disk
just before it is sharded, so no rank ever holds the whole model.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megaplug.attachment import model_folder
from megaplug.attachment.attach import WITHOUT_ADAPTERS, attach
from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.config import GateSkipConfig, JobConfig, ModelArguments, OptimConfig, ParallelConfig
from megaplug.distillation.technique import Distillation
from megaplug.export.narrowing import keep_adapters_narrow
from megaplug.gateskip.gates import gates_of
from megaplug.jobs.context import JobContext, load_model
from megaplug.jobs.frozen_base import check_base, held_dtype, holding
from megaplug.jobs.teacher import open_teacher
from megaplug.models.freezing import freeze
from megaplug.models.io import loading
from megaplug.models.io.meta_model import MetaModel, new_meta_model, saved_meta_model
from megaplug.models.io.remote_code import code_files
from megaplug.models.lora import add_adapters
from megaplug.models.structure import find_blocks
from megaplug.models.token_rows import add_token_rows
from megaplug.training.acceleration import accelerate
from megaplug.training.sharding import shard

log = logging.getLogger(__name__)

# A smaller new model is drawn whole, in transformers' order, so that a seed gives the same model.
MOST_PARAMETERS_DRAWN_WHOLE = 500_000_000


def build_model(context: JobContext, device: torch.device) -> Handle:
    """Opens the job's model and any teacher, and makes them ready to train on this rank."""
    torch.manual_seed(context.job.train.seed)
    student = open_model(
        context.job.model, context.tokenizer, held_dtype(context), context.attention
    )
    code_files(student.model.config)  # fetched now, so that a hub that fails cannot stop the save
    teacher = None
    if context.distill.teacher:
        arguments, _, attention = open_teacher(context)
        teacher = open_model(arguments, context.tokenizer, context.dtype, attention)
    return prepare_model(context, student, teacher, device)


def prepare_model(
    context: JobContext, student: MetaModel, teacher: MetaModel | None, device: torch.device | None
) -> Handle:
    """Freezes, attaches, adds LoRA, accelerates and shards. A dry run has no `device`."""
    job, model = context.job, student.model
    freeze(model, job.model.freeze)
    # By name, since a reference would keep a weight whole after it is sharded.
    backbone = {name for name, _ in model.named_parameters()}
    names = {module: name for name, module in model.named_modules()}
    # Gates that came with the model belong to its teacher too, and the student's will change.
    teaches_itself = job.lora.enabled and context.distill.weight and gates_of(model) is None
    # Before LoRA, so that a teacher which is a copy of the model has no adapters.
    handle = attach(
        model,
        gateskip=_gates_to_attach(job, model),
        distill=context.distill,
        teacher=teacher.model if teacher else WITHOUT_ADAPTERS if teaches_itself else None,
        chunk_loss=context.chunk_loss,
        loss=job.model.loss_cfg,
    )
    # Before LoRA too, which gives the weights other names than they have in the files.
    materialize = student.materializer(model, frozen=held_dtype(context))
    learned = _parameters_of_techniques(handle, backbone, job.optim)
    if job.lora.enabled:
        add_adapters(model, job.lora)
        keep_adapters_narrow(model)
        _train_untrained_tokens(student, context.tokenizer, context.special_tokens)
        for parameter in learned:  # peft has frozen all but its adapters
            parameter.requires_grad_(True)
        check_base(context, model)
    if device is not None:
        if distillation := handle.find(Distillation):
            source = teacher or student
            materialize_teacher(distillation, source, device, context.dtype, job.parallel)
        accelerate(handle, job.train, device, context.dtype)
        if job.lora.enabled:
            materialize = holding(context, student, names, materialize, device)
        settings = context.dtype, job.parallel, materialize
        shard(model, handle.techniques, device, *settings, spares_frozen=job.lora.enabled)
    return handle


def open_model(
    arguments: ModelArguments, tokenizer: Any, dtype: torch.dtype, attention: str
) -> MetaModel:
    """A model on the meta device where that is possible, and otherwise whole, in `dtype`."""
    config = loading.load_config(arguments)
    if arguments.from_scratch:
        loading.fit_to_tokenizer(config, tokenizer)
        size = loading.build_meta_model(arguments, config).num_parameters()
        if size > MOST_PARAMETERS_DRAWN_WHOLE:
            return new_meta_model(arguments, config, attention)
    elif (saved := saved_meta_model(arguments, config, attention)) is not None:
        model_folder.restore_gates(saved.model, arguments)
        return saved
    elif distributed.world_size() > 1:
        log.warning("These weights cannot be read in pieces, so each rank loads them whole first.")
    return MetaModel(load_model(arguments, tokenizer, dtype, attention), None)


def _gates_to_attach(job: JobConfig, model: CausalLM) -> GateSkipConfig:
    """Gates that came with the model keep their budget until it has been scored as it is."""
    config, gates = job.gateskip, gates_of(model)
    budget = gates.budget if gates else config.budget_start
    # LoRA freezes the model itself, and adapts only the layers that were not frozen before.
    frozen = config.freeze_model and not (job.model.from_scratch or job.lora.enabled)
    return dataclasses.replace(
        config, budget_start=budget, budget_warmup_steps=1, freeze_model=frozen
    )


def _parameters_of_techniques(
    handle: Handle, backbone: set[str], optim: OptimConfig
) -> set[nn.Parameter]:
    """The trained parameters that the techniques have added, or have put in groups of their own."""
    groups = (group for one in handle.techniques for group in one.parameter_groups(optim))
    grouped = {parameter for group in groups for parameter in group["params"]}
    if grouped - set(handle.model.parameters()):
        raise ValueError("A technique's parameters must be the model's, to be sharded and saved.")
    named = handle.model.named_parameters()
    return grouped | {p for name, p in named if name not in backbone and p.requires_grad}


def _train_untrained_tokens(student: MetaModel, tokenizer: Any, special: Sequence[int]) -> None:
    names: dict[Tensor, str] = {weight: name for name, weight in student.model.named_parameters()}
    if tokens := add_token_rows(student.model, special, lambda w: student.value_of(names[w], w)):
        log.info(
            "The rows of %s were never trained, so they are trained beside the adapters.",
            ", ".join(tokenizer.convert_ids_to_tokens(tokens)),
        )


def materialize_teacher(
    distillation: Distillation,
    source: MetaModel,
    device: torch.device,
    dtype: torch.dtype,
    parallel: ParallelConfig,
) -> None:
    if (teacher := distillation.teacher).device.type != "meta":
        return
    materialize = source.materializer(teacher, dtype)
    if distributed.world_size() > 1 or parallel.cpu_offload:
        shard(teacher, distillation.teacher_techniques, device, dtype, parallel, materialize)
        return
    for block in find_blocks(teacher)[1]:
        materialize(block)
        block.to(device)
    materialize(teacher)
