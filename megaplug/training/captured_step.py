"""Runs the training step as a CUDA graph.

A small model's step is thousands of short kernels, and launching them takes the host several times
as long as the GPU needs to run them. A graph launches them all at once: the teacher, every
micro-batch's forward and backward pass, and the update.

A graph fixes shapes and addresses. So each shape of step gets a graph with inputs of its own, into
which later batches and scalars are copied. The first step of a shape runs as usual and compiles
what it needs, the second is a rehearsal, and the third is captured. A rare shape never is.

NCCL wants a collective captured on all ranks or on none. So a step's shape is that of every rank's
micro-batches, and the ranks give up together.
"""

import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves, tree_map_only

from megaplug.attachment.handle import Handle
from megaplug.base import cuda_graphs, distributed
from megaplug.base.metrics import DeviceMetrics
from megaplug.data.batches import Batch, bucketed
from megaplug.errors import TrainingError
from megaplug.models.placing import free_bytes
from megaplug.models.technique import Scalars
from megaplug.training.one_rank import OneRankWeights
from megaplug.training.step import train_step

log = logging.getLogger(__name__)

StepInputs = tuple[Sequence[Batch], Scalars]
StepOutput = list[DeviceMetrics]

MOST_GRAPHS = 16
MOST_WAITING = 256  # shapes without a graph, since varied data brings a new one in every step
MEMORY_MARGIN = 1.25  # for the gaps between a step's tensors


@dataclass
class _Shape:
    """What a shape of step has so far."""

    inputs: StepInputs | None = None
    graph: tuple[StepOutput, torch.cuda.CUDAGraph] | None = None


class CapturedStep:
    """Stands in for `train_step`, for one model and optimizer. The next call spoils its output."""

    def __init__(self, handle: Handle, weights: OneRankWeights) -> None:
        self._device, self._pool = handle.model.device, torch.cuda.graph_pool_handle()
        units = (one for one in handle.model.modules() if isinstance(one, FSDPModule))
        self._units, self._weights = [unit for unit in units if unit not in weights.units], weights
        # In a graph, several ranks cannot reuse one micro-batch's gradients for the next one's.
        trained = sum(weight.nbytes for weight in handle.model.parameters() if weight.requires_grad)
        self._micro_batch_bytes = trained if distributed.world_size() > 1 else 0
        self._shapes: dict[Hashable, _Shape] = {}
        self._graphs, self._is_possible = 0, True

    def __call__(
        self,
        handle: Handle,
        optimizer: torch.optim.Optimizer,
        micro_batches: Sequence[Batch],
        scalars: Scalars,
        max_grad_norm: float | None,
        copies: Mapping[Tensor, Tensor] | None = None,
    ) -> StepOutput:
        def step(inputs: StepInputs) -> StepOutput:
            return train_step(handle, optimizer, *inputs, max_grad_norm, copies)

        if not self._is_possible:
            return step((micro_batches, scalars))
        # A pass outside `evaluating` leaves the weights gathered. FSDP would then skip its gather
        # in a capture, and after a replay it would take the old copy for the present weights.
        for unit in self._units:
            unit.reshard()
        inputs = [bucketed(batch) for batch in micro_batches], scalars
        # Plain steps go on the graph's stream too, since autograd remembers a weight's stream.
        with cuda_graphs.side_stream(self._device):
            if (shape := self._shape_to_capture(handle, inputs[0])) is None:
                return step(inputs)
            if shape.inputs is None:
                shape.inputs = tree_map_only(Tensor, torch.clone, inputs)
                return self._rehearse(functools.partial(step, shape.inputs), len(micro_batches))
            torch._foreach_copy_(_tensors_in(shape.inputs), _tensors_in(inputs))
            if shape.graph is None:
                shape.graph = self._capture(functools.partial(step, shape.inputs), handle)
            else:
                handle.count_step()
            output, graph = shape.graph
            graph.replay()
            return output

    def _shape_to_capture(self, handle: Handle, micro_batches: Sequence[Batch]) -> _Shape | None:
        mine = tuple(getattr(value, "shape", value) for value in tree_leaves(micro_batches))
        has_targets = all(batch.get("counted_labels") for batch in micro_batches)
        tokens = max(batch["input_ids"].numel() for batch in micro_batches)
        # The host looks into a batch without targets.
        waits = not has_targets or any(one.waits_for_device(tokens) for one in handle.techniques)
        key, all_waits = zip(*distributed.all_gather([hash(mine) % 2**53, waits]), strict=True)
        if any(all_waits):
            return None
        if (shape := self._shapes.get(key)) is None:
            self._shapes[key] = _Shape()
            waiting = [seen for seen, one in self._shapes.items() if one.graph is None]
            if len(waiting) > MOST_WAITING:
                del self._shapes[waiting[0]]
        return shape if shape and (shape.graph or self._graphs < MOST_GRAPHS) else None

    def _rehearse(self, step: Callable[[], StepOutput], micro_batches: int) -> StepOutput:
        output, is_capturable = cuda_graphs.rehearse(step)
        lacks = [not is_capturable, not self._has_memory(micro_batches)]
        needs_host, lacks_memory = distributed.all_reduce_max(lacks)
        if needs_host:
            self._give_up("the host takes part in this model's step")
        elif lacks_memory:
            self._give_up("it needs memory of its own, and the GPU has too little left")
        return output

    def _has_memory(self, micro_batches: int) -> bool:
        """The graphs keep a step's memory to themselves, and plain steps need as much again.

        They also keep one rank's copies of the weights, and a validation gathers its own.
        """
        device = self._device
        held, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        besides = max(peak - held, self._weights.copied_bytes)
        gradients = (micro_batches - 1) * self._micro_batch_bytes
        return MEMORY_MARGIN * (peak - held + besides + gradients) <= free_bytes(device)

    def _capture(
        self, step: Callable[[], StepOutput], handle: Handle
    ) -> tuple[StepOutput, torch.cuda.CUDAGraph]:
        if not self._graphs:
            log.info("The step runs as a CUDA graph from now on.")
        self._graphs += 1
        self._weights.keeps_addresses = True
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        progress = handle.state_dict()
        try:
            return cuda_graphs.capture(step, self._pool)
        except RuntimeError as error:
            handle.load_state_dict(progress)  # no kernel has run, so the run can still be saved
            cause = error.__context__ or error  # ending a broken capture raises again
            raise TrainingError(
                f"The step could not be captured. Set train.cuda_graph=false. The cause: {cause}"
            ) from error

    def _give_up(self, reason: str) -> None:
        log.info("The step does not run as a CUDA graph: %s.", reason)
        self._is_possible = False
        torch.cuda.synchronize(self._device)
        self._shapes.clear()
        torch.cuda.empty_cache()  # what the side stream has cached is of no use to the default one


def _tensors_in(inputs: StepInputs) -> list[Tensor]:
    return [value for value in tree_leaves(inputs) if isinstance(value, Tensor)]
