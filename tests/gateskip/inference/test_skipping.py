import copy
import functools
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from megaplug import GateSkipConfig, LossArguments, attach
from megaplug.config import GenerateConfig
from megaplug.evaluation.generation import continue_tokens
from megaplug.evaluation.timing import ungated_twin
from megaplug.gateskip import gates as gates_module
from megaplug.gateskip.inference import on_device
from megaplug.gateskip.inference.choices import OnDevice, OnDeviceWaiting
from megaplug.kernels.kept_rows import counting_linears
from megaplug.models.experts import grouped
from megaplug.models.fast.compiling import compile_forward
from megaplug.models.structure import cache_argument, cache_in, find_branches
from tests import k2, tiny
from tests.export.folding import fold_gates

DENSE = ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi3"]
DENSE += ["gpt2", "gpt_neox", "k2_horizon"]
SPARSE = ["qwen3_moe", "mixtral", "deepseek_v3", "mova"]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
IDS = tiny.tokens(3, 12)


@pytest.fixture(params=["scaled", "stand-ins"])
def gated(request):
    return functools.partial(gated_model, share=0.2 * (request.param == "stand-ins"))


def gated_model(kind, threshold=0.5, share=0.0):
    """A model with random biases, whose gates vary and skip about half of the tokens."""
    model = k2.model() if kind == "mova" else tiny.model(kind)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.1)
    config = GateSkipConfig(bias_init=0.5, stand_in_share=share, mask_in_training=True)
    gates = attach(model, gateskip=config, loss=LossArguments("default")).gates
    for weight in gates.parameters():
        weight.data.normal_(0.5 * (weight is gates.bias), 0.2 * (weight is not gates.bias))
    gates.threshold.fill_(threshold)
    return model.requires_grad_(False), gates


@pytest.fixture(params=["host", "device"])
def strategy(request, monkeypatch):
    """The GPU's strategy runs on a CPU too, with its kernels' references."""
    if request.param == "device":
        monkeypatch.setattr(gates_module, "choose_strategy", lambda *_: OnDevice)
    return request.param


def skipping(model, *args, **kwargs):
    with torch.no_grad():
        return model(*args, **kwargs)


@pytest.mark.parametrize("kind", [*DENSE, *SPARSE, "gpt_oss"])
def test_skipping_equals_masking_in_a_full_pass_and_token_by_token(kind, strategy, gated):
    model, gates = gated(kind)
    with gates.measuring() as stats:
        masked = model(IDS).logits
    assert 0.3 < stats.kept() < 0.8
    torch.testing.assert_close(skipping(model, IDS).logits, masked, **CLOSE)
    torch.testing.assert_close(skipping(model, IDS[1:2, :7]).logits, masked[1:2, :7], **CLOSE)

    for batch in (slice(1), slice(3)):
        cache = None
        for position in range(IDS.shape[1]):
            step = skipping(
                model, IDS[batch, position, None], use_cache=True, **{cache_argument(model): cache}
            )
            torch.testing.assert_close(step.logits[:, 0], masked[batch, position], **CLOSE)
            cache = cache_in(step)


@pytest.mark.parametrize("kind", [*DENSE, *SPARSE])
def test_a_long_prompt_equals_masking_and_computes_no_key_twice(kind, monkeypatch, gated):
    monkeypatch.setattr(gates_module, "choose_strategy", lambda *_: OnDeviceWaiting)
    model, gates = gated(kind)
    gates.bias[2] = 100
    with mock.patch.object(on_device, "counting_linears", wraps=counting_linears) as ahead:
        skipped = skipping(model, IDS).logits
    assert ahead.called == any(name.endswith(".q_proj") for name, _ in model.named_modules())
    assert not any(gate_hook.choice.precomputed for gate_hook in gates.gate_hooks)
    torch.testing.assert_close(skipped, model(IDS).logits, **CLOSE)


