"""Puts off a failure that has left the weights unharmed, until the run has saved them.

Saving takes every rank, and a callback may fail on only one. So a rank keeps its error and carries
on to the next point where all ranks compare notes. They then save together, and all raise.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch._dynamo.exc import BackendCompilerFailed

from megaplug.base import distributed
from megaplug.errors import MegaplugError, StepTooLargeError, TrainingError, described_failure

log = logging.getLogger(__name__)

# How long a failed rank waits for the others. They never come if they are inside a collective that
# its failure has made it miss.
PATIENCE = timedelta(minutes=2)
_AFTER_TRAINING = (
    "If a whole model does not fit on one device, set eval.enabled=false export.recover_steps=0, "
    "or for a large teacher export.recover_teacher=exported."
)


class Failures:
    """Every rank enters one. Leaving it raises the first failure, on all of them."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.agreed = False  # whether all ranks know of a failure
        self._first: Exception | None = None
        self._unshared = False
        # A group of its own, so that it cannot pair up with a collective in a user's callback.
        several = distributed.world_size() > 1
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout) if several else None

    def add(self, error: Exception) -> None:
        self._first, self._unshared = self._first or error, True

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add(error)
        except SystemExit as error:
            self.add(TrainingError(f"A callback has called sys.exit({error.code!r})."))

    def agree(self) -> bool:
        """Whether any rank has failed so far. Every rank must call it."""
        if self._group is None:
            self.agreed = self._first is not None
        elif (failed := self._failed_rank()) >= 0 and not self.agreed:
            report = [self._for_other_ranks()]
            dist.broadcast_object_list(report, failed, self._group, torch.device("cpu"))
            self._first, self.agreed = self._first or report[0], True
        return self.agreed

    def raise_first(self) -> None:
        if self._first is not None:
            raise self._first

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.agree()  # a rank that failed sooner would get rank 0 killed while it writes
        elif self._first not in (None, error) and isinstance(error, Exception):
            log.warning("After the first failure there was another: %s", error)
        if error is not self._first:
            self.raise_first()

    def _failed_rank(self) -> int:
        """The highest, or -1."""
        failed = torch.tensor([-1 if self._first is None else distributed.rank()], device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        if self._unshared:
            options.timeout, self._unshared = PATIENCE, False
        self._group.allreduce([failed], options).wait()
        return int(failed)

    def _for_other_ranks(self) -> Exception | None:
        """A user's own exception may not survive pickling."""
        if self._first is None:
            return None
        ours = isinstance(self._first, MegaplugError)
        return TrainingError(
            self._first if ours else described_failure(distributed.rank(), self._first)
        )


@contextmanager
def explain_failures(
    micro_batch_size: int, may_halve: bool = False, is_trained: bool = False
) -> Iterator[None]:
    """Turns running out of memory, or a failure of the compiler, into an error with a remedy."""
    try:
        yield
    except BackendCompilerFailed as error:
        raise TrainingError(
            f"The blocks could not be compiled. Set train.compile=false. {error.inner_exception}"
        ) from None
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of mem" in str(error)
        if not (on_gpu or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        more = " If the weights do not fit, use more GPUs or parallel.cpu_offload=true." * on_gpu
        advice = _AFTER_TRAINING if is_trained else f"distill.weight=0 needs no teacher.{more}"
        raise (StepTooLargeError if may_halve else TrainingError)(
            f"The {'GPU' if on_gpu else 'machine'} is out of memory. Lower train.micro_batch_size "
            f"(now {micro_batch_size}) or data.seq_len, or set model.enable_chunk_loss=true or "
            f"train.recompute=true. {advice}"
        ) from None
