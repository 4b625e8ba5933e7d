"""Fine-tunes a model on long rows with each kind of attention, and prints a Markdown table of its
perplexity and of how often it finds a planted key.

python -m benchmarks.retrieval FOLDER HuggingFaceTB/SmolLM2-135M

The rows are State of the Union addresses. Those for training have a few planted keys, which are
asked for at the end. A test row is from the last addresses, which are not trained on. It has one
key, anywhere between the first block and the reach of the control's window. The key is found if the
likeliest token is right at each of its five digits.
"""

import argparse
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.inputs import load_on_device, new_parser
from benchmarks.shapes import job_from
from benchmarks.timing import device, isolated
from megaplug.config import DataConfig, ModelArguments
from megaplug.data.corpus import training_texts
from megaplug.jobs import train
from megaplug.models.io.loading import load_config, load_tokenizer

OWNERS = ("bank", "mill", "farm", "port", "mine", "court", "school", "tower", "bridge", "garden")
TRAINED_KEYS, HELD_OUT_SHARE = 6, 0.1
Row = tuple[list[int], int]  # its tokens, and how many of the last are the key


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    write_rows(options)
    print("| Trained with | Perplexity | Keys found | Dense: perplexity | Keys found |")
    print("|---|---|---|---|---|")
    for name, pattern in contenders(options.length, options.block_size).items():
        print(isolated(measure, name, pattern, options), flush=True)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = new_parser("benchmarks.retrieval", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=8192, help="of a row")
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=150, help="of four rows")
    parser.add_argument("--tests", type=int, default=400, help="planted keys")
    return parser.parse_args(arguments)


def contenders(length: int, size: int) -> dict[str, dict[str, int]]:
    """Both sparse ones see a quarter of a row, the first block included."""
    quarter, window = length // 4, max(length // 16, size)
    return {
        "dense attention": {},
        "native-sparse": {
            "block_size": size,
            "window": window,
            "blocks": (quarter - window) // size - 1,
        },
        "a window": {"block_size": size, "window": quarter - size, "blocks": 0},
    }


def write_rows(options: argparse.Namespace) -> None:
    arguments, draw, length = ModelArguments(options.model), random.Random(0), options.length
    tokenizer, texts = (
        load_tokenizer(arguments, load_config(arguments)),
        training_texts(DataConfig()),
    )
    ids = tokenizer.backend_tokenizer.encode("\n\n".join(texts), add_special_tokens=False).ids
    cut = int((1 - HELD_OUT_SHARE) * len(ids))

    def planted(source: list[int], keys: int) -> Row:
        return plant(tokenizer, source, keys, length, options.block_size, draw)

    trained, held_out = ids[:cut], ids[cut:]
    rows = (planted(trained, TRAINED_KEYS)[0] for _ in range(4 * options.steps))
    options.folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": tokenizer.decode(row)}) + "\n" for row in rows)
    (options.folder / "train.jsonl").write_text("".join(lines))
    tests = {
        "text": [held_out[at : at + length] for at in range(0, len(held_out) - length, length)],
        "keys": [planted(held_out, 1) for _ in range(options.tests)],
    }
    (options.folder / "tests.json").write_text(json.dumps(tests))


def plant(
    tokenizer: Any, source: list[int], keys: int, length: int, block_size: int, draw: random.Random
) -> Row:
    """The row is a little short, since its text may not give the very same tokens again."""

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids

    facts, questions = [], []
    for owner in draw.sample(OWNERS, keys):
        key, opening = str(draw.randrange(10_000, 100_000)), f"The pass key of the {owner} is "
        facts.append(encode(f"\n{opening}{key}. Remember it.\n"))
        questions += encode(f"\nWhat is the pass key of the {owner}? {opening}") + encode(key)
    room = length - 16 - len(questions) - sum(map(len, facts))
    row = source[(start := draw.randrange(len(source) - room)) : start + room]
    last = max(3 * length // 4 - 16 - len(facts[0]), block_size + 1)
    places = sorted((draw.randrange(block_size, last) for _ in facts), reverse=True)
    for place, fact in zip(places, draw.sample(facts, keys), strict=True):
        row[place:place] = fact
    return row + questions, len(encode(key))


def measure(name: str, pattern: dict[str, int], options: argparse.Namespace) -> str:
    attention, run = "native-sparse" if pattern else "sdpa", options.folder / name
    keys: dict[str, Any] = {"model.model_name_or_path": options.model, "data.held_out_share": 0.0}
    keys |= {"model.attn_implementation": attention, "model.native_sparse": pattern}
    keys |= {"data.train": str(options.folder / "train.jsonl"), "data.seq_len": options.length}
    keys |= {"train.steps": options.steps, "train.batch_size": 4, "train.micro_batch_size": 2}
    keys |= {"optim.lr": 2e-4, "optim.warmup_steps": options.steps // 10}
    run.mkdir(exist_ok=True)
    train.run(job_from(keys), run)
    model = load_on_device(str(run / "model"))
    tests = json.loads((options.folder / "tests.json").read_bytes())
    scores = {}
    for kernel in dict.fromkeys([attention, "sdpa"]):
        model.set_attn_implementation(kernel)
        scores[kernel] = (
            f"{perplexity(model, tests['text']):.2f} | {found(model, tests['keys']):.1%}"
        )
    return f"| {name} | {scores[attention]} | {scores['sdpa']} |"


@torch.no_grad()
def perplexity(model: Any, rows: list[list[int]]) -> float:
    batches = torch.tensor(rows, device=device()).split(1)
    return math.exp(
        sum(model(ids, labels=ids, use_cache=False).loss for ids in batches) / len(rows)
    )


@torch.no_grad()
def found(model: Any, rows: list[Row]) -> float:
    right = 0
    for start in range(0, len(rows), 8):
        some = rows[start : start + 8]
        ids = torch.tensor([row for row, _ in some], device=device())
        most = max(count for _, count in some)
        guesses = model(ids, logits_to_keep=most + 1, use_cache=False).logits[:, :-1].argmax(2)
        for (row, count), guess in zip(some, guesses.tolist(), strict=True):
            right += guess[-count:] == row[-count:]
    return right / len(rows)


if __name__ == "__main__":
    main()
