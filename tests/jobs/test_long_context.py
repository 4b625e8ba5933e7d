"""Jobs with long rows: native-sparse attention, memory, and a longer context."""

import json

import gguf
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megaplug
from megaplug import ModelArguments
from megaplug.errors import ConfigError, UnsupportedModelError
from megaplug.jobs import train
from megaplug.jobs.prepare import prepare_training
from megaplug.jobs.recovery import texts
from megaplug.kernels import sparse_attention
from megaplug.models.fast import backends
from megaplug.models.io.loading import load_config
from megaplug.reporting.run_folder import RunFolder
from tests import tiny
from tests.commands import compose, run
from tests.jobs.test_export import CHECKED

PATTERN = {"block_size": 16, "window": 32, "blocks": 1, "pool_size": 16}
SPARSE = ("model.attn_implementation=native-sparse",)
SMALL = (*SPARSE, *(f"model.native_sparse.{key}={value}" for key, value in PATTERN.items()))


def job_of(model, text):
    return (
        *(f"model.model_name_or_path={model}", f"data.train={text}", "data.seq_len=200"),
        *("train.steps=4", "train.batch_size=4", "eval.max_rows=4", "optim.lr=1e-3"),
        *("wandb.mode=disabled", "report.enabled=false", "generate.max_new_tokens=2"),
    )


@pytest.fixture(scope="module")
def job(model_path, text):
    return job_of(model_path, text)


def prepared(tmp_path, *keys):
    return prepare_training(compose(*keys, experiment=None), RunFolder(tmp_path))


@pytest.mark.llama
def test_it_trains_sparse_and_is_scored_both_ways_and_exported_dense(job, tmp_path):
    dense, sparse = (
        run(
            "train", tmp_path / name, *job, "eval.every=4", "gateskip.enabled=false", *keys
        ).succeeded()
        for name, keys in (("dense", ()), ("sparse", SMALL))
    )
    summary = sparse.summary
    assert summary["eval/perplexity_before"] == dense.summary["eval/perplexity_before"]
    assert sparse.metrics[0]["train/ce"] != pytest.approx(dense.metrics[0]["train/ce"], rel=1e-4)
    assert summary["eval/perplexity_sparse"] != pytest.approx(summary["eval/perplexity"], rel=1e-3)
    assert "perplexity sparse" in sparse.output
    assert summary["export/perplexity"] == pytest.approx(summary["eval/perplexity"], rel=1e-3)
    assert summary["export/status"] == CHECKED
    assert megaplug.load(sparse.folder / "model").config.native_sparse == PATTERN

    saved = f"model.model_name_or_path={sparse.folder / 'model'}"
    again = run("eval", tmp_path / "eval", *job, saved, *SPARSE).succeeded().summary
    assert again["eval/perplexity_sparse"] == pytest.approx(summary["eval/perplexity_sparse"])


@pytest.mark.parametrize("packing", ["false", "true"])
def test_with_gates_and_recomputation_two_ranks_train_as_one_does(job, tmp_path, packing):
    keys = "+experiment=gateskip", *job, "export.enabled=false", f"data.packing={packing}"
    split = "train.recompute=true", "train.offload_activations=true", "parallel.nproc=2"
    dense, one, two = (
        run("train", tmp_path / str(number), *keys, *more).succeeded().series("train/loss")
        for number, more in enumerate([(), SMALL, SMALL + split])
    )
    assert two == pytest.approx(one, rel=1e-4)
    assert one != pytest.approx(dense, rel=1e-3)


def test_a_run_is_not_resumed_with_the_other_attention(job, tmp_path):
    keys = *job, "export.enabled=false", "eval.enabled=false", "checkpoint.every=2"
    first = run("train", tmp_path / "first", *keys, *SPARSE).succeeded()
    done = run("train", tmp_path / "second", *keys, f"checkpoint.resume={first.folder}")
    assert done.status
    assert "model.attn_implementation (was 'native-sparse'" in done.output


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = (t for t in tree_leaves(result) if type(t) is torch.Tensor and not t.is_meta)
        self.elements = max([self.elements, *(t.numel() for t in tensors)])
        return result


