"""Scores models on GSM8K by the exact match of their greedy answers, and prints a Markdown table.

python -m benchmarks.gsm8k gsm8k_test.jsonl.gz MODEL RUN/model RUN/model.gguf

The file has a chat on each line, whose reply ends in the answer. A model's answer is the last
number that it writes. A GGUF's weights are dequantized into the model that is named before it.
A model without a chat template is shown the first few of `--examples` instead, as plain text.
"""

import argparse
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch

from benchmarks.gguf_quality import layout_of
from benchmarks.inputs import load_on_device, new_parser, read_records
from benchmarks.timing import device
from megaplug.config import GenerateConfig, ModelArguments
from megaplug.evaluation.generation import generate_tokens, texts_of
from megaplug.export.gguf.reader import GgufReader
from megaplug.export.saved import SavedModel
from megaplug.gateskip.gates import remove_gates
from megaplug.models.io.loading import load_config, load_tokenizer

SHOTS, QUESTION = 4, "Question:"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser("benchmarks.gsm8k", __doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("models", nargs="+", help="folders, hub ids and GGUF files")
    parser.add_argument("--examples", type=Path, help="problems that are not scored")
    parser.add_argument("--most", type=int, help="problems")
    parser.add_argument("--new-tokens", type=int, default=320)
    parser.add_argument("--batch", type=int, default=256 if device().type == "cuda" else 16)
    options = parser.parse_args(arguments)
    if options.models[0].endswith(".gguf"):
        parser.error("a GGUF needs its model before it")
    chats = [record["messages"] for record in read_records(options.problems, options.most)]

    print("| | Exact match | Standard error |\n|---|---|---|")
    folder = ""
    for name in options.models:
        folder = folder if name.endswith(".gguf") else name
        right = _right_answers(_load(folder, name), folder, chats, options) / len(chats)
        print(
            f"| {name} | {right:.1%} | {math.sqrt(right * (1 - right) / len(chats)):.1%} |",
            flush=True,
        )


@torch.no_grad()
def _load(folder: str, name: str) -> Any:
    model = load_on_device(folder)
    if name != folder:
        remove_gates(model)
        reader = GgufReader(Path(name), layout_of(SavedModel.open(ModelArguments(folder))))
        for key, weight in model.named_parameters():
            weight.copy_(reader.as_parameter(key, weight.shape, device()))
    return model


def _right_answers(model: Any, folder: str, chats: list[Any], options: argparse.Namespace) -> int:
    arguments = ModelArguments(folder)
    tokenizer, right = load_tokenizer(arguments, load_config(arguments)), 0
    is_chat = bool(tokenizer.chat_template)
    shown = read_records(options.examples, SHOTS) if options.examples else []
    opening = "".join(
        f"{_asked(one['messages'])} {one['messages'][-1]['content']}\n\n" for one in shown
    )
    for start in range(0, len(chats), options.batch):
        some = chats[start : start + options.batch]
        questions = [chat[-2]["content"] if is_chat else opening + _asked(chat) for chat in some]
        config = GenerateConfig(questions, options.new_tokens, temperature=0, chat=is_chat)
        replies = texts_of(generate_tokens(model, tokenizer, config, 0), tokenizer)
        for chat, reply in zip(some, replies, strict=True):
            answer = last_number(reply if is_chat else reply.partition(QUESTION)[0])
            right += answer is not None and answer == last_number(chat[-1]["content"])
    return right


def _asked(chat: list[Any]) -> str:
    return f"{QUESTION} {chat[-2]['content']}\nAnswer:"


if __name__ == "__main__":
    main()
