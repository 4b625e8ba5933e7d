"""Which ways to a faster step a job gets: torch.compile, CUDA graphs, FP8 and our kernels."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from megaplug.attachment.handle import Handle
from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.config import LossArguments, ParallelConfig, TrainConfig
from megaplug.data.batches import packed_micro_batches, without_labels
from megaplug.errors import ConfigError
from megaplug.kernels.support import is_supported
from megaplug.models.experts.routers import find_routers
from megaplug.models.fast import backends, native_sparse
from megaplug.training.blocks import prepare_blocks
from megaplug.training.fp8 import convert_to_fp8

log = logging.getLogger(__name__)

WORTH_COMPILING_STEPS, WORTH_CAPTURING_STEPS = 100, 20
FP8_CAPABILITY = (8, 9)


def should_compile(config: TrainConfig, device: torch.device, dtype: torch.dtype) -> bool:
    if config.compile is not None:
        return config.compile
    long_enough = config.length >= WORTH_COMPILING_STEPS or config.precision == "fp8"
    return is_supported(device) and dtype == torch.bfloat16 and long_enough


def should_capture(
    wanted: bool | None, steps: int, parallel: ParallelConfig, handle: Handle
) -> bool:
    """`wanted` is `train.cuda_graph`. Where a wanted graph is impossible, this logs why."""
    device, models = handle.model.device, (handle.model, *handle.frozen_models)
    if not (device.type == "cuda" and steps >= WORTH_CAPTURING_STEPS if wanted is None else wanted):
        return False
    obstacles = {
        "it needs an NVIDIA GPU from Ampere on": not is_supported(device),
        "on several ranks it needs train.cuda_graph=true": wanted is None
        and distributed.world_size() > 1,
        "parallel.cpu_offload updates the weights on the host": parallel.cpu_offload,
        "a model's own code may keep state that a graph would freeze": wanted is None
        and any(map(_has_own_code, models)),
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        log.info("The step does not run as a CUDA graph: %s.", reason)
    return reason is None


def _has_own_code(model: Any) -> bool:
    return bool(model.is_remote_code()) or model.config._attn_implementation == "native-sparse"


def check_precision(precision: str, device: torch.device) -> None:
    has_fp8 = is_supported(device) and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY
    if precision == "fp8" and not has_fp8:
        raise ConfigError(
            "train.precision cannot be 'fp8' here: it needs an NVIDIA GPU from Ada or Hopper on. "
            "Allowed: auto, bf16 or fp32."
        )


def check_packing(meta_model: CausalLM, attention: str, loss: LossArguments) -> None:
    if loss.loss_type == "per_sample_loss":
        raise ConfigError(
            "data.packing cannot be true with loss_type=per_sample_loss, which would take a whole "
            "packed sequence for one sample."
        )
    if attention == "native-sparse" or not backends.mixes_by_attention_alone(meta_model):
        raise ConfigError(
            f"data.packing cannot be true: {type(meta_model).__name__} with {attention} "
            "attention cannot be made to keep the documents of a sequence apart."
        )
    (batch,) = packed_micro_batches([[]], 1, 2, meta_model.device)
    backends.dry_run(meta_model, backends.PACKED, training=False, **without_labels(batch))


def accelerate(
    handle: Handle, config: TrainConfig, device: torch.device, dtype: torch.dtype
) -> None:
    """Applies FP8, torch.compile and activation checkpointing to a model before it is sharded."""
    if config.precision == "fp8":
        log.info("%d linear layers of the blocks run in FP8.", convert_to_fp8(handle))
    compile = should_compile(config, device, dtype)
    models = handle.model, *handle.frozen_models
    if compile and dtype != torch.bfloat16 and any(map(find_routers, models)):
        log.warning("The blocks are not compiled: experts compile in bf16 only.")
        compile = False
    if compile:
        log.info("The first step is slow, because it compiles. train.compile=false turns that off.")
    for technique in handle.techniques:
        technique.prepare(device, dtype, compile)
    prepare_blocks(
        handle,
        compile=compile,
        recompute=config.recompute,
        offload=config.offload_activations,
        fallback_to_eager=not config.compile,
    )


@contextmanager
def training_kernels(handle: Handle, packing: bool, sparse: bool = False) -> Iterator[None]:
    """Uses our experts, and our attention in place of sdpa, or of any kernel when `packing`.

    In a `sparse` run, a teacher is sparse too if it has a pattern, as a copy of the model does.
    """
    with ExitStack() as stack:
        for model in handle.model, *handle.frozen_models:
            attention = backends.PACKED if packing else None
            if sparse and hasattr(model.config, native_sparse.KEY):
                attention = native_sparse.OWN_BATCHES
            stack.enter_context(backends.using(model, attention))
            stack.enter_context(backends.right_padded(model))
        yield
