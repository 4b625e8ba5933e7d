"""LoRA in TRL's `SFTTrainer`: with peft alone, with Liger's kernels, or with Unsloth's model."""

import dataclasses
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import step
from benchmarks.shapes import Shapes
from benchmarks.timing import Results, device, now_s
from megaplug.config import JobConfig
from megaplug.data.batches import shuffled_steps
from megaplug.data.corpus import build_corpus

_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_AFTER_UNSLOTH = (
    "import unsloth, pickle, sys; call, *arguments = pickle.load(sys.stdin.buffer); "
    "pickle.dump(call(*arguments), open(sys.argv[1], 'wb'))"
)


@dataclasses.dataclass(frozen=True)
class Trl:
    base: str
    liger: bool = False
    unsloth: Path | None = None  # a folder with it, and with the releases that it requires
    offloads: bool = False  # Unsloth's checkpointing then keeps the blocks' inputs on the host


def run(peer: Trl, shapes: Shapes, folder: Path, expected: list[float]) -> Results:
    if peer.unsloth is None:
        return _train(peer, shapes, folder, expected)
    # Unsloth must be imported before transformers, and leaves a cache in the working folder.
    paths = str(peer.unsloth.absolute()), str(Path(__file__).parents[1]), *sys.path
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [sys.executable, "-c", _AFTER_UNSLOTH, "row"],
            input=pickle.dumps((_train, peer, shapes, folder.absolute(), expected)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdout=sys.stderr,
            cwd=scratch,
            check=True,
        )
        row: Results = pickle.loads(Path(scratch, "row").read_bytes())
    return row


def _train(peer: Trl, shapes: Shapes, folder: Path, expected: list[float]) -> Results:
    import datasets
    import trl

    meter = step.Meter(shapes.warm_up_steps, shapes.timed_steps, expected)
    job = step.job_of(step.Ours(), "dense", shapes, folder, meter.steps)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "tokenizer")
    steps = shuffled_steps(build_corpus(job.data, tokenizer).train, shapes.rows, 0)
    rows = [row.tolist() for row in itertools.chain(*itertools.islice(steps, meter.steps))]
    settings: dict[str, Any] = {"max_steps": meter.steps, "max_length": shapes.seq_len}
    settings |= {"per_device_train_batch_size": shapes.rows, "learning_rate": job.optim.lr}
    settings |= {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    settings |= {"gradient_accumulation_steps": 1}  # Unsloth has another default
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
        **(_unsloth_model if peer.unsloth else _peft_model)(peer, job),
        args=trl.SFTConfig(tempfile.mkdtemp(prefix="trl-", dir=folder), **settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer,
        callbacks=[Noting()],
    )
    trainer.train()
    return meter.metrics


def _peft_model(peer: Trl, job: JobConfig) -> dict[str, Any]:
    import peft

    loading: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": device()}
    if peer.base == "nf4":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    path, lora = job.model.model_name_or_path, job.lora
    return {
        "model": transformers.AutoModelForCausalLM.from_pretrained(path, **loading),
        "peft_config": peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=_PROJECTIONS
        ),
    }


def _unsloth_model(peer: Trl, job: JobConfig) -> dict[str, Any]:
    from unsloth import FastLanguageModel

    checkpointing = {"use_gradient_checkpointing": "unsloth" if peer.offloads else True}
    model, _ = FastLanguageModel.from_pretrained(
        job.model.model_name_or_path,
        max_seq_length=job.data.seq_len,
        dtype=torch.bfloat16,
        load_in_4bit=peer.base == "nf4",
        **checkpointing,
    )
    adapters = {"r": job.lora.rank, "lora_alpha": job.lora.alpha, "target_modules": _PROJECTIONS}
    return {"model": FastLanguageModel.get_peft_model(model, **adapters, **checkpointing)}
