"""The `gateskip` block."""

from dataclasses import KW_ONLY, dataclass

from megaplug.config.checking import Section, option

LOWEST_BUDGET = 0.01


@dataclass
class GateSkipConfig(Section):
    n_embd: int | None = option(None, at_least=1)
    sparsity_lambda: float = option(0.1, at_least=0)
    budget_start: float = option(1.0, at_least=0, at_most=1)
    budget_end: float = option(0.8, at_least=0, at_most=1)
    budget_warmup_steps: int = 1000
    _: KW_ONLY
    enabled: bool = True
    bias_init: float = option(3.0, at_least=-10, at_most=10)
    flop_weighted_penalty: bool = False
    mask_in_training: bool = False
    calibration_rows: int = option(64, at_least=1)
    kind: str = option("scalar", choices=("scalar", "vector", "random", "branch"))
    mask_gradient: str = option("straight_through", choices=("straight_through", "sampled"))
    noise_steps: int = option(0, at_least=0)
    priming_tokens: int = option(0, at_least=0)
    distill_weight: float = option(0.0, at_least=0, at_most=1)
    generated_rows: int = option(0, at_least=0)
    settle_steps: int = option(0, at_least=0)

    def budget_after(self, steps: int) -> float:
        """The share of skippable compute that is kept once `steps` steps are done."""
        if steps >= self.budget_warmup_steps:
            return max(LOWEST_BUDGET, self.budget_end)
        fall = (self.budget_start - self.budget_end) * steps / self.budget_warmup_steps
        return max(LOWEST_BUDGET, self.budget_start - fall)
