import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megaplug import GateSkipConfig, ModelArguments, attach, load, save
from megaplug.attachment.model_folder import SETTLED, Constants, add_settled, saved_constants
from megaplug.config import LoraConfig
from megaplug.errors import ModelError
from megaplug.gateskip.gates import remove_gates
from megaplug.models.lora import add_adapters
from megaplug.training.sharding import shard
from tests import tiny


def save_gated(path, tokenizer, kind="llama", sharded=False):
    model = tiny.model(kind)
    handle = attach(model, gateskip=GateSkipConfig(budget_warmup_steps=0, budget_end=0.6))
    handle.gates.threshold.fill_(3.0)
    expected = model(tiny.tokens()).logits
    if sharded:
        shard(model, handle.techniques, torch.device("cpu"), torch.float32)
    save(model, path, tokenizer=tokenizer)
    return expected


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "gpt2"])
def test_a_sharded_model_comes_back_with_its_gates(tmp_path, tokenizer, one_rank, kind):
    expected = save_gated(tmp_path / "model", tokenizer, kind, sharded=True)
    loaded = load(tmp_path / "model")
    torch.testing.assert_close(loaded(tiny.tokens()).logits, expected)
    assert loaded.gateskip.budget == 0.6
    assert loaded.config.architectures == [type(loaded).__name__]


def test_transformers_opens_the_weights_still_tied(tmp_path, tokenizer, one_rank):
    save_gated(tmp_path / "model", tokenizer, sharded=True)
    plain, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(info.values())
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    remove_gates(plain)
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
    "name",
    [
        *("model-1", "model-1-k2", "model-2", "model-3-vector", "model-3-random", "model-4"),
        *("model-5", "trainer-1", "trainer-1-lora"),
    ],
)
def test_each_released_format_gives_its_recorded_logits(name):
    formats = Path(__file__).parents[1] / "formats"
    recorded = load_file(formats / f"{name}-outputs.safetensors")
    logits = load(formats / name)(recorded["input_ids"]).logits
    torch.testing.assert_close(logits, recorded["logits"], atol=1e-4, rtol=1e-4)


def test_a_released_trainers_checkpoint_opens_only_where_it_holds_enough(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/trainer-1", tmp_path, dirs_exist_ok=True)
    assert load(tmp_path).gateskip.budget == pytest.approx(0.8)  # half way from 1 to 0.6
    weights = load_file(tmp_path / "model.safetensors")
    weights = {name: w * (name != "gateskip.weight") for name, w in weights.items()}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="random or branch"):
        load(tmp_path)
    (tmp_path / "trainer_state.json").unlink()
    with pytest.raises(ModelError, match="has gates among its weights"):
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
    (tmp_path / "model/megaplug.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ModelError, match="format version 99"):
        load(tmp_path / "model")


def test_a_failed_save_leaves_nothing(tmp_path):
    class FullDisk:
        def save_pretrained(self, path):
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        save(tiny.model(), tmp_path / "model", tokenizer=FullDisk())
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def full(tmp_path):
    """A folder with all that a run can leave in one."""
    model, tokenizer, folder = tiny.model(), tiny.tokenizer(), tmp_path / "full"
    tokenizer.chat_template = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    model.generation_config.update(eos_token_id=[0, 5], temperature=0.6)  # without do_sample
    handle = attach(model, gateskip=GateSkipConfig(budget_warmup_steps=0, budget_end=0.6))
    add_adapters(model, LoraConfig(enabled=True))
    handle.calibrate(tiny.batch([12, 12]))
    save(model, folder, tokenizer=tokenizer)
    add_settled(folder, Constants(dict.fromkeys(handle.gates.names, 0.5)))
    return folder


def contents(folder):
    files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    return {name: json.loads(c) if name.endswith(".json") else c for name, c in files.items()}


def test_loading_and_saving_again_loses_nothing(full):
    before, model = contents(full), load(full)
    assert {SETTLED, "adapter/adapter_model.safetensors", "tokenizer.json"} < before.keys()
    assert before["generation_config.json"]["eos_token_id"] == [0, 5]
    shutil.rmtree(full)
    save(model, full)
    assert contents(full) == before


def test_another_budget_keeps_the_thresholds_and_the_settled_constants(full, tmp_path):
    save(load(full, budget=0.8), tmp_path / "again")
    before, after = (contents(f)["megaplug.json"]["gateskip"] for f in (full, tmp_path / "again"))
    own = {"0.6": load(full).gateskip.threshold.item()}  # the table's entry is an estimate of it
    assert (after["budget"], after["thresholds"]) == (0.8, before["thresholds"] | own)
    constants = saved_constants(ModelArguments(str(tmp_path / "again")), tiny.model())
    assert set(constants.outputs.values()) == {0.5}


@pytest.mark.parametrize(
    ("trained", "keeps_adapter"), [("model.norm.weight", False), ("gateskip.bias", True)]
)
def test_what_was_made_for_other_weights_is_not_saved(full, tmp_path, trained, keeps_adapter):
    (model := load(full)).get_parameter(trained).data[0] += 1e-4
    save(model, again := tmp_path / "again")
    assert not (again / SETTLED).exists()
    assert (again / "adapter").exists() == keeps_adapter
    constants = saved_constants(ModelArguments(str(again)), tiny.model())
    assert constants.outputs == model.gateskip.means_by_branch()


def test_a_tokenizer_that_is_given_replaces_the_loaded_one(full, tmp_path, tokenizer):
    save(load(full), tmp_path / "again", tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "again").chat_template is None
