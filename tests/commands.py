"""Runs the commands as a user does: a new process, no standard input, no login, no hub.

Importing torch and transformers takes several times as long as a tiny run. So a command is forked
from a server that has imported them, and it forks its ranks, unless a test asks for a `fresh`
process or for `spawned` ranks. A forked rank inherits whatever the command may have failed to pass
to it, so a test of what reaches the ranks must spawn them.
"""

import atexit
import functools
import gc
import json
import multiprocessing.forkserver
import os
import runpy
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import hydra
import torch

from megaplug.cli import composed, hydra_app

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = Path(__file__).parents[1] / "scripts"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # OpenMP hangs in the child of a process with its threads
# The upgrade step of CHANGELOG.md, for resuming a run of 0.1.0.
FIRST_RECIPE = ("optim=sampled", "gateskip.stand_in_share=0", "gateskip.steadiness=0")
FIRST_RECIPE += ("gateskip.noise=1",)


@dataclass
class Run:
    folder: Path
    status: int
    output: str

    @property
    def metrics(self):
        return [
            json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()
        ]

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def series(self, key):
        return [step[key] for step in self.metrics]

    def succeeded(self):
        assert self.status == 0, self.output
        return self


def compose(*overrides, experiment="gateskip"):
    hydra_app.register()
    with hydra.initialize_config_dir(str(hydra_app.CONF), version_base="1.3"):
        chosen = [f"+experiment={experiment}"] if experiment else []
        return composed.to_job(hydra.compose("config", [*chosen, *overrides]))


def environment_at(home):
    home.mkdir(exist_ok=True)
    left_out = ("WANDB_", "NETRC", "TRITON_CACHE_DIR")  # torch.compile sets the last as it runs
    environment = {k: v for k, v in os.environ.items() if not k.startswith(left_out)}
    return environment | {
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "WANDB_ERROR_REPORTING": "false",
        "CUDA_VISIBLE_DEVICES": "",
    }


def command_line(command, folder, overrides):
    where = f"hydra.{'sweep' if '-m' in overrides else 'run'}.dir={folder}"
    return [str(SCRIPTS / f"{command}.py"), *overrides, where]


def timing_once():
    """To call `before` a command with `eval.budgets`. No test looks at the speeds' values."""
    from megaplug.evaluation import budget_curve

    budget_curve.ROUNDS = 1


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_variables(nodes, ranks_per_node):
    """For each rank, the environment that a launcher would give it."""
    world_size = nodes * ranks_per_node
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(ranks_per_node)}
    return [
        shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % ranks_per_node)}
        for rank in range(world_size)
    ]


def run(command, folder, *overrides, gpu=False, launcher=(), fresh=False, spawned=False):
    if not (gpu or launcher or fresh):
        return _forked(command_line(command, folder, overrides), folder, spawned=spawned).wait()
    environment = environment_at(folder.parent / "home")
    if gpu:
        del environment["CUDA_VISIBLE_DEVICES"]
    done = subprocess.run(
        [sys.executable, *launcher, *command_line(command, folder, overrides)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder.parent,
        env=environment,
        text=True,
        timeout=600,
    )
    return Run(folder, done.returncode, done.stdout)


@dataclass
class Running:
    folder: Path
    process: multiprocessing.Process
    log: Path

    def until(self, happened):
        deadline = time.monotonic() + 300
        while not happened():
            assert self.process.is_alive() or happened(), self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.005)
        return self

    def wait(self):
        self.process.join(600)
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
        return Run(self.folder, self.process.exitcode, self.log.read_text())


def start(command, folder, *overrides, before=None, variables=None):
    return _forked(command_line(command, folder, overrides), folder, before, variables)


@functools.cache
def _fork_server():
    """Starts it, in a command's environment, which some libraries read as they are imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    atexit.register(shutil.rmtree, home := tempfile.mkdtemp(), ignore_errors=True)
    with mock.patch.dict(os.environ, environment_at(Path(home)) | ONE_THREAD, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def on_ranks(function, world_size, *arguments):
    """Calls `function(rank, *arguments)` in that many forked processes, and waits for them."""
    method = _fork_server().get_start_method()
    torch.multiprocessing.start_processes(function, arguments, world_size, start_method=method)


def _forked(words, folder, before=None, variables=None, spawned=False):
    """The command leads a session of its own, beside `folder`. It calls `before` first."""
    environment = environment_at(folder.parent / "home") | ONE_THREAD | (variables or {})
    descriptor, log = tempfile.mkstemp(".log", dir=folder.parent / "home")
    os.close(descriptor)
    arguments = words, folder.parent, environment, log, before, spawned
    (process := _fork_server().Process(target=_as_script, args=arguments)).start()
    return Running(folder, process, Path(log))


def _as_script(arguments, folder, environment, log, before, spawned):
    gc.unfreeze = lambda: None  # each collection would copy the pages of all that is preloaded
    if not spawned:
        multiprocessing.get_context = lambda _=None, get=multiprocessing.get_context: get("fork")
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores this,
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and one under nohup this
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = arguments
    sys.path.append(str(EXAMPLES))
    if (media := sys.modules.get("wandb.sdk.data_types._private")) is not None:
        media.MEDIA_TMP.name = tempfile.mkdtemp(dir=folder / "home")  # a sibling would remove ours
    if before:
        before()
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def wandb_records(folder, kind):
    """Of an offline run. Its file is 32 KiB blocks of length-prefixed pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data = file.read_bytes()
    pending, at = b"", 7
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, piece = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if piece in (1, 4):  # a whole record, or a last piece
            record, pending = Record.FromString(pending), b""
            if record.WhichOneof("record_type") == kind:
                yield getattr(record, kind)


def values_of(items):
    values = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        place = values
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = json.loads(item.value_json)
    return values


def wandb_history(folder):
    return [values_of(step.item) for step in wandb_records(folder, "history")]


def start_script(path, *arguments, cwd, before=None, variables=None):
    return _forked([str(path), *map(str, arguments)], cwd / "unused", before, variables)


def script(path, *arguments, cwd, before=None):
    return start_script(path, *arguments, cwd=cwd, before=before).wait()


def megaplug(*arguments, cwd, before=None):
    return script(SCRIPTS.parent / "megaplug/__main__.py", *arguments, cwd=cwd, before=before)
