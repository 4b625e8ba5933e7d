import pytest
import torch
from torch._dynamo.utils import counters

from megaplug import GateSkipConfig, attach
from megaplug.base import cuda_graphs
from megaplug.config import GenerateConfig
from megaplug.evaluation import decoding
from megaplug.evaluation.generation import continue_tokens
from megaplug.models.fast import linears
from tests import k2, tiny

PROMPTS = [[5], [9, 8, 7, 6, 5, 4, 3], [100, 200, 300]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
# Each with whether a GPU runs its steps as a graph. fp32 experts are multiplied one by one.
MODELS = {
    "llama": ("llama", {}, True),
    "window": ("mistral", {"sliding_window": 4}, True),
    "learned positions": ("gpt2", {}, True),
    "head bias": ("phi", {}, True),
    "soft cap": ("gemma2", {"sliding_window": 4}, True),
    "dynamic rope": ("llama", {"rope_parameters": DYNAMIC_ROPE}, False),
    "mova": ("k2_horizon", k2.FEATURES["all"], False),
    "convolutions": ("lfm2", {}, False),
}


@pytest.fixture
def graphs(monkeypatch):
    made, graphed = [], cuda_graphs.capture
    monkeypatch.setattr(cuda_graphs, "capture", lambda step: made.append(step) or graphed(step))
    return made


def write(model, count=20, stops=(), compile=False):
    config = GenerateConfig([], count, temperature=0, compile=compile)
    return continue_tokens(model, PROMPTS, config, 0, tiny.VOCAB, stops)


@torch.no_grad()
def assert_greedy(model, generated, slack=1e-3):
    """By one full pass over each sequence alone, without a cache or padding."""
    for prompt, tokens in zip(PROMPTS, generated, strict=True):
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids).logits[0, len(prompt) - 1 : -1].float()
        gaps = logits.amax(-1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        assert len(tokens) == 20
        assert gaps.max() <= slack


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "keys", "graphed"), MODELS.values(), ids=MODELS)
def test_unequal_prompts_go_on_as_each_would_alone(kind, keys, graphed, device, graphs, caplog):
    model = tiny.model(kind, **keys).to(device)
    attention = model.config._attn_implementation
    assert_greedy(model, write(model))
    assert model.config._attn_implementation == attention
    assert len(graphs) == (graphed and device == "cuda")
    assert caplog.text.count("without a CUDA graph") == (not graphed and device == "cuda")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3"])
def test_a_lone_prompt_runs_on_our_linear_kernel(kind, device, monkeypatch):
    model, calls, run = tiny.model(kind), [], linears.kept_linear
    monkeypatch.setattr(linears, "kept_linear", lambda *a: calls.append(1) or run(*a))
    if device == "cpu":
        monkeypatch.setattr(linears, "kernels_supported", lambda *_: True)
    else:
        model.to(device, torch.bfloat16)
    config = GenerateConfig([], 20, temperature=0)
    generated = [continue_tokens(model, [one], config, 0, tiny.VOCAB, ())[0] for one in PROMPTS]
    assert calls
    assert_greedy(model, generated, slack=1e-3 if device == "cpu" else 0.3)


def test_a_model_that_passes_its_mask_by_name_generates():
    written = write(model := tiny.model("doge"))
    model.set_attn_implementation("eager")  # in transformers 5.17 its SDPA pass is not causal
    assert_greedy(model, written)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "keys"), [("qwen3_moe", {}), ("k2_horizon", k2.MOVA)])
def test_bf16_experts_are_graphed(kind, keys, graphs):
    model = tiny.model(kind, **keys).to("cuda", torch.bfloat16)
    assert_greedy(model, write(model), slack=0.5)
    assert len(graphs) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_gated_blocks_are_compiled_once(device, monkeypatch):
    if device == "cpu":
        compile_ = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **_: compile_(f, backend="aot_eager"))
    torch.compiler.reset()
    counters.clear()
    model = tiny.model().to(device)
    attach(model, gateskip=GateSkipConfig()).gates.threshold.fill_(3)
    generated = write(model, compile=True)
    assert (counters["stats"]["unique_graphs"], len(counters["graph_break"])) == (1, 0)
    assert_greedy(model, generated)


@pytest.mark.parametrize("device", DEVICES)
def test_decoding_stops_soon_after_every_sequence_has_ended(device, monkeypatch):
    model = tiny.model().to(device)
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))  # all write 0
    states, build = [], decoding._State
    monkeypatch.setattr(decoding, "_State", lambda *a: states.append(build(*a)) or states[0])
    assert write(model, 200, stops=[7, 0]) == [[], [], []]
    assert states[0].count == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 40])
def test_a_sequence_ends_before_its_first_end_token(device, count):
    model = tiny.model().to(device)
    whole = write(model, 40)
    end = whole[1][10]
    expected = [
        (tokens[: tokens.index(end)] if end in tokens else tokens)[:count] for tokens in whole
    ]
    assert write(model, count, [end]) == expected


def test_a_warm_up_takes_a_few_steps_with_the_whole_runs_shapes(monkeypatch):
    states, build = [], decoding._State
    monkeypatch.setattr(decoding, "_State", lambda *a: states.append(build(*a)) or states[-1])
    model, config = tiny.model(), GenerateConfig(max_new_tokens=100, temperature=0)
    short, whole = (
        continue_tokens(model, PROMPTS, config, 0, tiny.VOCAB, (), warm_up=warm_up)
        for warm_up in (True, False)
    )
    assert short == [tokens[:4] for tokens in whole]
    assert len({state.cache.layers[0].keys.shape for state in states}) == 1
