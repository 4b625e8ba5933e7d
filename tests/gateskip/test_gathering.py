import copy

import pytest
import torch

from megaplug import GateSkipConfig, LossArguments, attach
from megaplug.config import LoraConfig
from megaplug.errors import ConfigError
from megaplug.gateskip import gates as gates_module
from megaplug.models.lora import add_adapters
from megaplug.training.blocks import prepare_blocks
from tests import tiny

RECIPE = {"mask_in_training": True, "mask_gradient": "sampled", "stand_in_share": 0.2}
RECIPE |= {"budget_warmup_steps": 0, "budget_end": 0.7, "noise_steps": 1}
IDS = tiny.tokens(4, 24)


def frozen(model, device="cpu", **settings):
    config = GateSkipConfig(**RECIPE | settings)
    handle = attach(model.to(device), gateskip=config, loss=LossArguments("per_token_loss"))
    torch.manual_seed(0)
    for weight in handle.gates.parameters():
        weight.data.normal_(std=0.1)
    handle.gates.threshold.zero_()
    handle.steps_done = 1
    handle.model.train()
    return handle


def step(handle):
    """The loss and every gradient."""
    ids, model = IDS.to(handle.model.device), handle.model
    model.zero_grad()
    (loss := model(ids, labels=ids, use_cache=False).loss).backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach(), **{name: p.grad for name, p in trained.items()}}


def tokens_given(handle):
    counts = []
    for branch in handle.gates.branches[1::2]:
        branch.body.register_forward_pre_hook(
            lambda _, args: counts.append(args[0].shape[:-1].numel())
        )
    step(handle)
    return counts


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("share", [0.0, 0.2])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "phi3"])
def test_skipping_gives_the_loss_and_gradients_of_masking(family, share, recompute):
    model = tiny.model(family)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    masking = frozen(copy.deepcopy(model), stand_in_share=share, skip_in_training=False)
    skipping = frozen(model, stand_in_share=share)
    prepare_blocks(skipping, compile=False, recompute=recompute)
    torch.testing.assert_close(step(skipping), step(masking))
    assert all(hook.gathered is None for hook in skipping.gates.gate_hooks)  # or memory would leak
    assert set(tokens_given(masking)) == {IDS.numel()}
    assert max(tokens_given(skipping)) < IDS.numel()


def test_adapters_skip_too():
    add_adapters(model := tiny.model(), LoraConfig(enabled=True))
    masking, skipping = frozen(copy.deepcopy(model), skip_in_training=False), frozen(model)
    torch.testing.assert_close(step(skipping), step(masking))
    assert max(tokens_given(skipping)) < IDS.numel()


@pytest.mark.parametrize("threshold", [-100.0, 0.0, 100.0])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_blocks_take_any_count_of_tokens_in_one_graph(device, threshold):
    masking, skipping = (frozen(tiny.model(), device, skip_in_training=on) for on in (False, True))
    prepare_blocks(skipping, compile=True, recompute=threshold == 0)
    torch._dynamo.utils.counters.clear()
    for value in threshold, 0.3:
        for handle in masking, skipping:
            handle.gates.threshold.fill_(value)
        torch.testing.assert_close(step(skipping), step(masking), atol=1e-4, rtol=1e-3)
    assert not torch._dynamo.utils.counters["graph_break"]


def test_the_gates_learn_and_see_every_token_until_their_noise_has_faded():
    handle = frozen(tiny.model())
    assert not step(handle)["gateskip.weight"].any()
    assert not step(handle)["gateskip.bias"].any()
    assert step(handle)["gateskip.stand_ins.down"].any()
    handle.steps_done = 0
    assert step(handle)["gateskip.weight"].any()
    assert set(tokens_given(handle)) == {IDS.numel()}


def test_gates_whose_noise_has_no_steps_never_freeze():
    handle = frozen(tiny.model(), noise_steps=0)
    assert step(handle)["gateskip.weight"].any()
    assert set(tokens_given(handle)) == {IDS.numel()}


def test_skipping_that_is_asked_for_and_would_never_begin_is_refused():
    with pytest.raises(ConfigError, match="skip_in_training cannot be true"):
        frozen(tiny.model(), noise_steps=0, skip_in_training=True)


def test_a_router_sees_every_token():
    handle = frozen(tiny.model("mixtral"))
    assert set(tokens_given(handle)) == {IDS.numel()}


@pytest.mark.gpu
def test_a_gpu_skips_only_in_a_large_pass(monkeypatch):
    handle = frozen(tiny.model(), "cuda")
    assert set(tokens_given(handle)) == {IDS.numel()}
    monkeypatch.setattr(gates_module, "LEAST_GPU_FLOPS", 1e3)
    assert max(tokens_given(handle)) < IDS.numel()
