import copy

import pytest
import torch
import torch.nn.functional as F

import megaplug
from megaplug import GateSkipConfig, LossArguments, attach
from megaplug.errors import ConfigError
from megaplug.gateskip.sampling import overspending
from tests import k2, tiny

RECIPE = {"mask_in_training": True, "mask_gradient": "sampled", "sparsity_lambda": 0}
RECIPE |= {"stand_in_share": 0.2, "budget_warmup_steps": 0, "budget_end": 0.7}
IDS = tiny.tokens(4, 24)


def attached(model=None, **settings):
    config = GateSkipConfig(**RECIPE | settings)
    return attach(model or tiny.model(), gateskip=config, loss=LossArguments("per_token_loss"))


def divergence(model, dense, ids):
    own, taught = (one(ids).logits.log_softmax(-1) for one in (model, dense))
    return (taught.exp() * (taught - own)).sum(-1).mean().item()


def test_a_block_gives_the_branch_or_its_stand_in():
    handle, dense = attached(tiny.model(num_hidden_layers=1)), tiny.model(num_hidden_layers=1)
    gates, own, block = handle.gates, handle.gates.stand_ins, dense.model.layers[0]
    for weight in gates.parameters():
        weight.data.normal_(std=0.2)
    gates.threshold.zero_()

    def choose(branch, h, kept, skipped):
        logits = F.rms_norm(h, (64,), eps=1e-6) @ gates.weight[branch] + gates.bias[branch]
        mask = (logits >= 0) | (torch.arange(24) == 0)
        assert 0.05 < mask.float().mean() < 0.95
        return h + torch.where(mask[..., None], kept, skipped)

    attended = []
    block.self_attn.register_forward_hook(lambda _, args, output: attended.append(output[0]))
    dense(IDS)
    h = choose(0, dense.model.embed_tokens(IDS), attended[0], own.offset[0])
    x = block.post_attention_layernorm(h)
    narrow = (F.silu(x @ own.gate[0].T) * (x @ own.up[0].T)) @ own.down[0].T + own.offset[1]
    expected = dense.lm_head(dense.model.norm(choose(1, h, block.mlp(x), narrow)))
    torch.testing.assert_close(handle.model(IDS).logits, expected)


def test_a_frozen_model_at_budget_1_is_the_dense_one_bit_for_bit():
    handle = attached(freeze_model=True, distill_weight=1.0)
    model, before = handle.model.train(), copy.deepcopy(handle.gates.state_dict())
    handle.calibrate({"input_ids": IDS})
    optimizer = torch.optim.AdamW(handle.parameter_groups())
    for _ in range(3):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        handle.end_step()
    assert all(not torch.equal(p, before[name]) for name, p in handle.gates.named_parameters())
    handle.gates.set_budget(1.0)
    assert torch.equal(model.eval()(IDS).logits, tiny.model()(IDS).logits)


def test_the_budget_counts_the_stand_ins_flops():
    handle = attached()
    kept = handle.calibrate({"input_ids": tiny.tokens(32, 64)})
    with handle.gates.measuring() as stats:
        handle.model(tiny.tokens(32, 64))
    attention, mlp = stats.kept_by_branch().view(3, 2).mean(0).tolist()
    spent = attention * 2 * 64 + mlp * 3 * 96 + (1 - mlp) * 3 * 16
    assert kept == pytest.approx(spent / (2 * 64 + 3 * 96))
    assert kept == pytest.approx(0.7, abs=0.005)


@pytest.mark.parametrize(
    "kind", ["llama", "phi3", "gemma2", "gpt2", "gpt_neox", "qwen3_moe", "mova"]
)
def test_primed_gates_do_less_harm_than_new_ones(kind):
    build = k2.model if kind == "mova" else lambda: tiny.model(kind)
    harms, batch = [], tiny.batch([64, 40] * 32)
    for is_primed in (False, True):
        handle = attached(build())
        if is_primed:
            handle.prime(batch)
        handle.calibrate({"input_ids": batch["input_ids"][:16]})
        harms.append(divergence(handle.model, build(), tiny.tokens(16, 64, seed=1)))
    assert harms[1] < 0.8 * harms[0]


