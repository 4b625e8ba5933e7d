"""Where a training command starts: from nothing, a checkpoint, the trained model, or not at all."""

import dataclasses
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from megaplug.config import JobConfig
from megaplug.errors import CheckpointError, ConfigError
from megaplug.redaction import redacted_json
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.checkpoints import folders
from megaplug.training.checkpoints.folders import Checkpoint

_HOW_IT_RUNS = (
    *("parallel.*", "checkpoint.*", "wandb.*", "throttle.*", "data.cache_dir", "model.model_id"),
    *("train.micro_batch_size", "train.compile", "train.recompute", "train.profile_steps"),
    *("train.max_bad_steps", "model.enable_chunk_loss", "model.chunkloss_plan.*"),
    *("model.attn_implementation", "model.trust_remote_code", "data.max_record_chars"),
)
_AFTER_TRAINING = ("eval.*", "generate.*", "export.*", "gateskip.settle_steps")
# These are compared by the rows that they give, so files may move.
_TEXT = ("data.train", "data.eval", "data.held_out_share", "data.*_field")


@dataclass(frozen=True)
class Start:
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))
    checkpoint: Checkpoint | None = None
    data: Mapping[str, str] | None = None  # the digests of the rows that it has run on
    trained: bool = False  # whether model/ is there
    finished: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def described(job: JobConfig) -> dict[str, Any]:
    config: dict[str, Any] = redacted_json(dataclasses.asdict(job))
    return config


def find_start(folder: RunFolder, job: JobConfig) -> Start:
    """It changes no file. What would overwrite results, or make the run another one, is refused."""
    record = folder.read_record()
    own, faults = folders.newest(folder.checkpoints)
    earlier = record.get("config", {}) if record.get("command") == "train" else {}
    given = None if job.checkpoint.resume == "auto" else Path(job.checkpoint.resume).expanduser()
    repeated = given is None or earlier.get("checkpoint", {}).get("resume") == job.checkpoint.resume
    if not repeated and own and _named(given).path.resolve() == own.path.resolve():
        repeated = True
    if not repeated or not ("id" in record or own):
        folder.refuse_if_used()
        return _from_elsewhere(given, job)

    start = Start(record.get("id") or Start().run_id, own, record.get("data"))
    if folder.model.exists():
        if "id" not in record:
            folder.refuse_if_used()
        finished = bool(record.get("finished"))
        free = _HOW_IT_RUNS + (() if finished else _AFTER_TRAINING + _TEXT)
        if keys := _differences(earlier, job, free):
            folder.refuse_if_used(f" Its config differs in {keys}.")
        return dataclasses.replace(start, trained=True, finished=finished)
    if own is not None:
        _require_same(own, job)
        warnings = [f"{fault}. Going back to step {own.step}." for fault in faults]
        return dataclasses.replace(start, data=own.manifest["data"], warnings=warnings)
    if faults:
        raise CheckpointError(f"{faults[0]}. There is no other: remove it to start from nothing.")

    if keys := _differences(earlier, job, _HOW_IT_RUNS + _AFTER_TRAINING):
        folder.refuse_if_used(f" It has no checkpoint, and its config differs in {keys}.")
        return _from_elsewhere(given, job)
    warnings = ["The earlier run here left no checkpoint, so its steps are run again."]
    return dataclasses.replace(
        _from_elsewhere(given, job),
        run_id=start.run_id,
        warnings=warnings * folder.metrics.exists(),
    )


def require_same_text(start: Start, digests: Mapping[str, str], job: JobConfig) -> None:
    if (
        start.data
        and start.data["train"] != digests["train"]
        and not _may_change(job, "data.train")
    ):
        raise ConfigError(
            f"data.train: {job.data.train} no longer gives the rows that this run was trained on. "
            "The text, the tokenizer, or a key that picks or holds out text has changed. To go on "
            "all the same, add checkpoint.may_change=[data.train]."
        )


def _from_elsewhere(given: Path | None, job: JobConfig) -> Start:
    if given is None:
        return Start()
    _require_same(checkpoint := _named(given), job)
    return Start(checkpoint=checkpoint, data=checkpoint.manifest["data"])


def _named(path: Any) -> Checkpoint:
    """A checkpoint, or the newest in a run folder or its `checkpoints/`."""
    for folder in (path / "checkpoints", path):
        if found := folders.newest(folder.absolute())[0]:
            return found
    if not (path / folders.MANIFEST).exists():
        raise ConfigError(
            f"checkpoint.resume cannot be {path}: it holds no checkpoint. Allowed: auto, a run "
            "folder, or one of its checkpoints/step-N. For a model/, set model.model_name_or_path."
        )
    return Checkpoint.at(path.absolute())


def _require_same(checkpoint: Checkpoint, job: JobConfig) -> None:
    free = (*_HOW_IT_RUNS, *_AFTER_TRAINING, *_TEXT, "gateskip.calibration_rows")
    if keys := _differences(
        checkpoint.manifest["config"], job, (*free, *job.checkpoint.may_change)
    ):
        raise ConfigError(
            f"{checkpoint.path} cannot be resumed with another config: {keys}. Set them back, use "
            "a new hydra.run.dir, or list those that you mean to change in checkpoint.may_change."
        )
    if checkpoint.step > job.train.steps:
        raise ConfigError(
            f"train.steps cannot be {job.train.steps}. Allowed: at least the checkpoint's "
            f"{checkpoint.step}."
        )


def _may_change(job: JobConfig, key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in job.checkpoint.may_change)


def _differences(saved: Mapping[str, Any], job: JobConfig, free: tuple[str, ...]) -> str:
    """A key that the saving release did not have had its default."""
    before = dict(_flat(described(JobConfig()))) | dict(_flat(saved))
    now = dict(_flat(described(job)))
    return ", ".join(
        f"{key} (was {before.get(key)!r}, is {now.get(key)!r})"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not any(fnmatchcase(key, one) for one in free)
    )


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
