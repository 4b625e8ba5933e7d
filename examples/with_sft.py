"""TRL's SFTTrainer, with one callback."""

from typing import Any

import addresses
import peft
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import megaplug  # +

GATES = {"mask_in_training": True, "budget_end": 0.8}  # +


def train(model: Any, tokenizer: Any, texts: list[str], arguments: SFTConfig, lora: bool) -> Any:
    plug = megaplug.TrainerCallback(model, gateskip=GATES)  # +
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
        callbacks=[plug],  # +
    )
    trainer.train()
    megaplug.save(model, f"{arguments.output_dir}/model", tokenizer=tokenizer)  # ~
    return trainer


if __name__ == "__main__":
    settings = {"max_steps": 5, "max_length": 128, "logging_steps": 1, "save_strategy": "no"}
    arguments = SFTConfig("outputs/with_sft", bf16=False, **settings)
    train(*addresses.load_texts(), arguments, lora=True)
