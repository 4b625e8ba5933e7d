"""transformers' Trainer, with one callback."""

from typing import Any

import addresses
from transformers import Trainer, TrainingArguments

import megaplug  # +

GATES = {"mask_in_training": True, "budget_end": 0.8, "budget_warmup_steps": 3}  # +


def train(model: Any, rows: list[addresses.Batch], arguments: TrainingArguments) -> Trainer:
    plug = megaplug.TrainerCallback(model, gateskip=GATES, chunk_loss={}, throttle={})  # +
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[plug])  # ~
    trainer.train()
    megaplug.save(model, f"{arguments.output_dir}/model")  # ~ in place of trainer.save_model()
    return trainer


if __name__ == "__main__":
    settings = {"learning_rate": 1e-4, "max_steps": 5, "logging_steps": 1, "save_strategy": "no"}
    train(*addresses.load(), TrainingArguments("outputs/with_trainer", **settings))
