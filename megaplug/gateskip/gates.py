"""One scalar gate on every residual branch, whose logit is w . rmsnorm(h) + b.

A token skips a branch when its gate's logit is under a threshold that the whole model shares. The
threshold comes from earlier batches, so a token's fate depends on nothing but itself and its past.

The gates reach the model through hooks, and all their parameters live in this one module. Its
`forward` runs once at the start of a pass, which lets FSDP treat it as a unit with a dtype of its
own: in bf16 most gates would round to the same value, and the ranking would be lost.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.config import GateSkipConfig
from megaplug.errors import ConfigError, TrainingError
from megaplug.gateskip.budgets import nearest_budget
from megaplug.gateskip.forward_state import ForwardState
from megaplug.gateskip.gathering import LEAST_GPU_FLOPS, can_gather
from megaplug.gateskip.hooks import GateHook, GateInputs, VectorGateHook
from megaplug.gateskip.inference.choices import OnHost
from megaplug.gateskip.inference.one_token import OneTokenInputs
from megaplug.gateskip.inference.skipping import Skipper, choose_strategy
from megaplug.gateskip.reference import Reference
from megaplug.gateskip.sampling import (
    READ_TOKENS,
    Price,
    freezes,
    frozen_without_noise,
    logistic_noise,
    noise_strength,
    samples,
)
from megaplug.gateskip.stand_ins import StandIns
from megaplug.gateskip.statistics import GateStatistics
from megaplug.models.positions import real_and_first
from megaplug.models.shards import is_sharded
from megaplug.models.structure import Branch, cache_in, find_blocks, find_branches, named_arguments
from megaplug.models.technique import Scalars

ATTRIBUTE = "gateskip"
INIT_STD = 0.01
_ONLY_MASK = ("vector", "random")  # of the kinds


class Gates(nn.Module):
    threshold: Tensor  # on the logit; (branches,) for vector gates
    means: Tensor  # (branches,) the mean scales in the last step or calibration

    def __init__(self, config: GateSkipConfig, width: int, flops: dict[str, int]) -> None:
        super().__init__()
        self.config = config
        self.names = list(flops)
        self.budget = config.budget_after(0)
        self.thresholds: dict[float, Any] = {}  # by budget, from the last calibration
        vector = config.kind == "vector"
        shape = (len(flops), width) if vector else (len(flops),)
        spread = INIT_STD if config.kind in READ_TOKENS else 0
        self.weight = nn.Parameter(torch.randn(*shape, width, dtype=torch.float32) * spread)
        self.bias = nn.Parameter(torch.full(shape, config.bias_init, dtype=torch.float32))
        self.register_buffer("threshold", torch.full(shape[:-1], -math.inf, dtype=torch.float32))
        self.register_buffer(
            "means", self.bias.detach().sigmoid().view(len(flops), -1)[:, 0].clone()
        )
        self.level = config.bias_init  # where sampled training holds the threshold of budget_end
        costs, share = list(flops.values()), config.stand_in_share
        self.stand_ins = StandIns(share, width, costs[1::2]) if share else None
        spent = [0, self.stand_ins.flops if self.stand_ins else 0] * (len(costs) // 2)
        savings = [cost - own for cost, own in zip(costs, spent, strict=True)]
        # Not a buffer: `to_empty` would wipe it, and no state dict would bring it back.
        self._flops = torch.tensor([costs, savings], device="cpu") // math.gcd(*costs, *savings)

        self.hook_handles: list[RemovableHandle] = []
        self._this_step: GateStatistics | None = None
        self._measured: GateStatistics | None = None
        self.gate_hooks = [VectorGateHook() if vector else GateHook() for _ in flops]
        self._pass: ForwardState | None = None
        self._price: Price | None = None
        self.steps_done = 0
        self.step_scalars: Scalars | None = None  # the `schedule`, where a trainer has given it
        self._bypassed = self._masks_only = False
        self.reference: Reference | None = None  # while they learn in a user's loop
        self._shards: dict[str, Any] = {}
        self._continued: tuple[Tensor, Tensor] | None = None
        self._one_token = OneTokenInputs()
        self.branches: list[Branch] = []
        self.skipper = Skipper([], [])

    @property
    def costs(self) -> Tensor:
        """(branches,) integers in proportion to the branches' skippable FLOPs."""
        self._flops = self._flops.to(self.threshold.device)
        return self._flops[0]

    @property
    def savings(self) -> Tensor:
        """The same, less what each branch's stand-in costs."""
        self._flops = self._flops.to(self.threshold.device)
        return self._flops[1]

    def means_by_branch(self) -> dict[str, float]:
        return dict(zip(self.names, self.means.tolist(), strict=True))

    def forward(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The gates' weights and biases, and then any stand-ins' weights in `dtype`."""
        copy = isinstance(self, FSDPModule)  # which may free them when this returns
        stacked = self.stand_ins.stacked if self.stand_ins else ()
        return (
            self._exact("weight"),
            self._exact("bias"),
            *(w.to(dtype, copy=copy) for w in stacked),
        )

    def _exact(self, name: str) -> Tensor:
        """A copy in fp32. If FSDP2 has rounded it, the values are gathered again from its
        shards."""
        weight: Tensor = getattr(self, name)
        if weight.dtype == torch.float32:
            return weight.clone()
        if (shards := self._shards.get(name)) is None or shards.dtype != torch.float32:
            raise TrainingError(
                f"The gates were cast to {weight.dtype}, in which most would round to the same "
                "value. Keep them in fp32. If you shard the model, use FSDP2."
            )
        exact: Tensor = shards.detach().to(weight.device).full_tensor()
        return exact + (weight - weight.detach())

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 swaps a parameter's shards for a gathered copy by this method."""
        if isinstance(value, DTensor):
            self._shards[name] = value
        super().__setattr__(name, value)

    def sparsity_loss(self) -> Tensor:
        """The mean squared gate of the latest pass, over branches and real tokens."""
        if self._pass is None or self._pass.logits is None:
            return self.threshold.new_zeros(())
        by_branch = self._pass.mean_squares()
        if self.config.flop_weighted_penalty:
            return (by_branch * self.costs).sum() / self.costs.sum()
        return by_branch.mean()

    def kept_by_token(self) -> Tensor:
        """(batch, seq) shares of skippable FLOPs, in the latest pass. It must have been masking."""
        assert self._pass is not None
        return self._pass.kept_by_token(self.savings / self.costs.sum())

    def price_term(self) -> Tensor | None:
        """A zero for the latest pass's loss, whose gradient is the price of the FLOPs kept."""
        if self._pass is None or self._pass.logits is None:
            return None
        steadiness = self.config.steadiness * (self.config.kind in READ_TOKENS)
        saved = self.savings / self.costs.sum()
        return self._pass.price_term(saved, self.scalar("budget"), steadiness)

    @torch.no_grad()
    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Sets parameters and buffers by name, from whole tensors. Every rank must call it."""
        own = self.state_dict(keep_vars=True)
        for name, value in values.items():
            if isinstance(weight := own[name], DTensor):
                value = distribute_tensor(value.contiguous(), weight.device_mesh, weight.placements)
            weight.copy_(value)

    def set_budget(self, budget: float) -> None:
        """Goes to the calibrated budget that is nearest, within a hundredth."""
        known = {**self.thresholds, 1.0: -math.inf, self.budget: self.threshold.tolist()}
        nearest = nearest_budget(budget, known)
        self.thresholds = {key: known[key] for key in sorted(known) if key < 1}
        self.budget = nearest
        self.threshold.copy_(torch.tensor(known[nearest]))

    def restart(self, config: GateSkipConfig) -> None:
        """Keeps what the gates have learned, and goes to the start of another budget schedule."""
        require_kind(self.config.kind, config)
        if config.stand_in_share != self.config.stand_in_share:
            config = dataclasses.replace(config, stand_in_share=self.config.stand_in_share)
        self.config, self.budget, self.steps_done = config, config.budget_after(0), 0
        if self.budget >= 1:
            self.threshold.fill_(-math.inf)

    def schedule(self) -> dict[str, float]:
        """The coming step's noise, that noise's salt, its budget, and the budget after it."""
        config, done = self.config, self.steps_done
        return {
            "noise": 1.0 if config.kind == "random" else noise_strength(config, done),
            "salt": done,
            "budget": config.budget_after(done),
            "next_budget": config.budget_after(done + 1),
        }

    def scalar(self, name: str) -> Tensor:
        """The gates also run in a model that is not attached, so they cannot ask a technique."""
        if self.step_scalars is not None:
            return self.step_scalars[name]
        return self.threshold.new_full((), self.schedule()[name], dtype=torch.float64)

    def end_step(self, is_finite: Tensor) -> GateStatistics:
        """Sets the threshold for the next budget from this step's gates, if it is finite."""
        stats = self._this_step or self._new_statistics()
        stats.all_reduce()
        budget, self._this_step = self.scalar("next_budget"), None
        self._forget_pass()
        stats.histogram *= is_finite.to(stats.histogram.device)
        seen = (stats.sums[0] > 0) & stats.histogram.any()
        self.threshold.copy_(stats.threshold(budget, self.threshold))
        self.means.copy_(torch.where(seen, stats.scale_by_branch(), self.means))
        if self._price is not None:
            self._price.end_step()
            self._hold_level(stats)
        return stats

    def progress(self) -> dict[str, Any]:
        """As JSON, what training has changed outside the state dict."""
        forces = None if self._price is None else self._price.forces.tolist()
        return {"budget": self.budget, "level": self.level, "forces": forces}

    def resume(self, progress: Mapping[str, Any]) -> None:
        self.budget, self.level = progress["budget"], progress["level"]
        if progress["forces"] is not None:
            self._price = Price(self.threshold.device)
            self._price.forces.copy_(torch.tensor(progress["forces"]))

    @torch.no_grad()
    def _hold_level(self, stats: GateStatistics) -> None:
        """Sampled gates learn only a ranking, so nothing else keeps the kept ones near 1."""
        level = torch.full_like(self.threshold, self.level)
        drift = (stats.threshold(self.config.budget_end, level) - level).nan_to_num(neginf=0)
        (self.bias.to_local() if isinstance(self.bias, DTensor) else self.bias).sub_(drift)
        self.threshold.sub_(drift)

    def _new_statistics(self) -> GateStatistics:
        return GateStatistics(self.costs, self.savings, per_branch=self.threshold.ndim > 0)

    @contextmanager
    def measuring(self) -> Iterator[GateStatistics]:
        """Counts the passes inside apart from the step. The result covers all ranks on leaving."""
        self._measured = stats = self._new_statistics()
        try:
            yield stats
        finally:
            self._measured = None
        stats.all_reduce()

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Runs the model as if it had no gates."""
        self._bypassed = True
        try:
            yield
        finally:
            self._bypassed = False

    @contextmanager
    def masking(self) -> Iterator[None]:
        """Computes skipped tokens too and masks them, as training does."""
        before, self._masks_only = self._masks_only, True
        try:
            yield
        finally:
            self._masks_only = before

    @contextmanager
    def continuing(self, batch_size: int) -> Iterator[None]:
        """Promises that each pass adds one token to as many texts, and that nothing else changes.

        What the first pass prepares for skipping then serves them all.
        """
        real = self.threshold.new_ones((batch_size, 1), dtype=torch.bool)
        self._continued = real, ~real
        try:
            yield
        finally:
            self._continued = None
            self._forget_pass()

    def _open_pass(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._continued and self.skipper.active:
            return
        self._forget_pass()
        if self._bypassed:
            return
        inputs = named_arguments(decoder.forward, args, kwargs)
        masking = not self.training or self.config.mask_in_training
        threshold = self.threshold if masking else torch.full_like(self.threshold, -math.inf)
        # A document's first token is the one that later tokens attend to most, so it never skips.
        real, first = self._continued or real_and_first(inputs, cache_in(inputs))
        if self.reference is not None and self.reference.is_running():
            as_they_were = self.reference.gate_inputs(real, first)
            for hook, its_own in zip(self.gate_hooks, as_they_were, strict=False):
                hook.gate_inputs = its_own
            return
        dtype = decoder.dtype
        strategy = choose_strategy(real, dtype) if self._may_skip(decoder, inputs) else None
        if strategy is OnHost and real.numel() == 1 and self._reuse_inputs(first, dtype):
            self.skipper.begin(strategy)
            return
        weight, bias, *stacked = self(dtype)
        learning = bias.requires_grad and torch.is_grad_enabled()
        current = ForwardState(threshold.expand(len(bias)), real, first, learning)
        if strategy is not None:
            current.forced = first.flatten()
        else:
            self._pass = current
            if samples(self.config) and self.training and torch.is_grad_enabled():
                self._price = self._price or Price(bias.device)
                current.sample(inputs, self.scalar("noise"), self.scalar("salt"), self._price)
            elif self.config.kind == "random":
                salt = self.scalar("salt").long() if self.training else 0
                current.noise = logistic_noise(inputs, len(bias), salt)
            if freezes(self.config):
                noise = self.scalar("noise")
                weight, bias = (frozen_without_noise(one, noise) for one in (weight, bias))
            if current.sampled is not None:
                current.gathering = self.gathering(real.numel())
            if self.config.kind not in READ_TOKENS:
                weight = 0 * weight  # which gives it a gradient of zeros
        gate_inputs = current.gate_inputs(weight, bias, *stacked)
        for hook, its_own in zip(self.gate_hooks, gate_inputs, strict=True):
            hook.gate_inputs = its_own
        if strategy is not None:
            self.skipper.begin(strategy)

    def gathering(self, tokens: int) -> list[bool]:
        """For each branch, whether a training pass over so many tokens really skips it."""
        wanted, on_gpu = self.config.skip_in_training, self.threshold.is_cuda
        is_frozen = freezes(self.config) and not noise_strength(self.config, self.steps_done)
        may_wait = not torch.compiler.is_compiling() and not (
            on_gpu and torch.cuda.is_current_stream_capturing()
        )
        if wanted is False or not is_frozen or not may_wait:
            return [False] * len(self.names)
        least = LEAST_GPU_FLOPS if wanted is None and on_gpu else 0
        return [tokens * one.flops >= least and can_gather(one) for one in self.branches]

    def _reuse_inputs(self, first: Tensor, dtype: torch.dtype) -> bool:
        """Gives the hooks the last token's inputs, unless a pass needs copies of the weights."""
        stacked = self.stand_ins.stacked if self.stand_ins else ()
        is_plain = self.config.kind == "scalar" and not isinstance(self, FSDPModule)
        if not is_plain or any(weight.dtype != dtype for weight in stacked):
            return False
        inputs = self._one_token.of(self.threshold, (self.weight, self.bias, *stacked), first)
        for hook, its_own in zip(self.gate_hooks, inputs, strict=True):
            hook.gate_inputs = its_own
        return True

    def _may_skip(self, decoder: Any, inputs: dict[str, Any]) -> bool:
        """Gradients, counts, traces and the outputs of inner layers all need every token."""
        if self.training or self._masks_only or self._measured or torch.is_grad_enabled():
            return False
        if (
            self.config.kind in _ONLY_MASK
            or torch.compiler.is_compiling()
            or torch.jit.is_tracing()
        ):
            return False
        if distributed.world_size() > 1 and is_sharded(decoder):
            return False  # a rank that passed a sharded part by would miss its collective
        inner = ("output_attentions", "output_router_logits")
        return not any(inputs.get(name) or getattr(decoder.config, name, False) for name in inner)

    def _close_pass(self, decoder: Any, args: Any, output: Any) -> None:
        if (current := self._pass) is None:
            return
        current.collect(self.gate_hooks)
        if not torch.compiler.is_compiling() and output[0].requires_grad:
            gate_inputs = [gate_hook.gate_inputs for gate_hook in self.gate_hooks]
            output[0].register_hook(lambda _: self._restore_inputs(gate_inputs))
        stats = self._measured
        if stats is None and torch.is_grad_enabled():
            stats = self._this_step = self._this_step or self._new_statistics()
        if stats is not None:
            current.add_to(stats)

    def _restore_inputs(self, gate_inputs: list[GateInputs | None]) -> None:
        """A pass's recomputation needs its own masks, and another pass may have run since."""
        for gate_hook, its_own in zip(self.gate_hooks, gate_inputs, strict=True):
            gate_hook.gate_inputs, gate_hook.strategy = its_own, None

    def _end_pass(self, _: Any, args: Any, output: Any) -> None:
        """Also after a pass that has failed, whose activations nothing else would free."""
        for gate_hook in self.gate_hooks if output is None else ():
            gate_hook.input = gate_hook.gathered = None
        if not self._continued:
            self.skipper.end()

    def _forget_pass(self) -> None:
        self._pass = None
        self.skipper.end()  # an interrupted pass has not closed
        for gate_hook in self.gate_hooks:
            gate_hook.forget()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `model.to(...)` to another device, but only the stand-ins follow its dtype."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        self._one_token = OneTokenInputs()
        super()._apply(keeping_dtype, recurse=False)
        if recurse and self.stand_ins is not None:
            self.stand_ins._apply(fn)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Neither a live graph nor a view can be copied.
        return {**super().__getstate__(), "_pass": None, "_one_token": OneTokenInputs()}


def require_kind(kind: str, config: GateSkipConfig) -> None:
    if config.kind != kind:
        raise ConfigError(
            f"gateskip.kind cannot be {config.kind!r}. Allowed: that of the model's gates, {kind}."
        )


def gates_of(model: nn.Module) -> Gates | None:
    return getattr(model, ATTRIBUTE, None)


def install_gates(model: CausalLM, config: GateSkipConfig) -> Gates:
    """Gives the model gates. One that has them already keeps them, under the new config."""
    width = model.config.hidden_size
    if config.n_embd not in (None, width):
        raise ConfigError(
            f"gateskip.n_embd cannot be {config.n_embd}. "
            f"Allowed: the model's width, {width}, or null."
        )
    if (gates := gates_of(model)) is not None:
        gates.restart(config)
        return gates

    branches = find_branches(model)
    gates = Gates(config, width, {branch.name: branch.flops for branch in branches})
    if model.device.type != "meta":  # there they would lose their values
        gates.to(model.device)
    model.add_module(ATTRIBUTE, gates.train(model.training))
    gates.branches, gates.skipper = branches, Skipper(gates.gate_hooks, branches)
    decoder, _ = find_blocks(model)
    gates.hook_handles += [
        decoder.register_forward_pre_hook(gates._open_pass, with_kwargs=True),
        decoder.register_forward_hook(gates._close_pass),
        decoder.register_forward_hook(gates._end_pass, always_call=True),
    ]
    for gate_hook, branch in zip(gates.gate_hooks, branches, strict=True):
        gate_hook.holds_input = bool(gates.stand_ins) and branch.last is not branch.body
        gates.hook_handles += [
            branch.norm.register_forward_hook(gate_hook.read_residual),
            branch.last.register_forward_hook(gate_hook.scale_output),
        ]
    return gates


def remove_gates(model: nn.Module) -> None:
    """Takes the gates off a model, if it has any."""
    if (gates := gates_of(model)) is not None:
        delattr(model, ATTRIBUTE)
        gates.skipper.end()
        for hook in gates.hook_handles:
            hook.remove()
