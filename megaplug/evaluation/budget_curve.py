"""What each budget costs in perplexity, and what it saves in FLOPs and in time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from megaplug.attachment.handle import Handle
from megaplug.base.causal_lm import CausalLM
from megaplug.config import GenerateConfig
from megaplug.data.batches import Batch
from megaplug.evaluation import timing
from megaplug.evaluation.perplexity import score
from megaplug.gateskip.gates import Gates
from megaplug.models.flops import inference_flops
from megaplug.models.structure import find_branches

ROUNDS = 15
PROMPT_TOKENS = TIMED_TOKENS = 32
UNGATED, STOCK = "ungated", "stock"  # the same weights on our decoding loop, and on transformers'


def budget_curve(
    handle: Handle,
    gates: Gates,
    batches: Sequence[Batch],
    budgets: Sequence[float],
    config: GenerateConfig,
) -> dict[str, float]:
    """Metrics named `curve/BUDGET/...` for an attached model, which is left at its own budget."""
    model, own = handle.model, gates.budget
    metrics: dict[str, float] = {}
    real = [batch["attention_mask"].sum(1) for batch in batches]
    tokens_around = sum(row.square().sum() for row in real) / sum(row.sum() for row in real)
    whole = inference_flops(model, float(tokens_around))
    skippable = sum(branch.flops for branch in find_branches(model))
    of_gates = 2 * gates.weight.numel() + 2 * gates.weight.shape[-1] * len(gates.names)

    for budget in budgets:
        gates.set_budget(budget)
        result = score(handle, batches)
        flops = whole - (1 - result.kept) * skippable + of_gates
        metrics |= {
            f"curve/{budget:g}/perplexity": result.perplexity,
            f"curve/{budget:g}/kept": result.kept,
            f"curve/{budget:g}/flops": flops / whole,
        }
    metrics |= _speeds(model, gates, batches, budgets, config)
    gates.set_budget(own)
    return metrics


def _speeds(
    model: CausalLM,
    gates: Gates,
    batches: Sequence[Batch],
    budgets: Sequence[float],
    config: GenerateConfig,
) -> dict[str, float]:
    """Prefill reads a micro-batch's full rows, or on a CPU one. Decoding continues the first."""
    batch = max(batches, key=lambda batch: int(batch["attention_mask"].sum()))
    lengths = batch["attention_mask"].sum(1)
    ids = batch["input_ids"][lengths == lengths.max(), : lengths.max()]
    ids = ids if ids.is_cuda else ids[:1]
    prompt = ids[0, : min(PROMPT_TOKENS, ids.shape[1] // 2)].tolist()
    room = (getattr(model.config, "max_position_embeddings", None) or 2**31) - len(prompt)
    count = min(room, timing.UNTIMED_STEPS + TIMED_TOKENS)
    config, ungated = dataclasses.replace(config, max_new_tokens=count), timing.ungated_twin(model)

    def at(budget: float | None, measure: Callable[[Any, int], float], number: int) -> float:
        if budget is not None:
            gates.set_budget(budget)
        return measure(ungated if budget is None else model, number)

    def stock(one: Any, seed: int) -> float:
        return timing.stock_decode_speed(one, [prompt], config, seed)[0]

    measures: dict[str, Callable[[Any, int], float]] = {
        "prefill": lambda one, _: timing.prefill_speed(one, ids, config.compile),
        "decode": lambda one, seed: timing.decode_speed(one, [prompt], config, seed)[0],
    }
    points = {UNGATED: None, **{f"{budget:g}": budget for budget in budgets}}
    metrics: dict[str, float] = {}
    for work, measure in measures.items():
        turns = {
            f"curve/{name}/{work}_tokens_per_s": functools.partial(at, budget, measure)
            for name, budget in points.items()
        }
        if work == "decode":
            turns[f"curve/{STOCK}/decode_tokens_per_s"] = functools.partial(at, None, stock)
        metrics |= timing.interleaved_medians(turns, ROUNDS)
    return metrics