@pytest.mark.parametrize("kind", [*DENSE, *SPARSE, "gpt_oss"])
@pytest.mark.parametrize("budget", ["half", "no gates"])
def test_a_single_sequence_is_generated_as_the_masked_model_would(kind, budget, gated):
    model = gated(kind)[0]
    if budget == "no gates":
        model = ungated_twin(model)
    config = GenerateConfig([], 16, temperature=0)
    (generated,) = continue_tokens(model, [[5, 6]], config, 0, tiny.VOCAB, ())
    assert (
        model(torch.tensor([[5, 6, *generated]])).logits[0, 1:-1].argmax(-1).tolist() == generated
    )
    assert not any("forward" in vars(part) for part in model.base_model.modules())


@pytest.mark.parametrize("kind", DENSE)
def test_exactly_the_skipped_share_of_the_flops_is_saved(kind, gated):
    model, gates = gated(kind)
    with FlopCounterMode(display=False) as masked, gates.measuring() as stats:
        model(IDS)
    with FlopCounterMode(display=False) as skipped:
        skipping(model, IDS)
    skippable = IDS.numel() * sum(branch.flops for branch in find_branches(model))
    saved = masked.get_total_flops() - skipped.get_total_flops()
    if gates.stand_ins:  # masking runs them for every token
        saved -= IDS.numel() * 3 * gates.stand_ins.flops
    assert saved == pytest.approx((1 - stats.kept()) * skippable, rel=1e-6)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mova"])
def test_no_expert_sees_a_skipped_token(kind, strategy, monkeypatch, gated):
    model, gates = gated(kind)
    with gates.measuring() as stats:
        masked = model(IDS).logits
    rows, multiply = [], torch.nn.functional.grouped_mm

    def watched(x, weight, offs):
        product = multiply(x, weight, offs=offs)
        product[offs[-1] :] = torch.nan  # as a GPU may leave them
        rows.append(int(offs[-1]))
        return product

    monkeypatch.setattr(grouped, "_uncompiled_grouped_mm", watched)
    model.config._experts_implementation = "megaplug"
    torch.testing.assert_close(skipping(model, IDS).logits, masked, **CLOSE)
    assert rows[-1] == 2 * stats.sums[1, -1] < 2 * IDS.numel()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_moe", "mova"])
@pytest.mark.parametrize("batch", [1, 3])
def test_generation_never_reads_the_weights_of_a_branch_that_is_skipped(kind, batch, device, gated):
    model, gates = gated(kind)
    model.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    gates.bias[2:4] = -100

    def write():
        config = GenerateConfig([], 12, temperature=0)
        return continue_tokens(model, IDS[:batch].tolist(), config, 0, tiny.VOCAB, ())

    def spoil(*_):  # only once the prompt, whose first token skips nothing, has passed
        block = model.model.layers[1]
        for part in (block.self_attn.q_proj, block.self_attn.o_proj, block.mlp):
            for weight in part.parameters():
                weight.fill_(torch.nan)

    expected = write()
    model.model.register_forward_hook(spoil)
    assert write() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "gpt_neox", "qwen3_moe", "mova"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch_size", [8, 128])
def test_a_gpu_skips_as_it_masks(kind, dtype, batch_size, gated):
    model, _ = gated(kind)
    model, ids = model.to("cuda", dtype), tiny.tokens(batch_size, 40).cuda()
    errors = (skipping(model, ids).logits - model(ids).logits).abs().amax(-1).float()
    # Rounding tips a few tokens over the threshold.
    assert errors.quantile(0.98) < 1e-3 if dtype == torch.float32 else errors.median() < 0.15


