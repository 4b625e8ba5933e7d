"""Builds the student and the teacher of a recovery, and runs the trainer's own loop on them."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from megaplug.attachment.attach import attach_techniques, techniques_in
from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.base.callback import Metrics
from megaplug.base.causal_lm import CausalLM
from megaplug.config import LossArguments, OptimConfig
from megaplug.data.batches import shuffled_steps
from megaplug.data.sequences import TokenSequence
from megaplug.distillation.technique import Distillation
from megaplug.errors import ExportError, NotFiniteError
from megaplug.export.pruning import remove_layers
from megaplug.export.saved import SavedModel
from megaplug.jobs.build import materialize_teacher, open_model
from megaplug.jobs.context import JobContext
from megaplug.jobs.frozen_base import narrowing
from megaplug.launch import signals
from megaplug.models.freezing import freeze
from megaplug.models.io.meta_model import MetaModel
from megaplug.models.technique import Technique
from megaplug.reporting.console import ProgressBar
from megaplug.training.acceleration import accelerate, should_capture, training_kernels
from megaplug.training.callbacks.garbage import FrozenHeap
from megaplug.training.checkpoints import folders
from megaplug.training.checkpoints.checkpointer import Checkpointer
from megaplug.training.loop import train
from megaplug.training.sharding import shard

log = logging.getLogger(__name__)

_LOSS = LossArguments("per_token_loss")


@dataclass(frozen=True)
class Student:
    model: CausalLM
    materialize: Callable[[nn.Module], None]


def open_student(
    context: JobContext, form: SavedModel, healed: SavedModel | None = None
) -> Student:
    """The model in this form, on the meta device where that is possible.

    `healed` is the same after an earlier training, whose weights it then has.
    """
    source = open_gateless(context, form, torch.float32)
    # Both while the layers have the numbers that the user's patterns and the files know them by.
    freeze(source.model, context.job.model.freeze)
    materialize = source.materializer(source.model)
    if form.removed_layers:
        remove_layers(source.model, form.removed_layers)
    if healed is None:
        return Student(source.model, materialize)
    later = open_gateless(context, healed, torch.float32)
    for name, weight in later.model.named_parameters():
        weight.requires_grad_(source.model.get_parameter(name).requires_grad)
    return Student(later.model, later.materializer(later.model))


def open_gateless(context: JobContext, form: SavedModel, dtype: torch.dtype) -> MetaModel:
    """With all its layers, and with the form's edits made to each weight as it is read."""
    source = open_model(form.arguments, context.tokenizer, dtype, context.attention)
    form.apply_to(source.model)
    if (read := source.read) is None or not (edits := form.edits(source.model)):
        return source

    def read_edited(name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        weight = read(name, shape, torch.float32 if name in edits else dtype)
        return edits[name](weight) if weight is not None and name in edits else weight

    return MetaModel(source.model, read_edited)


def build(
    context: JobContext,
    student: Student,
    techniques: Sequence[Technique],
    teacher: MetaModel | None,
    steps: int,
    device: torch.device,
    trains_weights: bool,
) -> Handle:
    """Attaches, accelerates and shards, in the order of `jobs/build.py`.

    Unless it `trains_weights`, the frozen ones are held in the dtype that the run computes in.
    """
    job, model = context.job, student.model
    techniques = [*techniques, *techniques_in(model, None, _LOSS)]
    if teacher is not None:
        weight, chunked = job.export.recover_distill_weight, context.chunk_loss is not None
        distillation = Distillation(
            model, teacher.model, weight, techniques_in(teacher.model), chunked
        )
        techniques.insert(0, distillation)
    handle = attach_techniques(model, techniques, _LOSS, context.chunk_loss)
    if teacher is not None:
        materialize_teacher(distillation, teacher, device, context.dtype, job.parallel)
    compile = job.train.compile if teacher else False  # each branch's hook would compile anew
    settings = dataclasses.replace(
        job.train, steps=max(steps, 1), precision="auto", compile=compile
    )
    accelerate(handle, settings, device, context.dtype)
    is_lean = not trains_weights and job.train.save_dtype != "fp32"
    materialize = narrowing(model, student.materialize, context.dtype if is_lean else torch.float32)
    held = context.dtype, job.parallel, materialize
    shard(model, handle.techniques, device, *held, frees_blocks=is_lean)
    return handle


def newest_checkpoint(checkpoints: Path) -> folders.Checkpoint | None:
    return distributed.broadcast(lambda: folders.newest(checkpoints))[0]


def fit(
    context: JobContext,
    handle: Handle,
    sequences: Sequence[TokenSequence],
    batch_size: int,
    steps: int,
    optim: OptimConfig,
    checkpoints: Path,
) -> Metrics:
    """Trains to the last step, from the newest checkpoint in that folder if it has one."""
    job, device = context.job, handle.model.device
    if (start := newest_checkpoint(checkpoints)) is not None:
        log.info("Resuming the recovery after step %d.", start.step)
    order = shuffled_steps(
        sequences, batch_size, job.train.seed + 1, start.step * batch_size if start else 0
    )
    batches = (context.batches(step, device) for step in order)
    handle.model.eval()  # dropout would have the student learn from other inputs than the teacher's
    with (
        closing(ProgressBar(steps)) as progress,
        training_kernels(handle, packing=False),
        signals.defer_signals() as signal,
    ):
        config = dataclasses.replace(job.checkpoint, keep=1)
        saver = _Checkpointer(checkpoints, config, _describe, signal, start, job.parallel)
        try:
            return train(
                *(handle, batches, steps, optim),
                callbacks=[FrozenHeap()],
                report=progress.update if distributed.rank() == 0 else None,
                checkpointer=saver,
                max_bad_steps=job.train.max_bad_steps,
                cuda_graph=should_capture(job.train.cuda_graph, steps, job.parallel, handle),
            )
        except NotFiniteError:
            raise ExportError(
                "The recovery met a loss that is not finite. Lower export.recover_lr_factor, or "
                "set export.recover_steps=0."
            ) from None


class _Checkpointer(Checkpointer):
    def is_due(self, step: int, steps: int) -> bool:
        """The last step needs no checkpoint, since its result is saved at once."""
        return super().is_due(step, steps + 1)


def _describe(step: int) -> tuple[dict[str, object], dict[str, Tensor]]:
    """The workspace's key stands for the config and the data."""
    return dict.fromkeys(("config", "data", "figures", "rows_done")), {}
