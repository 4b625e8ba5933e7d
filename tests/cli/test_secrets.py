"""Made-up secrets, given in every way, and looked for in all that a run writes."""

import dataclasses
import json
import os
import shlex
import signal
from unittest import mock

import pytest

from megaplug import Callback
from megaplug.base.redaction import Withheld, redacted, redacted_config, withheld
from megaplug.cli import secrets
from megaplug.jobs.stored_config import changes, config_to_store, environment_digests
from megaplug.training.callbacks.user import build_callbacks
from tests.commands import SCRIPTS, compose, run

HF = "hf_" + "s3cret" * 6
TYPED = {
    "hub": HF,
    "url": "https://ann:url-pw-one@example.invalid/a",
    "api_key": "made-up-api-key",
    "password": "made up, password",
    "slack_token": "made-up-slack",
}
FROM_ENVIRONMENT, FROM_A_FILE = "made-up-access-key", "made-up-client-secret"
ARGUMENTS = TYPED | {"access_key": FROM_ENVIRONMENT, "client_secret": FROM_A_FILE}
SECRETS = [*(ARGUMENTS | {"url": "url-pw-one"}).values()]


@pytest.fixture(autouse=True)
def forgetting():
    with mock.patch.dict(os.environ, KEY=FROM_ENVIRONMENT):
        yield
    withheld.become(Withheld())


class Careless(Callback):
    """It needs its secrets, keeps them in its state, and shows them in its error."""

    def __init__(self, ending, **arguments):
        assert arguments == ARGUMENTS
        self.ending, self.arguments = ending, arguments

    def state(self):
        return self.arguments

    def restore(self, state):
        assert state == ARGUMENTS

    def on_step_end(self, step):
        if step.number == 1 and self.ending == "stop":
            os.kill(os.getpid(), signal.SIGTERM)
        if self.ending == "raise":
            raise ValueError(f"refused: {self.arguments}")


@pytest.fixture
def job(model_path, text, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [gateskip, _self_]\n"
        f"callbacks: {{mine: {{_target_: {__name__}.Careless, client_secret: {FROM_A_FILE}}}}}\n"
    )
    return (
        *(f"--config-dir={tmp_path}", "+experiment=mine", f"model.model_name_or_path={model_path}"),
        *(f"data.train={text}", "data.seq_len=32", "train.steps=2", "eval.max_rows=4"),
        *("export.enabled=false", "wandb.mode=offline", f"model.token={HF}"),
        *(f"generate.prompts=['{HF}']", "generate.max_new_tokens=2"),
        *(f"+callbacks.mine.{key}='{value}'" for key, value in TYPED.items()),
        "+callbacks.mine.access_key=${oc.env:KEY}",
    )


def assert_nowhere(done):
    files = {path: path.read_bytes() for path in done.folder.rglob("*") if path.is_file()}
    files["the console"] = done.output.encode()
    assert any(str(path).endswith(".wandb") for path in files), done.output
    assert [(p, one) for p, data in files.items() for one in SECRETS if one.encode() in data] == []


def test_a_run_writes_none_and_its_printed_command_resumes(job, tmp_path):
    stopped = run("train", tmp_path / "run", *job, "+callbacks.mine.ending=stop")
    assert stopped.status == 128 + signal.SIGTERM, stopped.output
    assert_nowhere(stopped)
    stored = json.loads((stopped.folder / "run.json").read_text())["config"]["callbacks"]["mine"]
    assert (stored["access_key"], stored["client_secret"]) == ("${oc.env:KEY}", "<hidden>")

    advice, command = stopped.output.splitlines()[-3:-1]
    names = advice.partition("exported as ")[2].removesuffix(":").split(", ")
    values = [HF, HF, "ann:url-pw-one", *list(TYPED.values())[2:]]
    os.environ.update(zip(names, values, strict=True))
    words = shlex.split(command)[2:-1]
    resumed = run("train", stopped.folder, *words).succeeded()
    assert "Resuming after step 2" in resumed.output
    assert_nowhere(resumed)


@pytest.mark.parametrize(
    "how",
    [(), ("-m", "parallel.nproc=2"), ("-m", "hydra/launcher=submitit_local")],
    ids=["alone", "a sweep on two ranks", "submitit"],
)
def test_an_error_that_quotes_them_writes_none(job, tmp_path, monkeypatch, how):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS.parent))
    keys = (*job, *how, "+callbacks.mine.ending=raise")
    done = run("train", tmp_path / "run", *keys, spawned=True)
    assert (done.status, "ValueError: refused" in done.output) == (1, True), done.output
    assert_nowhere(done)


def test_an_override_that_cannot_be_read_is_not_quoted(tmp_path):
    done = run("train", tmp_path / "run", "+callbacks.mine={password:made-up-password")
    assert "cannot read the override of +callbacks.mine." in done.output
    assert "made-up" not in done.output


