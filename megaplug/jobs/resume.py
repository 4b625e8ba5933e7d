"""Where a training command starts: from nothing, a checkpoint, the trained model, or not at all."""

import dataclasses
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megaplug.base.callback import Metrics
from megaplug.config import JobConfig
from megaplug.data.sources.source import name_of
from megaplug.errors import CheckpointError, ConfigError
from megaplug.jobs.stored_config import changes
from megaplug.launch.launcher import count_ranks
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.checkpoints import folders
from megaplug.training.checkpoints.folders import Checkpoint

_HOW_IT_RUNS = (
    *("parallel.*", "checkpoint.*", "wandb.*", "throttle.*", "data.cache_dir", "model.model_id"),
    *("train.micro_batch_size", "train.compile", "train.recompute", "train.profile_steps"),
    *("train.max_bad_steps", "train.cuda_graph", "model.enable_chunk_loss"),
    *("model.attn_implementation", "model.trust_remote_code", "data.max_*"),
    *("gateskip.skip_in_training", "train.offload_activations"),
    *("model.chunkloss_plan.*", "report.*", "sweep.*", "callbacks.*", "data.*_field", "data.chat"),
)
_KERNEL = "model.attn_implementation"  # all but native-sparse compute the same
_AFTER_TRAINING = ("eval.*", "generate.*", "export.*", "gateskip.settle_steps")
_OUTSIDE_STEPS = ("gateskip.priming_tokens", "gateskip.calibration_rows")
_SAVING = ("train.save_dtype",)  # free until model/ is there
# These are compared by the tokens that they give, so files may move.
_TEXT = ("data.train*", "data.eval*", "data.held_out_share")
_INSTEAD = (
    " To train on from it, name it or one of its checkpoints as checkpoint.resume in a new folder. "
    "`megaplug eval` and `megaplug export` take its model/."
)


@dataclass(frozen=True)
class ResumeState:
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    checkpoint: Checkpoint | None = None
    data: Mapping[str, str] | None = None  # the digests of what it has run on
    trained: bool = False  # whether model/ is there
    finished: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def sequences_done(self, step: int, batch_size: int) -> int:
        before: int = self.checkpoint.manifest["rows_done"] if self.checkpoint else 0
        return before + (step - self.step) * batch_size

    def still_valid(self, metrics: Mapping[str, Any], digests: Mapping[str, str]) -> Metrics:
        """Drops the scores from before training if the held-out text has changed since."""
        same = self.data is not None and self.data["eval"] == digests["eval"]
        return {k: v for k, v in metrics.items() if same or "perplexity_before" not in k}


def find_resume_state(folder: RunFolder, job: JobConfig) -> ResumeState:
    """Changes no file, and refuses what would overwrite results or make the run another one."""
    record = folder.read_record()
    own, faults = folders.newest(folder.checkpoints)
    earlier = record if record.get("command") == "train" else {}
    past_training = record.get("finished") or folder.model.exists() or folder.exports
    is_ours = "id" in record or (own and not past_training)
    if not (is_ours and _asks_for_its_own(job, earlier, own)):
        folder.refuse_if_used(advice=_INSTEAD if own else "")
        return _new_here(job)

    resume = ResumeState(record.get("id") or ResumeState().run_id, own, record.get("data"))
    if past_training and folder.results():
        return _past_training(folder, job, earlier, resume, bool(record.get("finished")))
    if own is not None:
        return dataclasses.replace(_from_checkpoint(own, faults, job), run_id=resume.run_id)
    if faults:
        raise CheckpointError(f"{faults[0]}. There is no other: remove it to start from nothing.")
    if not folder.results():
        return _new_here(job)
    if keys := _differences(earlier, job, _HOW_IT_RUNS + _SAVING + _AFTER_TRAINING):
        folder.refuse_if_used(f" It has no checkpoint, and its config differs in {keys}.")
    warnings = ["The earlier run here left no checkpoint, so its steps are run again."]
    return dataclasses.replace(_new_here(job), run_id=resume.run_id, warnings=warnings)


def require_same_inputs(resume: ResumeState, digests: Mapping[str, str], job: JobConfig) -> None:
    changed = {key for key, digest in (resume.data or {}).items() if digest != digests.get(key)}
    paths = {"model": job.model.model_name_or_path, "teacher": job.distill.teacher}
    teacher = ("teacher" if "teacher" in digests else "model") if job.export.keeps_teacher else None
    for name, key in ("model", "model.model_name_or_path"), ("teacher", "distill.teacher"):
        is_used = name in digests and not (resume.finished if name == teacher else resume.trained)
        if name in changed and is_used and not _may_change(job, key):
            raise ConfigError(
                f"{key}: the config or weights of {paths[name]} are no longer those that this run "
                f"began with. To go on all the same, add checkpoint.may_change=[{key}]."
            )
    if "train" not in changed or _may_change(job, "data.train"):
        return
    remedy = "To go on all the same, add checkpoint.may_change=[data.train]."
    if resume.checkpoint is not None and resume.checkpoint.manifest["format_version"] == 1:
        remedy = (
            "An earlier release began the run, and this release may tokenize that data "
            f"differently. {remedy}"
        )
    elif resume.trained:
        remedy = "To train on it, use a new hydra.run.dir."
    raise ConfigError(
        f"data.train: {name_of(job.data.train)} no longer gives the tokens that this run was "
        "trained on. The text, the tokenizer, or a key that picks or holds out text has changed. "
        + remedy
    )


