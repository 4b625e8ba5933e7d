import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaplug import GateSkipConfig, attach, load, save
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
    save(model, path, tokenizer=tokenizer)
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


def test_weights_are_as_readable_as_the_other_files(tmp_path, tokenizer):
    save_gated(tmp_path / "model", tokenizer)
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1


def test_a_folder_without_gates_loads_without(model_path):
    torch.testing.assert_close(
        load(model_path)(tiny.tokens()).logits, tiny.model()(tiny.tokens()).logits
    )


def test_attach_keeps_loaded_gates(tmp_path, tokenizer):
    expected = save_gated(tmp_path / "model", tokenizer)
    model = load(tmp_path / "model")
    handle = attach(model)
    assert handle.gates is model.gateskip
    torch.testing.assert_close(model(tiny.tokens()).logits, expected)


def test_a_loaded_model_trains_on_at_its_saved_budget(tmp_path):
    model = tiny.model()
    handle = attach(model, gateskip=GateSkipConfig(budget_warmup_steps=4, budget_end=0.6))
    for _ in range(2):
        handle.end_step()
    save(model, tmp_path / "model")
    assert attach(load(tmp_path / "model")).end_step()["gateskip/budget"] == pytest.approx(0.8)


@pytest.mark.parametrize(
    "name", ["model-1", "model-1-k2", "model-2", "model-3-vector", "model-3-random"]
)
def test_each_released_format_gives_its_recorded_logits(name):
    formats = Path(__file__).parent / "formats"
    recorded = load_file(formats / f"{name}-outputs.safetensors")
    logits = load(formats / name)(recorded["input_ids"]).logits
    torch.testing.assert_close(logits, recorded["logits"], atol=1e-4, rtol=1e-4)


def test_gates_written_by_save_pretrained_are_not_dropped_silently(tmp_path):
    model = tiny.model()
    attach(model, gateskip=GateSkipConfig())
    model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"megaplug\.save"):
        load(tmp_path)


def test_a_missing_weight_is_not_made_up(tmp_path):
    save(tiny.model(), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file({name: w.clone() for name, w in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks 1 .*layers\.1\.mlp\.up_proj"):
        load(tmp_path)


def test_saving_never_replaces_a_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ModelError, match="exists already"):
        save(tiny.model(), tmp_path)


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
    (tmp_path / "model/megaplug.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(ModelError, match="format version 4"):
        load(tmp_path / "model")


def test_a_failed_save_leaves_nothing(tmp_path):
    class FullDisk:
        def save_pretrained(self, path):
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        save(tiny.model(), tmp_path / "model", tokenizer=FullDisk())
    assert list(tmp_path.iterdir()) == []
