"""`checkpoints/step-N/`: torch.distributed.checkpoint's files, and a manifest with all else."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaplug import __version__
from megaplug.errors import CheckpointError, DamagedCheckpointError, refuse_newer_format
from megaplug.publishing import make_durable

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-(\d+)")
_KEYS = {"step", "rows_done", "config", "data", "figures", "state"}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        """Raises unless each file is there, at the size that it was written with."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            refuse_newer_format(path, manifest["format_version"], FORMAT_VERSION, CheckpointError)
            if missing := _KEYS - manifest.keys():
                raise ValueError(f"{MANIFEST} lacks {min(missing)}")
            for name, size in manifest["files"].items():
                if (found := (path / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found} bytes, not {size}")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"{path} is not a whole checkpoint: {error}") from None
        return cls(path, manifest)


def listed(folder: Path) -> dict[int, Path]:
    """By step, the oldest first, whole or not."""
    names = (_NAME.fullmatch(path.name) for path in folder.glob("step-*"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def newest(folder: Path) -> tuple[Checkpoint | None, list[str]]:
    """The newest whole checkpoint, and what is wrong with any after it."""
    faults: list[str] = []
    for path in reversed(listed(folder).values()):
        try:
            return Checkpoint.at(path), faults
        except DamagedCheckpointError as error:
            faults.append(str(error))
    return None, faults


def draft_of(folder: Path, step: int) -> Path:
    return folder / f".step-{step}.partial"


def publish(folder: Path, manifest: Mapping[str, Any], keep: int | None) -> Path:
    """Names the step's draft, and only then removes older checkpoints."""
    step = manifest["step"]
    draft, path = draft_of(folder, step), folder / f"step-{step}"
    sizes = {file.name: file.stat().st_size for file in sorted(draft.iterdir())}
    head = {"format_version": FORMAT_VERSION, "megaplug": __version__, "files": sizes}
    (draft / MANIFEST).write_text(json.dumps({**head, **manifest}) + "\n", encoding="utf-8")
    make_durable(draft / MANIFEST, draft)
    if path.exists():  # a damaged one, which the run went back from
        _remove(path)
    draft.rename(path)
    make_durable(folder)

    whole = 0
    for older in [other for number, other in listed(folder).items() if number <= step][::-1]:
        if keep is not None and whole >= keep:
            _remove(older)
        else:
            whole += _is_whole(older)
    return path


def remove_drafts(folder: Path) -> None:
    for draft in folder.glob(".step-*"):
        shutil.rmtree(draft, ignore_errors=True)


def _is_whole(path: Path) -> bool:
    try:
        Checkpoint.at(path)
    except CheckpointError:
        return False
    return True


def _remove(path: Path) -> None:
    """A kill must not leave half of it under its name."""
    shutil.rmtree(doomed := path.with_name(f".{path.name}.old"), ignore_errors=True)
    shutil.rmtree(path.rename(doomed), ignore_errors=True)
