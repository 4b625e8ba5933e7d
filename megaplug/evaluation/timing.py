"""Measures prefill and decoding throughput, interleaving the models that are compared."""

import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.config import GenerateConfig
from megaplug.evaluation.decoding import EAGER_STEPS
from megaplug.evaluation.generation import continue_tokens
from megaplug.gateskip.gates import remove_gates
from megaplug.models.fast import backends
from megaplug.models.fast.compiling import compile_forward
from megaplug.models.modes import evaluating, overriding
from megaplug.models.structure import find_blocks

Name = TypeVar("Name")

UNTIMED_STEPS = EAGER_STEPS + 2  # the prompt's, and those up to the capture of a CUDA graph


def ungated_twin(model: CausalLM) -> CausalLM:
    """A copy of the model that shares its weights, but has no gates or gate hooks."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    remove_gates(twin)
    return twin


@contextmanager
def prefilling(model: CausalLM, compile: bool) -> Iterator[Callable[[Tensor], Any]]:
    """Yields a function from ids to the last states. A prompt needs the head for one token only."""
    decoder, blocks = find_blocks(model)
    with ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(backends.using(model, None))
        for block in blocks if compile else ():
            forward = compile_forward(block.forward, inference=True)
            stack.enter_context(overriding(block, "forward", forward))
        yield lambda ids: decoder(input_ids=ids, use_cache=False)[0]


def prefill_speed(model: CausalLM, ids: Tensor, compile: bool, passes: int = 1) -> float:
    """Prefill throughput, in tokens a second."""
    with prefilling(model, compile) as run:
        began = now_s(model.device)
        for _ in range(passes):
            run(ids)
        return passes * ids.numel() / (now_s(model.device) - began)


def decode_speed(
    model: CausalLM, prompts: list[list[int]], config: GenerateConfig, seed: int
) -> tuple[float, list[list[int]]]:
    """Tokens a second once the decode loop is under way, and the generated tokens."""
    began: list[float] = []

    def start_clock(steps_done: int) -> None:
        if steps_done == UNTIMED_STEPS:
            began.append(now_s(model.device))

    vocab = model.get_input_embeddings().num_embeddings
    generated = continue_tokens(model, prompts, config, seed, vocab, (), start_clock)
    tokens = len(prompts) * (config.max_new_tokens - UNTIMED_STEPS)
    return tokens / (now_s(model.device) - began[0]), generated


def stock_decode_speed(
    model: Any, prompts: list[list[int]], config: GenerateConfig, seed: int
) -> tuple[float, list[list[int]]]:
    """The same in transformers' own `generate`, which compiles when its cache is static."""
    ids, times = torch.tensor(prompts, device=model.device), list[float]()

    def start_clock(so_far: Tensor, logits: Tensor) -> Tensor:
        if so_far.shape[1] == ids.shape[1] + UNTIMED_STEPS - 1:
            times.append(now_s(model.device))
        return logits

    settings: dict[str, Any] = {"do_sample": config.temperature > 0, "pad_token_id": 0}
    settings |= {"max_new_tokens": config.max_new_tokens, "eos_token_id": None}
    if config.temperature:
        settings |= {"temperature": config.temperature, "min_p": config.min_p, "top_k": None}
    if config.compile:
        settings["cache_implementation"] = "static"
    with torch.random.fork_rng(devices=[model.device] if ids.is_cuda else []):
        torch.manual_seed(seed)
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), logits_processor=[start_clock], **settings
        )
    tokens = len(prompts) * (config.max_new_tokens - UNTIMED_STEPS)
    return tokens / (now_s(model.device) - times[0]), whole[:, ids.shape[1] :].tolist()


def interleaved_medians(
    measures: Mapping[Name, Callable[[int], float]], rounds: int
) -> dict[Name, float]:
    """Each measure's median over the rounds, after one to warm up. It is given the round's number.

    A GPU at its power limit sets its clock by the work just before, so each round has a new order.
    """
    shuffler = random.Random(0)
    results: dict[Name, list[float]] = {name: [] for name in measures}
    for number in range(rounds + 1):
        for name in shuffler.sample(list(measures), len(measures)):
            results[name].append(measures[name](number))
    return {name: statistics.median(values[1:]) for name, values in results.items()}


def now_s(device: torch.device) -> float:
    """The time, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