@pytest.mark.parametrize(
    "strategy", ["device", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_compiled_blocks_skip_on_the_device_from_one_graph(strategy, monkeypatch, gated):
    model, gates = gated("llama")
    if strategy == "cuda":
        model.to("cuda", torch.bfloat16)
    else:
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend="aot_eager"))
    torch.compiler.reset()
    counters.clear()
    config = GenerateConfig([], 20, temperature=0, compile=True)
    (generated,) = continue_tokens(model, [[5, 6]], config, 0, tiny.VOCAB, ())
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)
    with gates.masking():
        logits = model(torch.tensor([[5, 6, *generated]], device=model.device)).logits[0, 1:-1]
    gaps = logits.amax(-1) - logits[range(20), generated]
    assert gaps.median() == 0
    assert (gaps > 0.2).sum() <= (3 if strategy == "cuda" else 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_blocks_gather_a_long_prompt_from_one_graph(device, monkeypatch, gated):
    monkeypatch.setattr(gates_module, "choose_strategy", lambda *_: OnDeviceWaiting)
    if device == "cpu":
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend="aot_eager"))
    torch.compiler.reset()
    counters.clear()
    model, gates = gated("llama")
    gates.bias[2], gates.bias[3] = 100, -100
    masked = model.to(device)(IDS.to(device), use_cache=False).logits
    for block in model.model.layers:
        block.forward = compile_forward(block.forward, inference=True)
    skipped = skipping(model, IDS.to(device), use_cache=False).logits
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)
    torch.testing.assert_close(skipped, masked, **CLOSE)


@pytest.mark.parametrize("length", [1, 12])
def test_compiled_blocks_mask_on_the_host_from_one_graph(length, gated):
    torch.compiler.reset()
    counters.clear()
    (model, _), ids = gated("llama"), IDS[:1, :length]
    masked = model(ids, use_cache=False).logits
    for block in model.model.layers:
        block.forward = torch.compile(block.forward, backend="eager")
    torch.testing.assert_close(skipping(model, ids, use_cache=False).logits, masked, **CLOSE)
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)


def test_a_failed_pass_leaves_the_model_as_it_was(gated):
    model, _ = gated("llama")
    expected = skipping(model, IDS).logits
    with (
        model.model.layers[1].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        skipping(model, IDS)
    assert not any("forward" in vars(module) for module in model.model.modules())
    assert torch.equal(skipping(copy.deepcopy(model), IDS).logits, expected)


def test_a_wrapped_part_is_not_passed_by(strategy, gated):
    model, _ = gated("qwen3_moe")
    for part in (model.model.layers[1].mlp.experts, model.model.layers[1].self_attn.q_proj):
        part.forward = lambda *args, forward=part.forward: 2 * forward(*args)
    torch.testing.assert_close(skipping(model, IDS).logits, model(IDS).logits, **CLOSE)


def test_inner_outputs_cover_every_token(gated):
    model, _ = gated("qwen3_moe")
    output = skipping(model, IDS, output_router_logits=True)
    assert [len(logits) for logits in output.router_logits] == [IDS.numel()] * 3


@pytest.mark.parametrize("kind", [*DENSE, *SPARSE])
def test_folding_constant_gates_changes_nothing(kind):
    model, gates = gated_model(kind, threshold=-torch.inf)
    gates.weight.zero_()
    gates.means.copy_(gates.bias.normal_().sigmoid())
    expected = model(IDS).logits
    fold_gates(model)
    torch.testing.assert_close(model(IDS).logits, expected, **CLOSE)


@pytest.mark.parametrize("change", ["in place", "a new tensor", "the budget"])
def test_token_by_token_follows_a_change_to_the_gates(gated, change):
    (model, gates), mask = gated("llama"), torch.ones(1, 2, dtype=torch.long)

    def second_token():
        cache = cache_in(skipping(model, IDS[:1, :1], use_cache=True))
        with torch.inference_mode():
            return model(IDS[:1, 1:2], mask, **{cache_argument(model): cache}).logits[0, 0]

    before = second_token()
    if change == "in place":
        gates.weight.neg_()
    elif change == "a new tensor":
        gates.weight.data = -gates.weight.data
    else:
        gates.threshold.fill_(-torch.inf)
    assert not torch.allclose(second_token(), before)
    torch.testing.assert_close(second_token(), model(IDS[:1, :2]).logits[0, 1], **CLOSE)
