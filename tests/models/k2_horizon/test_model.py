import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from megaplug import load, save
from megaplug.errors import ConfigError, ModelError
from tests import k2, tiny
from tests.export import oracle

WINDOW = {"use_sliding_window": True, "sliding_window": 5}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("feature", oracle.RECORDED)
def test_the_logits_are_those_that_llama_cpp_gave(feature, attention):
    model = k2.model(feature)
    model.set_attn_implementation(attention)
    recorded = load_file(oracle.RECORD)[feature]
    torch.testing.assert_close(k2.logits(model)[:, oracle.COLUMNS], recorded, atol=1e-4, rtol=0)


LLAMA3 = {
    **{"rope_type": "llama3", "rope_theta": 1e4, "factor": 4.0},
    **{"original_max_position_embeddings": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("mistral", WINDOW),
    ],
)
def test_what_llama_cpp_lacks_is_computed_as_transformers_does(kind, shape):
    ours = k2.model("plain", **shape)
    theirs = tiny.model(kind, **shape, tie_word_embeddings=False)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(k2.logits(ours), k2.logits(theirs))


@pytest.mark.parametrize(
    ("feature", "shape"), [*((name, {}) for name in k2.FEATURES), ("all", WINDOW)], ids=str
)
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass(feature, shape):
    model, tokens = k2.model(feature, **shape), tiny.tokens(2, 14)
    cache = transformers.DynamicCache(config=model.config)
    parts = [model(part, cache=cache).logits for part in tokens.split([6, 1, 1, 5, 1], dim=1)]
    torch.testing.assert_close(torch.cat(parts, 1), model(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_on_padded_prompts_equals_greedy_full_passes(cache):
    model, prompts = k2.model(), [k2.TOKENS[:3], k2.TOKENS[3:10]]
    ids = torch.tensor([[0] * (7 - len(prompt)) + prompt for prompt in prompts])
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "cache_implementation": cache}
    written = model.generate(ids, attention_mask=(ids > 0).long(), pad_token_id=0, **options)
    for prompt, row in zip(prompts, written.tolist(), strict=True):
        text = list(prompt)
        for _ in range(8):
            text.append(int(k2.logits(model, text)[-1, 1:].argmax()) + 1)
        assert row[7:] == text[-8:]


def test_packed_documents_do_not_see_each_other():
    model, positions = k2.model(), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    packed = model(torch.tensor([k2.TOKENS[:8]]), position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed[0, 3:], k2.logits(model, k2.TOKENS[3:8]), atol=1e-4, rtol=0)


def expert_by_expert(block, tokens):
    """The specification, a token at a time."""
    rows = []
    for token in tokens:
        scores = (block.gate.weight @ token).sigmoid()
        chosen = (scores + block.gate.bias).topk(2).indices
        row = block.shared_experts(token)
        for n in chosen:
            gate, up, down = (part.weight[n] for part in list(block.experts.children())[:3])
            share = 2.5 * scores[n] / scores[chosen].sum()
            row = row + share * (down @ (F.silu(gate @ token) * (up @ token)))
        rows.append(row)
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("device", "dtype", "error"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.float32, 1e-5, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 2e-2, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("width", [32, 18])
@pytest.mark.parametrize("count", [3, 50], ids=["idle experts", "busy experts"])
def test_stacked_experts_give_a_loops_outputs_and_gradients(count, width, device, dtype, error):
    ours, theirs = (
        k2.model(moe_intermediate_size=width).model.layers[1].mlp.to(dtype) for _ in "ab"
    )
    tokens, direction = torch.randn(2, count, 64).to(dtype)
    results = []
    for block, run in ((ours.to(device), type(ours).forward), (theirs.float(), expert_by_expert)):
        given = tokens.to(block.gate.weight).clone().requires_grad_()
        output = run(block, given)
        (output * direction.to(output)).sum().backward()
        results.append({"output": output, "tokens": given.grad, **tiny.gradients(block)})
    assert results[0].keys() == results[1].keys()
    for name, expected in results[1].items():
        assert (results[0][name].float().cpu() - expected).norm() <= error * expected.norm(), name


@pytest.mark.gpu
def test_a_pass_never_makes_the_host_wait():
    model, tokens = k2.model().to("cuda", torch.bfloat16).train(), tiny.tokens(4, 64).cuda()
    model(tokens)  # the first call copies RoPE's frequencies over
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(tokens, labels=tokens, output_router_logits=True, use_cache=False).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.model.layers[1].self_attn.v_experts.weight.grad.any()


def test_the_number_of_operations_does_not_grow_with_the_experts():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **(kwargs or {}))

    calls = []
    for model in (k2.model(), k2.model(num_experts=40, mova_num_experts=20)):
        with Counting() as counting:
            k2.logits(model)
        calls.append(counting.calls)
    assert calls[0] == calls[1] > 0


def test_autocast_computes_the_experts_in_bf16():
    block, tokens = k2.model("softmax router").model.layers[0].mlp, torch.randn(1, 40, 64)
    with torch.autocast("cpu", torch.bfloat16):
        output = block(tokens)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(output.float(), block(tokens), atol=2e-2, rtol=0)


def test_the_bias_only_chooses():
    model = k2.model()
    expected = k2.logits(model)
    for name in ("self_attn.v_router", "mlp.gate"):
        bias = model.get_parameter(f"model.layers.1.{name}.bias")
        bias.data += 0.25
        torch.testing.assert_close(k2.logits(model), expected)
        assert not torch.allclose(k2.logits(k2.model(moe_gate_bias=False)), expected, atol=1e-2)


def test_the_balance_loss_is_the_published_one_over_feed_forward_routers():
    model, batch = k2.model(router_aux_loss_coef=0.3), tiny.batch([9, 4])
    output = model(**batch, output_router_logits=True)
    assert [logits.shape for logits in output.router_logits] == [(18, 12)] * 2
    expected = load_balancing_loss_func(output.router_logits, 12, 2, batch["attention_mask"])
    torch.testing.assert_close(output.aux_loss, expected)
    torch.testing.assert_close(output.loss, model(**batch).loss + 0.3 * expected)
    assert model(**tiny.batch([0, 0]), output_router_logits=True).aux_loss == 0


either_loader = pytest.mark.parametrize(
    "opened", [load, transformers.AutoModelForCausalLM.from_pretrained], ids=["megaplug", "auto"]
)


@either_loader
def test_it_is_saved_expert_by_expert_and_loads_the_same(tmp_path, opened):
    (model := k2.model()).save_pretrained(tmp_path)
    saved, layer = load_file(tmp_path / "model.safetensors"), model.model.layers[2]
    for name, expected in {
        "mlp.experts.10.down_proj.weight": layer.mlp.experts.down_proj.weight[10],
        "mlp.experts.2.gate_proj.weight": layer.mlp.experts.gate_proj.weight[2],
        "mlp.gate.bias": layer.mlp.gate.bias,
        "self_attn.v_experts.3.weight": layer.self_attn.v_experts.weight[3],
        "self_attn.v_router.bias": layer.self_attn.v_router.bias,
    }.items():
        assert torch.equal(saved[f"model.layers.2.{name}"], expected)
    assert torch.equal(k2.logits(opened(tmp_path)), k2.logits(model))
    halved = opened(tmp_path, dtype=torch.bfloat16).model.layers[2]
    assert torch.equal(halved.mlp.gate.bias, layer.mlp.gate.bias)
    assert torch.equal(halved.self_attn.v_router.bias, layer.self_attn.v_router.bias)


@either_loader
def test_a_stacked_checkpoint_loads_and_is_saved_expert_by_expert(tmp_path, opened):
    (model := k2.model()).config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    loaded = opened(tmp_path)
    assert torch.equal(k2.logits(loaded), k2.logits(model))
    loaded.save_pretrained(tmp_path / "again")
    assert all(t.ndim < 3 for t in load_file(tmp_path / "again/model.safetensors").values())


@either_loader
def test_ties_dtype_and_generation_settings_come_back(tmp_path, opened):
    model = k2.model("tied").bfloat16()
    model.generation_config.eos_token_id = [0, 7]
    model.save_pretrained(tmp_path)
    loaded = opened(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert (loaded.dtype, loaded.generation_config.eos_token_id) == (torch.bfloat16, [0, 7])
    assert not loaded.training
    assert all(parameter.requires_grad for parameter in loaded.parameters())


@pytest.mark.parametrize(
    ("change", "left"),
    [({"moe_gate_bias": False}, r"mlp\.gate\.bias"), ({"num_hidden_layers": 2}, r"layers\.2\.")],
)
def test_weights_that_the_config_leaves_out_are_not_dropped(tmp_path, change, left):
    k2.model().save_pretrained(tmp_path)
    k2.config(**change).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"Left over: .*{left}"):
        load(tmp_path)


def test_rope_scaling_beside_rope_parameters_keeps_the_base():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    config = k2.config("plain", rope_parameters={"rope_theta": 1e7}, rope_scaling=scaling)
    assert config.rope_parameters == {**scaling, "rope_theta": 1e7}


def test_a_misnumbered_expert_is_named_on_loading(tmp_path):
    k2.model().save_pretrained(tmp_path)
    saved, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.experts.{}.up_proj"
    saved[name.format(12) + ".weight"] = saved.pop(name.format(4) + ".weight").clone()
    save_file(
        {key: tensor.clone() for key, tensor in saved.items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(
        ModelError, match=f"Missing: {name.format(4)}.*Left over: {name.format(12)}"
    ):
        load(tmp_path)


@pytest.mark.parametrize("imports", ["megaplug, transformers", "transformers, megaplug"])
def test_importing_megaplug_lets_the_auto_classes_open_it_without_its_code(tmp_path, imports):
    k2.model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    opening = "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    program = f"import sys, {imports}; print({opening})"
    command = [sys.executable, "-c", program, tmp_path]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.stdout.startswith("K2HorizonForCausalLM"), done.stderr


def test_a_folders_code_is_passed_over_aloud_and_carried_along(tmp_path, caplog):
    k2.model(auto_map={"AutoConfig": "theirs.Config"}).save_pretrained(given := tmp_path / "given")
    (given / "theirs.py").write_text("raise SystemExit")
    save(load(given, trust_remote_code=True), tmp_path / "saved")
    assert "not the code in theirs.py" in caplog.text
    assert (tmp_path / "saved/theirs.py").read_text() == "raise SystemExit"


def test_the_publishers_own_class_still_gets_its_experts_one_by_one(tmp_path):
    class K2HorizonModel(transformers.PreTrainedModel):
        config_class = type(k2.config())

        def __init__(self, config):
            super().__init__(config)
            experts = torch.nn.ModuleList(torch.nn.Linear(2, 2, bias=False) for _ in range(3))
            self.self_attn = torch.nn.ModuleDict({"v_experts": experts})
            self.post_init()

    (model := K2HorizonModel(k2.config())).save_pretrained(tmp_path)
    loaded = K2HorizonModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("layernorm_num_groups", 5),
        ("num_key_value_heads", 3),
        ("rope_head_dim", 64),
        ("rope_head_dim", 7),
        ("router_score_func", "tanh"),
        ("attention_gate_func", "sigmoid"),
        ("num_experts_per_tok", 13),
        ("mova_num_experts_per_tok", 0),
        ("decoder_sparse_step", 0),
    ],
)
def test_an_impossible_shape_is_refused_by_its_key(key, value):
    with pytest.raises(ConfigError, match=f"model.{key} cannot be {value!r}. Allowed"):
        k2.model(**{key: value})


@pytest.mark.parametrize(
    ("shape", "sparse"),
    [
        ({"decoder_sparse_step": 2}, [1, 3, 5]),
        ({"mlp_only_layers": [0, 1, 4]}, [2, 3, 5]),
        ({"mlp_only_layers": [0, 1, 4], "num_dense_layers": 1}, [1, 2, 3, 5]),
        ({"num_dense_layers": 4}, [4, 5]),
    ],
)
def test_which_layers_are_sparse(shape, sparse):
    layers = k2.model("mova", num_hidden_layers=6, **shape).model.layers
    assert [i for i, layer in enumerate(layers) if hasattr(layer.mlp, "experts")] == sparse
    assert [i for i, layer in enumerate(layers) if hasattr(layer.self_attn, "v_router")] == sparse
