"""One rank's shortcuts give what FSDP's own gathering and reducing do."""

import itertools
import weakref
from contextlib import closing

import pytest
import torch
from torch.distributed.tensor import DTensor

from megaplug import GateSkipConfig
from megaplug.base.callback import Callback
from megaplug.config import OptimConfig
from megaplug.gateskip.technique import GateSkip
from megaplug.models.modes import evaluating
from megaplug.training.loop import train
from megaplug.training.one_rank import OneRankWeights
from megaplug.training.optimizer import build_optimizer
from megaplug.training.step import LR_MULTIPLIER, scalars_on, train_step
from tests import tiny
from tests.training.test_loop import sharded, weights

pytestmark = pytest.mark.usefixtures("one_rank")

OPTIM, STEPS = OptimConfig(lr=1e-2, schedule="constant"), 4
BATCH = tiny.batch([12, 3, 7, 9])


class Meddling(Callback):
    """Changes a weight between two steps, scores the model, and changes the weight again."""

    def __init__(self, model):
        self.model, self.scores = model, []

    def uses_model_after(self, number):
        return number == 2

    def on_step_end(self, step):
        if step.number == 2:
            self.meddle()
        return {}

    def meddle(self):
        self.model.model.norm.weight.detach().mul_(0.5)
        with evaluating(self.model):
            self.scores.append(float(self.model(**BATCH).loss))
        self.model.model.norm.weight.detach().mul_(1.5)


def started(dtype):
    model = tiny.model(tie_word_embeddings=True)
    model.model.layers[0].mlp.requires_grad_(False)
    torch.manual_seed(0)
    handle = sharded(GateSkipConfig(), dtype, model)
    return handle, Meddling(handle.model)


@pytest.mark.parametrize("holds", [True, False], ids=["held", "gathered"])
@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_weights_are_those_that_fsdp_trains(monkeypatch, dtype, parts, holds):
    monkeypatch.setattr(GateSkip, "needs_master_weights", not holds)
    micro_batches, (plain, expected) = tiny.split(BATCH, parts), started(dtype)
    optimizer = build_optimizer(plain, OPTIM)
    for number in range(1, STEPS + 1):
        scalars = scalars_on(torch.device("cpu"), {LR_MULTIPLIER: 1.0, **plain.schedule()})
        train_step(plain, optimizer, micro_batches, scalars, OPTIM.max_grad_norm)
        if number == 2:
            expected.meddle()

    handle, meddling = started(dtype)
    train(handle, itertools.repeat(micro_batches), STEPS, OPTIM, callbacks=[meddling])

    torch.testing.assert_close(weights(handle.model), weights(plain.model), atol=0, rtol=0)
    for one in meddling, expected, meddling, expected:  # and afterwards FSDP gathers again
        one.meddle()
    assert meddling.scores == expected.scores


def test_a_held_copy_keeps_its_address_and_a_lone_gradient_its_dtype():
    handle, meddling = started(torch.bfloat16)
    layer = handle.model.model.layers[1].mlp.up_proj
    master = layer.weight
    with closing(OneRankWeights(handle)) as held:
        held.hold()
        held.keeps_addresses = True
        address = layer.weight.data_ptr()
        held.release()
        assert isinstance(layer.weight, DTensor)
        meddling.meddle()
        held.hold()
        handle.model(**BATCH).loss.backward()
        assert layer.weight.data_ptr() == held.copies[master].data_ptr() == address
        assert master.grad.dtype == torch.bfloat16


def test_without_a_graph_a_release_frees_the_copies():
    handle, _ = started(torch.bfloat16)
    with closing(OneRankWeights(handle)) as held:
        held.hold()
        storage = weakref.ref(handle.model.model.norm.weight.untyped_storage())
        assert storage() is not None
        held.release()
        assert storage() is None
