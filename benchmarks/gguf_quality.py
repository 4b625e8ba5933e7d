"""Scores GGUF files, whoever made them, against the unrounded model. It prints a Markdown table.

python -m benchmarks.gguf_quality ours.gguf theirs.gguf --model HuggingFaceTB/SmolLM2-135M \
    --texts wikitext.txt novel.txt --choices piqa.jsonl

Each file's weights are dequantized, and run in fp32 in the model's own class. With
--llama-perplexity, that program runs the files instead, and the first should be an unrounded one.
Only that way takes a pruned file.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import quality
from benchmarks.timing import device
from megaplug.attachment.handle import Handle
from megaplug.config import ModelArguments
from megaplug.export.gguf import architectures
from megaplug.export.gguf.layout import Layout
from megaplug.export.gguf.reader import GgufReader
from megaplug.export.saved import SavedModel


def main(arguments: Sequence[str] | None = None) -> None:
    parser = quality.parser_for("benchmarks.gguf_quality", __doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the unrounded one")
    parser.add_argument("--llama-perplexity", metavar="PROGRAM", help="it takes only plain texts")
    options = parser.parse_args(arguments)
    if options.llama_perplexity:
        _print_llama_cpp_scores(options)
    else:
        quality.print_scores(_models(options.model, options.files), options.model, options)


def layout_of(saved: SavedModel) -> Layout:
    """To read any of the model's files by. The reader takes the types from the file."""
    native = architectures.choose(saved.meta_model().config, "native", saved.added_biases).main
    return Layout(saved.weights(), native, "f32")


def _models(model: str, files: Sequence[Path]) -> Iterator[tuple[str, Handle]]:
    saved = SavedModel.open(ModelArguments(model))
    with saved.running(device()) as running:
        yield model, quality.attach_to_score(running)
    layout = layout_of(saved)
    for path in files:
        with saved.running(device(), GgufReader(path, layout)) as running:
            yield _label(path), quality.attach_to_score(running)


def _print_llama_cpp_scores(options: argparse.Namespace) -> None:
    print("| Perplexity, over the first |", " | ".join(path.stem for path in options.texts), "|")
    print("|---" * (len(options.texts) + 1) + "|")
    first: list[float] = []
    for path in options.files:
        scores = [_llama_perplexity(options, path, text) for text in options.texts]
        first = first or scores
        cells = (f"{own:.2f}, {own / base:.3f} x" for own, base in zip(scores, first, strict=True))
        print(f"| {_label(path)} |", " | ".join(cells), "|", flush=True)


def _llama_perplexity(options: argparse.Namespace, file: Path, text: Path) -> float:
    settings = {"-m": file, "-f": text, "-c": options.seq_len, "--chunks": options.most or -1}
    settings["-t"] = torch.get_num_threads()
    command = [options.llama_perplexity, *(str(word) for pair in settings.items() for word in pair)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout)):
        raise SystemExit(f"llama-perplexity gave no result for {file}:\n{done.stdout[-1000:]}")
    return float(found[1])


def _label(path: Path) -> str:
    return f"{path}, {path.stat().st_size / 1e6:,.1f} MB"


if __name__ == "__main__":
    main()
