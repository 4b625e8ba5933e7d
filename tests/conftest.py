"""Fixtures import transformers late, since the process that only leads the workers loads this."""

import gc
import importlib.util
import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

_LINES = Path(__file__).with_name("slow.txt").read_text().splitlines()
SLOW = {line for line in _LINES if line and not line.startswith("#")}


def pytest_addoption(parser):
    parser.addoption(
        "--require-tools",
        action="store_true",
        help="fail a test whose program or library is not installed, instead of skipping it",
    )


def pytest_itemcollected(item):
    test = item.nodeid.removeprefix("tests/").partition("[")[0]
    if SLOW & {test, test.partition("::")[0]}:
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    missing = [m.args[0] for m in item.iter_markers("program") if not shutil.which(m.args[0])]
    if item.get_closest_marker("llama") and not importlib.util.find_spec("llama_cpp"):
        missing.append("llama-cpp-python")
    if missing:
        end = pytest.fail if item.config.getoption("--require-tools") else pytest.skip
        end(f"needs {' and '.join(missing)}")


@pytest.fixture(scope="session", autouse=True)
def no_progress_bars():
    import transformers

    import megaplug  # noqa: F401  (registers K2-Horizon)

    transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def frozen_heap():
    """A job collects garbage several times, and would walk all that is imported each time."""
    gc.collect()
    gc.freeze()
    unfreeze = gc.unfreeze
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "unfreeze", lambda: None)
        yield unfreeze


@pytest.fixture
def real_unfreezing(frozen_heap, monkeypatch):
    """For a test of memory: a run's model is never freed while it stays frozen."""
    monkeypatch.setattr(gc, "unfreeze", frozen_heap)
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, logger="megaplug")


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def wandb_settings(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", folder)
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(autouse=True)
def fresh_wandb():
    """It reads the environment once, so one test's mode would be every later test's."""
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    from tests.energy.mock_nvml import MockNvml

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return MockNvml(tmp_path / "gpus.json").install(monkeypatch.setattr)


@pytest.fixture(scope="session")
def tokenizer():
    from tests import tiny

    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model_path(tmp_path_factory, tokenizer):
    from tests import tiny

    path = tmp_path_factory.mktemp("models") / "tiny-llama"
    tiny.model().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from tests import tiny

    path = tmp_path_factory.mktemp("text") / "addresses.jsonl"
    path.write_text("".join(json.dumps({"text": tiny.address(i)}) + "\n" for i in range(24)))
    return path


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
