"""What a user's own loop can get wrong without any error from PyTorch."""

import peft
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from megaplug import GateSkipConfig, attach, load, save
from megaplug.errors import CheckpointError, ModelError, TrainingError
from megaplug.models.experts.routers import find_routers
from tests import tiny

GATES = {"mask_in_training": True, "budget_warmup_steps": 2}
BATCH = tiny.batch([16, 9])


def own_loss(model):
    return model(**BATCH).loss


def loop(model, handle, *optimizers, steps=3, loss=own_loss):
    for _ in range(steps):
        handle.begin_step(BATCH)
        loss(model).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        handle.end_step()
    return handle.calibrate(BATCH)


def adam(handle):
    return torch.optim.AdamW(handle.parameter_groups())


def shard(model, *first, **settings):
    for unit in (*first, *model.model.layers, model):
        fully_shard(unit, **settings)


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.fixture
def model():
    return tiny.model().train()


@pytest.mark.parametrize("kind", ["scalar", "vector", "random", "branch"])
def test_a_sound_loop_is_not_warned_and_may_give_one_batch_for_a_list(model, kind, caplog):
    handle = attach(model, gateskip=GATES | {"kind": kind})
    assert loop(model, handle, adam(handle)) == handle.calibrate([BATCH]) < 1
    assert not caplog.messages


def test_the_gates_may_have_a_second_optimizer_and_another_model_a_third(model):
    backbone, other = torch.optim.SGD(model.parameters()), torch.nn.Linear(2, 2)
    handle = attach(model, gateskip=GATES)
    optimizers = (torch.optim.SGD(part.parameters()) for part in (other, handle.gates))
    assert loop(model, handle, backbone, *optimizers) < 1


def test_a_sharded_loop_may_read_its_optimizers_state_before_the_first_step(model, one_rank):
    handle = attach(model, gateskip=GATES)
    shard(model, handle.gates)
    get_optimizer_state_dict(model, optimizer := adam(handle))
    assert loop(model, handle, optimizer) < 1


def test_a_model_that_is_compiled_whole_has_its_optimizer_checked_too():
    model = tiny.model(num_hidden_layers=1).train()
    optimizer, handle = torch.optim.SGD(model.parameters()), attach(model, gateskip=GATES)
    try:
        with pytest.raises(TrainingError, match="The optimizer lacks the gates"):
            loop(torch.compile(model, backend="eager"), handle, optimizer)
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("inputs", [{"input_ids": BATCH["input_ids"]}, BATCH], ids=len)
@pytest.mark.parametrize(
    "technique", [{"distill": {"weight": 0.5}}, {"loss": {"z_loss_coef": 0.1}}]
)
def test_a_loss_from_the_logits_stops_before_any_weight_changes(model, technique, inputs):
    handle, before = attach(model, **technique), model.lm_head.weight.clone()
    with pytest.raises(TrainingError, match="Call the model with labels"):
        loop(model, handle, adam(handle), loss=lambda m: m(**inputs).logits.mean())
    assert torch.equal(model.lm_head.weight, before)


def test_logits_may_add_to_the_loss_or_replace_one_that_has_no_more_terms():
    def from_logits(model):
        return model(BATCH["input_ids"]).logits.mean()

    for gates, loss in ((GATES, lambda m: own_loss(m) + from_logits(m)), (None, from_logits)):
        handle = attach(model := tiny.model().train(), gateskip=gates)
        loop(model, handle, adam(handle), loss=loss)
        assert not torch.equal(model.lm_head.weight, tiny.model().lm_head.weight)


@pytest.mark.parametrize("made", ["before attach", "before sharding"])
def test_an_optimizer_that_is_made_too_early_stops_the_first_step(model, made, one_rank):
    optimizer = torch.optim.AdamW(model.parameters())
    handle = attach(model, gateskip=GATES)
    if made == "before sharding":
        optimizer = adam(handle)
        shard(model, handle.gates)
    with pytest.raises(TrainingError, match="The optimizer lacks the gates"):
        loop(model, handle, optimizer)
    assert handle.steps_done == 0


def test_a_loop_without_end_step_stops_at_its_second_pass(model):
    optimizer = adam(attach(model, gateskip=GATES))
    own_loss(model).backward()
    optimizer.step()
    with pytest.raises(TrainingError, match=r"end_step\(\) was not called"):
        own_loss(model)


def test_gates_that_adapters_have_frozen(model):
    handle = attach(model, gateskip=GATES)
    model = adapted(model)
    for use in (handle.parameter_groups, lambda: own_loss(model)):
        with pytest.raises(TrainingError, match="The gates are frozen"):
            use()


def test_saved_gates_learn_again_beside_adapters(model, tmp_path):
    before = attach(model, gateskip=GATES).gates.weight
    save(model, tmp_path / "model")
    handle = attach(model := adapted(load(tmp_path / "model")).train(), gateskip=GATES)
    loop(model, handle, adam(handle))
    assert not torch.equal(handle.gates.weight, before)


@pytest.mark.parametrize("wrap", [lambda model: shard(model) or model, DistributedDataParallel])
def test_attaching_after_sharding_or_ddp(model, wrap, one_rank):
    with pytest.raises(ModelError, match="sharded or wrapped in DDP already"):
        attach(wrap(model), gateskip=GATES)
    assert not hasattr(model, "gateskip")


def test_a_bf16_policy_must_spare_the_selection_biases(one_rank):
    def sharded(sparing):
        attach(model := tiny.model("mixtral").train(), loss={"router_bias_update_rate": 1e-3})
        spared = {router.bias for router in find_routers(model) if sparing}
        shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16), ignored_params=spared)
        return model

    assert own_loss(sharded(sparing=True)).isfinite()
    with pytest.raises(TrainingError, match="ignored_params"):
        own_loss(sharded(sparing=False))


@pytest.mark.parametrize("sharded", [False, True])
def test_two_passes_may_share_a_backward_pass_under_recomputation(sharded, one_rank):
    def gradients(together):
        torch.manual_seed(0)
        model = tiny.model().train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        handle = attach(model, gateskip=GATES | {"mask_gradient": "sampled", "noise_steps": 9})
        handle.gates.threshold.fill_(3)
        if sharded:
            shard(model, handle.gates)
        losses = (model(**tiny.batch([16, 9], seed)).loss for seed in (0, 1))
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        return {k: g.to_local() if sharded else g for k, g in tiny.gradients(model).items()}

    torch.testing.assert_close(gradients(together=True), gradients(together=False))


@pytest.mark.parametrize(("saved", "resumed"), [(GATES, None), (None, GATES)])
def test_a_state_is_not_resumed_with_gates_missing_on_one_side(saved, resumed):
    state = attach(tiny.model(), gateskip=saved).state_dict()
    with pytest.raises(CheckpointError, match="saved with gates" if saved else "without gates"):
        attach(tiny.model(), gateskip=resumed).load_state_dict(state)


@pytest.mark.parametrize("gates", [{"mask_in_training": True}, GateSkipConfig()])
def test_attach_says_at_once_how_long_the_default_budget_takes_to_fall(model, gates, caplog):
    attach(model, gateskip=gates)
    (record,) = caplog.records
    assert record.levelname == "WARNING"  # what Python shows with logging not set up
    assert "budget_end=0.8 only after 1000 steps" in record.message


def test_a_loop_that_ends_before_the_budget_has_fallen(model, caplog):
    handle = attach(model, gateskip={"budget_warmup_steps": 10})
    loop(model, handle, adam(handle), steps=5)
    (message,) = caplog.messages
    assert "has budget 0.900" in message
