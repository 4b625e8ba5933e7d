"""Runs the commands as a user does: a new process, no standard input, no login, no hub."""

import json
import os
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import hydra

from megaplug.app import cli

SCRIPTS = Path(__file__).parents[2] / "scripts"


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
    cli.register()
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return cli.to_job(hydra.compose("config", [f"+experiment={experiment}", *overrides]))


def run(command, folder, *overrides, gpu=False, launcher=()):
    home = folder.parent / "home"
    home.mkdir(exist_ok=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "NETRC"))}
    environment |= {"HOME": str(home), "HF_HUB_OFFLINE": "1", "WANDB_ERROR_REPORTING": "false"}
    if not gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    where = f"hydra.{'sweep' if '-m' in overrides else 'run'}.dir={folder}"
    done = subprocess.run(
        [sys.executable, *launcher, SCRIPTS / f"{command}.py", *overrides, where],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder.parent,
        env=environment,
        text=True,
        timeout=600,
    )
    return Run(folder, done.returncode, done.stdout)


def wandb_history(folder):
    """The logged steps of an offline run. Its file is 32 KiB blocks of length-prefixed pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    history, pending, at = [], b"", 7
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or a last piece
            record, pending = Record.FromString(pending), b""
            if items := record.history.item:
                history.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    return history
