"""`lora.base`, and the teacher that LoRA needs no copy for."""

import copy
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megaplug
from megaplug.attachment.attach import WITHOUT_ADAPTERS
from megaplug.config import GenerateConfig, LoraConfig
from megaplug.errors import ConfigError
from megaplug.evaluation.generation import continue_tokens
from megaplug.jobs.build import build_model
from megaplug.jobs.prepare import prepare_training
from megaplug.models import nf4
from megaplug.models.flops import training_flops
from megaplug.models.lora import add_adapters
from megaplug.models.placing import place_within
from megaplug.reporting.run_folder import RunFolder
from megaplug.training.blocks import prepare_blocks
from tests import tiny
from tests.commands import compose, run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory, tokenizer):
    """Every layer's inputs are a multiple of NF4's block."""
    path = tmp_path_factory.mktemp("models") / "wide"
    tiny.model(intermediate_size=192).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def job(wide, text):
    return (
        *(f"model.model_name_or_path={wide}", f"data.train={text}", "data.seq_len=32"),
        *("lora.enabled=true", "optim.lr=3e-3", "train.steps=8", "eval.max_rows=8"),
        *("wandb.mode=disabled", "report.enabled=false", "generate.max_new_tokens=4"),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_in_nf4_is_a_linear_layer_of_its_rounded_weight(device, dtype):
    layer = torch.nn.Linear(128, 24, device=device, dtype=dtype).requires_grad_(False)
    original = layer.weight.float()
    nf4.quantize(layer, original.cpu, torch.device(device), dtype)
    assert 0.05 < (layer.weight - original).norm() / original.norm() < 0.12
    assert layer.nf4_codes.nbytes + layer.nf4_scales.nbytes == 24 * (64 + 2 * dtype.itemsize)

    x = torch.randn(2, 5, 128, device=device, dtype=dtype, requires_grad=True)
    ours, plain = layer(x), x @ layer.weight.T + layer.bias
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, plain)))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("device", DEVICES)
def test_a_fused_adapter_gives_the_output_and_the_gradients_of_pefts(device, dropout):
    config = peft.LoraConfig(r=4, target_modules=["0"], lora_dropout=dropout)
    model = torch.nn.Sequential(torch.nn.Linear(128, 24))
    (layer,) = peft.inject_adapter_in_model(config, model).to(device)
    torch.nn.init.normal_(layer.lora_B.default.weight)
    nf4.quantize(layer.base_layer, None, torch.device(device), torch.float32)
    x = torch.randn(2, 5, 128, device=device, requires_grad=True)

    def outcome():
        torch.manual_seed(0)
        trained = x, layer.lora_A.default.weight, layer.lora_B.default.weight
        return (y := layer(x)), torch.autograd.grad(y.sin().sum(), trained)

    expected = outcome()
    nf4.fuse_adapter(layer)
    torch.testing.assert_close(outcome(), expected, rtol=1e-3, atol=1e-3)


