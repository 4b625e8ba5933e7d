"""Acts on the throttler's requests by pausing between steps, and keeps the account of slowdown."""

from typing import Any

from megaplug.config import ThrottleConfig
from megaplug.energy.throttler import SLOWEST, WHEN_HOT

WINDOW_S = 60.0
# The power reading is a one-second average, so the pace moves slowly enough to see its effect.
GAIN_PER_S = 0.7
RECOVERY_PER_S = 0.02


class Pacer:
    """The pace is the share of time spent working. It falls while a limit is near, then recovers.

    The objective is a mean slowdown of at most `max_slowdown_pct` in each 60 s window. A window in
    which a limit asked for less speed may exceed it, and is counted apart.
    """

    def __init__(self, cfg: ThrottleConfig) -> None:
        self.cfg = cfg
        self.pace = 1.0
        self._windows = self._breaks = self._limit_windows = 0
        self._work_s = self._pause_s = 0.0
        self._limited = False

    def pause_s(self, work_s: float, ratio: float, power_w: float, temp_c: float) -> float:
        """How long to rest after a step of `work_s`, given the latest request and reading."""
        elapsed_s = min(1.0, work_s / self.pace)
        if ratio >= 1:
            self.pace = min(1.0, self.pace + RECOVERY_PER_S * elapsed_s)
        elif power_w > self.cfg.energy_target_pct * self.cfg.power_limit_w:
            self.pace = max(SLOWEST, self.pace * ratio ** (GAIN_PER_S * elapsed_s))
        if temp_c > self.cfg.temp_limit_c:
            self.pace = min(self.pace, WHEN_HOT)

        self._limited |= ratio < 1
        self._work_s += work_s
        pause_s = work_s * (1 / self.pace - 1)
        may_break = 100 * (self._breaks + 1) <= self.cfg.slo_break_max_pct * (self._windows + 1)
        if not (self._limited or may_break):
            pause_s = min(pause_s, max(0.0, self._spare_s()))
        self._pause_s += pause_s
        if self._work_s + self._pause_s >= WINDOW_S:
            self._close_window()
        return pause_s

    def report(self) -> dict[str, float]:
        """Closes the last window, however short, and counts them."""
        if self._work_s:
            self._close_window()
        return {
            "slo_windows": self._windows,
            "slo_breaks": self._breaks,
            "limit_windows": self._limit_windows,
        }

    def state(self) -> dict[str, Any]:
        return {
            "pace": self.pace,
            "counts": [self._windows, self._breaks, self._limit_windows],
            "window": [self._work_s, self._pause_s, self._limited],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.pace = state["pace"]
        self._windows, self._breaks, self._limit_windows = state["counts"]
        self._work_s, self._pause_s, self._limited = state["window"]

    def _spare_s(self) -> float:
        return self._work_s * self.cfg.max_slowdown_pct / 100 - self._pause_s

    def _close_window(self) -> None:
        exceeded = self._spare_s() < -1e-9
        self._windows += 1
        self._limit_windows += exceeded and self._limited
        self._breaks += exceeded and not self._limited
        self._work_s = self._pause_s = 0.0
        self._limited = False
