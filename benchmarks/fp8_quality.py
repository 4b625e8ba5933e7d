"""The same run on real text in bf16 and in FP8, and how far their losses part."""

import statistics
from pathlib import Path

from benchmarks.shapes import Shapes
from benchmarks.step import Ours, job_of, run_trainer
from benchmarks.timing import Figures, isolated

STEPS, WINDOW = 300, 50
_TEXT = {"data.train": "sotu", "optim.schedule": "cosine", "optim.warmup_steps": 30}
RUNS = {
    "SmolLM2-135M, fine-tuned": {
        **{"model.model_name_or_path": "HuggingFaceTB/SmolLM2-135M"},
        **{"model.tokenizer_name_or_path": None, "data.seq_len": 1024},
    },
    "The dense shape's first 4 layers, from scratch": {
        **{"model.num_hidden_layers": 4, "optim.lr": 3e-4},
    },
}


def measure(shapes: Shapes, folder: Path) -> Figures:
    """It needs the dense model in `folder`."""
    return {
        name: {
            precision: isolated(run, keys | {"train.precision": precision}, shapes, folder)
            for precision in ("bf16", "fp8")
        }
        for name, keys in RUNS.items()
    }


def run(keys: Figures, shapes: Shapes, folder: Path) -> list[float]:
    """The mean training loss of each window of steps."""
    losses: list[float] = []
    job = job_of(Ours(_TEXT | keys), "dense", shapes, folder, STEPS)
    run_trainer(job, folder, lambda step: losses.append(step["train/ce"]))
    return [statistics.mean(losses[start : start + WINDOW]) for start in range(0, STEPS, WINDOW)]
