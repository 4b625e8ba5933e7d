"""What the quality benchmarks share: texts, multiple-choice questions, and the table of scores."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import megaplug
from benchmarks.inputs import new_parser, read_records
from benchmarks.timing import device
from megaplug.attachment.handle import Handle
from megaplug.base.causal_lm import CausalLM
from megaplug.config import DataConfig
from megaplug.data.batches import micro_batches
from megaplug.data.corpus import held_out_sequences
from megaplug.data.sequences import TokenSequence, evenly_spaced
from megaplug.evaluation.perplexity import score
from megaplug.models.modes import evaluating

TOKENS_AT_ONCE = 2**15 if torch.cuda.is_available() else 2**11


class Questions:
    """The answer is the choice that is likeliest for its length in characters."""

    def __init__(self, path: Path, tokenizer: Any, most: int | None) -> None:
        self.items = read_records(path, most)
        self.rows: list[TokenSequence] = []
        self.starts: list[int] = []
        for item in self.items:
            asked = f"Question: {item['query'].removeprefix('Question: ')}\nAnswer:"
            opening = tokenizer(asked)["input_ids"]
            for choice in item["choices"]:
                rest = tokenizer(f" {choice}", add_special_tokens=False)["input_ids"]
                self.rows.append(np.array(opening + rest, np.int32))
                self.starts.append(len(opening))

    def accuracy(self, handle: Handle) -> float:
        model = handle.model
        order = sorted(range(len(self.rows)), key=lambda at: len(self.rows[at]))
        losses, size = np.zeros(len(order)), TOKENS_AT_ONCE // 128
        for first in range(0, len(order), size):
            group = order[first : first + size]
            (batch,) = micro_batches([self.rows[at] for at in group], size, device())
            with evaluating(model):
                model(**batch, use_cache=False)
            for at, row in zip(group, handle.objective.token_losses.cpu(), strict=True):
                losses[at] = row[self.starts[at] - 1 :].sum()
        ends = np.cumsum([len(item["choices"]) for item in self.items])
        right = [
            np.argmin(own / [max(1, len(choice)) for choice in item["choices"]]) == item["gold"]
            for item, own in zip(self.items, np.split(losses, ends[:-1]), strict=True)
        ]
        return float(np.mean(right))


def parser_for(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(module, description)
    parser.add_argument(
        "--texts", nargs="*", type=Path, default=[], help="each is what data.eval takes"
    )
    parser.add_argument(
        "--choices", nargs="*", type=Path, default=[],
        help='JSONL files, of {"query", "choices", "gold"}',
    )  # fmt: skip
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--most", type=int, help="rows of a text, and questions of a file")
    return parser


def attach_to_score(model: CausalLM) -> Handle:
    loss = megaplug.LossArguments("default")
    return megaplug.attach(model, chunk_loss=megaplug.ChunkLossPlanConfig(), loss=loss)


def print_scores(
    models: Iterable[tuple[str, Handle]], tokenizer_path: str, options: argparse.Namespace
) -> None:
    """Prints a Markdown table, in which each perplexity is also given over the first model's."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_path)
    size, texts = max(1, TOKENS_AT_ONCE // options.seq_len), []
    for path in options.texts:
        rows = held_out_sequences(DataConfig(eval=str(path), seq_len=options.seq_len), tokenizer)
        texts.append(micro_batches(evenly_spaced(rows, options.most), size, device()))
    tasks = [Questions(path, tokenizer, options.most) for path in options.choices]

    titles = [path.name.split(".")[0] for path in (*options.texts, *options.choices)]
    print("| Perplexity, over the first, share kept; accuracy |", " | ".join(titles), "|")
    print("|---" * (len(titles) + 1) + "|")
    first: list[float] = []
    for name, handle in models:
        scores = [score(handle, batches) for batches in texts]
        first = first or [result.perplexity for result in scores]
        cells = [
            f"{result.perplexity:.2f}, {result.perplexity / base:.3f} x"
            + f", {result.kept:.3f}" * (handle.gates is not None)
            for result, base in zip(scores, first, strict=True)
        ]
        cells += [f"{task.accuracy(handle):.1%}" for task in tasks]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
