"""Runs each token through its k experts, as grouped matmuls.

A token's k copies are sorted by expert, so that each expert's rows lie together. No shape depends
on the choices, so the host never waits for the device. Copying out and adding back are each other's
transpose, and both are gathers: no gradient needs atomic additions, which are slow and vary.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT_BYTES = 16  # what grouped_mm asks of every row

# (rows sorted by expert, where each expert's end, their (rows, 1) weights) -> weighted outputs
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Routes(NamedTuple):
    order: Tensor  # row i is choice `order[i]`, of all n x k
    sources: Tensor  # and so a copy of token `sources[i]`
    slots: Tensor  # (n, k): each token's rows
    ends: Tensor  # expert i's rows stop before row `ends[i]`

    def by_row(self, weights: Tensor) -> Tensor:
        """(n, k) -> (rows, 1)"""
        rows: Tensor = _CopyOut.apply(weights.reshape(-1, 1), self.order, self.slots.view(-1, 1))
        return rows

    def added_back(self, rows: Tensor) -> Tensor:
        mixed: Tensor = _AddBack.apply(rows, self.sources, self.slots)
        return mixed


def mix(tokens: Tensor, weights: Tensor, chosen: Tensor, count: int, experts: Experts) -> Tensor:
    """(n, hidden), and the (n, k) weights and numbers of `count` experts -> (n, width)."""
    routes = sort_by_expert(chosen, count)
    rows = _CopyOut.apply(tokens, routes.sources, routes.slots)
    return routes.added_back(experts(rows, routes.ends, routes.by_row(weights)))


def sort_by_expert(chosen: Tensor, count: int) -> Routes:
    narrow = torch.int16 if count < 2**15 else torch.int32  # sorting takes a pass for each byte
    in_order, order = chosen.flatten().to(narrow).sort(stable=True)
    numbers = torch.arange(count, device=chosen.device, dtype=narrow)
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    rows = torch.arange(len(order), device=order.device)
    slots = torch.empty_like(order).scatter_(0, order, rows)
    return Routes(order, order // chosen.shape[1], slots.view(chosen.shape), ends)


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`weight` is (experts, outputs, inputs), and expert i's rows stop before row `ends[i]`."""
    if torch.is_autocast_enabled(rows.device.type):  # which passes grouped_mm by
        weight = weight.to(torch.get_autocast_dtype(rows.device.type))
    _, outputs, inputs = weight.shape
    step = ALIGNMENT_BYTES // weight.element_size()
    if inputs % step or outputs % step:
        rows = F.pad(rows, (0, -inputs % step))
        weight = F.pad(weight, (0, -inputs % step, 0, -outputs % step))
    multiply = F.grouped_mm if weight.dtype == torch.bfloat16 else _uncompiled_grouped_mm
    product: Tensor = multiply(rows.to(weight.dtype), weight.mT, offs=ends)
    return product[:, :outputs]


_uncompiled_grouped_mm = torch.compiler.disable(F.grouped_mm)  # the compiler knows it in bf16 only


def _added(rows: Tensor, slots: Tensor) -> Tensor:
    gathered: Tensor = rows.index_select(0, slots.flatten()).unflatten(0, slots.shape)
    return gathered.sum(1, dtype=rows.dtype)  # autocast would widen it


class _CopyOut(torch.autograd.Function):
    """Row i is token `sources[i]`, and token t's k rows are `slots[t]`."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _added(gradient, ctx.saved_tensors[0]), None, None


class _AddBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _added(rows, slots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None
