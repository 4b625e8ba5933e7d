"""The generation stage: samples from a saved model, and the energy that they take."""

import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import torch

from megaplug.base.causal_lm import CausalLM
from megaplug.energy.sensors.meter import energy_metrics, measure_energy
from megaplug.evaluation.generation import encode_prompts, generate_tokens, texts_of
from megaplug.evaluation.token_compute import compute_by_token
from megaplug.gateskip.gates import gates_of
from megaplug.jobs.context import JobContext
from megaplug.reporting.reporter import Reporter

log = logging.getLogger(__name__)

SHORTEST_METERED_S = 1.0
SHADED_SAMPLES = 8  # each takes a pass


def samples_before_training(context: JobContext, device: torch.device) -> list[str]:
    """What the model as it was given makes of the same prompts, with the same seed."""
    job = context.job
    if job.model.from_scratch or not job.generate.prompts:
        return []
    model = context.model_on(device)
    config = dataclasses.replace(job.generate, compile=False)
    written = generate_tokens(model, context.tokenizer, config, job.train.seed)
    return texts_of(written, context.tokenizer)


def write_samples(
    context: JobContext, model: CausalLM, reporter: Reporter, before: Sequence[str] = ()
) -> None:
    config = context.job.generate
    gates = gates_of(model)
    if gates is not None and config.budget is not None:
        gates.set_budget(config.budget)
    written, metrics = _generate(context, model)
    if metrics:
        reporter.record(metrics)
    texts = texts_of(written, context.tokenizer)
    samples: list[dict[str, Any]] = []
    encoded = encode_prompts(config, context.tokenizer)
    for prompt, text, *tokens in zip(config.prompts, texts, encoded, written, strict=True):
        log.info("Sample: %s%s%s", prompt, "\n" * config.chat, text)
        samples.append({"prompt": prompt, "text": text})
        if before:
            samples[-1]["before"] = before[len(samples) - 1]
        if gates is not None and len(samples) <= SHADED_SAMPLES:
            samples[-1]["compute"] = compute_by_token(model, gates, context.tokenizer, *tokens)
    if samples:
        context.folder.write_samples(samples)


def _generate(context: JobContext, model: CausalLM) -> tuple[list[list[int]], dict[str, float]]:
    """The samples' tokens, and on a GPU their energy.

    The energy leaves compiling out. A short generation repeats until the counter can resolve it.
    """
    job = context.job
    write = functools.partial(
        generate_tokens, model, context.tokenizer, job.generate, job.train.seed
    )
    if not (job.throttle.enabled and model.device.type == "cuda" and job.generate.prompts):
        return write(), {}
    write(warm_up=True)
    with measure_energy(model.device, enabled=True) as metered:
        began, written, times = time.monotonic(), write(), 1
        while time.monotonic() - began < SHORTEST_METERED_S:
            write()
            times += 1
    return written, energy_metrics("generation", metered.joules / times, sum(map(len, written)))
