"""Rounds a sharded model's matrices by their curvature, as many at a time as there is room for."""

import logging
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megaplug.base import distributed
from megaplug.base.causal_lm import CausalLM
from megaplug.quantization import curvature
from megaplug.quantization.curvature import Batches, Curvature
from megaplug.quantization.feedback import round_with_feedback
from megaplug.quantization.grids import Grid, Scales

log = logging.getLogger(__name__)

# The room for the curvatures that one pass over the text measures.
LEAST_GPU_SHARE, MOST_GPU_SHARE, CPU_BYTES = 0.02, 0.2, 2**31
STACK_SHARE = 0.35  # of that, for those that are rounded together, which takes a few copies


def rounded_matrices(
    model: CausalLM, grids: Mapping[str, Grid], batches: Batches
) -> Iterator[tuple[str, Scales, Tensor]]:
    """Yields whole scales and positions for those of `grids` whose curvature can be measured.

    Every rank must take them all. A later pass sees what the caller has done to the weights.
    """
    if not batches:
        return
    device = batches[0]["input_ids"].device
    room, head = _room_on(device), model.get_output_embeddings()
    head_fits = 4 * head.weight.numel() < STACK_SHARE * room
    layers = {
        name: layer
        for name, layer in curvature.measurable_layers(model).items()
        if name in grids and (layer is not head or (head_fits and grids[name].bits < 8))
    }
    sides = {name: curvature.sides_of(layer, model) for name, layer in layers.items()}
    sizes = {name: 4 * sum(side**2 for side in sides[name]) for name in layers}
    passes = runs_within(room, list(layers), sizes)
    for number, names in enumerate(passes, 1):
        log.info("Measuring the curvature, in pass %d of %d.", number, len(passes))
        found = curvature.measure_curvature(model, {n: layers[n] for n in names}, batches, device)
        log.info("Rounding %d matrices, with error feedback.", len(names))
        alike = defaultdict(list)
        for name in names:
            alike[sides[name], grids[name]].append(name)
        for (_, grid), same in alike.items():
            for stack in runs_within(STACK_SHARE * room, same, sizes):
                weights = torch.stack([_whole_matrix(layers[name], device) for name in stack])
                stacked = Curvature.stacked([found.pop(name) for name in stack])
                scales, positions = round_with_feedback(weights, grid, stacked)
                del weights, stacked
                for at, name in enumerate(stack):
                    yield name, scales.mapped(operator.itemgetter(at)), positions[at]


def _room_on(device: torch.device) -> int:
    """Other programs' memory does not count, so that a second run gives the same file."""
    if device.type != "cuda":
        return CPU_BYTES
    total = torch.cuda.get_device_properties(device).total_memory
    spare = total - 2 * torch.cuda.memory_allocated(device)  # a pass takes as much again
    mine = int(min(max(spare / 3, LEAST_GPU_SHARE * total), MOST_GPU_SHARE * total))
    return distributed.all_reduce_min(mine)


def runs_within(room: float, names: Sequence[str], sizes: Mapping[str, int]) -> list[list[str]]:
    """Groups neighbours whose sizes fit in `room` together. One that is too large goes alone."""
    runs: list[list[str]] = []
    used = room
    for name in names:
        if (used := used + sizes[name]) > room:
            runs.append([])
            used = sizes[name]
        runs[-1].append(name)
    return runs


def _whole_matrix(layer: nn.Module, device: torch.device) -> Tensor:
    """As (outputs, inputs). An offloaded shard is on the CPU, where NCCL cannot gather it."""
    weight: Any = layer.weight
    whole: Tensor = weight.detach().to(device).full_tensor().float()
    return whole.T if isinstance(layer, Conv1D) else whole