def test_priming_finds_the_only_neurons_that_matter():
    model = tiny.model()
    model.model.layers[1].mlp.down_proj.weight.data[:, :80] = 0
    dense, handle = copy.deepcopy(model), attached(model)
    handle.prime({"input_ids": tiny.tokens(8, 64)})
    assert handle.gates.bias.argmin() == 3
    handle.gates.threshold.fill_(0)
    handle.gates.assign({"weight": torch.zeros(6, 64), "bias": 1 - 2 * (torch.arange(6) == 3)})
    torch.testing.assert_close(model(IDS).logits, dense(IDS).logits, atol=1e-4, rtol=0)


def test_overspending_is_each_documents_own():
    shares = torch.tensor([[1.0] * 512 + [0.5] * 256 + [0.0] * 256])
    first, real = torch.zeros(1, 1024, dtype=torch.bool), torch.arange(1024)[None] < 768
    first[0, [0, 512]] = True
    excess = overspending(shares, real, first, torch.tensor(0.75))
    assert excess[0, [0, 511, 512, 767]].tolist() == [0.25, 0.25, -0.125, -0.125]


def test_steadiness_evens_out_what_two_kinds_of_text_keep():
    def gap(steadiness):
        torch.manual_seed(0)
        model = tiny.model(max_position_embeddings=512)
        model.model.embed_tokens.weight.data[256:] += 0.1  # which a gate can see
        handle = attached(model, freeze_model=True, distill_weight=1.0, steadiness=steadiness)
        handle.gates.weight.data += 0.03
        optimizer = torch.optim.Adam(handle.parameter_groups(gate_lr=5e-3))
        for step in range(15):
            ids = tiny.tokens(4, 128, step) % 256 + torch.tensor([0, 256] * 2)[:, None]
            model.train()(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            handle.end_step()
        with handle.gates.masking():
            model.eval()(ids)
        return abs(handle.gates.kept_by_token().view(2, 2, -1).mean((0, 2)).diff().item())

    assert gap(200) < gap(0) / 2


def test_saved_stand_ins_follow_the_models_dtype_and_learn_in_fp32(tmp_path):
    handle = attached()
    handle.prime({"input_ids": tiny.tokens(8, 64)})
    handle.calibrate({"input_ids": IDS})
    megaplug.save(handle.model, tmp_path / "model")
    assert torch.equal(megaplug.load(tmp_path / "model")(IDS).logits, handle.model(IDS).logits)
    half = megaplug.load(tmp_path / "model", dtype=torch.bfloat16)
    assert [p.dtype for p in half.gateskip.parameters()] == [torch.float32] * 2 + [
        torch.bfloat16
    ] * 4
    assert {p.dtype for p in attached(half).gates.parameters()} == {torch.float32}


@pytest.mark.parametrize(("saved", "asked"), [(0.2, 0), (0, 0.2)])
def test_gates_that_came_with_the_model_keep_what_they_have(tmp_path, saved, asked):
    megaplug.save(attached(stand_in_share=saved).model, tmp_path / "a")
    megaplug.save(
        attached(megaplug.load(tmp_path / "a"), stand_in_share=asked).model, tmp_path / "b"
    )
    assert (megaplug.load(tmp_path / "b").gateskip.stand_ins is not None) == bool(saved)


@pytest.mark.parametrize(
    "settings", [{"kind": "vector"}, {"mask_in_training": False}, {"budget_end": 0.2}]
)
def test_stand_ins_that_could_not_work_are_refused(settings):
    with pytest.raises(ConfigError, match=r"gateskip.stand_in_share cannot be 0.2"):
        attached(**settings)


def test_without_stand_ins_the_model_is_not_frozen():
    model = attached(stand_in_share=0, freeze_model=True).model
    assert all(weight.requires_grad for weight in model.parameters())


def test_gates_that_are_fitted_a_few_at_a_time_are_the_same(monkeypatch):
    def primed():
        torch.manual_seed(0)
        (handle := attached()).prime({"input_ids": tiny.tokens(16, 64)})
        return handle.gates.state_dict()

    together = primed()
    monkeypatch.setattr("megaplug.gateskip.fitting.COVARIANCES_AT_ONCE", 4 * 64**2)
    torch.testing.assert_close(primed(), together, atol=0, rtol=0)
