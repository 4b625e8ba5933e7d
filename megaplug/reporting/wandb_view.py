"""Mirrors a run to W&B. It never prompts, and its failures never end the run."""

import io
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megaplug.config import WandbConfig
from megaplug.redaction import redacted
from megaplug.reporting.drawing import Plot
from megaplug.reporting.run_folder import RunFolder

log = logging.getLogger(__name__)

SAMPLES = "samples"


class WandbView:
    def __init__(
        self,
        config: WandbConfig,
        name: str | None,
        job: dict[str, Any],
        folder: Path,
        run_id: str | None = None,
        history: Iterable[Mapping[str, float]] = (),
    ) -> None:
        """A resumed run has the same `run_id`, and is given whatever it lacks of `history`."""
        self._next_step = self._step = 0
        self._last_step = job.get("train", {}).get("steps")
        self._uploads_gguf = config.upload_gguf
        self._run: Any = None
        if config.mode == "disabled":
            return
        with self._guarded():
            import wandb

            settings = wandb.Settings(silent=True, console="off")
            wandb.setup(settings)
            online = config.mode != "offline" and wandb.login(prompt=False, verify=False)
            if not online and run_id:  # an offline record cannot be continued, only written anew
                for earlier in folder.glob(f"wandb/offline-run-*-{run_id}"):
                    shutil.rmtree(earlier)
            self._run = wandb.init(
                id=run_id,
                resume="allow" if online and run_id else None,
                mode="online" if online else "offline",
                project=config.project,
                entity=config.entity,
                name=config.name or name,
                group=config.group,
                config=job,
                dir=folder,
                settings=settings,
            )
            if online:
                log.info("W&B: %s", self._run.url)
                self._next_step = self._run.step
            else:
                reason = "" if config.mode == "offline" else "has no login, so it "
                log.info("W&B %slogs offline; `wandb sync` uploads the run later.", reason)
        for metrics in history if self._run else ():
            self.log(metrics)

    def log(self, metrics: Mapping[str, float]) -> None:
        if self._run is not None and metrics["step"] >= self._next_step:
            with self._guarded():
                values = {key: value for key, value in metrics.items() if key != "step"}
                self._step = int(metrics["step"])
                # The last step stays open, so that the pictures need no step of their own.
                self._run.log(values, step=self._step, commit=self._step != self._last_step)

    def show(self, plots: Sequence[Plot], folder: RunFolder, *, sound: bool) -> None:
        """Logs what there is at the end. The GGUF of a run that is not `sound` may be wrong."""
        if self._run is None:
            return
        with self._guarded():
            import wandb
            from PIL import Image

            media: dict[str, Any] = {
                plot.key: wandb.Image(Image.open(io.BytesIO(plot.png)), caption=plot.title)
                for plot in plots
            }
            if samples := folder.read_samples():
                rows = [[redacted(one["prompt"]), redacted(one["text"])] for one in samples]
                media[SAMPLES] = wandb.Table(["prompt", "text"], rows)
            if media:
                self._run.log(media, step=max(self._step, self._run.step), commit=True)
            if self._uploads_gguf and sound and folder.gguf.exists():
                artifact = wandb.Artifact(f"gguf-{self._run.id}", type="model")
                artifact.add_file(str(folder.gguf), policy="immutable", skip_cache=True)
                self._run.log_artifact(artifact)

    def close(self, summary: Mapping[str, Any], *, failed: bool) -> None:
        """Without this, the next job of a sweep would be handed the same run."""
        if self._run is not None:
            with self._guarded():
                self._run.summary.update(dict(summary))
                self._run.finish(exit_code=int(failed))
        self._run = None

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # wandb raises many types, its service's included
            log.warning("W&B has failed, and the run goes on without it: %s", error)
            if self._run is not None:
                with suppress(Exception):
                    self._run.finish(exit_code=1)
            self._run = None
