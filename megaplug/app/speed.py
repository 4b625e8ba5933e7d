"""Which of the ways to a faster step a job gets, and what they ask of its model and machine."""

import importlib.util
import logging
from contextlib import AbstractContextManager
from typing import Any

import torch

from megaplug.app.setting import Setting
from megaplug.errors import ConfigError
from megaplug.models import backends
from megaplug.training.blocks import prepare_blocks

log = logging.getLogger(__name__)

WORTH_COMPILING_STEPS = 100
FP8_CAPABILITY = (8, 9)


def compiles(setting: Setting, device: torch.device) -> bool:
    train = setting.job.train
    if train.compile is not None:
        return train.compile
    long_enough = train.steps >= WORTH_COMPILING_STEPS or train.precision == "fp8"
    return device.type == "cuda" and setting.dtype == torch.bfloat16 and long_enough


def check(setting: Setting, skeleton: Any, device: torch.device) -> None:
    job = setting.job
    if job.data.packing and not backends.mixes_by_attention_alone(skeleton):
        raise ConfigError(
            f"data.packing cannot be true: {type(skeleton).__name__} cannot be made to keep the "
            "documents of a row apart."
        )
    if job.data.packing and setting.attention == "native-sparse":
        raise ConfigError(
            "data.packing cannot be true with model.attn_implementation=native-sparse."
        )
    if job.train.precision != "fp8":
        return
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise ConfigError(
            "train.precision cannot be 'fp8' here: it needs an NVIDIA GPU from Ada or Hopper on. "
            "Allowed: auto, bf16 or fp32."
        )
    if importlib.util.find_spec("torchao") is None:
        raise ConfigError("train.precision=fp8 needs torchao. Run `make fp8`, or install it.")


def prepare(setting: Setting, model: Any, device: torch.device) -> None:
    """Changes an attached model that is not yet sharded."""
    train = setting.job.train
    if train.precision == "fp8":
        from megaplug.training.fp8 import convert_to_fp8

        log.info("%d linear layers of the blocks run in FP8.", convert_to_fp8(model))
    if compile := compiles(setting, device):
        log.info("The first step compiles the blocks, which train.compile=false leaves out.")
    prepare_blocks(model, compile=compile, recompute=train.recompute, forgiving=not train.compile)


def kernels(setting: Setting, model: Any) -> AbstractContextManager[None]:
    """Our attention stands in for sdpa, and for any other kernel when rows are packed."""
    like_sdpa = setting.attention == "sdpa" and backends.mixes_by_attention_alone(model)
    return backends.using(model, backends.ROWS if like_sdpa or setting.job.data.packing else None)
