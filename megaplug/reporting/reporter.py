"""Sends a run's metrics and figures to the run folder and to its views."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from megaplug.publishing import make_durable
from megaplug.reporting.closing_table import closing_table
from megaplug.reporting.console import ProgressBar
from megaplug.reporting.run_folder import RunFolder
from megaplug.reporting.wandb_view import WandbView

log = logging.getLogger(__name__)


class Reporter:
    """Rank 0 has one. Leaving it prints the closing table, after a failure too."""

    def __init__(self, folder: RunFolder, wandb: WandbView | None = None, steps: int = 0) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = {}
        self._wandb = wandb
        self._unwritten: list[Mapping[str, float]] = []
        self._progress = ProgressBar(steps)

    def step(self, metrics: Mapping[str, float]) -> None:
        self._unwritten.append(metrics)
        with suppress(OSError):  # a checkpoint that is about to fail may have filled the disk
            self._flush()
        self._progress.update(metrics)
        if metrics["step"] == self._progress.steps:
            self._progress.close()
        if self._wandb is not None:
            self._wandb.log(metrics)

    def secure_steps(self) -> None:
        """So that no checkpoint outlasts the steps that led to it."""
        with suppress(OSError):
            self._flush()
            make_durable(self.folder.metrics)

    def _flush(self) -> None:
        if self._unwritten:
            self.folder.append_metrics(self._unwritten)
            self._unwritten = []

    def record(self, figures: Mapping[str, Any]) -> None:
        """Writes at once, so that a later stage's failure loses no earlier figure."""
        self._flush()
        self.summary.update(figures)
        self.folder.write_summary(self.summary)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._progress.close()
        if self._wandb is not None:
            self._wandb.close(self.summary, failed=error is not None)
        if self.summary or error is None:
            log.info("%s", closing_table(self.summary, self.folder))
