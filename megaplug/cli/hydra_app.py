"""Runs `train`, `eval`, `generate` and `export` as a Hydra app.

The arguments are tidied and rid of secrets before Hydra sees them. Its composed config then becomes
checked dataclasses, and an error that the user can mend ends as a message, not a traceback.
"""

import argparse
import functools
import gc
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import hydra
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig

from megaplug.base.redaction import names_a_secret, redacted
from megaplug.base.stopwatch import Stopwatch
from megaplug.cli import overrides, secrets, sweep_start, sweeps
from megaplug.cli.composed import SECRET_IGNORED, job_for
from megaplug.cli.groups import CONF, register
from megaplug.config import JobConfig
from megaplug.config.checking import is_target, sources_in
from megaplug.errors import ConfigError, MegaplugError, Stopped
from megaplug.launch import signals
from megaplug.reporting.console import console
from megaplug.reporting.run_folder import RunFolder

_EXTRAS = {"hydra/sweeper/optuna": "optuna", "hydra/launcher/submitit": "slurm"}


def main(command: str, started_as: Sequence[str] = ()) -> None:
    """Runs `train`, `eval`, `generate` or `export` with the overrides on the command line.

    `started_as` is how to start it again, if it is not a script.
    """
    register()
    sweep_start.CheckingJobs.trains = command == "train"
    for secret in filter(overrides.is_secret, sys.argv[1:]):  # Hydra and W&B store the arguments
        sys.argv.remove(secret)
        print(SECRET_IGNORED.format(secret.partition("=")[0]), file=sys.stderr)
    sys.argv[1:] = map(overrides.mend, overrides.overrides_first(sys.argv[1:]))
    sys.argv[1:] = map(secrets.conceal, sys.argv[1:])
    started_as = started_as or [sys.executable, sys.argv[0]]
    program = [*started_as, *_config_flags()]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # has Hydra raise its errors, so that we can word them
    failures, swept_jobs, process, typed = [], [], os.getpid(), sys.argv[1:]

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def run(composed: DictConfig) -> float | None:
        stopwatch = Stopwatch()
        register()  # a launcher may have brought this function to a new process
        if swept := (hydra_cfg := HydraConfig.get()).mode == RunMode.MULTIRUN:
            swept_jobs.append(os.path.abspath(hydra_cfg.sweep.dir))
        try:
            with signals.requeue_on_warning(), signals.raise_on_signal():
                make_job = functools.partial(job_for, composed, hydra_cfg, typed)
                return _start(command, make_job, hydra_cfg, program, stopwatch)
        except Exception as error:
            # Caught here, so that a sweep's other jobs still run, and Hydra adds no line.
            if swept:
                folder = RunFolder(Path(hydra_cfg.runtime.output_dir))
                failures.append(sweeps.explain_failure(error, folder))
            elif isinstance(error, MegaplugError):
                failures.append(str(error))
            else:
                sys.exit(redacted("".join(traceback.format_exception(error)).rstrip()))
            print(f"Error: {redacted(failures[-1])}", file=sys.stderr)
            if os.getpid() != process:  # the launcher stores what is raised
                raise MegaplugError(redacted(failures[-1])) from None
            if isinstance(error, sweeps.UnknownObjectiveError) and len(swept_jobs) == 1:
                sys.exit(1)  # every other trial would train in vain too
            return None

    try:
        try:
            run()
        except ValueError:  # Optuna has no best trial to name
            if not 0 < len(failures) == len(swept_jobs):
                raise
        except MegaplugError as error:  # of a job that a launcher has run in another process
            failures.append(str(error))
            print(f"Error: {redacted(str(error))}", file=sys.stderr)
        if command in ("train", "eval"):
            sweep_start.report_on_sweep()
    except KeyboardInterrupt as error:
        hints = [_sweep_resume_hint(started_as, sweep) for sweep in swept_jobs[:1]]
        print("Interrupted.", *hints, file=sys.stderr)
        sys.exit(128 + (error.signal if isinstance(error, Stopped) else signal.SIGINT))
    except MegaplugError as error:
        sys.exit(f"Error: {redacted(str(error))}")
    except OverrideParseException as error:
        sys.exit(
            f"Error: cannot read the override {_describe_override(error.override)}. Quote each "
            "text inside a list, and the whole for the shell: "
            "\"model.freeze=['model.layers.{0-3}']\""
        )
    except HydraException as error:
        message = str(error).partition("Config search path")[0].strip()
        extras = (extra for group, extra in _EXTRAS.items() if f"not find '{group}" in message)
        hints = [f"\nInstall the {extra} extra." for extra in extras]
        sys.exit(" ".join([f"Error: {redacted(message)}", *hints]))
    except BrokenPipeError:  # as in `--help | head`
        console.on_broken_pipe()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:  # reading has errors of its own, so this is about writing
        sys.exit(f"Error: {error}. Check that hydra.run.dir can be written to, and has room.")
    if failures:
        sys.exit(1)


