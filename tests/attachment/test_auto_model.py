"""A gated folder in transformers: with megaplug, with the folder's own file, or not at all."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from megaplug import attach, load, save
from megaplug.config import LoraConfig
from megaplug.errors import ModelError
from megaplug.gateskip.gates import remove_gates
from megaplug.models.gated.modeling_gated import GatedForCausalLM
from megaplug.models.lora import add_adapters
from tests import tiny
from tests.models.io.test_towers import image_text_model, logits_on_an_image

FORMATS = Path(__file__).parents[1] / "formats"
BALANCED = ("mixtral", "qwen3_moe", "deepseek_v3")
FAMILIES = ("gpt2", "gpt_neox", "gemma2", "gemma3_text", "phi3", "gpt_oss", "k2_horizon", *BALANCED)
KINDS = ("scalar", "vector", "random", "branch")
PROMPTS = {name: part.flip(1) for name, part in tiny.batch([12, 7]).items() if name != "labels"}
REAL = PROMPTS["attention_mask"].bool()  # the padding is on the left


def gated(family="llama", kind="scalar"):
    return with_gates(tiny.model(family), kind)


def with_gates(model, kind):
    options = {"kind": kind, "budget_warmup_steps": 0, "budget_end": 0.6, "bias_init": 1.0}
    loss = {"router_bias_update_rate": 1e-3 if model.config.model_type in BALANCED else 0}
    handle = attach(model, gateskip=options, loss=loss)
    for name, tensor in model.state_dict().items():
        if name.endswith(("selection_bias", "correction_bias", "gateskip.bias")):
            tensor.add_(0.3 * torch.randn_like(tensor))
    with torch.no_grad(), handle.gates.measuring() as stats:
        model(**PROMPTS)
    handle.gates.threshold.copy_(stats.threshold(0.6, handle.gates.threshold))
    return model


@torch.no_grad()
def assert_same_model(model, expected):
    torch.testing.assert_close(
        model(**PROMPTS).logits[REAL], expected(**PROMPTS).logits[REAL], atol=1e-4, rtol=0
    )
    greedy = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "use_cache": True}
    assert torch.equal(model.generate(**PROMPTS, **greedy), expected.generate(**PROMPTS, **greedy))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    save(gated(), path := tmp_path_factory.mktemp("gated") / "model", tokenizer=tokenizer)
    return path


@pytest.mark.parametrize(
    ("family", "kind"), [*((f, "scalar") for f in FAMILIES), *(("llama", k) for k in KINDS)]
)
def test_both_loaders_give_the_model_and_save_it_whole(tmp_path, family, kind):
    save(expected := gated(family, kind), tmp_path / "model")
    for loader in AutoModelForCausalLM, GatedForCausalLM:
        model = loader.from_pretrained(tmp_path / "model")
        assert type(model) is type(expected)
        assert_same_model(model, expected)
        model.save_pretrained(again := tmp_path / loader.__name__)
        assert_same_model(load(again), expected)
        assert_same_model(GatedForCausalLM.from_pretrained(again), expected)


WITHOUT_MEGAPLUG = """
import sys, torch, transformers
sys.modules["megaplug"] = None
folder, recorded, again = sys.argv[1:]
from safetensors.torch import load_file
recorded = load_file(recorded)
for trusted in None, False:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted)
    except ValueError as error:
        print("refused", "trust_remote_code" in str(error))
