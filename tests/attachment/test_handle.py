import json

import pytest
import torch
from torch import nn

from megaplug import GateSkipConfig, LossArguments, attach, load, save
from megaplug.attachment.attach import attach_techniques
from megaplug.base.metrics import DeviceMetrics
from megaplug.config import OptimConfig
from megaplug.errors import CheckpointError
from megaplug.gateskip.technique import GateSkip
from megaplug.models.technique import LossTerm, Technique, TrainingOnly
from megaplug.training.loop import train
from megaplug.training.optimizer import build_optimizer
from megaplug.training.sharding import shard
from megaplug.training.step import scalars_on
from tests import tiny


class Position(TrainingOnly):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self):
        return self.weight.sum()


class Pull(Technique):
    """Pulls a parameter of its own toward a target that rises by 1 with each step."""

    loss_names, state_key = ("pull/distance",), "pull"

    def __init__(self, model):
        self.model, self.steps = model, 0

    def install(self):
        self.model.pull = Position()

    def fsdp_units(self):
        return [self.model.pull]

    def parameter_groups(self, optim):
        return [{"params": [self.model.pull.weight], "lr": 0.25, "weight_decay": 0.0}]

    def schedule(self):
        return {"target": self.steps + 1}

    def loss_terms(self, result):
        value = self.model.pull()
        self.dtype = value.dtype
        yield LossTerm(
            "pull/distance", self.scalar("target", value.device).float() - value, weight=2
        )

    def end_step(self, is_finite):
        return DeviceMetrics({"pull/steps": self.scalar("target", is_finite.device)})

    def count_step(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def with_pull():
    model = tiny.model()
    return attach_techniques(model, [Pull(model)], LossArguments("per_token_loss"), None)


def test_a_new_technique_reaches_the_loss_the_optimizer_fsdp_and_the_state(one_rank, tmp_path):
    handle, logged = with_pull(), []
    shard(handle.model, handle.techniques, torch.device("cpu"), torch.bfloat16)
    batches = iter([[tiny.batch([9]), tiny.batch([4, 6])]] * 3)
    optim = OptimConfig(schedule="constant", max_grad_norm=None)

    train(handle, batches, 3, optim, report=logged.append)

    # Under a constant gradient, Adam moves a parameter by its learning rate in each step.
    distances = [1 - 0, 2 - 0.25, 3 - 0.5]
    assert [step["pull/distance"] for step in logged] == pytest.approx(distances, rel=1e-5)
    added = [step["train/loss"] - step["train/ce"] for step in logged]
    assert added == pytest.approx([2 * distance for distance in distances], rel=1e-4)
    assert [step["pull/steps"] for step in logged] == [1, 2, 3]
    assert handle.find(Pull).dtype == torch.float32

    state, resumed = json.loads(json.dumps(handle.state_dict())), with_pull()
    resumed.load_state_dict(state)
    assert resumed.schedule() == {"Pull.target": 4}
    with pytest.raises(CheckpointError, match="saved without pull"):
        resumed.load_state_dict(attach(tiny.model()).state_dict())
    save(handle.model, tmp_path / "model")
    assert load(tmp_path / "model").num_parameters() == tiny.model().num_parameters()


def test_a_schedule_serves_any_loop_and_no_other_technique():
    class Noisy(Technique):
        def schedule(self):
            return {"noise": 7, "target": 9}

    model = tiny.model()
    techniques = [GateSkip(model, GateSkipConfig(noise_steps=5)), Pull(model), Noisy()]
    handle, batch = attach_techniques(model, techniques, LossArguments(), None), tiny.batch([5])
    for scalars in scalars_on(model.device, handle.schedule()), None:
        expected = handle.steps_done + 1
        handle.begin_step(batch, scalars)
        assert scalars is None or handle.gates.step_scalars["noise"] == 1
        model(**batch).loss.backward()
        assert handle.end_step()["pull/distance"] == expected
    with pytest.raises(ValueError, match="Two techniques use the name Pull"):
        attach_techniques(model, [Pull(model), Pull(model)], LossArguments(), None)


def test_a_state_may_lie_among_the_users_own_keys():
    handle = attach(tiny.model())
    handle.load_state_dict({**handle.state_dict(), "steps_done": 3, "epoch": 1})
    assert handle.steps_done == 3


def test_a_users_optimizer_gets_the_trainers_groups():
    def settings(optimizer):
        groups = optimizer.param_groups
        return {names[p]: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}

    handle = attach(model := tiny.model(attention_bias=True), gateskip=GateSkipConfig())
    names = {parameter: name for name, parameter in model.named_parameters()}
    users = settings(torch.optim.AdamW(handle.parameter_groups(0.5, 4), lr=0.1, weight_decay=0.3))
    config = OptimConfig(lr=0.1, gate_lr=0.5, gate_bias_lr_factor=4, weight_decay=0.3)

    assert users == settings(build_optimizer(handle, config))
    assert users.keys() == set(names.values())
    assert users["model.layers.0.self_attn.q_proj.weight"] == (0.1, 0.3)
    assert users["model.layers.0.self_attn.q_proj.bias"] == users["model.norm.weight"] == (0.1, 0)
    assert (users["gateskip.weight"], users["gateskip.bias"]) == ((0.5, 0), (2, 0))
