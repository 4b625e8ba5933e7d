"""Gates learn under any loss that a loop makes of the model's outputs."""

import peft
import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from megaplug import attach, load, save
from megaplug.errors import TrainingError
from tests import tiny

GATES = {"mask_in_training": True, "budget_warmup_steps": 0, "sparsity_lambda": 0.5}
SAMPLED = GATES | {"mask_gradient": "sampled", "noise_steps": 9, "stand_in_share": 0.2}
BATCHES = [tiny.batch([16, 9], 0), tiny.batch([5, 12], 1)]
TARGETS = sum(int((batch["labels"][:, 1:] >= 0).sum()) for batch in BATCHES)


def attached(gates, model=None):
    torch.manual_seed(0)
    handle = attach(
        (model or tiny.model()).train(), gateskip=gates, loss={"loss_type": "per_token_loss"}
    )
    handle.gates.threshold.fill_(3)
    return handle


def cross_entropy(logits, batch):
    logits /= 1.0  # loops change them in place
    pair = logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    return torch.nn.functional.cross_entropy(*pair, reduction="sum") / TARGETS


def unlabelled(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def half_of_each(model, batch):
    """The gates' terms come with the model's loss, and so count half."""
    output = model(**batch)
    return (output.loss + cross_entropy(output.logits.clone(), batch)) / 2


LOSSES = {
    "without labels": lambda m, b: cross_entropy(m(**unlabelled(b)).logits, b),
    "as a tuple": lambda m, b: cross_entropy(m(**unlabelled(b), return_dict=False)[0], b),
    "ignoring the loss": lambda m, b: cross_entropy(m(**b).logits, b),
    "from the decoder": lambda m, b: cross_entropy(m.lm_head(m.model(**unlabelled(b))[0]), b),
}


def two_steps(loss, gates, recompute=False):
    """The second step's gradients and metrics. Sampled gates have a price only from then on."""
    handle = attached(gates)
    if recompute:
        handle.model.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(2):
        handle.model.zero_grad()
        handle.begin_step(BATCHES)
        for batch in BATCHES:
            loss(handle.model, batch).backward()
        metrics = handle.end_step()
    return tiny.gradients(handle.model), metrics


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("gates", [GATES, SAMPLED], ids=["straight through", "sampled"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradients_are_those_of_the_models_own_loss(loss, gates, recompute):
    expected, ours = two_steps(lambda model, batch: model(**batch).loss, gates)
    gradients, metrics = two_steps(LOSSES[loss], gates, recompute)
    torch.testing.assert_close(gradients, expected)
    for key in "gateskip/kept", "gateskip/sparsity_loss", "gateskip/threshold":
        assert metrics[key] == pytest.approx(ours[key])
    assert ("train/loss" in metrics) == (loss == "ignoring the loss")


def test_terms_that_the_loss_has_already_are_not_counted_again():
    expected, _ = two_steps(
        lambda model, batch: model(**batch).loss, GATES | {"sparsity_lambda": 0.25}
    )
    torch.testing.assert_close(two_steps(half_of_each, GATES)[0], expected)


def test_a_step_may_be_announced_without_labels():
    handle = attached(GATES)
    handle.begin_step([unlabelled(batch) for batch in BATCHES])
    for batch in BATCHES:
        LOSSES["without labels"](handle.model, batch).backward()
    assert handle.end_step()["train/tokens"] == 16 + 9 + 5 + 12


def test_with_its_adapters_off_the_model_is_the_one_that_it_began_as():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    attached(GATES, model)
    dense = tiny.model()(tiny.tokens()).logits
    assert not torch.allclose(model(tiny.tokens()).logits, dense, atol=1e-3)
    with model.disable_adapter():
        assert torch.equal(model(tiny.tokens()).logits, dense)


def test_with_its_adapters_off_a_model_has_the_gates_that_it_came_with(tmp_path):
    start = attached(SAMPLED).model.eval()
    start.gateskip.stand_ins.down.data.normal_(std=0.1)
    save(start, tmp_path / "start")
    start = load(tmp_path / "start")
    expected = start(tiny.tokens()).logits
    model = peft.get_peft_model(start, peft.LoraConfig(task_type="CAUSAL_LM"))
    for weight in attach(model, gateskip=SAMPLED | {"budget_warmup_steps": 5}).gates.parameters():
        weight.data += 0.1
    assert not torch.allclose(model(tiny.tokens()).logits, expected, atol=1e-3)
    with model.disable_adapter():
        torch.testing.assert_close(model(tiny.tokens()).logits, expected)


def test_gates_that_share_a_bf16_unit_choose_as_they_do_in_their_own(one_rank):
    def run(own_unit):
        handle, policy = attached(SAMPLED), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        handle.gates.bias.data += 0.003  # which bf16 would lose
        if own_unit:
            fully_shard(handle.gates)
        for unit in (*handle.model.model.layers, handle.model):
            fully_shard(unit, mp_policy=policy)
        handle.model(**BATCHES[0]).loss.backward()
        return handle.gates._pass.logits, handle.gates.weight.grad.to_local()

    (logits, gradient), (expected, expected_gradient) = run(False), run(True)
    assert torch.equal(logits, expected)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-6, rtol=1e-2)


@pytest.mark.parametrize("loss", ["without labels", "ignoring the loss"])
def test_in_fp16_the_gates_terms_need_the_scalers_scale(loss):
    def gates_gradient(loss, told):
        handle, batch = attached(GATES), BATCHES[0]
        handle.objective.loss_scale = told
        with torch.autocast("cpu", torch.float16):
            value = loss(handle.model, batch)
        (64 * value).backward()
        return handle.gates.bias.grad

    def own(model, batch):
        return TARGETS / 23 * LOSSES[loss](model, batch)  # the first batch's own mean

    expected = gates_gradient(lambda model, batch: model(**batch).loss, None)
    torch.testing.assert_close(gates_gradient(own, 64), expected, rtol=0.02, atol=0.02)
    with pytest.raises(TrainingError, match="In fp16"):
        gates_gradient(own, None)
