"""Times LoRA on a Llama-3.1-8B shape beside TRL with peft, and prints a Markdown table.

python -m benchmarks.lora FOLDER
python -m benchmarks.lora FOLDER --whole 12

FOLDER gets the random model, 16 GB. Every contender has rank 16 on all of the blocks' linear
layers, recomputes each block, and takes the same sequences. `--whole` runs the training command
with gates instead, from its start to the GGUF, in a process that may allocate so many GiB of the
GPU.
"""

import dataclasses
import itertools
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import shapes as sizes
from benchmarks import step
from benchmarks.inputs import new_parser
from benchmarks.timing import Results, device, failure, isolated, now_s
from megaplug.data.batches import shuffled_steps
from megaplug.data.corpus import build_corpus
from megaplug.jobs import train

LLAMA_8B = sizes.DENSE | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
SHAPES = sizes.Shapes({"dense": LLAMA_8B | {"tie_word_embeddings": False}}, rows=1)
_LORA: dict[str, Any] = {"lora.enabled": True, "train.recompute": True}
_GATES: dict[str, Any] = {"gateskip.enabled": True, "gateskip.mask_in_training": True}
_GATES |= {"gateskip.mask_gradient": "sampled", "gateskip.sparsity_lambda": 0}
_GATES |= {"gateskip.stand_in_share": 0.01, "gateskip.priming_tokens": 8192}
_GATES |= {"gateskip.budget_warmup_steps": 4, "gateskip.noise_steps": 4}
_GATES |= {"gateskip.distill_weight": 0.5, "gateskip.calibration_rows": 4}


@dataclasses.dataclass(frozen=True)
class Trl:
    base: str
    liger: bool = False


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser("benchmarks.lora", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bases", nargs="+", choices=("bf16", "nf4"), default=["nf4", "bf16"])
    parser.add_argument("--rows", type=int, default=SHAPES.rows, help="in a step")
    parser.add_argument("--whole", type=float, metavar="GIB")
    options = parser.parse_args(arguments)
    shapes, folder = dataclasses.replace(SHAPES, rows=options.rows), options.folder
    if not (folder / "dense").exists():
        sizes.write_text(dataclasses.replace(shapes, rows=8), folder)
        isolated(sizes.write_model, shapes, "dense", folder)
    if options.whole:
        print(isolated(run_whole, shapes, folder, options.whole))
        return
    print("| | Tokens/s | Peak GiB |\n|---|---|---|")
    for base in options.bases:
        expected: list[float] = []
        for name, contender in contenders(base).items():
            try:
                row = isolated(run, contender, shapes, folder, expected)
                expected = expected or row["losses"]
                cells = f"{row['tokens_per_s']:,.0f} | {row.get('bytes', 0) / 2**30:.1f}"
            except Exception as error:
                cells = f"{failure(error)['failed']} |"
            print(f"| {name}, {base} | {cells} |", flush=True)


def contenders(base: str) -> dict[str, Trl | step.Ours]:
    ours = step.Ours(_LORA | {"lora.base": base})
    return {"TRL": Trl(base), "TRL with Liger": Trl(base, liger=True), "megaplug": ours}


def run(
    contender: Trl | step.Ours, shapes: sizes.Shapes, folder: Path, expected: list[float]
) -> Results:
    if isinstance(contender, step.Ours):
        return step.run(contender, "dense", shapes, folder, expected)
    meter = step.Meter(shapes.warm_up_steps, shapes.timed_steps, expected)
    _trl_trainer(contender, shapes, folder, meter).train()
    return meter.metrics


def run_whole(shapes: sizes.Shapes, folder: Path, gib: float) -> str:
    if on_gpu := device().type == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(gib * 2**30 / total)
    stages = {"eval.enabled": True, "eval.max_rows": 4, "export.enabled": True}
    keys = _LORA | _GATES | stages | {"lora.base": "nf4", "export.dtype": "q8_0"}
    keys |= {"data.held_out_share": 0.05, "data.max_overlap_share": 1, "generate.max_new_tokens": 8}
    job, began = step.job_of(step.Ours(keys), "dense", shapes, folder, 12), now_s()
    train.run(job, path := Path(tempfile.mkdtemp(prefix="run-", dir=folder)))
    peaks = (
        resource.getrusage(who).ru_maxrss / 2**20
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    host = "{:.1f} GiB resident, and {:.1f} in llama.cpp's process".format(*peaks)
    held = f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB of the GPU, " if on_gpu else ""
    return f"{path / 'model.gguf'} took {now_s() - began:.0f} s, {held}{host}."


def _trl_trainer(peer: Trl, shapes: sizes.Shapes, folder: Path, meter: step.Meter) -> Any:
    import datasets
    import peft
    import trl

    job = step.job_of(step.Ours(_LORA), "dense", shapes, folder, meter.steps)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "tokenizer")
    steps = shuffled_steps(build_corpus(job.data, tokenizer).train, shapes.rows, 0)
    rows = [row.tolist() for row in itertools.chain(*itertools.islice(steps, meter.steps))]
    loading: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": device()}
    if peer.base == "nf4":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    settings: dict[str, Any] = {"max_steps": meter.steps, "max_length": shapes.seq_len}
    settings |= {"per_device_train_batch_size": shapes.rows, "learning_rate": job.optim.lr}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    settings |= {"logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"use_liger_kernel": peer.liger, "use_cpu": device().type == "cpu", "bf16": True}

    class Metered(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *more: Any) -> Any:
            self.latest = (
                super().training_step(model, inputs, *more),
                inputs["input_ids"][:, 1:].numel(),
            )
            return self.latest[0]

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in (meter.warm_up, meter.steps):
                now_s()
            meter.note(*trainer.latest)

    trainer = Metered(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "dense", **loading),
        trl.SFTConfig(tempfile.mkdtemp(prefix="trl-", dir=folder), **settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(
            r=job.lora.rank, lora_alpha=job.lora.alpha, target_modules="all-linear"
        ),
        callbacks=[Noting()],
    )
    return trainer


if __name__ == "__main__":
    main()
