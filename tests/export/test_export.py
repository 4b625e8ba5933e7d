import re
import sys
import types

import gguf
import pytest
import torch

from megaplug import GateSkipConfig, attach
from megaplug.export.llama_check import check_in_llama_cpp
from tests import k2, tiny
from tests.export.folding import fold_gates
from tests.export.writing import write_gguf

TOKENS = tiny.tokens(1, 48)[0].tolist()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "gpt2", "gpt_neox", "k2"])
def test_folding_constant_gates_is_exact(kind):
    model = k2.model() if kind == "k2" else tiny.model(kind)
    names = set(model.state_dict())
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    gates = attach(model, gateskip=GateSkipConfig()).gates
    gates.weight.data.zero_()
    gates.means.copy_(gates.bias.data.normal_().sigmoid())
    expected = model(tiny.tokens()).logits
    fold_gates(model)
    torch.testing.assert_close(model(tiny.tokens()).logits, expected, atol=1e-4, rtol=1e-4)
    assert model.state_dict().keys() == names


def test_the_file_holds_the_model_and_its_vocabulary(path, tokenizer):
    write_gguf(model := tiny.model(), tokenizer, "tiny", "q8_0", path)
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    tensors = {tensor.name: tensor for tensor in reader.tensors}

    assert (fields["general.architecture"], fields["general.name"]) == ("llama", "tiny")
    assert fields["tokenizer.ggml.pre"] == "smollm"
    assert fields["tokenizer.ggml.token_type"] == [3] + [1] * 499 + [5] * 12
    assert len(tensors) == 2 + 3 * 9  # tied, so no output
    assert tensors["blk.0.attn_norm.weight"].tensor_type == gguf.GGMLQuantizationType.F32
    stored = tensors["blk.2.attn_v.weight"]
    values = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(values, model.model.layers[2].self_attn.v_proj.weight)
    original = tiny.model().model.layers[2].self_attn.v_proj.weight
    torch.testing.assert_close(values, original, atol=3e-3, rtol=0)


@pytest.mark.llama
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_each_dtype_passes_its_check_and_a_different_model_fails_it(path, tokenizer, dtype):
    write_gguf(model := tiny.model(intermediate_size=80), tokenizer, "tiny", dtype, path)
    assert check_in_llama_cpp(path, model, tokenizer, TOKENS, dtype).status == "passed"
    model.model.layers[1].mlp.down_proj.weight.data.mul_(0.25)
    assert check_in_llama_cpp(path, model, tokenizer, TOKENS, dtype).status == "failed"


@pytest.mark.llama
def test_another_tokenizer_or_a_cut_file_fails_the_check(path, tokenizer):
    write_gguf(tiny.model(), tiny.tokenizer("gpt-2"), "tiny", "f32", path)
    assert "other tokens" in check_in_llama_cpp(path, tiny.model(), tokenizer, TOKENS, "f32").detail
    path.write_bytes(path.read_bytes()[:-9000])
    result = check_in_llama_cpp(path, tiny.model(), tokenizer, TOKENS, "f32")
    assert (result.status, "not within the file bounds" in result.detail) == ("failed", True)


@pytest.mark.parametrize(
    ("runtime", "reason"),
    [(None, "not installed"), (types.SimpleNamespace(__version__="0.3.9"), "too old.*0.3.38")],
)
def test_without_a_runtime_that_can_the_file_is_unchecked(path, monkeypatch, runtime, reason):
    monkeypatch.setitem(sys.modules, "llama_cpp", runtime)
    result = check_in_llama_cpp(path, None, None, TOKENS, "f32")
    assert result.status == "unchecked"
    assert re.search(reason, result.detail)
