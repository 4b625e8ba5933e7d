"""What the process that starts a sweep does, wherever a launcher then runs the jobs."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, open_dict

from megaplug.base.redaction import redacted
from megaplug.cli.composed import job_for
from megaplug.errors import MegaplugError

_started: list[tuple[Path, bool]] = []  # the sweep's folder, and whether it maximizes


class CheckingJobs(Callback):
    """Checks every job's values before the first starts."""

    trains = False  # whether the command is `train`, the only one that is sure to read data.train

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        sweeper, loader = config.hydra.sweeper, GlobalHydra.instance().config_loader()
        given = [f"{key}={values}" for key, values in (sweeper.get("params") or {}).items()]
        parsed = OverridesParser.create(loader).parse_overrides(given + config.hydra.overrides.task)
        values = {one.get_key_element(): _values_of(one) for one in parsed}
        is_grid = config.hydra.runtime.choices["hydra/sweeper"] == "basic"
        for number, overrides in enumerate(_jobs(list(values.values()), is_grid)):
            try:
                _check(loader.load_sweep_config(config, list(overrides)), number)
            except (MegaplugError, HydraException) as error:
                # Hydra would turn any other exception into a warning, and go on.
                own = [
                    word for word, some in zip(overrides, values.values(), strict=True) if some[1:]
                ]
                cause = str(error).partition("Config search path")[0].strip()
                where = f" in the job with {' '.join(own)}" * bool(own)
                sys.exit(redacted(f"Error{where}: {cause}\nNo job was started."))
        _started[:] = [
            (Path(config.hydra.sweep.dir).absolute(), "maximize" in str(sweeper.get("direction")))
        ]


def report_on_sweep() -> None:
    """Ranks the jobs, if this process has started a sweep of several."""
    while _started:
        from megaplug.cli.report import report
        from megaplug.reporting.ranking import jobs_in

        folder, maximizes = _started.pop()
        if len(list(jobs_in(folder))) > 1:
            report(folder, highest=maximizes)


def _values_of(override: Override) -> list[str]:
    """As overrides: each of a sweep's values, or both ends of an interval."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    value: Any = override.value()
    values = (
        (value.start, value.end)
        if override.is_interval_sweep()
        else override.sweep_string_iterator()
    )
    return [f"{override.get_key_element()}={one}" for one in values]


def _jobs(values: list[list[str]], is_grid: bool) -> Iterable[tuple[str, ...]]:
    """A search's jobs are not known yet, so it gets enough to try each value once."""
    if is_grid:
        return itertools.product(*values)
    count = max(map(len, values), default=1)
    return (tuple(some[at % len(some)] for some in values) for at in range(count))


def _check(composed: DictConfig, number: int) -> None:
    """As the job will, with stand-ins for what Hydra tells a job about itself."""
    with open_dict(composed):
        composed.hydra.job.id = composed.hydra.job.num = number
        composed.hydra.runtime.output_dir = str(number)
        HydraConfig.instance().set_config(composed)
        hydra_cfg = HydraConfig.get()
        del composed["hydra"]
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # the job itself gives any warning
            data = job_for(composed, hydra_cfg, ()).data
    finally:
        HydraConfig.instance().cfg = None
    if hydra_cfg.runtime.choices["hydra/launcher"] == "basic":  # other machines have other files
        from megaplug.data.sources.source import require_files

        require_files(data.eval, "data.eval")
        require_files(data.train if CheckingJobs.trains else None, "data.train")
