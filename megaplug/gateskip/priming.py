"""Starts new gates from how much each branch matters, so that training need not find that out by
skipping the ones that the model cannot do without.

A gate's logit is to be the log of the harm that skipping does, for each FLOP that it saves. Its
bias is therefore measured, by skipping one branch at a time. Gates that have stand-ins get more:
the stand-ins are fitted first, and each gate's weights then learn where its stand-in errs.
"""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from megaplug.base.causal_lm import CausalLM
from megaplug.data.batches import without_labels
from megaplug.gateskip import fitting
from megaplug.gateskip.gates import Gates
from megaplug.gateskip.stand_ins import StandIn, output_of
from megaplug.models.modes import evaluating
from megaplug.models.positions import real_and_first
from megaplug.models.probe import Probe
from megaplug.models.structure import Branch, find_branches

HEADROOM = 1.5  # from the threshold up to the median branch's bias
MEASURED_TOKENS = {"cpu": 128, "cuda": 2048}  # each branch is a pass over so many


def prime(model: CausalLM, gates: Gates, batch: Mapping[str, Tensor]) -> None:
    """Every rank must call it, with the same batch."""
    inputs, branches = dict(without_labels(batch)), find_branches(model)
    stand_ins: list[Any] = [None] * len(branches)
    values: dict[str, Tensor] = {}
    shifts: Tensor | float = 0.0
    with evaluating(model), gates.bypassed():
        if gates.stand_ins is not None:
            stand_ins = fitting.fit_stand_ins(model, inputs, gates.stand_ins)
            values = fitting.stacked(stand_ins)
            if gates.config.kind == "scalar":
                values["weight"], shifts = fitting.fit_gates(model, inputs, stand_ins)
        harms = _harms(model, inputs, branches, stand_ins)
    worth = (harms.clamp(min=1e-6) / gates.savings).log()
    gates.assign(values | {"bias": gates.level + HEADROOM + worth - worth.median() + shifts})


def _harms(
    model: CausalLM, inputs: dict[str, Tensor], branches: list[Branch], stand_ins: list[Any]
) -> Tensor:
    """(branches,) the KL divergence that comes of every token skipping that one branch."""
    rows, length = (ids := inputs["input_ids"]).shape
    wanted = max(1, MEASURED_TOKENS["cuda" if ids.is_cuda else "cpu"] // length)
    inputs = {name: value[:: -(-rows // wanted)] for name, value in inputs.items()}
    probe, (_, first), divergences = Probe(model, inputs), real_and_first(inputs, None), []
    for branch, stand_in in zip(branches, stand_ins, strict=True):
        with ExitStack() as hooks:
            fitting.watch(hooks, branch, functools.partial(_skip, stand_in, first))
            divergences.append(probe.divergence())
    return torch.tensor(divergences, device=ids.device)


def _skip(stand_in: StandIn | None, first: Tensor, seen: fitting.Seen) -> None:
    other = 0.0 if stand_in is None else output_of(stand_in, seen.input)
    seen.output.copy_(torch.where(first[..., None], seen.output, other))
