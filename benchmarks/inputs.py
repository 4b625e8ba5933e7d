"""What the benchmark commands are given: their arguments, models and records."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from xopen import xopen

import megaplug
from benchmarks.timing import device


def new_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"python -m {module}",
        description=description,
        formatter_class=argparse.RawTextHelpFormatter,
    )


def load_on_device(name: str) -> Any:
    dtype = torch.bfloat16 if device().type == "cuda" else torch.float32
    return megaplug.load(name, dtype=dtype).to(device())


def read_records(path: Path, most: int | None) -> list[Any]:
    """The first lines of a JSONL file, which may be compressed."""
    with xopen(path, "rb", threads=0) as stream:
        return [json.loads(line) for line in stream.read().splitlines()[:most] if line.strip()]
