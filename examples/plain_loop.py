"""A plain PyTorch loop that accumulates gradients. `# +` marks added lines, `# ~` changed ones."""

from collections.abc import Iterator
from typing import Any

import addresses
import torch
from torch.utils.data import default_collate

import megaplug  # +

GATES = {"mask_in_training": True, "budget_end": 0.8, "budget_warmup_steps": 3}  # +


def train(model: Any, rows: list[addresses.Batch]) -> Iterator[dict[str, float]]:
    handle = megaplug.attach(model, gateskip=GATES, chunk_loss={}, throttle={})  # +
    optimizer = torch.optim.AdamW(handle.parameter_groups(), lr=1e-4, weight_decay=0)  # ~
    for step in torch.utils.data.DataLoader(rows, batch_size=8, collate_fn=list):
        micro_batches = [default_collate(step[:4]), default_collate(step[4:])]
        handle.begin_step(micro_batches)  # +
        for batch in micro_batches:
            model(**{key: value.to(model.device) for key, value in batch.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield handle.end_step()  # +


if __name__ == "__main__":
    model, rows = addresses.load()
    for metrics in train(model.to("cuda" if torch.cuda.is_available() else "cpu"), rows):
        print(f"loss {metrics['train/loss']:.3f}, kept {metrics['gateskip/kept']:.2f}")
