"""Turns a composed config into checked dataclasses. Nothing past here sees a DictConfig."""

import copy
import os
import sys
from collections.abc import Sequence

from hydra.conf import HydraConf
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from megaplug.base.redaction import names_a_secret
from megaplug.cli import secrets, sweeps
from megaplug.config import JobConfig
from megaplug.errors import ConfigError

SECRET_IGNORED = "Warning: {} is ignored, and kept out of the run's files. Set HF_TOKEN instead."


def to_job(composed: DictConfig) -> JobConfig:
    try:
        values = secrets.resolve_config(composed)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    if "experiment" in values:
        raise ConfigError("An experiment's file must begin with the line: # @package _global_")
    job = JobConfig.from_mapping(values)
    for key in list(filter(names_a_secret, job.model.extra)):
        del job.model.extra[key]
        print(SECRET_IGNORED.format(f"model.{key}"), file=sys.stderr)
    if job.wandb.mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        job.wandb.mode = os.environ["WANDB_MODE"]
    return job


def job_for(
    composed: DictConfig, hydra_cfg: HydraConf, typed: Sequence[str], steps: int | None = None
) -> JobConfig:
    """With `steps` as `train.steps`, from which other keys may be made."""
    if steps is not None:
        composed = copy.deepcopy(composed)
        composed.train.steps = steps
    job = to_job(composed)
    keys = {
        one.partition("=")[0].lstrip("+")
        for one in hydra_cfg.overrides.task
        if not one.endswith("=null")
    }
    if job.train.epochs and "train.steps" in keys:
        raise ConfigError("train.steps cannot be set beside train.epochs. Set one of them to null.")
    if hydra_cfg.mode == RunMode.MULTIRUN:
        sweeps.name_in_wandb(job, hydra_cfg, typed)
    return job