model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
model.save_pretrained(again)
model = transformers.AutoModelForCausalLM.from_pretrained(again, trust_remote_code=True)
logits = model(recorded["input_ids"]).logits
torch.testing.assert_close(logits, recorded["logits"], atol=1e-4, rtol=1e-4)
"""


@pytest.mark.parametrize("name", ["model-4", "model-5"])
def test_without_megaplug_a_released_folder_needs_trust_and_then_has_its_gates(
    tmp_path, monkeypatch, name
):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    paths = FORMATS / name, FORMATS / f"{name}-outputs.safetensors", tmp_path / "again"
    command = [sys.executable, "-c", WITHOUT_MEGAPLUG, *paths]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("refused True")) == (0, 2), done.stderr


def test_megaplug_never_runs_the_folders_file(folder, tmp_path):
    shutil.copytree(folder, changed := tmp_path / "changed")
    (changed / "modeling_gated.py").write_text("raise SystemExit")
    for trusted in False, True:
        assert AutoModelForCausalLM.from_pretrained(changed, trust_remote_code=trusted).gateskip
        AutoTokenizer.from_pretrained(changed, trust_remote_code=trusted)
    save(load(changed, trust_remote_code=True), tmp_path / "again")
    assert "SystemExit" not in (tmp_path / "again/modeling_gated.py").read_text()


def test_a_pipeline_has_the_gates(folder, tokenizer):
    generate = transformers.pipeline("text-generation", str(folder), device="cpu")
    (answer,) = generate("The Union", max_new_tokens=5, do_sample=False, return_tensors=True)
    prompt = tokenizer("The Union", return_tensors="pt")["input_ids"]
    assert (
        answer["generated_token_ids"] == load(folder).generate(prompt, max_new_tokens=5)[0].tolist()
    )
    assert generate.model.gateskip.budget == 0.6


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, GatedForCausalLM])
def test_transformers_options_reach_the_model(folder, loader):
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "attention_dropout": 0.25}
    model, report = loader.from_pretrained(
        folder.parent, subfolder=folder.name, output_loading_info=True, **options
    )
    assert not any(report.values())
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model.config.attention_dropout == 0.25
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    config.max_position_embeddings = 99
    model = loader.from_pretrained(folder, config=config, dtype="auto", device_map="cpu")
    assert (model.config.use_cache, model.config.max_position_embeddings) == (False, 99)
    assert_same_model(model, load(folder))


def test_other_routes_refuse(folder):
    for loader in transformers.LlamaForCausalLM, transformers.LlamaModel:
        with pytest.raises(ValueError, match="needs its gates"):
            loader.from_pretrained(folder)
    for loader in AutoModel, transformers.AutoModelForSequenceClassification:
        with pytest.raises(ValueError, match="GatedConfig"):
            loader.from_pretrained(folder)
    with pytest.raises(ValueError, match="needs its gates"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    assert not GatedForCausalLM.is_backend_compatible()  # which vLLM asks


def test_a_folder_that_has_lost_both_of_its_gate_files_is_refused(folder, tmp_path):
    lost = shutil.ignore_patterns("megaplug.json", "gateskip.*")
    shutil.copytree(folder, tmp_path / "model", ignore=lost)
    with pytest.raises(ModelError, match=r"megaplug\.json is missing"):
        load(tmp_path / "model")
    with pytest.raises(OSError, match=r"gateskip\.safetensors"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def test_a_model_without_its_gates_is_saved_with_no_trace_of_them(folder, tmp_path):
    remove_gates(model := AutoModelForCausalLM.from_pretrained(folder))
    save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for plain in tmp_path.iterdir():
        assert not list(plain.glob("*gate[ds]*"))
        assert "gated" not in (plain / "config.json").read_text().lower()
        assert_same_model(transformers.LlamaForCausalLM.from_pretrained(plain), tiny.model())


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, GatedForCausalLM])
def test_a_copy_saves_itself_and_nothing_is_pushed_without_gates(folder, tmp_path, loader):
    original = loader.from_pretrained(folder)
    for model in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
        model.model.norm.weight.data.neg_()
        model.save_pretrained(tmp_path)
        assert_same_model(load(tmp_path), model)
    with pytest.raises(ValueError, match=r"model\.push_to_hub"):
        original.save_pretrained(tmp_path, push_to_hub=True, repo_id="not an id")


def test_frozen_gates_are_neither_attached_to_nor_dropped(folder, tmp_path):
    model = GatedForCausalLM.from_pretrained(folder)
    for use in attach, lambda model: save(model, tmp_path):
        with pytest.raises(ModelError, match=r"megaplug\.load"):
            use(model)


def test_an_adapter_never_runs_without_its_gates(folder, tmp_path):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    expected = peft.get_peft_model(load(folder), settings).eval()
    expected.save_pretrained(tmp_path / "of-gated")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "of-gated"), expected)

    add_adapters(model := gated(), LoraConfig(enabled=True))
    save(model, tmp_path / "model")
    with pytest.raises(ValueError, match=r"megaplug\.load"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model/adapter")


@pytest.mark.parametrize("name", ["model-1", "model-1-k2", "model-2", "model-3-random"])
def test_saving_an_older_folder_again_upgrades_it(tmp_path, name):
    save(load(FORMATS / name), tmp_path)
    assert json.loads((tmp_path / "megaplug.json").read_text())["format_version"] == 4
    recorded = load_file(FORMATS / f"{name}-outputs.safetensors")
    logits = GatedForCausalLM.from_pretrained(tmp_path)(recorded["input_ids"]).logits
    torch.testing.assert_close(logits, recorded["logits"], atol=1e-4, rtol=1e-4)


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own_gated"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_model_with_code_of_its_own_still_needs_trust(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.syspath_prepend(tmp_path / "c")
    tiny.model().save_pretrained(given := tmp_path / "given")
    (given / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    keys = json.loads((given / "config.json").read_text())
    keys |= {"model_type": "own_gated", "auto_map": classes}
    (given / "config.json").write_text(json.dumps(keys))
    attach(expected := load(given, trust_remote_code=True), gateskip={"budget_warmup_steps": 0})
    save(expected, folder := tmp_path / "model")
    for opened in load, AutoModelForCausalLM.from_pretrained, GatedForCausalLM.from_pretrained:
        with pytest.raises((ValueError, ModelError), match="trust_remote_code"):
            opened(folder)
        model = opened(folder, trust_remote_code=True)
        assert type(model).__name__ == "OwnModel"
        assert_same_model(model, expected)


@pytest.mark.parametrize(("family", "kind"), [("gemma3", "random"), ("mistral3", "scalar")])
def test_an_image_text_model_opens_whole_with_its_gates(tmp_path, family, kind):
    (given := image_text_model(family)).save_pretrained(tmp_path / "given")
    save(expected := with_gates(load(tmp_path / "given"), kind), folder := tmp_path / "model")
    assert_same_model(load(folder), expected)
    for loader in AutoModelForCausalLM, transformers.AutoModelForImageTextToText:
        model = loader.from_pretrained(folder)
        assert type(model) is type(given)
        assert_same_model(model, expected)
    assert not torch.allclose(logits_on_an_image(model), logits_on_an_image(given), atol=0.01)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(load(tmp_path / "again"), expected)
    for own in type(given), type(expected):
        with pytest.raises(ValueError, match="needs its gates"):
            own.from_pretrained(folder)
