"""native-sparse in anyone's loop, through transformers' own interface."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megaplug.errors import ConfigError, UnsupportedModelError
from megaplug.models.fast import backends, native_sparse
from tests import tiny

PATTERN = {"block_size": 16, "window": 32, "blocks": 1, "pool_size": 8}  # dense up to 64 tokens
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sparse(kind="llama", **keys):
    model = tiny.model(kind, **keys)
    model.config.native_sparse = PATTERN
    model.set_attn_implementation("native-sparse")
    return model


@torch.no_grad()
def logits(model, ids, **inputs):
    return model(ids, **inputs, use_cache=False).logits


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "phi3", "gpt2", "gpt_neox", "k2_horizon"])
def test_it_is_sdpa_as_far_as_a_query_may_see_every_key(kind):
    ids = tiny.tokens(2, 120)
    errors = (logits(sparse(kind), ids) - logits(tiny.model(kind), ids)).abs().amax((0, 2))
    assert errors[:64].max() < 1e-4 < errors[64:].min()


@pytest.mark.parametrize("kernel", ["native-sparse", native_sparse.OWN_BATCHES, backends.PADDED])
@pytest.mark.parametrize("kind", ["mistral", "phimoe"])  # the last has its window in its mask alone
def test_a_sliding_layer_keeps_its_own_window(kind, kernel, monkeypatch):
    monkeypatch.setattr(backends, "LONGEST_MASKED", 32)
    ids, keys = tiny.tokens(2, 120), {"sliding_window": 70}
    expected, model = logits(tiny.model(kind, **keys), ids), sparse(kind, **keys)
    model.set_attn_implementation(kernel)
    torch.testing.assert_close(logits(model, ids), expected, atol=1e-4, rtol=0)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(["llama", "gpt2"]),
    lengths=st.lists(st.integers(2, 120), min_size=2, max_size=3),
)
def test_packed_documents_get_what_they_get_alone(kind, lengths):
    model, ids = sparse(kind), tiny.tokens(1, sum(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    alone = torch.cat([logits(model, one) for one in ids.split(lengths, 1)], 1)
    torch.testing.assert_close(logits(model, ids, position_ids=positions), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", [slice(0, 37), slice(113, 150), slice(50, 87)], ids=str)
def test_padding_changes_nothing_wherever_it_is(padding):
    model, ids, mask = sparse(), tiny.tokens(2, 150), torch.ones(2, 150, dtype=torch.long)
    mask[0, padding] = 0
    positions, real = (mask.cumsum(1) - 1).clamp(min=0), mask[0].bool()
    padded = logits(model, ids, attention_mask=mask, position_ids=positions.where(mask > 0, 0))
    torch.testing.assert_close(padded[:1, real], logits(model, ids[:1, real]), atol=1e-4, rtol=0)
    torch.testing.assert_close(padded[1:], logits(model, ids[1:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "olmo3", "gpt2", "k2_horizon"])
def test_generation_is_dense(kind, cache):
    ids, mask = tiny.tokens(2, 120), torch.ones(2, 120, dtype=torch.long)
    mask[0, :9] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    keys = {"sliding_window": 70} if kind == "mistral" else {}
    ours, dense = (
        model.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits
        for model in (sparse(kind, **keys), tiny.model(kind, **keys))
    )
    torch.testing.assert_close(ours, dense, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_and_recomputation_it_gives_the_gradients_of_fp32(device):
    batch, found = {k: v.to(device) for k, v in tiny.batch([150, 90]).items()}, []
    for narrow in False, True:
        model = sparse(initializer_range=0.03).to(device).train()
        if narrow:
            model.gradient_checkpointing_enable()
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            loss = model(**batch).loss
        loss.backward()
        found.append(torch.cat([g.flatten() for g in tiny.gradients(model).values()]))
    assert (found[1] - found[0]).norm() < 0.1 * found[0].norm()


@pytest.mark.parametrize(
    ("kind", "keys", "reason"),
    [
        ("gemma2", {}, "a soft cap"),
        ("gpt_oss", {}, "learned sinks"),
        ("qwen3", {"head_dim": 256}, "up to 128"),
        ("llama", {"attention_dropout": 0.1}, "dropout"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused(kind, keys, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        sparse(kind, **keys).train()(tiny.tokens())


@pytest.mark.parametrize("wrong", [{"window": 40}, {"block_size": 48}, {"widow": 32}], ids=str)
def test_a_wrong_pattern_is_refused(wrong):
    model = sparse()
    model.config.native_sparse = PATTERN | wrong
    with pytest.raises(ConfigError, match=f"native_sparse.{next(iter(wrong))}"):
        model(tiny.tokens())


def test_importing_megaplug_leaves_an_earlier_kernel_of_that_name():
    program = (
        "from transformers import AttentionInterface as A, AttentionMaskInterface as M\n"
        "A.register('native-sparse', print)\n"
        "import megaplug\n"
        "assert A()['native-sparse'] is print and 'native-sparse' not in M()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
