"""The `gateskip` block."""

from dataclasses import KW_ONLY, dataclass

from megaplug.config.checking import Section, option

LOWEST_BUDGET = 0.01
WARMUP_SHARE = 0.4  # of a run's steps, as in conf/gateskip/model_wide.yaml


@dataclass
class GateSkipConfig(Section):
    n_embd: int | None = option(None, at_least=1)
    """The model's hidden size. It is only checked, and only if given."""
    sparsity_lambda: float = option(0.1, at_least=0)
    """The weight of the sparsity penalty, which is the mean squared gate."""
    budget_start: float = option(1.0, at_least=0, at_most=1)
    """The budget at the first step: the fraction of skippable FLOPs that is kept."""
    budget_end: float = option(0.8, at_least=0, at_most=1)
    """The budget after the warm-up. A budget is never below 0.01."""
    budget_warmup_steps: int = 1000
    """The steps over which the budget moves; 0 or less starts at `budget_end`. If it is not set, a
    run of under 1000 steps takes 40% of them."""
    _: KW_ONLY
    enabled: bool = True
    """Adds the gates. If false, this whole block is off."""
    bias_init: float = option(3.0, at_least=-10, at_most=10)
    """The initial bias of a new gate."""
    flop_weighted_penalty: bool = False
    """Weights each branch's sparsity penalty by its FLOPs."""
    mask_in_training: bool = False
    """Masks the skipped branches during training too, not only at inference."""
    calibration_rows: int = option(64, at_least=1)
    """The number of training sequences on which the saved thresholds are calibrated."""
    kind: str = option("scalar", choices=("scalar", "vector", "random", "branch"))
    """The kind of gate. All but `scalar` are baselines for comparison. `vector` is the paper's,
    with a threshold for each branch."""
    mask_gradient: str = option("straight_through", choices=("straight_through", "sampled"))
    """How the gradient passes through the mask to the gate. Vector gates get none that way."""
    stand_in_share: float = option(0.0, at_least=0, at_most=0.5)
    """Above 0, a token that skips a branch gets a [stand-in](gateskip.md#stand-ins) for it, and a
    kept branch is not scaled. An MLP's has this share of its FLOPs, with at most 1,024 neurons.
    Gates that came with the model keep what they have."""
    freeze_model: bool = False
    """Trains only the gates, their stand-ins and any LoRA adapters. It has no effect on a new
    model, or without stand-ins, where the weights must learn to make up for skipping."""
    steadiness: float = option(0.0, at_least=0)
    """With sampled masks, how strongly each document is [held to the budget](gateskip.md#training),
    so that it holds on other text too."""
    noise: float = option(1.0, above=0)
    """The scale of the logistic noise in sampled masks, while the budget moves."""
    noise_steps: int = option(0, at_least=0)
    """The steps over which that noise then fades. If there are any, scalar gates are then
    frozen."""
    skip_in_training: bool | None = None
    """Whether training then [really skips](gateskip.md#what-is-really-skipped) the MLPs. If null,
    it does where that is faster."""
    priming_tokens: int = option(0, at_least=0)
    """The tokens on which `megaplug train` fits new stand-ins, and measures each branch's
    importance to initialize new gates."""
    distill_weight: float = option(0.0, at_least=0, at_most=1)
    """The weight of knowledge distillation in a run with gates, used when `distill.weight` is
    null."""
    generated_rows: int = option(0, at_least=0)
    """The number of sequences that the model generates as extra training data, beside
    `data.train`."""
    settle_steps: int = option(0, at_least=0)
    """The micro-batches on which a run trains the constants that [replace the
    gates](export.md#gates) in its export."""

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
