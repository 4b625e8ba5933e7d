"""What a user's own loop can get wrong without any error from PyTorch."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from megaplug import attach
from megaplug.loop_checks import STILL_STEPS
from tests import tiny
from tests.plugins.loops import alone

GATES = {"mask_in_training": True, "budget_warmup_steps": 2}
BATCH = tiny.batch([16, 9])


def loop(model, handle, groups, steps=STILL_STEPS + 2, loss=lambda model: model(**BATCH).loss):
    optimizer = torch.optim.AdamW(groups)
    for _ in range(steps):
        handle.begin_step(BATCH)
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        handle.end_step()
    return handle.calibrate(BATCH)


def shard(model, *first):
    for unit in (*first, *model.model.layers, model):
        fully_shard(unit)


@pytest.fixture
def model():
    return tiny.model().train()


@pytest.mark.parametrize("kind", ["scalar", "vector", "random", "branch"])
def test_a_sound_loop_is_not_warned_and_may_give_one_batch_for_a_list(model, kind, caplog):
    handle = attach(model, gateskip=GATES | {"kind": kind})
    assert loop(model, handle, handle.parameter_groups()) == handle.calibrate([BATCH]) < 1
    assert not caplog.messages


def test_a_loss_from_the_logits(model, caplog):
    handle = attach(model, gateskip=GATES)
    loop(model, handle, model.parameters(), loss=lambda m: m(BATCH["input_ids"]).logits.mean())
    (message,) = caplog.messages
    assert "Call the model with labels" in message


@pytest.mark.parametrize("made", ["before attach", "before sharding", "last"])
def test_an_optimizer_that_is_made_too_early(model, made, caplog):
    groups = {"before attach": list(model.parameters())}
    handle = attach(model, gateskip=GATES)
    groups["before sharding"] = handle.parameter_groups()
    with alone("gloo"):
        if made != "before attach":
            shard(model, handle.gates)
        loop(model, handle, groups.get(made) or handle.parameter_groups())
    assert caplog.text.count("The gates have not changed") == (made != "last")


def test_attaching_after_sharding(model, caplog):
    with alone("gloo"):
        shard(model)
        attach(model, gateskip=GATES)
    assert "sharded already" in caplog.text


def test_a_loop_that_ends_before_the_budget_has_fallen(model, caplog):
    handle = attach(model, gateskip={"budget_warmup_steps": 10})
    loop(model, handle, handle.parameter_groups(), steps=5)
    (message,) = caplog.messages
    assert "has budget 0.900" in message
