import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megaplug import ChunkLossPlanConfig, GateSkipConfig, LossArguments, attach
from megaplug.base.metrics import pending
from megaplug.config import OptimConfig
from megaplug.data.batches import micro_batches
from megaplug.training.optimizer import build_optimizer
from megaplug.training.step import LR_MULTIPLIER, scalars_on, train_step
from tests import tiny

CONFIG = GateSkipConfig(
    mask_in_training=True, mask_gradient="sampled", budget_warmup_steps=4, noise_steps=4
)


def started(steps_done):
    model = tiny.model().train()
    torch.manual_seed(0)
    handle = attach(model, gateskip=CONFIG)
    handle.gates.threshold.fill_(2.5)
    handle.steps_done = steps_done
    return handle


def state_after(handle, values):
    optimizer = build_optimizer(handle, OptimConfig(lr=1e-2))
    scalars = scalars_on(torch.device("cpu"), values)
    train_step(handle, optimizer, [tiny.batch([40, 40])], scalars, 1.0)
    return handle.model.state_dict()


@pytest.mark.parametrize(
    "name", [LR_MULTIPLIER, "GateSkip.noise", "GateSkip.salt", "GateSkip.next_budget"]
)
def test_a_step_follows_its_scalars_and_not_its_number(name):
    values = {LR_MULTIPLIER: 0.5, **started(5).schedule()}
    expected = state_after(started(5), values)

    torch.testing.assert_close(state_after(started(0), values), expected, atol=0, rtol=0)
    other = state_after(started(5), values | {name: values[name] * 0.4})
    assert not all(torch.equal(other[key], value) for key, value in expected.items())


class Recording(TorchDispatchMode):
    """A CPU's stand-in for a CUDA graph: a replay runs the same operators on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


def test_a_replayed_step_is_the_plain_one_while_every_schedule_moves():
    def run(replays):
        torch.manual_seed(0)
        model = tiny.model("qwen3_moe", experts_implementation="batched_mm").train()
        loss = LossArguments("per_token_loss", 0.1, router_bias_update_rate=0.01)
        chunks, distill = ChunkLossPlanConfig(chunk_size=32), {"weight": 0.5}
        handle = attach(model, gateskip=CONFIG, distill=distill, chunk_loss=chunks, loss=loss)
        optimizer, logged = build_optimizer(handle, OptimConfig(lr=1e-2, weight_decay=0.1)), []
        recording = static = output = None
        for number in range(10):
            batches = micro_batches(tiny.tokens(4, 24, number).numpy(), 2, model.device)
            values = {LR_MULTIPLIER: 1 - number / 10, **handle.schedule()}
            inputs = batches, scalars_on(model.device, values)
            if not replays or number < 2:
                output = train_step(handle, optimizer, *inputs, 1.0)
            elif recording is None:
                with Recording() as recording:
                    output = train_step(handle, optimizer, *(static := inputs), 1.0)
            else:
                for old, new in zip(tree_leaves(static), tree_leaves(inputs), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)
                recording.replay()
                handle.count_step()
            logged.append(pending(output)())
        return logged, (handle.steps_done, handle.gates.budget), model.state_dict()

    plain, replayed = run(replays=False), run(replays=True)
    assert replayed[0] == [pytest.approx(metrics, rel=1e-4) for metrics in plain[0]]
    assert replayed[1] == plain[1]
    torch.testing.assert_close(replayed[2], plain[2], atol=1e-4, rtol=1e-4)
