import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megaplug import ModelArguments
from megaplug.errors import ConfigError, ModelError
from megaplug.models.fast.attention import usable_attention
from megaplug.models.io import loading
from tests import tiny
from tests.export import families


def arguments(path, **keys):
    return ModelArguments.from_mapping({"model_name_or_path": path, **keys})


def attention_on_cpu(name, family="llama 3.2"):
    return usable_attention(name, families.model(family), torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("name", ["sdpa", "flash_attention_2"])
def test_a_soft_cap_on_attention_is_never_left_out(name):
    assert attention_on_cpu(name, "gemma 2") == "eager"


def test_extra_keys_override_the_models_config(model_path):
    given = arguments(model_path, attention_dropout=0.25, rope_parameters={"rope_theta": 5.0})
    model = loading.load_weights(given, loading.load_config(given), torch.float32, "sdpa")
    assert model.model.layers[0].self_attn.attention_dropout == 0.25
    assert model.config.rope_parameters == {"rope_type": "default", "rope_theta": 5.0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frezee": ["embedding"]}, r"model\.frezee is not a known key.*nearest is model\.freeze"),
        ({"load_in_4bit": True}, r"model\.load_in_4bit is not a known key"),
        ({"rope_theta": 5.0}, r"nearest is model\.rope_parameters"),
        ({"rope_parameters": {"rope_thta": 5.0}}, "rope_thta is not.*nearest is rope_theta"),
        ({"dtype": "bfloat16"}, r"train\.precision"),
        ({"num_attention_heads": 5}, r"not valid with model\.num_attention_heads"),
    ],
)
def test_a_key_that_would_not_do_what_it_says_is_refused(model_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        loading.load_config(arguments(model_path, **keys))


def test_rope_for_each_type_of_layer_is_overridden_by_that_type(tmp_path):
    tiny.config("gemma3_text").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="allowed here: full_attention, sliding_attention"):
        loading.load_config(arguments(tmp_path, rope_parameters={"rope_theta": 5.0}))
    given = arguments(tmp_path, rope_parameters={"sliding_attention": {"rope_theta": 5.0}})
    rope = loading.load_config(given).rope_parameters
    assert rope["sliding_attention"] == {"rope_type": "default", "rope_theta": 5.0}


@pytest.mark.parametrize(
    ("kind", "key", "value"), [("qwen2", "head_dim", 8), ("gpt_neox", "rotary_pct", 0.5)]
)
def test_a_new_model_takes_undeclared_keys_only_if_it_reads_them(kind, key, value):
    config = loading.load_config(ModelArguments(scratch_config={"model_type": kind, key: value}))
    assert config.model_type == kind
    with pytest.raises(ConfigError, match=f"scratch_config.{key} is not a key that gpt2 reads"):
        loading.load_config(ModelArguments(scratch_config={"model_type": "gpt2", key: 1}))


def test_the_mindspeed_block_in_the_docs_loads(model_path):
    page = (Path(__file__).parents[3] / "docs/mindspeed.md").read_text()
    block = yaml.safe_load(page.split("```")[1].removeprefix("yaml"))["model"]
    given = ModelArguments.from_mapping(block | {"model_name_or_path": model_path})
    assert (loading.load_config(given).model_type, given.extra) == ("llama", {})


def test_an_extra_key_of_the_wrong_type_is_named(model_path):
    with pytest.raises(ConfigError, match=r"model\.hidden_size cannot be 'wide'"):
        loading.load_config(arguments(model_path, hidden_size="wide"))


def test_an_extra_key_that_does_not_fit_the_weights_is_named(model_path):
    given = arguments(model_path, intermediate_size=8)
    with pytest.raises(ModelError, match=r"\(64, 96\) in .*\(64, 8\) by model.intermediate_size"):
        loading.load_weights(given, loading.load_config(given), torch.float32, "sdpa")


def test_the_tokenizer_is_the_one_in_tokenizer_json(model_path, tokenizer, tmp_path):
    folder = shutil.copytree(model_path, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    loaded = loading.load_tokenizer(arguments(folder), tiny.config())
    assert loaded("x  1")["input_ids"] == tokenizer.backend_tokenizer.encode("x  1").ids
    assert loaded.eos_token_id == 0


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny.config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        loading.load_tokenizer(arguments(tmp_path), tiny.config())


def test_checkpoint_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted"))
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    marker = tmp_path / "ran"
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class OwnConfig(transformers.PreTrainedConfig):\n    model_type = 'own'\n"
    )
    with pytest.raises(ModelError, match=r"model\.trust_remote_code=true"):
        loading.load_config(arguments(tmp_path))
    assert not marker.exists()
    assert loading.load_config(arguments(tmp_path, trust_remote_code=True)).model_type == "own"
    assert marker.exists()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ConfigError, match="not a folder"):
        loading.load_config(arguments(tmp_path / "absent"))


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3"])
def test_flash_attention_falls_back_with_one_line(name, caplog):
    caplog.set_level("DEBUG", "megaplug")
    assert attention_on_cpu(name) == "sdpa"
    assert caplog.messages == [f"Using sdpa attention: {name} needs a GPU."]


def test_sdpa_falls_back_in_a_model_without_it(monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_supports_sdpa", False)
    assert attention_on_cpu("sdpa") == "eager"


def test_a_kernel_that_is_registered_as_native_sparse_wins(model_path, monkeypatch):
    calls = []

    def kernel(*args, **kwargs):
        calls.append(1)
        return sdpa_attention_forward(*args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "native-sparse", kernel)
    given = arguments(model_path)
    name = attention_on_cpu("native-sparse")
    loading.load_weights(given, loading.load_config(given), torch.float32, name)(tiny.tokens())
    assert len(calls) == 3
