"""An LSTM that forecasts a GPU's power from its recent readings."""

from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from megaplug.config import ThrottleConfig

SHIPPED_WEIGHTS = Path(__file__).with_name("power_predictor.safetensors")
WIDTH = 128

# Fixed scales of watts, percent and degrees, which bring levels and differences near 1.
_CENTRE = (400.0, 50.0, 50.0)
_SPREAD = (300.0, 50.0, 30.0)
_DIFFERENCE = (30.0, 50.0, 3.0)
_CHANGE_W = 100.0


class PowerPredictor(nn.Module):
    """Forecasts the change from the last reading, since in steady work there is none."""

    def __init__(self, cfg: ThrottleConfig) -> None:
        super().__init__()
        self.lstm = nn.LSTM(6, WIDTH, num_layers=2, batch_first=True)
        self.head = nn.Linear(WIDTH, cfg.horizon_steps)

    def forward(self, readings: Tensor) -> Tensor:
        """(batch, time, 3) watts, percent and degrees Celsius -> (batch, horizon) watts.

        Readings and forecasts are 0.1 s apart.
        """
        return self.forecasts(readings)[:, -1]

    def forecasts(self, readings: Tensor) -> Tensor:
        """The forecast made at every reading: (batch, time, 3) -> (batch, time, horizon)."""
        levels = (readings - readings.new_tensor(_CENTRE)) / readings.new_tensor(_SPREAD)
        changes = readings.diff(dim=1, prepend=readings[:, :1]) / readings.new_tensor(_DIFFERENCE)
        states, _ = self.lstm(torch.cat([levels, changes], dim=-1))
        watts: Tensor = readings[..., :1] + self.head(states) * _CHANGE_W
        return watts

    @classmethod
    def pretrained(cls, cfg: ThrottleConfig | None = None) -> Self:
        """The shipped weights, fitted on H100 traces, cut to the config's horizon."""
        cfg = cfg or ThrottleConfig()
        weights = load_file(SHIPPED_WEIGHTS)
        for name in ("head.weight", "head.bias"):
            weights[name] = weights[name][: cfg.horizon_steps]
        with torch.random.fork_rng(devices=[]):
            predictor = cls(cfg)
        predictor.load_state_dict(weights)
        return predictor.eval()
