"""Your own Hydra app, with our groups: python examples/hydra_app.py megaplug/gateskip=paper"""

import addresses
import hydra
import torch
from omegaconf import DictConfig

import megaplug


@hydra.main(config_path=".", config_name="hydra_app", version_base="1.3")
def main(config: DictConfig) -> None:
    model, rows = addresses.load(config.model.model_name_or_path, rows=2 * config.train.steps)
    handle = megaplug.attach(model, gateskip=config.gateskip, loss=config.model.loss_cfg)
    optimizer = torch.optim.AdamW(handle.parameter_groups(config.optim.gate_lr), config.optim.lr)
    for batch in torch.utils.data.DataLoader(rows, batch_size=2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        metrics = handle.end_step()
        print(f"loss {metrics['train/loss']:.3f}, budget {metrics['gateskip/budget']:.2f}")


if __name__ == "__main__":
    main()
