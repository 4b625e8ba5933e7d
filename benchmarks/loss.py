"""The head and its cross-entropy, forward and backward, against its three bare matmuls."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megaplug
from benchmarks.shapes import Shapes
from benchmarks.timing import Results, WrongResultError, device, extra_bytes, failure, medians_ms

Loss = Callable[[Tensor, Tensor, Tensor], Any]  # hidden, weight, labels
Problem = tuple[Tensor, Tensor, Tensor]

LARGEST_ERROR = 1e-2


def eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy((hidden @ weight.T).float(), labels)


def liger(hidden: Tensor, weight: Tensor, labels: Tensor, accumulator: Any = None) -> Any:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(accum_dtype=accumulator)(weight, hidden, labels)


def cut_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels)


def measure(shapes: Shapes) -> Results:
    torch.manual_seed(0)
    (vocab, width), tokens = shapes.head, shapes.rows * shapes.seq_len
    hidden = torch.randn(tokens, width, device=device()).bfloat16().requires_grad_()
    weight = (torch.randn(vocab, width, device=device()) / width**0.5).bfloat16().requires_grad_()
    labels = torch.randint(vocab, (tokens,), device=device())
    halved = labels.index_fill(0, torch.randperm(tokens, device=device())[: tokens // 2], -100)
    whole = (hidden, weight, labels)
    ours = megaplug.linear_cross_entropy
    contenders: dict[str, tuple[Loss, Problem]] = {
        "megaplug": (ours, whole),
        "megaplug, chunks of 1,024": (functools.partial(ours, chunk_size=1024), whole),
        "megaplug, half the labels masked": (ours, (hidden, weight, halved)),
        "megaplug, frozen head": (ours, (hidden, weight.detach(), labels)),
        "eager": (eager, whole),
        "compiled": (torch.compile(eager), whole),
        "Liger, fp32 accumulator": (functools.partial(liger, accumulator=torch.float32), whole),
        "Liger, bf16 accumulator": (liger, whole),
        "Cut Cross-Entropy": (cut_cross_entropy, whole),
    }

    rows: Results = {"three matmuls": {}}
    calls: dict[str, Callable[[], Any]] = {"three matmuls": lambda: _matmuls(hidden, weight)}
    exact = functools.cache(lambda targets: _exact(hidden, weight, targets))
    for name, (loss, problem) in contenders.items():
        call = functools.partial(_with_gradients, loss, *problem)
        try:
            pairs = zip(call(), exact(problem[2]), strict=False)
            error = max(float((got - want).norm() / want.norm()) for got, want in pairs)
            if name.startswith("megaplug") and not error < LARGEST_ERROR:
                raise WrongResultError(f"{name} is off by {error:.2g}")
            rows[name], calls[name] = {"error": error, "bytes": extra_bytes(call)}, call
        except Exception as error:
            if name.startswith("megaplug"):
                raise
            rows[name] = failure(error)
    for name, ms in medians_ms(calls, repeats=1, rounds=11).items():
        rows[name]["ms"] = ms

    more = (hidden.detach().repeat(10, 1).requires_grad_(), weight, labels.repeat(10))
    call = functools.partial(_with_gradients, ours, *more)
    if not torch.isclose(call()[0], exact(labels)[0], rtol=1e-3):
        raise WrongResultError("ten copies of the tokens have another loss")
    tenfold = {"bytes": extra_bytes(call), "ms": medians_ms({"": call}, repeats=1, rounds=3)[""]}
    return rows | {"megaplug, ten times the tokens": tenfold}


def _with_gradients(loss: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    value = loss(hidden, weight, labels)
    leaves = [leaf for leaf in (hidden, weight) if leaf.requires_grad]
    return [value.detach(), *torch.autograd.grad(value, leaves)]


def _exact(hidden: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    """In fp32 throughout, a few rows at a time."""
    hidden, weight = (leaf.detach().float().requires_grad_() for leaf in (hidden, weight))
    total = hidden.new_zeros(())
    for states, targets in zip(hidden.split(2048), labels.split(2048), strict=True):
        part = F.cross_entropy(states @ weight.T, targets, reduction="sum") / (labels >= 0).sum()
        part.backward()
        total += part.detach()
    assert hidden.grad is not None
    assert weight.grad is not None
    return [total, hidden.grad, weight.grad]


@torch.no_grad()
def _matmuls(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = hidden @ weight.T
    return logits @ weight, logits.T @ hidden
