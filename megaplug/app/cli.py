"""The way in from a command line. This is the only module that imports Hydra."""

import dataclasses
import os
import re
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaplug.app import sizing
from megaplug.config import JobConfig
from megaplug.errors import ConfigError, MegaplugError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the configs inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

INTERRUPTED = 130


def register() -> None:
    """Gives Hydra the dataclasses' defaults, and the resolvers that experiments use.

    The defaults go in as a plain mapping. A structured schema would refuse the model's extra keys,
    and its messages do not say what is allowed.
    """
    ConfigStore.instance().store(name="schema", node=dataclasses.asdict(JobConfig()))
    OmegaConf.register_new_resolver("by_machine", sizing.by_machine, replace=True)
    OmegaConf.register_new_resolver("share_of", sizing.share_of, replace=True)


def to_job(composed: DictConfig) -> JobConfig:
    """The checked dataclasses. Nothing past this point sees a DictConfig."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    job = JobConfig.from_mapping(values)
    if job.wandb.mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        job.wandb.mode = os.environ["WANDB_MODE"]
    return job


def admit_unknown_keys(arguments: list[str]) -> list[str]:
    """Marks `block.key=value` as an addition where the schema lacks the key.

    Hydra would only advise adding a plus sign. This way a model's own config key just works, and a
    misspelt key gets our message, which names the nearest.
    """
    schema = dataclasses.asdict(JobConfig())

    def unknown(argument: str) -> bool:
        match = re.match(r"(\w+)((?:\.\w+)+)=", argument)
        if match is None or match[1] == "hydra":
            return False
        node: Any = schema
        for part in (match[1] + match[2]).split("."):
            if not isinstance(node, dict) or part not in node:
                return True
            node = node[part]
        return False

    return [f"++{argument}" if unknown(argument) else argument for argument in arguments]


def main(command: str) -> None:
    """Runs `train`, `eval`, `generate` or `export` with the overrides on the command line."""
    register()
    sys.argv[1:] = admit_unknown_keys(sys.argv[1:])
    failures = []

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def run(composed: DictConfig) -> None:
        try:
            job = to_job(composed)
            settings = HydraConfig.get()
            _start(
                command, job, Path(settings.runtime.output_dir), settings.mode == RunMode.MULTIRUN
            )
        except MegaplugError as error:  # caught here, so that a sweep's other jobs still run
            print(f"Error: {error}", file=sys.stderr)
            failures.append(error)

    try:
        run()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    if failures:
        sys.exit(1)


def _start(command: str, job: JobConfig, folder: Path, sweeping: bool) -> None:
    # These bring torch, which `--help` and a wrong value do not wait for.
    from megaplug.app import launch, saved_model, train

    if sweeping and launch.launched_externally():
        raise ConfigError("A sweep cannot run under torchrun. Start it with parallel.nproc.")
    if command == "train":
        train.run(job, folder)
    elif launch.is_first_process():  # the other commands use one device
        saved_model.run(command, job, folder)
