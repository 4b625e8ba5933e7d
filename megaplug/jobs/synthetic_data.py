"""Synthetic training data: sequences that are written by the model as it was given."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megaplug.base import distributed
from megaplug.base.callback import Metrics
from megaplug.base.causal_lm import CausalLM
from megaplug.config import GenerateConfig
from megaplug.data.sequences import TokenSequence, TokenSequences, ids_of
from megaplug.energy.sensors.meter import energy_metrics, measure_energy
from megaplug.evaluation.generation import continue_tokens
from megaplug.jobs.context import JobContext
from megaplug.jobs.prepare import PreparedJob
from megaplug.training.acceleration import should_compile
from megaplug.training.checkpoints.tensors import read_whole
from megaplug.training.failures import explain_failures

log = logging.getLogger(__name__)

_IN_CHECKPOINTS = "data.generated_rows"
TEMPERATURE = 1.0  # the model's own distribution, rare words included
MAX_BATCH_SIZE, WORTH_COMPILING_SEQUENCES = 2048, 8192
GPU_CACHE_SHARE, CPU_CACHE_BYTES = 0.35, 2**30


def with_synthetic_data(prepared: PreparedJob, device: torch.device) -> tuple[PreparedJob, Metrics]:
    """Adds the sequences, new or from the checkpoint, and returns the run's summary so far."""
    if (checkpoint := prepared.resume.checkpoint) is None:
        with explain_failures(prepared.context.micro_batch_size):
            sequences, summary = generate_sequences(prepared.context, prepared.data.train, device)
    else:
        summary = prepared.resume.still_valid(checkpoint.manifest["figures"], prepared.digests)
        saved = read_whole(_IN_CHECKPOINTS, checkpoint.path)
        sequences = [] if saved is None else list(saved.numpy())
    return dataclasses.replace(prepared, data=prepared.data.with_more(sequences)), summary


def for_checkpoint(data: TokenSequences) -> dict[str, torch.Tensor]:
    return {_IN_CHECKPOINTS: torch.from_numpy(np.stack(data.more))} if data.more else {}


def generate_sequences(
    context: JobContext, sequences: Sequence[TokenSequence], device: torch.device
) -> tuple[list[TokenSequence], dict[str, float]]:
    """Returns full-length sequences, and their metrics. Every rank must call it.

    Half open with one token drawn from `sequences`, and half with any of the vocabulary, which
    leads to code, sums and other languages too. Each then goes where the model takes it, past the
    ends of texts, so together they are like the text that the model was trained on.
    """
    job, began = context.job, time.perf_counter()
    if not (count := context.synthetic_sequences):
        return [], {}
    log.info("Generating %s sequences of %d tokens to train on.", f"{count:,}", job.data.seq_len)
    random = np.random.default_rng(job.train.seed)
    known_tokens = len(context.tokenizer)
    openings = [
        [int(random.integers(known_tokens) if row % 2 else random.choice(ids_of(sequences[at])))]
        for row, at in enumerate(random.integers(len(sequences), size=count))
    ]
    model: Any = context.model_on(device)
    compile = count >= WORTH_COMPILING_SEQUENCES and should_compile(
        job.train, device, context.dtype
    )
    config = GenerateConfig([], job.data.seq_len - 1, TEMPERATURE, min_p=0, compile=compile)

    tokens = np.zeros((count, job.data.seq_len), np.int32)
    size = generating_batch_size(model, job.data.seq_len) if distributed.rank() == 0 else 0
    size = int(distributed.all_reduce_sum(torch.tensor(size)))  # the ranks' GPUs may differ

    def write(start: int, warm_up: bool = False) -> list[list[int]]:
        prompts, seed = openings[start : start + size], (job.train.seed * count + start) % 2**63
        return continue_tokens(model, prompts, config, seed, known_tokens, (), warm_up=warm_up)

    if is_metered := job.throttle.enabled and device.type == "cuda":
        write(0, warm_up=True)  # compiling is no part of a token's energy
    with measure_energy(device, is_metered) as metered:
        for start in range(0, count, size)[distributed.rank() :: distributed.world_size()]:
            tokens[start : start + size] = np.hstack([openings[start : start + size], write(start)])
    model = None
    torch.cuda.empty_cache()  # the caches are of a size that training has no use for
    tokens = distributed.all_reduce_sum(torch.from_numpy(tokens)).numpy()
    joules = float(distributed.all_reduce_sum(torch.tensor(metered.joules, dtype=torch.float64)))
    context.stopwatch.lap("writing")
    metrics = energy_metrics("generated_rows", joules, count * config.max_new_tokens)
    return list(tokens), metrics | {"train/generating_time_s": time.perf_counter() - began}


def generating_batch_size(model: CausalLM, seq_len: int) -> int:
    """As many sequences as the KV cache has room for."""
    config, device = model.config.get_text_config(), model.device
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = size * (getattr(config, "num_key_value_heads", None) or heads)
    sequence_bytes = 2 * config.num_hidden_layers * width * seq_len * model.dtype.itemsize
    room: float = CPU_CACHE_BYTES
    if device.type == "cuda":
        room = GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return max(1, min(MAX_BATCH_SIZE, int(room // sequence_bytes)))
