import json
import shutil

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megaplug import ModelArguments
from megaplug.errors import ConfigError, ModelError
from megaplug.models import loading
from megaplug.models.attention import usable_attention
from tests import tiny


def arguments(path, **keys):
    return ModelArguments.from_mapping({"model_name_or_path": path, **keys})


def attention_on_cpu(name):
    return usable_attention(name, transformers.LlamaForCausalLM, torch.device("cpu"), torch.float32)


def test_extra_keys_override_the_models_config(model_path):
    given = arguments(model_path, attention_dropout=0.25, rope_parameters={"rope_theta": 5.0})
    model = loading.load_weights(given, loading.load_config(given), torch.float32, "sdpa")
    assert model.model.layers[0].self_attn.attention_dropout == 0.25
    assert model.config.rope_parameters == {"rope_type": "default", "rope_theta": 5.0}


def test_an_unknown_extra_key_warns_with_the_nearest(model_path, caplog):
    loading.warn_of_unused_keys(arguments(model_path, enable_chunkloss=True), tiny.config())
    assert "The nearest is model.enable_chunk_loss" in caplog.text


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
def test_flash_attention_gives_way_with_one_line(name, caplog):
    assert attention_on_cpu(name) == "sdpa"
    assert caplog.messages == [f"Using sdpa attention: {name} needs a GPU."]


def test_sdpa_gives_way_in_a_model_without_it(monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_supports_sdpa", False)
    assert attention_on_cpu("sdpa") == "eager"


def test_native_sparse_needs_a_registered_kernel(model_path, monkeypatch):
    with pytest.raises(ConfigError, match="no kernel is registered"):
        attention_on_cpu("native-sparse")

    calls = []

    def kernel(*args, **kwargs):
        calls.append(1)
        return sdpa_attention_forward(*args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "native-sparse", kernel)
    given = arguments(model_path)
    name = attention_on_cpu("native-sparse")
    loading.load_weights(given, loading.load_config(given), torch.float32, name)(tiny.tokens())
    assert len(calls) == 3
