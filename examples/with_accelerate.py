"""accelerate, with its own accumulation: accelerate launch examples/with_accelerate.py"""

from collections.abc import Iterator
from typing import Any

import addresses
import torch
from accelerate import Accelerator

import megaplug  # +

GATES = {"mask_in_training": True, "budget_end": 0.8, "budget_warmup_steps": 3}  # +


def train(model: Any, rows: list[addresses.Batch]) -> Iterator[dict[str, float]]:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    handle = megaplug.attach(model, gateskip=GATES, chunk_loss={}, throttle={})  # +
    optimizer = torch.optim.AdamW(handle.parameter_groups(), lr=1e-4, weight_decay=0)  # ~
    loader = torch.utils.data.DataLoader(rows, batch_size=4 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:  # +
            yield handle.end_step()  # +


if __name__ == "__main__":
    for metrics in train(*addresses.load()):
        print(f"loss {metrics['train/loss']:.3f}, kept {metrics['gateskip/kept']:.2f}")
