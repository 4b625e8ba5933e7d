"""Times a trained model's skipping, and prints a Markdown table.

python -m benchmarks.skipping RUN/model --text wikitext.txt --budgets 0.8 0.7

The peers are the same weights without gates: in stock transformers, and on megaplug's own decoding
loop and kernels. On a GPU all three are compiled.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.inputs import load_on_device, new_parser
from benchmarks.timing import WrongResultError, device
from megaplug.base.causal_lm import CausalLM
from megaplug.config import DataConfig, GenerateConfig
from megaplug.data.corpus import held_out_sequences
from megaplug.data.sequences import ids_of
from megaplug.evaluation import timing
from megaplug.gateskip.gates import Gates

ROUNDS, PROMPT_TOKENS = 7, 128
STOCK, UNGATED = "stock", "ungated"

Measure = Callable[[CausalLM, int], float]  # from a model and the round's number, tokens a second


def main(arguments: Sequence[str] | None = None) -> None:
    on_gpu = device().type == "cuda"
    parser = parser_for("benchmarks.skipping", __doc__)
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.8, 0.7])
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 4, 64] if on_gpu else [1])
    parser.add_argument("--prefill", nargs=2, type=int, default=[8, 2048] if on_gpu else [1, 512])
    parser.add_argument("--new-tokens", type=int, default=256 if on_gpu else 64)
    options = parser.parse_args(arguments)
    model, text = model_and_text(options)
    titles = (f"At {budget:g}: over stock, over ungated, kept" for budget in options.budgets)
    print("| | Stock, tokens/s | Ungated |", " | ".join(titles), "|")
    print("|---" * (len(options.budgets) + 3) + "|")
    for line in _lines(_Race(model, options.budgets), text, options):
        print(line, flush=True)


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(module, description)
    parser.add_argument("model", help="a model folder with gates")
    parser.add_argument("--text", type=Path, required=True, help="what data.eval takes")
    return parser


def model_and_text(options: argparse.Namespace) -> tuple[Any, Tensor]:
    model = load_on_device(options.model).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sequences = held_out_sequences(DataConfig(eval=str(options.text), seq_len=512), tokenizer)
    return model, torch.cat([torch.tensor(ids_of(one)) for one in sequences]).long().to(device())


class _Race:
    def __init__(self, model: Any, budgets: Sequence[float]) -> None:
        self.model, self.budgets = model, budgets
        self.gates: Gates = model.gateskip
        self._peers = {STOCK: timing.ungated_twin(model), UNGATED: timing.ungated_twin(model)}

    def line(self, name: str, ours: Measure, stock: Measure, kept: Callable[[], float]) -> str:
        """`kept` gives the share on the text of the gated model's latest round."""

        def gated(budget: float, number: int) -> float:
            self.gates.set_budget(budget)
            speed = ours(self.model, number)
            shares[budget].append(kept())
            return speed

        shares: dict[float, list[float]] = {budget: [] for budget in self.budgets}
        measures: dict[Any, Any] = {b: functools.partial(gated, b) for b in self.budgets}
        for peer, measure in (STOCK, stock), (UNGATED, ours):
            measures[peer] = functools.partial(measure, self._peers[peer])
        speeds = timing.interleaved_medians(measures, ROUNDS)
        cells = [f"{speeds[peer]:,.{int(speeds[peer] < 100)}f}" for peer in self._peers] + [
            f"{speeds[budget] / speeds[STOCK]:.2f}, {speeds[budget] / speeds[UNGATED]:.2f}, "
            f"{sum(own) / len(own):.3f}"
            for budget, own in shares.items()
        ]
        return f"| {name} | {' | '.join(cells)} |"

    @torch.no_grad()
    def kept(self, ids: Tensor, start: int = 0) -> float:
        with self.gates.masking():
            self.model(ids[:8], use_cache=False, logits_to_keep=1)
        return float(self.gates.kept_by_token()[:, start:].mean())


def _lines(race: _Race, text: Tensor, options: argparse.Namespace) -> Iterator[str]:
    compile, (rows, length) = text.is_cuda, options.prefill
    ids = stretches(text, rows, length)
    race.gates.set_budget(min(race.budgets))
    _check(race.model, race.gates, ids, compile)

    def prefill(model: CausalLM, _: int) -> float:
        return timing.prefill_speed(model, ids, compile, passes=3 if compile else 1)

    yield race.line("prefill", prefill, prefill, lambda: race.kept(ids))
    config = GenerateConfig([], options.new_tokens, temperature=1.0, compile=compile)
    written = [ids]

    def decode(loop: Any, batch: int, model: CausalLM, number: int) -> float:
        prompts = stretches(text.roll(997 * number), batch, min(PROMPT_TOKENS, length))
        speed, generated = loop(model, prompts.tolist(), config, number)
        written[0] = torch.cat([prompts, prompts.new_tensor(generated)], 1)
        return float(speed)

    def kept() -> float:
        return race.kept(written[0], -options.new_tokens)

    for batch in options.batches:
        loops = timing.decode_speed, timing.stock_decode_speed
        ours, stock = (functools.partial(decode, loop, batch) for loop in loops)
        yield race.line(f"decoding, B = {batch}", ours, stock, kept)
        if not compile:
            yield race.line("the same, in transformers' `generate`", stock, stock, kept)


def stretches(text: Tensor, count: int, length: int) -> Tensor:
    """(count, length), from all over the text."""
    starts = torch.linspace(0, len(text) - length, count).long().tolist()
    return torch.stack([text[start : start + length] for start in starts])


@torch.no_grad()
def _check(model: CausalLM, gates: Gates, ids: Tensor, compile: bool) -> None:
    """Rounding flips a few masks, so only most tokens must agree."""
    with timing.prefilling(model, compile) as run:
        skipped = run(ids).float()
    with timing.prefilling(model, compile=False) as run, gates.masking():
        masked = run(ids).float()
    errors = (skipped - masked).norm(dim=-1) / masked.norm(dim=-1)
    if not (error := float(errors.median())) < 0.15:
        raise WrongResultError(f"half of the tokens are {error:.2g} or more from masking")


if __name__ == "__main__":
    main()