@pytest.mark.parametrize(
    "key",
    [
        *("api_key", "apiKey", "X-Api-Key", "slack_token", "access_key", "aws_secret_access_key"),
        *("aws_access_key_id", "password", "db_pwd", "Authorization", "client_secret"),
        *("private_key", "webhook_url", "credentials", "pwd", "pass", "api_key_2"),
    ],
)
def test_a_secrets_name_hides_its_value(key):
    assert redacted_config({"a": {key: "abc"}}) == {"a": {key: "<hidden>"}}


def test_innocent_keys_are_left_alone():
    innocent = {
        **{"max_new_tokens": 8, "tokenizer_name_or_path": "gpt2", "eos_token_id": 2},
        **{"key": "train/ce", "sort_key": "loss", "eos_token": "END", "tool_token": "<|tool|>"},
        **{"experts_per_token": 2, "api_key": None, "use_auth": True, "author": "Ann"},
        **{"url": "http://localhost:8080/a@b", "text": "token=next(tokens)"},
        **{"prompt": "The secret: patience.", "metric_key": "eval_loss_top_10_mean"},
    }
    config = dataclasses.asdict(compose()) | {"callbacks": {"auth": innocent}}
    assert redacted_config(config) == config
    assert redacted(json.dumps(config)) == json.dumps(config)


@pytest.mark.parametrize(
    "value",
    [
        "{_target_:a.B,n:1.5,on:true,no:null,headers:{Authorization:'Bearer 314159'},l:[a,'b c']}",
        r"""{_target_:a.B,password:'31"41\'59, 314159\\'}""",
        "{_target_:a.B,password:314159}",
        "{_target_:a.B,key:ab314159cdefghijklmn}",
        "{_target_:a.B,url:'redis://:314159@host/0?token=314159'}",
        "{_target_:a.B,gemini_key:AIzaSyD-ab_314159cdefghijk}",
        "{_target_:a.B,headers:['Authorization: Bearer ab314159cd','X-Api-Key: 314159']}",
        "{_target_:a.B,database:'host=db password=314159 port=1'}",
        "{_target_:a.B,database:'postgres://u:ab/314159@db'}",
        "{_target_:a.B,url:'https://host/a?b=1&client_secret=314159&auth_token=314159'}",
        "{_target_:a.B,url:'https://host/bot12:AAH314159abcdefghijklmnop/send'}",
        "{_target_:a.B,password:'${oc.env:UNSET_HERE,x314159}'}",
    ],
)
def test_a_concealed_override_means_the_same(value):
    conceal = secrets.conceal(typed := f"+callbacks.mine={value}")
    assert "314159" not in conceal
    assert compose(conceal) == compose(typed)


def test_each_of_a_sweeps_secrets_gets_a_variable():
    choices = secrets.conceal("+a.password=one,two").partition("=")[2].split(",")
    assert [os.environ[choice.strip('"${}').partition(":")[2]] for choice in choices] == [
        "one",
        "two",
    ]


def test_the_environment_is_stored_unresolved_and_a_change_in_it_is_noticed():
    keys = ("optim.lr='${oc.decode:${oc.env:LR}}'", "optim.gate_lr=${optim.lr}")
    keys += ("+model.note=${oc.env:KEY}",)
    os.environ["LR"] = "0.0625"
    job = compose(*keys)
    record = {"config": config_to_store(job), "environment": environment_digests(job)}
    assert record["config"]["optim"]["gate_lr"] == "${optim.lr}"
    assert "0.0625" not in json.dumps(record)
    assert FROM_ENVIRONMENT not in json.dumps(record)
    assert changes(record, job) == {}
    os.environ["LR"] = "0.5"
    assert changes(record, compose(*keys)).keys() == {"optim.lr", "optim.gate_lr"}


def test_a_config_that_was_stored_resolved_still_matches():
    callback = {"_target_": "a.B", "access_key": FROM_ENVIRONMENT, "slack_token": "made-up-slack"}
    stored = config_to_store(compose("optim.lr=0.125")) | {"callbacks": {"mine": callback}}
    os.environ["LR"] = "0.125"
    job = compose(
        "optim.lr='${oc.decode:${oc.env:LR}}'",
        "+callbacks.mine={_target_:a.B,access_key:${oc.env:KEY},slack_token:made-up-slack}",
    )
    assert changes({"config": stored}, job) == {}


def test_a_callbacks_state_is_stored_without_its_secrets_and_restored_with_them():
    job = compose()
    job.callbacks = {"mine": {"_target_": f"{__name__}.Careless", "ending": None, **ARGUMENTS}}
    (callback,) = build_callbacks(job.callbacks)
    assert callback.state().keys() == ARGUMENTS.keys()
    assert [one for one in SECRETS if one in json.dumps(callback.state())] == []
    callback.restore(callback.state())
