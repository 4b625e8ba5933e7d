import json

import pytest
import torch
import transformers

from megaplug import GateSkipConfig, attach, load, model_folder
from megaplug.errors import ModelError
from megaplug.training.sharding import shard
from tests import tiny


def save_gated(path, tokenizer, kind="llama", sharded=False):
    model = tiny.model(kind)
    gates = attach(model, gateskip=GateSkipConfig(budget_warmup_steps=0, budget_end=0.6)).gates
    gates.threshold.fill_(3.0)
    expected = model(tiny.tokens()).logits
    if sharded:
        shard(model, torch.device("cpu"), torch.float32)
    model_folder.save(model, tokenizer, path)
    return expected


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "gpt2"])
def test_a_sharded_model_comes_back_with_its_gates(tmp_path, tokenizer, one_rank, kind):
    expected = save_gated(tmp_path / "model", tokenizer, kind, sharded=True)
    loaded = load(tmp_path / "model")
    torch.testing.assert_close(loaded(tiny.tokens()).logits, expected)
    assert loaded.gateskip.budget == 0.6
    assert loaded.config.architectures == [type(loaded).__name__]


def test_transformers_alone_opens_the_weights_still_tied(tmp_path, tokenizer, one_rank):
    save_gated(tmp_path / "model", tokenizer, sharded=True)
    plain, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(info.values())
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    torch.testing.assert_close(plain.state_dict(), tiny.model().state_dict())


def test_a_folder_without_gates_loads_without(model_path):
    torch.testing.assert_close(
        load(model_path)(tiny.tokens()).logits, tiny.model()(tiny.tokens()).logits
    )


def test_attach_keeps_loaded_gates(tmp_path, tokenizer):
    expected = save_gated(tmp_path / "model", tokenizer)
    model = load(tmp_path / "model")
    assert attach(model).gates is model.gateskip
    torch.testing.assert_close(model(tiny.tokens()).logits, expected)


@pytest.mark.parametrize("name", ["gateskip.safetensors", "megaplug.json", "model.safetensors"])
@pytest.mark.parametrize("harm", ["cut", "removed"])
def test_a_damaged_folder_is_refused(tmp_path, tokenizer, name, harm):
    save_gated(tmp_path / "model", tokenizer)
    file = tmp_path / "model" / name
    file.unlink() if harm == "removed" else file.write_bytes(file.read_bytes()[:40])
    with pytest.raises(ModelError, match=str(tmp_path)):
        load(tmp_path / "model")


def test_a_newer_format_is_refused(tmp_path, tokenizer):
    save_gated(tmp_path / "model", tokenizer)
    (tmp_path / "model/megaplug.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ModelError, match="format version 2"):
        load(tmp_path / "model")


def test_a_failed_save_leaves_nothing(tmp_path):
    class FullDisk:
        def save_pretrained(self, path):
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        model_folder.save(tiny.model(), FullDisk(), tmp_path / "model")
    assert list(tmp_path.iterdir()) == []
