"""Times a forward and backward pass through a gated model's blocks, and prints a Markdown table.

python -m benchmarks.skipping_in_training RUN/model --text wikitext.txt --rows 4 16

The gates are frozen, and the pass either masks or really skips. The peer is the same weights
without gates. On a GPU all three are compiled, and none is a CUDA graph.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

import megaplug
from benchmarks import skipping
from benchmarks.timing import WrongResultError
from megaplug.evaluation import timing
from megaplug.gateskip.sampling import samples
from megaplug.models.structure import find_blocks
from megaplug.training.blocks import prepare_blocks

ROUNDS, LENGTH = 5, 512


def main(arguments: Sequence[str] | None = None) -> None:
    parser = skipping.parser_for("benchmarks.skipping_in_training", __doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[4], help=f"of {LENGTH} tokens")
    options = parser.parse_args(arguments)
    model, text = skipping.model_and_text(options)
    if not samples(model.gateskip.config):
        parser.error("only gates that were trained with sampled masks skip in training")
    twin = timing.ungated_twin(model.requires_grad_(True).train())
    handles, gates = [megaplug.attach(one) for one in (model, twin)], model.gateskip
    # Blocks are compiled to gather tokens only if their gates are due to freeze.
    gates.config = dataclasses.replace(gates.config, budget_warmup_steps=0, noise_steps=1)
    for handle in handles:
        prepare_blocks(handle, compile=text.is_cuda, recompute=False)
    print("| Tokens | Ungated, tokens/s | Masking | Skipping | Over masking |\n" + "|---" * 5 + "|")
    for rows in options.rows:
        print(_line(model, twin, skipping.stretches(text, rows, LENGTH)), flush=True)


def _line(model: Any, twin: Any, ids: Tensor) -> str:
    gates, gradients = model.gateskip, {}

    def speed(skips: bool | None, _: int) -> float:
        gates.config = dataclasses.replace(gates.config, skip_in_training=skips)
        gates.steps_done = 1
        decoder, blocks = cast(Any, find_blocks(twin if skips is None else model))
        model.zero_grad()
        began = timing.now_s(ids.device)
        decoder(input_ids=ids, use_cache=False)[0][..., 0].sum().backward()
        elapsed_s = timing.now_s(ids.device) - began
        gradients[skips] = torch.stack([p.grad.float().norm() for p in blocks.parameters()])
        return ids.numel() / elapsed_s

    measures = {skips: functools.partial(speed, skips) for skips in (None, False, True)}
    ungated, masking, skipped = timing.interleaved_medians(measures, ROUNDS).values()
    if not (error := float((gradients[True] / gradients[False] - 1).abs().median())) < 0.05:
        raise WrongResultError(f"half of the gradients' norms are {error:.2g} or more from masking")
    cells = f"{ungated:,.0f} | {masking:,.0f} | {skipped:,.0f} | {skipped / masking:.2f}"
    return f"| {ids.numel():,} | {cells} |"


if __name__ == "__main__":
    main()