def test_a_compiled_layer_keeps_no_unpacked_weight_for_its_backward_pass():
    layer, saved = torch.nn.Linear(128, 256, bias=False).requires_grad_(False), []
    nf4.quantize(layer, None, torch.device("cpu"), torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        torch.compile(layer, backend="aot_eager")(torch.randn(2, 128, requires_grad=True))
    assert 0 < sum(saved) < 128 * 256


@pytest.mark.parametrize(
    ("keys", "most"),
    [(["lora.base=fp32"], 4), ([], 2), (["train.save_dtype=fp32"], 4), (["lora.base=nf4"], 0.55)],
    ids=str,
)
def test_the_bytes_that_a_frozen_weight_takes(job, tmp_path, one_rank, keys, most):
    def built(*more):
        config = compose(*job, "train.precision=bf16", *more)
        handle = build_model(
            prepare_training(config, RunFolder(tmp_path)).context, torch.device("cpu")
        )
        return handle, [p for p in handle.model.model.layers.parameters() if not p.requires_grad]

    (handle, frozen), (whole, weights) = built(*keys), built("lora.base=fp32")
    each = sum(p.numel() * p.element_size() for p in frozen) / sum(p.numel() for p in weights)
    assert 0.9 * most < each <= most
    assert not handle.frozen_models  # the teacher is no copy
    assert {p.dtype for p in handle.model.parameters() if p.requires_grad} == {torch.float32}
    assert training_flops(handle.model, 32) == training_flops(whole.model, 32)


def test_a_bf16_base_trains_and_saves_as_an_fp32_one_does_in_bf16(job, wide, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.bfloat16).save_pretrained(
        tmp_path / "m"
    )
    keys = "+experiment=gateskip", *job, "train.precision=bf16", "export.enabled=false"
    keys += f"model.model_name_or_path={tmp_path / 'm'}", f"model.tokenizer_name_or_path={wide}"
    narrow, whole = (
        run("train", tmp_path / b, *keys, f"lora.base={b}").succeeded() for b in ("bf16", "fp32")
    )
    assert narrow.series("train/loss") == whole.series("train/loss")
    torch.testing.assert_close(
        *(load_file(r.folder / "model/model.safetensors") for r in (narrow, whole)), atol=0, rtol=0
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nf4_trains_alike_on_two_ranks_resumes_and_merges_into_the_originals(
    job, wide, tmp_path, precision
):
    keys = "+experiment=gateskip", *job, "lora.base=nf4", f"train.precision={precision}"
    keys += "checkpoint.every=4", "train.recompute=true", "export.architecture=native"
    alone = run("train", tmp_path / "one", *keys).succeeded()
    assert alone.summary["export/status"] in ("passed", "unchecked")
    assert alone.summary["eval/perplexity"] < alone.summary["eval/perplexity_before"]
    given = run("eval", tmp_path / "given", *keys).succeeded()
    assert alone.summary["eval/perplexity_before"] == given.summary["eval/perplexity"]
    start = f"checkpoint.resume={alone.folder}/checkpoints/step-4"
    two = run("train", tmp_path / "two", *keys, start, "parallel.nproc=2").succeeded()
    within = 1e-4 if precision == "fp32" else 2e-2
    assert two.series("train/loss")[-4:] == pytest.approx(
        alone.series("train/loss")[-4:], rel=within
    )

    for done in alone, two:
        base = transformers.AutoModelForCausalLM.from_pretrained(wide)
        (adapter := tmp_path / f"{done.folder.name}-adapter").mkdir()
        for name in "adapter_config.json", "adapter_model.safetensors":
            (adapter / name).write_bytes((done.folder / "model/adapter" / name).read_bytes())
        merged = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()
        for name, saved in load_file(done.folder / "model/model.safetensors").items():
            torch.testing.assert_close(
                saved.float(), merged[name], atol=1e-6 if precision == "fp32" else 4e-3, rtol=within
            )


def test_a_folder_that_is_exported_in_bf16_has_the_weights_that_fp32_gives(job, tmp_path):
    keys = "+experiment=gateskip", *job, "gateskip.stand_in_share=0", "export.gates=fold"
    trained = run("train", tmp_path / "run", *keys, "train.precision=bf16", "export.enabled=false")
    keys += f"model.model_name_or_path={trained.succeeded().folder}/model", "export.format=hf"
    folders = [
        run("export", tmp_path / kind, *keys, f"train.precision={kind}").succeeded().folder
        for kind in ("bf16", "fp32")
    ]
    files = (load_file(next(folder.glob("*/model.safetensors"))) for folder in folders)
    torch.testing.assert_close(*files, atol=0, rtol=0)


class Replacing(megaplug.Callback):
    def __init__(self, file, other):
        self.file, self.other = Path(file), other

    def on_train_end(self):
        self.file.unlink()
        if self.other:
            tiny.model(intermediate_size=192).apply(
                lambda m: [p.data.neg_() for p in m.parameters(False)]
            ).save_pretrained(self.file.parent)
        return {}


@pytest.mark.parametrize("other", [False, True])
def test_if_the_originals_are_gone_the_rounded_weights_are_saved(job, wide, tmp_path, other):
    base = shutil.copytree(wide, tmp_path / "base")
    callback = f"{{_target_:{__name__}.Replacing,file:{base}/model.safetensors,other:{other}}}"
    keys = "lora.base=nf4", f"model.model_name_or_path={base}", f"+callbacks.replace={callback}"
    keys += "lora.target_modules=[q_proj]", "export.enabled=false"
    done = run("train", tmp_path / "run", "+experiment=gateskip", *job, *keys).succeeded()
    assert done.output.count("as NF4 has rounded them") == 1
    assert "eval/perplexity_before" not in done.summary
    name = "model.layers.0.mlp.up_proj.weight"
    saved, start = (
        load_file(folder / "model.safetensors")[name] for folder in (done.folder / "model", wide)
    )
    assert 0.05 < (saved - start).norm() / start.norm() < 0.12


@pytest.mark.gpu
@pytest.mark.parametrize("base", ["bf16", "nf4"])
def test_on_a_gpu_a_narrow_base_is_compiled_and_captured(job, tmp_path, base):
    keys = "+experiment=gateskip", *job, f"lora.base={base}", "train.steps=24", "train.compile=true"
    done = run("train", tmp_path / "run", *keys, "export.enabled=false", gpu=True).succeeded()
    assert "runs as a CUDA graph" in done.output
    assert done.summary["eval/perplexity"] < done.summary["eval/perplexity_before"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["lora.base=bf16"], "computes in fp32"),
        (["lora.base=nf4", "lora.enabled=false"], "without lora.enabled"),
    ],
)
def test_a_base_that_cannot_work_is_refused(job, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        prepare_training(compose(*job, "train.precision=fp32", *keys), RunFolder(tmp_path))


def test_nf4_is_refused_where_it_would_leave_most_weights_alone(job, tmp_path, tokenizer):
    tiny.model("mixtral").save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    config = compose(*job, f"model.model_name_or_path={tmp_path / 'moe'}", "lora.base=nf4")
    with pytest.raises(ConfigError, match="most of this model's weights"):
        prepare_training(config, RunFolder(tmp_path / "run"))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("chunk_loss", [None, {}])
def test_the_model_without_adapters_teaches_as_a_copy_does(chunk_loss, compile):
    def step(teacher):
        torch.manual_seed(0)
        model, gates = (
            tiny.model(attention_dropout=0.0),
            {"mask_in_training": True, "budget_warmup_steps": 0},
        )
        handle = megaplug.attach(
            model, gateskip=gates, distill={"weight": 0.5}, teacher=teacher, chunk_loss=chunk_loss
        )
        add_adapters(model, LoraConfig())
        handle.gates.requires_grad_(True).threshold.fill_(3)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.05)
        for technique in handle.techniques if compile and teacher else ():
            technique.prepare(torch.device("cpu"), torch.float32, True)
        prepare_blocks(handle, compile=False, recompute=True)
        for _ in range(2):
            model.train()(**tiny.batch([16, 9]), use_cache=False).loss.backward()
        return {
            n: p.grad for n, p in model.named_parameters() if p.requires_grad
        }, handle.end_step()["train/kl"]

    torch.testing.assert_close(step(WITHOUT_ADAPTERS), step(None), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_that_do_not_fit_visit_the_device_and_give_the_same_tokens(device):
    whole = megaplug.attach(tiny.model(), gateskip={"budget_warmup_steps": 0}).model.eval()
    whole.gateskip.threshold.fill_(3)
    room = sum(weight.nbytes for weight in whole.parameters()) - 1
    placed = place_within(copy.deepcopy(whole), torch.device(device), room)
    first, last = (placed.model.layers[at].mlp.up_proj.weight for at in (0, -1))
    home, during = last.data_ptr(), []
    placed.model.layers[-1].mlp.register_forward_pre_hook(lambda *_: during.append(last.data_ptr()))
    written = [
        continue_tokens(model, [[1, 2, 3]], GenerateConfig([], 12, 0.0), 0, tiny.VOCAB, ())
        for model in (placed, whole.to(device))
    ]
    assert written[0] == written[1]
    assert (first.device.type, last.device.type, last.data_ptr()) == (device, "cpu", home)
    assert during
    assert home not in during
