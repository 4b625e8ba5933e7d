"""The `gateskip` block."""

from dataclasses import KW_ONLY, dataclass

from megaplug.config.checking import Section, option

LOWEST_BUDGET = 0.01
WARMUP_SHARE = 0.4  # of a run's steps, as in conf/gateskip/model_wide.yaml


@dataclass
class GateSkipConfig(Section):
    n_embd: int | None = option(None, at_least=1)
    """The model's width; checked if given."""
    sparsity_lambda: float = option(0.1, at_least=0)
    """Weight of the mean squared gate in the loss."""
    budget_start: float = option(1.0, at_least=0, at_most=1)
    """Share of skippable FLOPs kept at first."""
    budget_end: float = option(0.8, at_least=0, at_most=1)
    """The share kept at last; a budget is never below 0.01."""
    budget_warmup_steps: int = 1000
    """Steps from the one to the other; 0 or less starts at the end. If it is not set, a run of
    under 1000 steps takes 40% of them."""
    _: KW_ONLY
    enabled: bool = True
    """Adds the gates."""
    bias_init: float = option(3.0, at_least=-10, at_most=10)
    """A new gate's bias."""
    flop_weighted_penalty: bool = False
    """Weights each branch's penalty by its FLOPs."""
    mask_in_training: bool = False
    """Skips during training too, not only at inference."""
    calibration_rows: int = option(64, at_least=1)
    """Training rows on which the saved thresholds are set."""
    kind: str = option("scalar", choices=("scalar", "vector", "random", "branch"))
    """All but `scalar` are controls. `vector` is the paper's, with a threshold a branch."""
    mask_gradient: str = option("straight_through", choices=("straight_through", "sampled"))
    """How a mask teaches its gate. Vector gates learn from none."""
    noise_steps: int = option(0, at_least=0)
    """Steps over which the noise of sampled masks fades, after the budget has fallen."""
    priming_tokens: int = option(0, at_least=0)
    """Tokens on which the training command measures each branch, to start new biases from."""
    distill_weight: float = option(0.0, at_least=0, at_most=1)
    """The share of the loss that is the KL divergence from the model as given; 0 for a new
    model."""
    generated_rows: int = option(0, at_least=0)
    """Rows that the model writes, to train and heal on beside `data.train`."""
    settle_steps: int = option(0, at_least=0)
    """Micro-batches on which a run that exports trains the constants that it
    [folds](export.md#gates)."""

    def budget_after(self, steps: int) -> float:
        """The share of skippable compute that is kept once `steps` steps are done."""
        if steps >= self.budget_warmup_steps:
            return max(LOWEST_BUDGET, self.budget_end)
        fall = (self.budget_start - self.budget_end) * steps / self.budget_warmup_steps
        return max(LOWEST_BUDGET, self.budget_start - fall)

    def shortfall(self, steps: int) -> str | None:
        """A message, if so many steps end before the budget has fallen."""
        if steps >= self.budget_warmup_steps or self.budget_start == self.budget_end:
            return None
        return (
            f"The model of step {steps} has budget {self.budget_after(steps):.3f}, short of "
            f"gateskip.budget_end, because gateskip.budget_warmup_steps is "
            f"{self.budget_warmup_steps}."
        )
