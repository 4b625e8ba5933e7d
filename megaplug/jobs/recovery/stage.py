"""The stage from top to bottom: settle, choose a start, prune, write text, and train each type."""

import dataclasses
import functools
import gc
import json
import logging
import math
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from megaplug.attachment import model_folder
from megaplug.base import distributed
from megaplug.base.atomic import atomic_write
from megaplug.base.causal_lm import CausalLM
from megaplug.config import ExportConfig, OptimConfig
from megaplug.data.sequences import TokenSequence, TokenSequences, count_targets, evenly_spaced
from megaplug.export.branch_scales import BranchScales
from megaplug.export.saved import SavedModel
from megaplug.jobs.context import JobContext
from megaplug.jobs.recovery import choosing, training
from megaplug.jobs.recovery.choosing import Starts
from megaplug.jobs.recovery.pruning import prune
from megaplug.jobs.recovery.rounding import curvature_batches, start_with_feedback, targets_for
from megaplug.jobs.recovery.teacher import Teacher
from megaplug.jobs.recovery.texts import ExportTexts
from megaplug.jobs.recovery.workspace import Workspace
from megaplug.jobs.recovery.writing import PADDING
from megaplug.models.io.saving import gather_state
from megaplug.quantization.importance import Importance, measure_importance
from megaplug.quantization.technique import Rounding, Target

log = logging.getLogger(__name__)

UNROUNDED = "unrounded"  # the one recovery that serves every type of 8 bits or more
NORM_LR = 1e-4  # beside weights that are trained through their rounding
MOST_WRITTEN = {"cpu": 64, "cuda": 16384}  # sequences, unless export.recover_rows asks for more
STEPS_AFTER_HEALING = 0.25  # through the rounding, as a share of the healing's
_BLOCKS, _RESULT = "blocks.safetensors", "result.json"


@dataclass(frozen=True)
class Recovered:
    """What the export makes its files from."""

    texts: ExportTexts
    starts: Starts
    importance: Importance | None
    workspace: Path | None
    trained: dict[str, SavedModel] = field(default_factory=dict)  # by `rounding_of` a dtype
    metrics: dict[str, Any] = field(default_factory=dict)


def rounding_of(dtype: str, config: ExportConfig) -> str:
    return dtype if dtype in config.lossy_dtypes else UNROUNDED


def recover(
    context: JobContext,
    data: TokenSequences | None,
    device: torch.device,
    settle_steps: int = 0,
    run: JobContext | None = None,
) -> Recovered:
    """Every rank must call it, in a process group if there are any steps to train.

    `run` is the training job that has made the model, if this is its recovery.
    """
    job, options, began = context.job, context.job.export, time.perf_counter()
    saved = SavedModel.open(job.model)
    texts = ExportTexts.of(context, data, saved.meta_model(), device)
    trains = settle_steps or options.trains
    workspace = Workspace(context.folder.recovery, job, texts.digest) if trains else None
    if workspace and settle_steps:
        _settle(context, saved, texts, settle_steps, workspace, device)
        context.stopwatch.lap("settling")
    starts = choosing.choose_starts(context, saved, texts.choosing, device)
    whole, metrics = starts.best, dict[str, Any]()
    if workspace and options.gates == "prune":
        starts, metrics = prune(context, starts, texts, workspace, device)
        context.stopwatch.lap("pruning")
    importance = None
    if options.lossy_dtypes:
        batches = context.batches(texts.calibrating, device)
        with starts.best.running(device) as model:
            importance = measure_importance(model, batches)
    context.stopwatch.lap("exporting")
    recovered = Recovered(
        texts, starts, importance, workspace.path if workspace else None, {}, metrics
    )
    if workspace and options.trains:
        teacher = Teacher.chosen(context, run, whole, texts.choosing, device)
        _Recovery(context, recovered, teacher, workspace, device).train_each_type()
    if settle_steps or recovered.trained:
        recovered.metrics["export/recover_time_s"] = time.perf_counter() - began
    return recovered


