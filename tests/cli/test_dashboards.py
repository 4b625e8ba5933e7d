"""One run with gates, experts and a mock GPU, as W&B, its workspace and its report show it."""

import io
import json
import os
import shutil
import subprocess
import time
from functools import partial

import pytest
import torch
from PIL import Image

from megaplug import Callback, load
from megaplug.reporting import plots
from tests import tiny
from tests.commands import megaplug, start, timing_once, values_of, wandb_history, wandb_records
from tests.energy.mock_nvml import MockNvml
from tests.reporting.page import Page

MARKUP = '</span></p><script>document.title="run"</script><img src=x> &amp; {{ 7 * 7 }} né 日本'
STEPS = 12
PLOTS = (
    plots.LOSS,
    plots.GATES,
    plots.BUDGET,
    plots.QUALITY,
    plots.FILES,
    plots.EXPERTS,
    plots.POWER,
)


class Slow(Callback):
    def on_step_end(self, step):
        time.sleep(0.12)  # a forecast needs eight readings


def with_mock_gpu(path):
    MockNvml(path).install()
    timing_once()


@pytest.fixture(scope="module")
def done(tmp_path_factory, tokenizer, text):
    folder = tmp_path_factory.mktemp("shown")
    tiny.model("mixtral").save_pretrained(folder / "<i>moe")
    tokenizer.save_pretrained(folder / "<i>moe")
    keys = (
        *("+experiment=gateskip", f"model.model_name_or_path={folder / '<i>moe'}"),
        *(f"data.train={text}", "data.seq_len=32", f"train.steps={STEPS}", "eval.every=5"),
        *("eval.budgets=[0.9]", f"generate.prompts=['{MARKUP}']", "generate.max_new_tokens=8"),
        *("gateskip.settle_steps=0", "export.check=false", "wandb.upload_gguf=true"),
        "gateskip.priming_tokens=0",  # primed, this tiny model's tokens all skip the same branch
        f"+callbacks.slow._target_={__name__}.Slow",
    )
    before = partial(with_mock_gpu, folder / "gpus.json")
    return start("train", folder / "run", *keys, before=before).wait().succeeded()


def media(done, value):
    (file,) = done.folder.glob(f"wandb/offline-run-*/files/{value['path']}")
    return file.read_bytes()


def pixels(png):
    return Image.open(io.BytesIO(png)).convert("RGB").tobytes()


def test_wandb_has_the_config_and_every_metric_at_its_step(done):
    config = values_of(next(wandb_records(done.folder, "run")).config.update)
    assert (config["train"]["steps"], config["gateskip"]["budget_end"]) == (STEPS, 0.8)
    assert len(done.metrics) == STEPS
    for logged, step in zip(wandb_history(done.folder), done.metrics, strict=True):
        assert logged["_step"] == step.pop("step")
        assert step.items() <= logged.items()


def test_wandb_and_the_report_have_the_same_plots(done):
    last = wandb_history(done.folder)[-1]
    shown = [pixels(png) for png in Page(done.folder / "report.html").pictures]
    assert [pixels(media(done, last[key])) for key in PLOTS] == shown
    assert len(set(shown)) == len(PLOTS)


def test_wandb_has_the_samples_and_the_gguf(done):
    table = json.loads(media(done, wandb_history(done.folder)[-1]["samples"]))
    sample = json.loads((done.folder / "samples.jsonl").read_text())
    assert table["data"] == [[MARKUP, sample["text"]]]
    (model,) = (one for one in wandb_records(done.folder, "artifact") if one.type == "model")
    files = [*done.folder.glob("*.gguf"), done.folder / "Modelfile"]
    sizes = {entry.path: entry.size for entry in model.manifest.contents}
    assert sizes == {file.name: file.stat().st_size for file in files}
    assert json.loads(model.metadata)["export/architecture"] == "llama"


def named_in(node):
    """The metrics in a part of a workspace's JSON."""
    if isinstance(node, list):
        return [name for item in node for name in named_in(item)]
    if not isinstance(node, dict):
        return []
    axes = [node[key] for key in ("xAxis", "yAxis") if key in node]
    names = [*node.get("metrics", []), *node.get("mediaKeys", []), *axes]
    if node.get("name") == "pick":
        names.append(node["inputs"]["key"]["val"])
    return names + named_in(list(node.values()))


def test_every_panel_names_only_what_a_run_logs(done, tmp_path):
    spec = json.loads(megaplug("dashboard", "--print", cwd=tmp_path).succeeded().output)
    sections = spec["section"]["panelBankConfig"]["sections"]
    panels = [panel for section in sections for panel in section["panels"]]
    logged = {key for step in wandb_history(done.folder) for key in step}
    for record in wandb_records(done.folder, "summary"):
        logged |= {f"summary:{key}" for key in values_of(record.update)}
    assert len(panels) > 15
    for panel in panels:
        assert named_in(panel), panel
        assert set(named_in(panel)) <= logged
    assert {plots.GATES, plots.EXPERTS, plots.POWER, "samples"} <= set(named_in(panels))


def test_the_dashboard_asks_for_a_login_without_prompting(tmp_path):
    refused = megaplug("dashboard", cwd=tmp_path)
    assert refused.status == 1
    assert "W&B has no login" in refused.output


def test_the_loads_are_those_of_the_held_out_tokens(done):
    loads = json.loads((done.folder / "expert-loads.json").read_text())["loads"]
    worst = max(max(counts) * len(counts) / sum(counts) for counts in loads.values())
    assert worst == pytest.approx(done.summary["router/imbalance"])


@torch.no_grad()
def test_a_tokens_shade_is_the_compute_that_it_adds(done, tokenizer):
    sample = json.loads((done.folder / "samples.jsonl").read_text())
    assert sample["compute"].keys() == {"prompt", "text"}
    for part, pieces in sample["compute"].items():
        assert "".join(text for text, _ in pieces) == sample[part]

    model, ids, sums = load(done.folder / "model"), tokenizer(MARKUP)["input_ids"][:20], [0.0]
    for length in range(1, 21):
        with model.gateskip.measuring() as stats:
            model(torch.tensor([ids[:length]]))
        sums.append(stats.kept() * length)
    shares = [share for _, share in sample["compute"]["prompt"][:20]]
    assert shares == pytest.approx(torch.tensor(sums).diff().tolist(), abs=1e-3)
    assert min(shares) < shares[0] == 1


def assert_only_text(page):
    assert MARKUP in page.text
    assert "<i>moe: megaplug train" in page.text
    assert not {"script", "i", "link", "a"} & {tag for tag, _ in page.tags}
    assert len(page.pictures) == len(PLOTS)


def test_the_report_is_self_contained_and_text_stays_text(done):
    assert_only_text(page := Page(done.folder / "report.html"))
    assert f"{done.summary['eval/perplexity']:.2f}" in page.text
    assert len({a["style"] for tag, a in page.tags if tag == "span" and "style" in a}) > 2


@pytest.mark.program("chromium")
def test_a_browser_agrees(done, tmp_path):
    quiet = ("background-networking", "component-update", "sync", "gpu", "quic")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", (done.folder / "report.html").as_uri()]
    assert_only_text(Page(source=subprocess.check_output(command, text=True, timeout=120)))


def test_the_report_can_be_written_again_from_the_folder(done, tmp_path):
    moved = shutil.copytree(done.folder, tmp_path / "moved", ignore=lambda *_: ["wandb"])
    (moved / "report.html").unlink()
    megaplug("report", moved, cwd=tmp_path).succeeded()
    assert (moved / "report.html").read_bytes() == (done.folder / "report.html").read_bytes()
