"""TRL's DPOTrainer, with one callback. The reference model runs without gates."""

from typing import Any

import addresses
import peft
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import megaplug  # +

GATES = {"mask_in_training": True, "budget_end": 0.8}  # +


def preference(text: str) -> dict[str, str]:
    """How the text goes on is better than the same words backwards."""
    words = text.split()
    start, rest = words[: len(words) // 2], words[len(words) // 2 :]
    chosen, rejected = (" " + " ".join(reply) for reply in (rest, reversed(rest)))
    return {"prompt": " ".join(start), "chosen": chosen, "rejected": rejected}


def train(model: Any, tokenizer: Any, texts: list[str], arguments: DPOConfig, lora: bool) -> Any:
    plug = megaplug.TrainerCallback(model, gateskip=GATES)  # +
    trainer = DPOTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list([preference(text) for text in texts]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
        callbacks=[plug],  # +
    )
    trainer.train()
    megaplug.save(model, f"{arguments.output_dir}/model", tokenizer=tokenizer)  # ~
    return trainer


if __name__ == "__main__":
    settings = {"max_steps": 5, "max_length": 128, "logging_steps": 1, "save_strategy": "no"}
    arguments = DPOConfig("outputs/with_dpo", bf16=False, **settings)
    train(*addresses.load_texts(), arguments, lora=True)
