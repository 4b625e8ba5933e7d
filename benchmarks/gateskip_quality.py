"""Scores trained models against the dense one that they came from, and prints a Markdown table.

python -m benchmarks.gateskip_quality RUN/model --budgets 0.9 0.8 \
    --texts wikitext.txt novel.txt --choices piqa.jsonl
"""

from collections.abc import Iterator, Sequence

from benchmarks import quality
from benchmarks.inputs import load_on_device
from megaplug.attachment.handle import Handle


def main(arguments: Sequence[str] | None = None) -> None:
    parser = quality.parser_for("benchmarks.gateskip_quality", __doc__)
    parser.add_argument("models", nargs="+", help="model folders, with gates or without")
    parser.add_argument("--dense", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--budgets", nargs="*", type=float, help="if not each model's own")
    options = parser.parse_args(arguments)
    models = _models([options.dense, *options.models], options.budgets)
    quality.print_scores(models, options.dense, options)


def _models(paths: Sequence[str], budgets: Sequence[float] | None) -> Iterator[tuple[str, Handle]]:
    for path in paths:
        handle = quality.attach_to_score(load_on_device(path))
        if (gates := handle.gates) is None:
            yield path, handle
            continue
        for budget in budgets or [gates.budget]:
            gates.set_budget(budget)
            yield f"{path} at {budget:g}", handle


if __name__ == "__main__":
    main()
