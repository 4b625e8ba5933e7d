"""Times LoRA on a Llama-3.1-8B shape beside TRL and Unsloth, and prints a Markdown table.

python -m benchmarks.lora FOLDER
python -m benchmarks.lora FOLDER --whole 12

FOLDER gets the random model, 16 GB. Every contender has rank 16 on all of the blocks' linear
layers, recomputes each block, and takes the same sequences. `--whole` runs the training command
with gates instead, from its start to the GGUF, in a process that may allocate so many GiB of the
GPU.
"""

import dataclasses
import resource
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import lora_peers, step
from benchmarks import shapes as sizes
from benchmarks.inputs import new_parser
from benchmarks.lora_peers import Trl
from benchmarks.timing import Results, device, failure, isolated, now_s
from megaplug.jobs import train

LLAMA_8B = sizes.DENSE | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
SHAPES = sizes.Shapes({"dense": LLAMA_8B | {"tie_word_embeddings": False}}, rows=1, timed_steps=16)
_LORA: dict[str, Any] = {"lora.enabled": True, "train.recompute": True}
_GATES: dict[str, Any] = {"gateskip.enabled": True, "gateskip.mask_in_training": True}
_GATES |= {"gateskip.mask_gradient": "sampled", "gateskip.sparsity_lambda": 0}
_GATES |= {"gateskip.stand_in_share": 0.01, "gateskip.priming_tokens": 8192}
_GATES |= {"gateskip.budget_warmup_steps": 4, "gateskip.noise_steps": 4}
_GATES |= {"gateskip.distill_weight": 0.5, "gateskip.calibration_rows": 4}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser("benchmarks.lora", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bases", nargs="+", choices=("bf16", "nf4"), default=["nf4", "bf16"])
    parser.add_argument("--rows", type=int, default=SHAPES.rows, help="in a step")
    parser.add_argument("--unsloth", type=Path, metavar="FOLDER", help="from pip install --target")
    parser.add_argument("--whole", type=float, metavar="GIB")
    options = parser.parse_args(arguments)
    shapes, folder = dataclasses.replace(SHAPES, rows=options.rows), options.folder
    if not (folder / "dense").exists():
        sizes.write_text(dataclasses.replace(shapes, rows=8), folder)
        isolated(sizes.write_model, shapes, "dense", folder)
        shutil.copytree(folder / "tokenizer", folder / "dense", dirs_exist_ok=True)  # for Unsloth
    if options.whole:
        print(isolated(run_whole, shapes, folder, options.whole))
        return
    print("| | Tokens/s | Peak GiB |\n|---|---|---|")
    for base in options.bases:
        expected: list[float] = []
        for name, contender in contenders(base, options.unsloth).items():
            try:
                row = isolated(run, contender, shapes, folder, expected)
                expected = expected or row["losses"]
                cells = f"{row['tokens_per_s']:,.0f} | {row.get('bytes', 0) / 2**30:.1f}"
            except Exception as error:
                cells = f"{failure(error)['failed']} |"
            print(f"| {name}, {base} | {cells} |", flush=True)


def contenders(base: str, unsloth: Path | None = None) -> dict[str, Trl | step.Ours]:
    found: dict[str, Trl | step.Ours] = {"TRL": Trl(base), "TRL with Liger": Trl(base, liger=True)}
    if unsloth:
        found["Unsloth"] = Trl(base, unsloth=unsloth)
        found["Unsloth, offloading"] = Trl(base, unsloth=unsloth, offloads=True)
    ours = _LORA | {"lora.base": base, "model.chunkloss_plan.chunk_size": 1024}
    offloading = step.Ours(ours | {"train.offload_activations": True})
    return found | {"megaplug": step.Ours(ours), "megaplug, offloading": offloading}


def run(
    contender: Trl | step.Ours, shapes: sizes.Shapes, folder: Path, expected: list[float]
) -> Results:
    if isinstance(contender, step.Ours):
        return step.run(contender, "dense", shapes, folder, expected)
    return lora_peers.run(contender, shapes, folder, expected)


def run_whole(shapes: sizes.Shapes, folder: Path, gib: float) -> str:
    if on_gpu := device().type == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(gib * 2**30 / total)
    stages = {"eval.enabled": True, "eval.max_rows": 4, "export.enabled": True}
    keys = _LORA | _GATES | stages | {"lora.base": "nf4", "export.dtype": "q8_0"}
    keys |= {"data.held_out_share": 0.05, "data.max_overlap_share": 1, "generate.max_new_tokens": 8}
    job, began = step.job_of(step.Ours(keys), "dense", shapes, folder, 12), now_s()
    train.run(job, path := Path(tempfile.mkdtemp(prefix="run-", dir=folder)))
    host = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB resident"
    held = f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB of the GPU, " if on_gpu else ""
    return f"{path / 'model.gguf'} took {now_s() - began:.0f} s, {held}{host}."


if __name__ == "__main__":
    main()
