"""Times a whole training step on long rows, with native-sparse attention and with cuDNN's dense
attention, and prints a Markdown table.

python -m benchmarks.long_context FOLDER

FOLDER gets a random model of Llama-3.2-1B's shape. A step has one row, or 16,384 tokens if that is
more. Both sides are our training command, with the same settings.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import shapes as sizes
from benchmarks import step
from benchmarks.inputs import new_parser
from benchmarks.timing import Results, device, isolated

LENGTHS = (8192, 32768, 65536, 131072)
STEP_TOKENS, TIMED_TOKENS = 16384, 2**18
LONGEST_CAPTURED = 32768  # in a longer step, a CUDA graph has nothing to save


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser("benchmarks.long_context", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--recompute-from", type=int, default=131072, metavar="LENGTH")
    options = parser.parse_args(arguments)
    folder = options.folder
    isolated(sizes.write_model, shapes_for(max(options.lengths)), "dense", folder)
    print("| Tokens a row | Dense, tokens/s | Sparse | Speed | Dense, peak GiB | Sparse |")
    print("|---|---|---|---|---|---|")
    for length in options.lengths:
        shapes, recompute = shapes_for(length), length >= options.recompute_from
        sizes.write_text(shapes, folder / str(length), batches=4)
        dense = isolated(run, "sdpa", shapes, recompute, folder, [])
        sparse = isolated(run, "native-sparse", shapes, recompute, folder, dense["losses"])
        speeds = [row["tokens_per_s"] for row in (dense, sparse)]
        cells = [
            f"{length:,}",
            *(f"{one:,.0f}" for one in speeds),
            f"{speeds[1] / speeds[0]:.2f} x",
        ]
        cells += [f"{row.get('bytes', 0) / 2**30:.1f}" for row in (dense, sparse)]
        print(f"| {' | '.join(cells)} |", flush=True)


def shapes_for(length: int) -> sizes.Shapes:
    rows = max(1, STEP_TOKENS // length)
    steps = 4 if length <= LONGEST_CAPTURED else 1, max(2, TIMED_TOKENS // (rows * length))
    return sizes.Shapes({"dense": sizes.DENSE}, rows, length, *steps)


def run(
    attention: str, shapes: sizes.Shapes, recompute: bool, folder: Path, expected: list[float]
) -> Results:
    on_gpu = device().type == "cuda"
    keys: dict[str, Any] = {"model.model_name_or_path": str(folder / "dense")}
    keys |= {"model.attn_implementation": attention, "train.recompute": recompute}
    keys |= {"train.cuda_graph": on_gpu and shapes.seq_len <= LONGEST_CAPTURED}
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_gpu else contextlib.nullcontext():
        return step.run(step.Ours(keys), "dense", shapes, folder / str(shapes.seq_len), expected)


if __name__ == "__main__":
    main()
