"""A run's `.recovery/`, from which a stopped recovery goes on."""

import dataclasses
import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from megaplug import __version__
from megaplug.base import distributed
from megaplug.base.atomic import atomic_write
from megaplug.config import JobConfig
from megaplug.models.io.weight_files import fingerprint

log = logging.getLogger(__name__)


class Workspace:
    """Every rank makes one. Other settings get another folder, so a slip costs no work."""

    def __init__(self, parent: Path, job: JobConfig, data_digest: str) -> None:
        self.path = distributed.broadcast(lambda: parent / _key_of(job, data_digest))
        distributed.broadcast(lambda: self.path.mkdir(parents=True, exist_ok=True))

    def has(self, path: Path) -> bool:
        return distributed.broadcast(path.exists)

    def text(self, write: Callable[[], np.ndarray]) -> np.ndarray:
        """The text that the teacher has written. If there is none yet, every rank calls `write`."""
        if self.has(path := self.path / "text.npy"):
            return np.asarray(distributed.broadcast(lambda: np.load(path, allow_pickle=False)))
        tokens = write()
        if distributed.rank() == 0:
            with atomic_write(path) as temporary, temporary.open("wb") as file:
                np.save(file, tokens)
        return tokens


def clear(parent: Path, finished: Path | None) -> None:
    """Removes the `finished` workspace, and tells of any other."""
    if finished is not None:
        shutil.rmtree(finished)
    if any(parent.glob("*")):
        log.info("%s still holds an unfinished recovery, which had other settings.", parent)
    elif parent.exists():
        parent.rmdir()


def _key_of(job: JobConfig, data_digest: str) -> str:
    export = dataclasses.replace(job.export, check=True, architecture="native", dtype="f16")
    if export.gates == "prune" and job.export.architecture == "k2-horizon":  # it loses whole layers
        export.architecture = job.export.architecture
    settings = [
        *(__version__, fingerprint(str(job.model.model_name_or_path)), data_digest),
        *(job.model.extra, job.model.freeze, vars(export), vars(job.optim), job.lora.enabled),
        *(job.gateskip.settle_steps, job.train.batch_size, job.train.seed, job.data.seq_len),
    ]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
