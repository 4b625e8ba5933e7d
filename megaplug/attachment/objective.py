"""The forward of an attached model, which computes the loss.

    loss = token loss + the techniques' weighted terms

The token loss is the cross-entropy, blended with the KL divergence from a teacher if there is one,
plus any z-loss. Each part is scaled to this micro-batch's share of the step, so gradient
accumulation needs no division. The model itself never sees the labels, so no term counts twice.

A loop may make its own loss instead, as TRL's trainers do. Terms that need no labels then ride on
the outputs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from megaplug.attachment.carrying import carry, carry_unless_used
from megaplug.base import distributed
from megaplug.base.async_copy import AsyncCopy
from megaplug.base.callback import Metrics
from megaplug.base.causal_lm import CausalLM
from megaplug.base.metrics import DeviceMetrics, MetricSums
from megaplug.config import ChunkLossPlanConfig, LossArguments
from megaplug.errors import UnsupportedModelError
from megaplug.kernels.distillation import TeacherOutput, token_terms
from megaplug.kernels.head_loss import LogitRule
from megaplug.losses import normalisation
from megaplug.losses.chunked import LossOptions, async_count, weighted_cross_entropy
from megaplug.losses.evaluation_calls import trainer_wants_logits
from megaplug.losses.own_loss import OwnLossCheck
from megaplug.models.head import find_head, find_rule, has_plain_loss, run_to_head
from megaplug.models.positions import keep_documents_apart, real_positions, tokens_of
from megaplug.models.structure import find_blocks, named_arguments
from megaplug.models.technique import KL_DIVERGENCE, ForwardResult, Technique

LOSS, CROSS_ENTROPY, Z_LOSS, TOKENS = "train/loss", "train/ce", "train/z_loss", "train/tokens"
_STEPS = "steps"  # the micro-batches' shares of a step, added up
_OTHER = "other/"  # before the names of sums over the passes that were for another loss


@dataclasses.dataclass(frozen=True)
class _TokenLoss:
    total: Tensor  # the weighted sum over tokens, with gradient
    cross_entropies: Tensor  # (batch * seq,), without gradient
    divergences: Tensor
    teacher_weight: float | None  # None without a teacher


class Objective:
    """Replaces a model's `forward`. Making one checks the model, and does not change it."""

    def __init__(
        self,
        model: CausalLM,
        techniques: Sequence[Technique],
        loss: LossArguments,
        chunks: ChunkLossPlanConfig | None,
    ) -> None:
        # generate() and Trainer read the signature of the forward.
        functools.update_wrapper(self, model.forward, updated=())
        # accelerate's wrapper for mixed precision copies our attributes over its own. One named
        # `model_forward` would have it call the model past us.
        self._own_forward = model.forward
        self._techniques, self._loss_type, self._chunks = techniques, loss.loss_type, chunks
        self._head = find_head(model, chunks.apply_module) if chunks else None
        rule = None if self._head is None else find_rule(model, self._head)
        self.options = LossOptions(rule or LogitRule(), loss.z_loss_coef)
        plain = has_plain_loss(model) if loss.loss_type == "raw" else True
        self._own_loss = OwnLossCheck(model, plain)

        names = [LOSS, CROSS_ENTROPY, *(name for one in techniques for name in one.loss_names)]
        names += [Z_LOSS] * bool(loss.z_loss_coef)
        riding = [name for one in techniques if one.rides_on_outputs for name in one.loss_names]
        others = [_OTHER + name for name in (LOSS, *riding, TOKENS, _STEPS)]
        self.sums = MetricSums([*names, TOKENS, _STEPS, *others], model.device)
        self.step: normalisation.StepSize | None = None
        self.token_losses = torch.empty(0)  # (batch, seq) of the latest call, 0 without a target
        # Told of each pass with gradients, and of its loss if it had labels.
        self.on_pass: Callable[[Tensor | None], None] = _ignore
        self.riding_weight = 1.0  # what a loop that announces no steps multiplies its losses by
        self.loss_scale: float | None = None  # a gradient scaler's, if the loop tells it
        self._has_labels = False  # whether the pass that is running is one for our loss

    def install(self, model: CausalLM) -> None:
        model.forward = self
        # A trainer may replace the forward, and call the decoder itself.
        with suppress(UnsupportedModelError):
            find_blocks(model)[0].register_forward_hook(self._ride, with_kwargs=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = named_arguments(self._own_forward, args, kwargs)
        if inputs.get("labels") is None or inputs.get("fused_lm_head"):  # which is TRL's loss
            output = self._own_forward(*args, **kwargs)
            if torch.is_grad_enabled():
                self.on_pass(None)
            return output

        self._own_loss.settle(self._own_forward)
        targets, tokens = normalisation.targets_of(inputs), normalisation.real_tokens(inputs)
        del inputs["labels"]
        inputs.pop("shift_labels", None)
        # Our batches bring their count. Another's is on the host long before the head needs it.
        if (count := inputs.pop("counted_labels", None)) is None:
            count = async_count(targets)
            keep_documents_apart(inputs)
        as_tuple = inputs.pop("return_dict", None) is False
        items = inputs.pop("num_items_in_batch", None)
        scales = normalisation.scales(self._loss_type, targets, tokens, self.step, items)

        chunked = self._head is not None and not trainer_wants_logits()
        with ExitStack() as stack:
            self._has_labels = True
            stack.callback(setattr, self, "_has_labels", False)
            for technique in self._techniques:
                stack.enter_context(technique.forward_context(inputs))
            arguments = inputs, targets.flatten(), scales.token_weights.flatten()
            output, token_loss = (
                self._chunked(*arguments, count) if chunked else self._whole(*arguments)
            )
        self.token_losses = token_loss.cross_entropies.view(targets.shape)

        loss = token_loss.total * scales.cross_entropy
        values = self._parts_of(loss, token_loss, scales)
        result = ForwardResult(inputs, output, functools.partial(_has_tokens, count, tokens))
        for technique in self._techniques:
            terms = _terms_of(technique, result, scales.per_token, scales.per_batch, values)
            if terms is None:
                continue
            may_ride = technique.rides_on_outputs and terms.requires_grad and not chunked
            if may_ride and not torch.compiler.is_compiling():
                scale = self._scale_for(output.logits)
                output.logits, terms = carry_unless_used(output.logits, terms, scale)
            loss = loss + terms

        if torch.is_grad_enabled():
            share = loss.new_ones(()) * scales.per_batch
            self.sums.add({LOSS: loss, TOKENS: (targets >= 0).sum(), _STEPS: share, **values})
            self.on_pass(loss)
        output = dataclasses.replace(output, loss=loss, logits=None if chunked else output.logits)
        return output.to_tuple() if as_tuple else output

    def _ride(self, decoder: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        """Follows the decoder's forward. In a pass for another loss, adds the terms that ride."""
        if self._has_labels or not torch.is_grad_enabled() or not output[0].requires_grad:
            return None
        self.on_pass(None)
        inputs = named_arguments(decoder.forward, args, kwargs)
        tokens = real_positions(inputs.get("attention_mask"), tokens_of(inputs)).sum()
        per_batch = 1 / self.step.micro_batches if self.step else 1.0
        per_token = tokens / self.step.tokens if self.step else 1.0
        result, hidden = ForwardResult(inputs, output, lambda: True), output[0]
        values = {TOKENS: tokens, _STEPS: tokens.new_full((), per_batch, dtype=torch.float64)}
        for technique in (one for one in self._techniques if one.rides_on_outputs):
            terms = _terms_of(technique, result, per_token, per_batch, values)
            if terms is not None and terms.requires_grad:
                hidden = carry(hidden, terms * self.riding_weight, self._scale_for(hidden))
                values[LOSS] = terms + values.get(LOSS, 0)
        self.sums.add({_OTHER + name: value for name, value in values.items()})
        if isinstance(output, tuple):
            return hidden, *output[1:]
        output[next(iter(output))] = hidden
        return output

    def _scale_for(self, output: Tensor) -> float | None:
        """Only a loop in fp16 has use for a gradient scaler."""
        kind = output.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else output.dtype
        return self.loss_scale or (None if dtype == torch.float16 else 1.0)

    def end_step(self) -> tuple[Tensor, DeviceMetrics]:
        """Returns whether the step had targets and a finite loss on all ranks, and its metrics."""
        sums, announced, self.step = self.sums.all_reduce(), self.step is not None, None

        def read(values: dict[str, Any]) -> Metrics:
            others = {n.removeprefix(_OTHER): values.pop(n) for n in [*values] if _OTHER in n}
            if others[_STEPS] and not values[_STEPS]:  # then the loop alone knows its loss
                values = {name: value for name, value in others.items() if name != LOSS}
            tokens, steps = values.pop(TOKENS), values.pop(_STEPS)
            # Without `begin_step`, the loop divides the losses in a way that is not known here.
            whole = distributed.world_size() if announced else steps or 1
            return {name: value / whole for name, value in values.items()} | {TOKENS: int(tokens)}

        loss, tokens = (sums[name] + sums[_OTHER + name] for name in (LOSS, TOKENS))
        return loss.isfinite() & (tokens > 0), DeviceMetrics(sums, read)

    def _chunked(
        self,
        inputs: dict[str, Any],
        targets: Tensor,
        weights: Tensor,
        count: AsyncCopy | int | None,
    ) -> tuple[Any, _TokenLoss]:
        """Runs the model up to its head, and the head inside the chunked loss."""
        head, chunks = self._head, self._chunks
        assert head is not None
        assert chunks is not None
        output, hidden = run_to_head(self._own_forward, head, inputs, self.options.rule)
        teacher = self._teacher_output(inputs, head.weight)
        parts = weighted_cross_entropy(
            *(hidden.flatten(0, 1), head.weight, targets, weights, chunks.chunk_size),
            bias=head.bias,
            options=self.options,
            count=count,
            teacher=teacher,
        )
        return output, _TokenLoss(*parts, teacher.weight if teacher else None)

    def _whole(
        self, inputs: dict[str, Any], targets: Tensor, weights: Tensor
    ) -> tuple[Any, _TokenLoss]:
        """Runs the model with its own head, and computes the token loss from all its logits."""
        output = self._own_forward(**inputs)
        logits = output.logits.flatten(0, 1).float()
        if (teacher := self._teacher_output(inputs, output.logits)) is None:
            blend = losses = torch.nn.functional.cross_entropy(
                logits, targets.clamp(min=-1), ignore_index=-1, reduction="none"
            )
            divergences = torch.zeros_like(losses)
        else:
            taught = teacher.logits(slice(None), output.logits.dtype)
            losses, divergences = token_terms(logits, taught, targets)
            blend = losses.lerp(divergences, teacher.weight)
        z_loss = self.options.z_loss and self.options.z_loss * logits.logsumexp(-1).square()
        parts = ((blend + z_loss) * weights).sum(), losses.detach(), divergences.detach()
        return output, _TokenLoss(*parts, teacher.weight if teacher else None)

    def _teacher_output(self, inputs: dict[str, Any], like: Tensor) -> TeacherOutput | None:
        """A teacher runs only for the sake of a gradient, so validation is plain cross-entropy."""
        for technique in self._techniques if torch.is_grad_enabled() else ():
            if (output := technique.teacher_output(inputs, like)) is not None:
                return output
        return None

    def _parts_of(
        self, total: Tensor, token_loss: _TokenLoss, scales: normalisation.Scales
    ) -> dict[str, Tensor]:
        """The metrics that the token loss is made of. The fused kernel gives only their total."""
        weight, z_loss = token_loss.teacher_weight, self.options.z_loss
        if weight is None and not z_loss:
            return {CROSS_ENTROPY: total}
        weights = scales.token_weights
        cross_entropy, divergence = (
            (term.view(weights.shape) * weights).sum() * scales.cross_entropy
            for term in (token_loss.cross_entropies, token_loss.divergences)
        )
        parts = {CROSS_ENTROPY: cross_entropy}
        if weight is not None:
            parts[KL_DIVERGENCE] = divergence
        if z_loss:
            parts[Z_LOSS] = (total - cross_entropy.lerp(divergence, weight or 0.0)) / z_loss
        return parts


def _terms_of(
    technique: Technique,
    result: ForwardResult,
    per_token: Tensor | float,
    per_batch: Tensor | float,
    values: dict[str, Tensor],
) -> Tensor | None:
    """The sum of a technique's weighted terms, if it has any. It adds their metrics to `values`."""
    total = None
    for term in technique.loss_terms(result):
        value = term.value * (per_token if term.per_token else per_batch)
        total = term.weight * value + (0 if total is None else total)
        if term.name is not None:
            values[term.name] = value
    return total


def _has_tokens(targets: AsyncCopy | int | None, tokens: Tensor) -> bool:
    """Asks `tokens` only where there are no targets, because that makes the host wait."""
    return bool((targets.read() if isinstance(targets, AsyncCopy) else targets) or tokens)


def _ignore(loss: Tensor | None) -> None:
    pass