def _asks_for_its_own(job: JobConfig, earlier: Mapping[str, Any], own: Checkpoint | None) -> bool:
    """Whether `checkpoint.resume` lets the folder's run go on."""
    if job.checkpoint.resume == "auto" or "checkpoint.resume" not in changes(earlier, job):
        return True
    return own is not None and _named(job)[0].path.resolve() == own.path.resolve()


def _past_training(
    folder: RunFolder,
    job: JobConfig,
    earlier: Mapping[str, Any],
    resume: ResumeState,
    finished: bool,
) -> ResumeState:
    free = _HOW_IT_RUNS + (() if finished else _AFTER_TRAINING + _TEXT)
    if keys := _differences(earlier, job, free):
        folder.refuse_if_used(f" Its config differs in {keys}.", _INSTEAD)
    if not (finished or folder.model.exists()):
        folder.refuse_if_used(" Its model/ is gone.")
    return dataclasses.replace(resume, trained=True, finished=finished)


def _new_here(job: JobConfig) -> ResumeState:
    return ResumeState() if job.checkpoint.resume == "auto" else _from_checkpoint(*_named(job), job)


def _from_checkpoint(checkpoint: Checkpoint, faults: list[str], job: JobConfig) -> ResumeState:
    """`faults` say why each later checkpoint was passed over."""
    _require_same(checkpoint, job)
    _require_states(checkpoint, job)
    warnings = [f"{fault}. Going back to step {checkpoint.step}." for fault in faults]
    warnings += _split_warnings(checkpoint, job)
    return ResumeState(checkpoint=checkpoint, data=checkpoint.manifest["data"], warnings=warnings)


def _split_warnings(checkpoint: Checkpoint, job: JobConfig) -> list[str]:
    saved, kind = checkpoint.manifest, job.model.loss_cfg.loss_type
    other_ranks = saved["state"]["ranks"] != count_ranks(job.parallel.nproc)
    differs = other_ranks or "train.micro_batch_size" in changes(saved, job)
    warning = (
        "The ranks or micro-batches are not the checkpoint's, and with "
        f"model.loss_cfg.loss_type={kind} the loss can depend on them."
    )
    return [warning] * (differs and kind != "per_token_loss")


def _named(job: JobConfig) -> tuple[Checkpoint, list[str]]:
    """A checkpoint, or the newest whole one in a run folder, with the faults of any after it."""
    path = Path(job.checkpoint.resume).expanduser()
    for folder in (path / "checkpoints", path):
        found, faults = folders.newest(folder.absolute())
        if found is not None:
            return found, faults
        if faults:
            raise CheckpointError(f"{faults[0]}. {folder} holds no whole one.")
    if not (path / folders.MANIFEST).exists():
        raise ConfigError(
            f"checkpoint.resume cannot be {path}: it holds no checkpoint. Allowed: auto, a run "
            "folder, or one of its checkpoints/step-N. For a model/, set model.model_name_or_path."
        )
    return Checkpoint.at(path.absolute()), []


def _require_same(checkpoint: Checkpoint, job: JobConfig) -> None:
    free = (*_HOW_IT_RUNS, *_SAVING, *_AFTER_TRAINING, *_TEXT, *_OUTSIDE_STEPS)
    if keys := _differences(checkpoint.manifest, job, (*free, *job.checkpoint.may_change)):
        raise ConfigError(
            f"{checkpoint.path} cannot be resumed with another config: {keys}. Set them back, use "
            "a new hydra.run.dir, or list those that you mean to change in checkpoint.may_change."
        )
    if checkpoint.step > job.train.length:
        raise ConfigError(
            f"train.steps cannot be {job.train.length}. Allowed: at least the checkpoint's "
            f"{checkpoint.step}."
        )


def _require_states(checkpoint: Checkpoint, job: JobConfig) -> None:
    for key, state in checkpoint.manifest["state"]["callbacks"].items():
        wanted = job.callbacks.get(key.removeprefix("callbacks.")) is not None
        if state is None and wanted and not _may_change(job, key):
            raise ConfigError(
                f"{checkpoint.path} lacks the state of {key}, which could not be saved. To go on "
                f"with that callback starting afresh, add checkpoint.may_change=[{key}]."
            )


def _may_change(job: JobConfig, key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in job.checkpoint.may_change)


def _differences(saved: Mapping[str, Any], job: JobConfig, free: tuple[str, ...]) -> str:
    changed = changes(saved, job)
    if not job.gateskip.enabled and "gateskip.enabled" not in changed:
        free = (*free, "gateskip.*")  # they mean nothing to a run that has had no gates all along
    return ", ".join(
        f"{key} (was {before!r}, is {now!r})"
        for key, (before, now) in changed.items()
        if not any(fnmatchcase(key, one) for one in free)
        or (key == _KERNEL and "native-sparse" in (before, now) and not _may_change(job, key))
    )
