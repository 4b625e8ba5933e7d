"""TRL's trainers and the Trainer's own FSDP2. As a script, it runs them on a launcher's ranks."""

import json
import sys
from pathlib import Path
from unittest import mock

import addresses
import peft
import torch
import torch.distributed as dist
import with_dpo
import with_sft
import with_trainer
from accelerate.state import AcceleratorState, DistributedType
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import megaplug
from megaplug.base import distributed
from tests.plugins import loops

EXAMPLES = {"sft": (with_sft, SFTConfig), "dpo": (with_dpo, DPOConfig)}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}, "bf16": True}


def settings(kind, folder, **changes):
    chosen = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_length": 128}
    chosen |= {"max_steps": loops.STEPS, "logging_steps": 1, "save_strategy": "no"}
    chosen |= {"per_device_train_batch_size": 4 // distributed.world_size(), "bf16": False}
    chosen |= {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
    chosen |= {"use_cpu": True, "disable_tqdm": True}
    return EXAMPLES[kind][1](str(folder), **chosen | changes)


def loaded(path):
    torch.manual_seed(0)  # for the gates and the adapters
    return addresses.load_texts(str(path))


def run(kind, path, folder, lora, **changes):
    arguments = settings(kind, folder, **changes)
    return EXAMPLES[kind][0].train(*loaded(path), arguments, lora)


def trainer_of(kind, path, folder, techniques, lora=False, late=False, wrap=None, **changes):
    """A `late` callback is added to the finished trainer."""
    model, tokenizer, texts = loaded(path)
    model = wrap(model) if wrap else model
    rows = [with_dpo.preference(text) if kind == "dpo" else {"text": text} for text in texts]
    trainer = {"sft": SFTTrainer, "dpo": DPOTrainer}[kind](
        model,
        args=settings(kind, folder, **changes),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
        callbacks=[] if late or not techniques else [megaplug.TrainerCallback(model, **techniques)],
    )
    if late:
        trainer.add_callback(megaplug.TrainerCallback(trainer.model, **techniques))
    return trainer


def resumable(kind, path, folder, lora, share, resumes, **changes):
    """The losses and shares kept, of a whole run or of one from its second step's checkpoint."""
    gates = {"mask_in_training": True, "mask_gradient": "sampled", "noise_steps": 2}
    changes |= {"save_strategy": "steps", "save_steps": 2}
    techniques = {"gateskip": gates | {"stand_in_share": share}}
    trainer = trainer_of(kind, path, folder, techniques, lora, **changes)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2") if resumes else None)
    return [(step["loss"], step["gateskip/kept"]) for step in logged_by(trainer)]


def logged_by(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def fsdp_on_the_cpu():
    """accelerate takes its FSDP path only on accelerators, though gloo can run it."""
    start = AcceleratorState.__init__

    def started(state, *arguments, fsdp_plugin=None, **options):
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            fsdp_plugin.set_mixed_precision(state.mixed_precision)

    return mock.patch.object(AcceleratorState, "__init__", started)


if __name__ == "__main__":
    path, folder, sharded = sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "fsdp"
    dist.init_process_group("gloo")
    results, changes = {}, FSDP if sharded else {}
    with fsdp_on_the_cpu():
        for kind in EXAMPLES:
            for lora in False, True:
                name = f"{kind}-{lora}"
                results[name] = logged_by(run(kind, path, folder / name, lora, **changes))
        for lora, share in (False, 0.2), (True, 0.0), (True, 0.2):
            whole, resumed = (
                resumable("sft", path, folder / f"{lora}-{share}", lora, share, again, **changes)
                for again in (False, True)
            )
            assert resumed == whole, (lora, share, resumed, whole)
        arguments = loops.arguments(folder / "Trainer", **changes)
        results["Trainer"] = logged_by(with_trainer.train(*loops.loaded(path), arguments))
    if distributed.rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()
