"""Polls this rank's GPU, runs the throttler on its readings, and logs watts and joules."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megaplug import ranks
from megaplug.config import ThrottleConfig
from megaplug.energy import PowerPredictor, PredictiveThrottler
from megaplug.energy.pacer import Pacer
from megaplug.energy.telemetry import Poller, Reading, Sensor, open_sensor
from megaplug.energy.traces import TraceWriter
from megaplug.training.callbacks import Callback, Metrics, Step

log = logging.getLogger(__name__)

JOULES_PER_KWH = 3.6e6


class PowerMonitor(Callback):
    """Watts are the mean over ranks and joules the sum. The throttler's figures are this rank's."""

    def __init__(
        self,
        cfg: ThrottleConfig,
        device: torch.device,
        trace_path: Path | None,
        sensor_of: Callable[[torch.device], Sensor] = open_sensor,
    ) -> None:
        self.cfg, self.device = cfg, device
        self.throttler = PredictiveThrottler(PowerPredictor.pretrained(cfg), cfg)
        self.pacer = Pacer(cfg) if cfg.actuator == "pace" else None
        self.pauses = self.pacer is not None
        self._trace_path, self._sensor_of = trace_path, sensor_of
        self._trace: TraceWriter | None = None
        self._poller: Poller | None = None
        self._ratio = 1.0
        self._counter_j = math.nan
        self._warm = False
        self._joules = self._tokens = self._power_sum_w = self._steps_read = 0.0

    def on_train_start(self) -> None:
        try:
            self._poller = Poller(self._sensor_of(self.device), self._on_reading)
        except Exception as error:  # a broken driver must not end a training run
            log.info("Power is not measured and the throttler is off: %s.", error)
        self._counter_j = _counter_j(self._latest())

    def _on_reading(self, reading: Reading) -> None:
        """Runs on the poller's thread."""
        if self._trace_path is not None:
            self._trace = self._trace or TraceWriter(self._trace_path)
            self._trace.write(reading)
        # No utilisation means a slice of a shared board, whose power is not ours to control.
        if reading.util_pct is not None:
            self._ratio = self.throttler.step(reading.power_w, reading.util_pct, reading.temp_c)

    def on_step_end(self, step: Step) -> Metrics:
        metrics: Metrics = {}
        pause_s, warm, self._warm = 0.0, self._warm, True
        if self.pacer is not None and (now := self._latest()) is not None:
            pause_s = self.pacer.pause_s(step.work_s, self._ratio, now.power_w, now.temp_c)
            time.sleep(pause_s)
            metrics["throttle/pause_s"] = pause_s

        # NaN stands for no reading, and spreads through the sum if any rank has none.
        reading = self._latest()
        mine = [reading.power_w if reading else math.nan, _counter_j(reading) - self._counter_j]
        self._counter_j = _counter_j(reading)
        values = torch.tensor([*mine, pause_s], dtype=torch.float64, device="cpu")
        power_w, energy_j, pauses_s = ranks.summed(values).tolist()
        if reading is None or math.isnan(power_w):
            return metrics

        metrics |= {
            "energy/power_w": power_w / ranks.world_size(),
            "energy/temp_c": reading.temp_c,
            "throttle/ratio": self._ratio,
        }
        self._power_sum_w += metrics["energy/power_w"]
        self._steps_read += 1
        if self.throttler.predicted_w is not None:
            metrics["throttle/predicted_w"] = self.throttler.predicted_w
        if not math.isnan(energy_j) and step.tokens:
            metrics["energy/joules_per_token"] = energy_j / step.tokens
            self._joules += energy_j
            self._tokens += step.tokens
            if warm:  # the first step compiles kernels, and is no fair baseline
                self.throttler.record_work(energy_j, step.tokens, slowed=pauses_s > 0)
        return metrics

    def on_train_end(self) -> Metrics:
        if not self._steps_read:
            return {}
        report = self.throttler.report() | (self.pacer.report() if self.pacer else {})
        figures = {f"throttle/{name}": value for name, value in report.items()}
        figures["energy/mean_power_w"] = self._power_sum_w / self._steps_read
        if self._joules:
            figures["energy/kwh"] = self._joules / JOULES_PER_KWH
            figures["energy/mean_joules_per_token"] = self._joules / self._tokens
        return figures

    def state(self) -> dict[str, Any]:
        return {
            "sums": [self._joules, self._tokens, self._power_sum_w, self._steps_read],
            "throttler": self.throttler.state(),
            "pacer": self.pacer and self.pacer.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._joules, self._tokens, self._power_sum_w, self._steps_read = state["sums"]
        self.throttler.restore(state["throttler"])
        if self.pacer and state["pacer"]:
            self.pacer.restore(state["pacer"])

    def close(self) -> None:
        for name in ("_poller", "_trace"):  # the poller may yet open the trace
            try:
                if (part := getattr(self, name)) is not None:
                    part.close()
            except Exception as error:
                log.warning("The power readings did not end cleanly: %s", error)

    def _latest(self) -> Reading | None:
        return self._poller.latest if self._poller else None


def _counter_j(reading: Reading | None) -> float:
    return math.nan if reading is None or reading.energy_j is None else reading.energy_j