def _sweep_resume_hint(started_as: Sequence[str], sweep: str) -> str:
    words = [*started_as, overrides.override_for("hydra.sweep.dir", sweep)]
    words += (word for word in sys.argv[1:] if "hydra.sweep.dir=" not in word)
    line = redacted(shlex.join(words))
    return f"To go on with the whole sweep, run this{secrets.reminder(line)}:\n  {line}"


def _resume_command(words: Sequence[str], folder: Path) -> tuple[str, str]:
    line = shlex.join([*words, overrides.override_for("hydra.run.dir", str(folder))])
    return line, secrets.reminder(line)


def _describe_override(override: str) -> str:
    """Names an override that cannot be parsed, by its key alone if it may hold a secret."""
    secret = any(map(names_a_secret, re.findall(r"(\w+)\s*[=:]", override)))
    return f"of {override.partition('=')[0]}" if secret else redacted(override)


def _config_flags() -> list[str]:
    """The command line's --config-* flags, without the overrides, which a sweep's jobs vary."""
    parser = argparse.ArgumentParser(add_help=False)
    for name in ("dir", "name", "path"):
        parser.add_argument(f"--config-{name}", f"-c{name[0]}", dest=name)
    parser.add_argument("--cfg", "-c")
    flags = vars(parser.parse_known_args()[0])
    return [f"--config-{name}={flags[name]}" for name in ("dir", "name", "path") if flags[name]]


def _start(
    command: str,
    make_job: Callable[..., JobConfig],
    hydra_cfg: HydraConf,
    program: list[str],
    stopwatch: Stopwatch,
) -> float | None:
    """Runs one job, and returns its objective for a sweeper."""
    job = make_job()
    if command == "train" and "RANK" not in os.environ:  # other ranks would wait for this one
        from megaplug.data.sources.source import require_files

        require_files(job.data.train, "data.train")
        require_files(job.data.eval, "data.eval")
    # These bring torch, which `--help` and a wrong value do not wait for.
    gc.disable()  # collecting during these imports finds nothing, and slows them by a third
    from megaplug.jobs import saved_model, train
    from megaplug.launch import launcher

    gc.enable()
    stopwatch.lap("importing")

    folder, swept = Path(hydra_cfg.runtime.output_dir), hydra_cfg.mode == RunMode.MULTIRUN
    if not launcher.join_submitit() and swept and launcher.launched_externally():
        raise ConfigError("A sweep cannot run under torchrun. Start it with parallel.nproc.")
    if job.callbacks or any(map(is_target, sources_in(job.data.train) + sources_in(job.data.eval))):
        given = [s.path for s in hydra_cfg.runtime.config_sources if s.provider == "command-line"]
        sys.path += [place for place in (*given, hydra_cfg.runtime.cwd) if place not in sys.path]
    if command == "train":
        own = overrides.raw_overrides(hydra_cfg.overrides.task)
        hydras = overrides.raw_overrides(hydra_cfg.overrides.hydra)
        searched = [one for one in hydras if "hydra.searchpath=" in one]
        resuming = functools.partial(_resume_command, [*program, *own, *searched])
        train.run(job, folder, resuming, stopwatch, make_job)
    elif launcher.is_first_process():  # the other commands use one device
        saved_model.run(command, job, folder, stopwatch)
    searches = swept and hydra_cfg.runtime.choices["hydra/sweeper"] != "basic"
    return sweeps.objective_of(job, RunFolder(folder), searches and launcher.is_first_process())