@pytest.mark.parametrize("window", [None, 64])
def test_no_stage_makes_a_tensor_of_all_pairs_of_tokens(tmp_path, tokenizer, monkeypatch, window):
    length, text = 2048, tmp_path / "text.jsonl"
    shape = {"num_hidden_layers": 1, "max_position_embeddings": length, "sliding_window": window}
    tiny.model("mistral", **shape).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    documents = (tiny.address(number)[: 6000 + 100 * number] for number in range(2, 9))
    text.write_text("".join(json.dumps({"text": one}) + "\n" for one in documents))
    monkeypatch.setattr(sparse_attention, "REFERENCE_SPAN", 128)
    monkeypatch.setattr(texts, "LONGEST", 512)
    monkeypatch.setattr(backends, "LONGEST_MASKED", 256)
    keys = *job_of(tmp_path / "m", text), *SMALL, f"data.seq_len={length}", "train.steps=2"
    keys += (
        "export.dtype=q4_0",
        f"export.format={'hf' if window else 'gguf'}",
        "export.check=false",
        "gateskip.calibration_rows=2",
    )
    (tmp_path / "run").mkdir()
    with Largest() as largest:
        train.run(compose(*keys, "data.held_out_share=0.3", "eval.every=2"), tmp_path / "run")
    assert "export/perplexity" in json.loads((tmp_path / "run/summary.json").read_text())
    assert length * 64 < largest.elements < length**2


@pytest.mark.parametrize(
    ("kind", "keys", "reason"),
    [
        ("gemma3_text", {"head_dim": 256}, "up to 128"),
        ("lfm2", {}, "convolutional"),
        ("deepseek_v3", {"v_head_dim": 8}, "must have the same number"),
        ("llama", {"attention_dropout": 0.1}, "dropout"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_at_the_start(
    tmp_path, text, tokenizer, kind, keys, reason
):
    tiny.model(kind, **keys).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    with pytest.raises(UnsupportedModelError, match=reason):
        prepared(tmp_path, *job_of(tmp_path / "m", text), *SPARSE)


@pytest.mark.parametrize("keys", [(), ("+model.max_position_embeddings=1024",)], ids=str)
def test_a_row_longer_than_the_context_is_refused(job, tmp_path, keys):
    with pytest.raises(ConfigError, match=r"256\. To extend it.*rope_type: yarn, factor: 3\.0"):
        prepared(tmp_path, *job, "data.seq_len=600", *keys)


@pytest.mark.llama
@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_scaled_rope_extends_the_context_as_far_as_llama_cpp(job, tmp_path, kind):
    rope = f"+model.rope_parameters={{rope_type: {kind}, factor: 3.0}}"
    done = run("train", tmp_path / "run", *job, *SMALL, "data.seq_len=600", rope).succeeded()
    assert done.summary["export/status"] == CHECKED
    config, fields = (
        megaplug.load(done.folder / "model").config,
        gguf.GGUFReader(done.folder / "model.gguf").fields,
    )
    assert config.max_position_embeddings == fields["llama.context_length"].contents() == 768
    assert config.rope_parameters.get("original_max_position_embeddings", 256) == 256
    assert fields["llama.rope.scaling.factor"].contents() == 3


LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("saved", "asked", "outcome"),
    [
        (LINEAR, LINEAR, 256),
        (LINEAR, {"factor": 8}, 512),
        (LLAMA3, {"factor": 16.0}, 512),
        (LLAMA3, {"rope_type": "yarn", "factor": 4.0}, "would replace the llama3"),
        ({}, {"rope_type": "yran", "factor": 4.0}, "rope_type cannot be 'yran'"),
        ({}, {"rope_type": "yarn", "factor": 0.5}, "at least 1"),
        ({}, {"factor": 2}, "needs a rope_type"),
    ],
    ids=str,
)
def test_the_context_grows_as_the_factor_does(tmp_path, saved, asked, outcome):
    rope = {"rope_type": "default", "rope_theta": 1e4} | saved
    tiny.model(rope_parameters=rope).save_pretrained(tmp_path)
    arguments = ModelArguments(str(tmp_path), extra={"rope_parameters": asked})
    if isinstance(outcome, int):
        assert load_config(arguments).max_position_embeddings == outcome
    else:
        with pytest.raises(ConfigError, match=outcome):
            load_config(arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("packing", ["false", "true"])
def test_on_a_gpu_it_is_compiled_and_captured(job, tmp_path, packing):
    keys = *job, *SMALL, "train.steps=8", "export.enabled=false", f"data.packing={packing}"
    plain = run("train", tmp_path / "plain", *keys).succeeded()
    keys += "train.compile=true", "train.cuda_graph=true", "train.recompute=true"
    keys += ("train.offload_activations=true",)
    fast = run("train", tmp_path / "fast", *keys, gpu=True).succeeded()
    assert fast.series("train/loss") == pytest.approx(plain.series("train/loss"), rel=0.01)
    assert "does not run as a CUDA graph" not in fast.output
