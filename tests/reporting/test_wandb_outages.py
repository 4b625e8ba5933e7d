"""The real W&B client, with a made-up login, against a server of our own on loopback."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from megaplug import Callback
from megaplug.config import WandbConfig
from megaplug.reporting import wandb_view
from tests.commands import start, wandb_history
from tests.reporting.wandb_server import WandbServer


@pytest.fixture
def server(monkeypatch, tmp_path):
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in {"HOME": str(tmp_path), **server.variables}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("WANDB_MODE", raising=False)
        yield server
        server.shutdown()


class Waiting(Callback):
    """Holds the run at each of its `steps`, until the test lets it go on."""

    def __init__(self, folder, steps):
        self.folder, self.steps = Path(folder), steps

    def on_step_end(self, step):
        if step.number in self.steps:
            (self.folder / f"at-{step.number}").touch()
            while not (self.folder / f"past-{step.number}").exists():
                time.sleep(0.01)
        return {}


def test_a_run_that_is_stopped_and_loses_the_server_for_a_while_is_one_whole_run_there(
    server, model_path, text, tmp_path
):
    keys = "+experiment=gateskip", f"model.model_name_or_path={model_path}", f"data.train={text}"
    keys += "data.seq_len=32", "train.steps=12", "eval.max_rows=4", "export.enabled=false"
    keys += "report.enabled=false", "generate.prompts=[]", "wandb.mode=online"
    keys += (f"+callbacks.wait={{_target_:{__name__}.Waiting,folder:{tmp_path},steps:[4,7,10]}}",)
    variables = server.variables | {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1"}

    first = start("train", tmp_path / "run", *keys, variables=variables)
    os.kill(first.until((tmp_path / "at-4").exists).process.pid, signal.SIGINT)
    (tmp_path / "past-4").touch()
    assert first.wait().status == 128 + signal.SIGINT
    (run,) = server.runs
    assert 0 < len(server.lines(run)) < 7

    second = start("train", tmp_path / "run", *keys, variables=variables)
    second.until((tmp_path / "at-7").exists)
    server.down = True
    (tmp_path / "past-7").touch()
    second.until(lambda: server.refused and (tmp_path / "at-10").exists())
    server.down = False
    (tmp_path / "past-10").touch()
    done = second.wait().succeeded()

    assert list(server.runs) == [run]
    history = [json.loads(line) for line in server.lines(run)]
    assert [step["_step"] for step in history] == list(range(1, 13))
    assert [step["train/loss"] for step in history] == done.series("train/loss")
    summary = json.loads(server.lines(run, "wandb-summary.json")[-1])
    assert summary["eval/perplexity"] == done.summary["eval/perplexity"]


def test_with_a_login_and_no_server_everything_is_recorded_offline(
    server, tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(wandb_view.TIMEOUTS_S, "init_timeout", 0.5)
    server.down = True
    view = wandb_view.WandbView(WandbConfig(), "name", {}, tmp_path, "abc", [{"step": 1, "a": 5}])
    view.log({"step": 2, "a": 6})
    view.close({}, failed=False)
    assert "could not start online" in caplog.text
    assert [step["a"] for step in wandb_history(tmp_path)] == [5, 6]


def test_an_outage_at_the_end_does_not_hold_the_run(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(wandb_view.TIMEOUTS_S, "finish_timeout", 0.5)
    monkeypatch.setenv("WANDB_RUN_ID", "abc")
    view = wandb_view.WandbView(WandbConfig(), "name", {}, tmp_path)
    server.down = True
    view.log({"step": 1, "a": 5})
    view.close({}, failed=False)
    (record,) = tmp_path.glob("wandb/run-*")
    assert f"`wandb sync {record}` uploads the rest" in caplog.text