def _settle(
    context: JobContext,
    saved: SavedModel,
    texts: ExportTexts,
    steps: int,
    workspace: Workspace,
    device: torch.device,
) -> None:
    """Leaves constants in the model's folder, for this export and any later one to fold."""
    if workspace.has(done := workspace.path / "settled"):
        return
    log.info("Settling the constants that replace the gates, for %d steps.", steps)
    student, means = training.open_student(context, saved), saved.gate_constants(settled=False)
    assert means is not None
    scales = BranchScales(student.model.requires_grad_(False), means.outputs)
    handle = training.build(context, student, [scales], None, steps, device, trains_weights=False)
    optim = OptimConfig(beta1=0.8, max_grad_norm=None, schedule="linear", final_lr_share=1 / steps)
    batch_size, checkpoints = (
        context.micro_batch_size * distributed.world_size(),
        workspace.path / "settling",
    )
    training.fit(context, handle, texts.own, batch_size, steps, optim, checkpoints)
    constants = scales.constants()

    def keep() -> None:
        assert constants is not None
        model_folder.add_settled(Path(str(saved.arguments.model_name_or_path)), constants)
        done.touch()

    distributed.broadcast(keep)


class _Recovery:
    """Trains the weights, once for each way in which they are rounded."""

    def __init__(
        self,
        context: JobContext,
        recovered: Recovered,
        teacher: Teacher,
        workspace: Workspace,
        device: torch.device,
    ) -> None:
        self._context, self._recovered, self._teacher = context, recovered, teacher
        self._workspace, self._device, self._options = workspace, device, context.job.export
        self._steps = self._options.steps
        self._trains_weights = self._options.trains_weights(context.job.lora.enabled)
        self._is_gated = model_folder.saved_gates(context.job.model) is not None

    def train_each_type(self) -> None:
        """A model with something to learn is healed unrounded first. On a grid it barely moves."""
        options, recovered, healed = self._options, self._recovered, None
        wanted = dict.fromkeys(rounding_of(dtype, options) for dtype in options.dtypes)
        results = {}
        serves_every_type = options.gates == "prune" or self._has_more_to_learn()
        learns_text = options.recover_distill_weight < 1 and recovered.texts.own
        needs_healing = serves_every_type or (learns_text and options.lossy_dtypes)
        if options.gates == "prune" or (needs_healing and self._trains_weights):
            healed, results[UNROUNDED] = self._result(UNROUNDED, None)
        for rounding in wanted:
            if rounding == UNROUNDED and not serves_every_type:
                log.info("A file of 8 bits or more loses too little to need a recovery.")
            elif rounding not in results and self._steps:
                recovered.trained[rounding], results[rounding] = self._result(rounding, healed)
        if healed and serves_every_type:
            recovered.trained[UNROUNDED] = healed
        for rounding in (*wanted, UNROUNDED):
            for key, value in results.get(rounding, {}).items():
                recovered.metrics.setdefault(key, value)  # those of the first type

    def _result(self, rounding: str, healed: SavedModel | None) -> tuple[SavedModel, Any]:
        """The trained model and its metrics, which an earlier try may have left."""
        folder = self._workspace.path / rounding
        if not self._workspace.has(folder / _RESULT):
            self._train(rounding, folder, healed)
            gc.collect()
            torch.cuda.empty_cache()
        arguments = self._context.with_model_at(folder / "model").job.model
        blocks = None if rounding == UNROUNDED else folder / _BLOCKS
        metrics = distributed.broadcast(lambda: json.loads((folder / _RESULT).read_bytes()))
        model = SavedModel.open(arguments, blocks)
        distributed.all_reduce_max([0])  # the first rank may remove the folder after this
        return model, metrics

    def _has_more_to_learn(self) -> bool:
        """Whether the student differs from its teacher, or learns from the text, when unrounded."""
        learns_text = self._is_gated and self._options.recover_distill_weight < 1
        return self._teacher.gateless is None or learns_text

    def _train(self, rounding: str, folder: Path, healed: SavedModel | None) -> None:
        context, device, steps, job = self._context, self._device, self._steps, self._context.job
        sequences = self._sequences() if steps else []
        context.stopwatch.lap("writing")
        steps = math.ceil(STEPS_AFTER_HEALING * steps) if healed else steps
        student = training.open_student(context, self._recovered.starts.best, healed)
        whole = self._trains_weights
        targets = self._targets(rounding)
        _choose_what_trains(student.model, whole, targets)
        sample = evenly_spaced(sequences, 256)
        tokens = steps * job.train.batch_size * count_targets(sample) / max(len(sample), 1)
        technique = Rounding(targets, whole, steps, tokens, self._options.recover_lr_factor)
        technique.spare_weights(student.model)
        steps *= any(weight.requires_grad for weight in student.model.parameters())
        teacher = self._teacher.open() if steps else None
        handle = training.build(context, student, [technique], teacher, steps, device, whole)
        checkpoints = folder / "checkpoints"
        if targets and not training.newest_checkpoint(checkpoints):
            log.info("Starting the recovery of %s.", rounding)
            batches = curvature_batches(context, student.model, sequences, device, tokens)
            start_with_feedback(technique, student.model, batches)
            context.stopwatch.lap("rounding")
        else:  # there is nothing to round, or the checkpoint will replace every weight
            technique.start(student.model)

        metrics = {}
        if steps:
            what = "weights" if whole else "scales and norms"
            log.info("Recovering the %s %s, for %d steps.", rounding, what, steps)
            optim = self._optim(rounding, steps)
            arguments = job.train.batch_size, steps, optim, checkpoints
            summary = training.fit(context, handle, sequences, *arguments)
            metrics = {
                "export/recover_steps": steps + (self._steps if healed else 0),
                "export/recover_loss": summary["train/final_loss"],
            }
            if self._options.gates == "prune" and rounding == UNROUNDED:
                metrics["export/heal_loss"] = summary["train/final_loss"]
                metrics["export/heal_time_s"] = summary["train/time_s"]
        self._save(student.model, technique, folder, metrics)
        context.stopwatch.lap("healing" if rounding == UNROUNDED else "recovering")

    def _save(self, model: CausalLM, rounding: Rounding, folder: Path, metrics: Any) -> None:
        blocks, context = gather_state(rounding.packed()), self._context
        if distributed.rank() == 0:
            folder.mkdir(exist_ok=True)
            shutil.rmtree(folder / "model", ignore_errors=True)  # of a try that was stopped here
            save_file(blocks, folder / _BLOCKS)
        # Only `model-pruned/` is cast. A cast would take rounded weights off their grids.
        is_kept = not rounding.targets and self._options.gates == "prune"
        context.save_derived(model, folder / "model", casts=is_kept)
        if distributed.rank() == 0:
            with atomic_write(folder / _RESULT) as temporary:
                temporary.write_text(json.dumps(metrics))
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)

    def _sequences(self) -> list[TokenSequence]:
        """The user's data and the teacher's own writing, half and half unless a key says."""
        texts, needed = self._recovered.texts, self._steps * self._context.job.train.batch_size
        count = self._options.recover_rows
        if count is None or not (count or texts.own):
            count = min(needed // 2 if texts.own else needed, MOST_WRITTEN[self._device.type])
        write = functools.partial(self._teacher.write, count, texts.calibrating, self._device)
        tokens = self._workspace.text(write) if count else ()
        written = [row[row != PADDING] for row in tokens]
        return written + evenly_spaced(texts.own, max(needed - count, -(-needed // 2)))

    def _targets(self, rounding: str) -> dict[str, Target]:
        if rounding == UNROUNDED:
            return {}
        form, importance = self._recovered.starts.best, self._recovered.importance or {}
        return targets_for(form, self._options.architecture, rounding, importance)

    def _optim(self, rounding: str, steps: int) -> OptimConfig:
        factor, optim = self._options.recover_lr_factor, self._context.job.optim
        if rounding == UNROUNDED:
            return dataclasses.replace(optim, lr=factor * optim.lr, warmup_steps=steps // 20)
        decay: dict[str, Any] = {
            "schedule": "linear",
            "warmup_steps": steps // 20,
            "final_lr_share": 0.0,
        }
        return OptimConfig(lr=factor * NORM_LR, max_grad_norm=None, **decay)


def _choose_what_trains(model: CausalLM, whole: bool, rounded: Collection[str]) -> None:
    """The embedding and the head stay as they are: they are large, and get more bits."""
    ends = {
        module.weight for module in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    for name, weight in model.named_parameters():
        if weight in ends or not (whole or weight.ndim == 1 or name in rounded):
            weight.requires_grad_(False)
