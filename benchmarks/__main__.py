"""Times megaplug and its peers on this GPU, and rewrites the figures and the page that shows them.

pip install -e '.[bench]'
python -m benchmarks
"""

import datetime
import importlib.metadata
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import fp8_quality, generation, loss, page, sampler, step
from benchmarks.inputs import new_parser
from benchmarks.shapes import Shapes, write_text
from benchmarks.timing import Results, isolated

FORMAT_VERSION = 1
PEERS = ("torchao", "liger-kernel", "cut-cross-entropy", "torchtitan")
PACKAGES = ("torch", "triton", "transformers", *PEERS)
PARTS: dict[str, Callable[[Shapes, Path], Results]] = {
    "sampler": lambda shapes, _: isolated(sampler.measure, shapes),
    "loss": lambda shapes, _: isolated(loss.measure, shapes),
    "dense": lambda shapes, folder: step.measure("dense", shapes, folder),
    "moe": lambda shapes, folder: step.measure("moe", shapes, folder),
    "mova": lambda shapes, folder: step.measure("mova", shapes, folder),
    "generation": lambda shapes, _: generation.measure(shapes),
    "fp8": fp8_quality.measure,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser("benchmarks", __doc__)
    parser.add_argument(
        "--only", nargs="*", choices=PARTS, default=list(PARTS), metavar="PART",
        help=f"measure these, each with its peers, and keep the rest:\n{', '.join(PARTS)}",
    )  # fmt: skip
    parser.add_argument("--json", type=Path, default=page.RESULTS, help="where the figures go")
    parser.add_argument("--page", type=Path, default=page.PAGE, help="where the tables go")
    options = parser.parse_args(arguments)
    if options.only and not torch.cuda.is_available():
        sys.exit("Error: the benchmarks need an NVIDIA GPU with 80 GB, such as an H100.")

    results = json.loads(options.json.read_text()) if options.json.exists() else {"parts": {}}
    with tempfile.TemporaryDirectory(prefix="megaplug-benchmarks-") as name:
        shapes, folder = Shapes(), Path(name)
        if {"dense", "moe", "mova", "fp8"} & set(options.only):
            write_text(shapes, folder)
        for part in options.only:
            print(f"Measuring: {part}", flush=True)
            results["parts"][part] = {"rows": PARTS[part](shapes, folder), "on": _machine()}
            results["format_version"] = FORMAT_VERSION
            options.json.write_text(json.dumps(results, indent=1) + "\n")  # a later part may fail
    page.write(results["parts"], options.page)
    print(f"The tables are in {options.page}.")


def _machine() -> Results:
    described = {"gpu": torch.cuda.get_device_name(), "date": str(datetime.date.today())}
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            described[package] = importlib.metadata.version(package)
    return described


if __name__ == "__main__":
    main()
