"""The files of a run."""

import fcntl
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megaplug import __version__
from megaplug.errors import ConfigError
from megaplug.publishing import publishing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def gguf(self) -> Path:
        return self.path / "model.gguf"

    @property
    def folded(self) -> Path:
        return self.path / "model-folded"

    @property
    def pruned(self) -> Path:
        return self.path / "model-pruned"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def power(self) -> Path:
        return self.path / "power.csv"

    @property
    def trace(self) -> Path:
        return self.path / "trace.json.gz"

    @property
    def log(self) -> Path:
        return self.path / "run.log"

    def refuse_if_used(self) -> None:
        models = self.model, self.gguf, self.folded, self.pruned
        results = (*models, self.metrics, self.summary, self.samples)
        if found := [path.name for path in results if path.exists()]:
            raise ConfigError(
                f"hydra.run.dir cannot be {self.path}: it holds an earlier run's "
                f"{', '.join(found)}. Allowed: a new folder, or one without results."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two commands started in the same second are given the same folder. One must give way."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"hydra.run.dir cannot be {self.path}: another run is writing there. "
                    "Allowed: a folder for each run."
                ) from None
            except OSError:
                pass  # some network file systems have no locks
            yield
        finally:
            os.close(descriptor)

    def write_config(self, command: str, config: Mapping[str, Any]) -> None:
        head = {"format_version": FORMAT_VERSION, "megaplug": __version__, "command": command}
        _write(self.path / "run.json", json.dumps({**head, "config": config}, indent=2))

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(metrics)) + "\n")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, **_finite(summary)}
        _write(self.summary, json.dumps(content, indent=2))

    def write_samples(self, samples: list[tuple[str, str]]) -> None:
        records = [{"prompt": prompt, "text": text} for prompt, text in samples]
        _write(self.samples, "\n".join(json.dumps(record) for record in records))


def _finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }


def _write(path: Path, text: str) -> None:
    with publishing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
