"""The `throttle` block."""

from dataclasses import KW_ONLY, dataclass

from megaplug.config.checking import Section, option

FEWEST_READINGS = 8
LONGEST_HORIZON = 50


@dataclass
class ThrottleConfig(Section):
    horizon_steps: int = option(10, at_least=1, at_most=LONGEST_HORIZON)
    history_steps: int = option(64, at_least=FEWEST_READINGS)
    power_limit_w: float = option(700.0, above=0)
    temp_limit_c: float = option(85.0, above=0)
    energy_target_pct: float = option(0.7, above=0, at_most=1)
    slo_break_max_pct: float = option(0.0, at_least=0, at_most=100)
    _: KW_ONLY
    max_slowdown_pct: float = option(5.0, at_least=0)
    enabled: bool = True
    actuator: str = option("observe", choices=("observe", "pace", "power_limit", "clocks"))
    predictor_path: str | None = None
    simulate: str | None = option(None, choices=("a100", "h100"))
