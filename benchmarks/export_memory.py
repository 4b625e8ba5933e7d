"""The peak memory of scripts/export.py, on random bf16 weights in a published K2-Horizon shape.

python benchmarks/export_memory.py 36b --layers 4 8 --dtype q8_0
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hydra
import torch
from safetensors.torch import save_file

from megaplug.cli import composed, hydra_app
from megaplug.config import DataConfig
from megaplug.data.corpus import training_texts
from megaplug.data.tokenizer import fit_tokenizer
from megaplug.models.io.loading import build_meta_model, load_config

EXPORT = Path(__file__).parents[1] / "scripts/export.py"
POLL_S = 0.02


def write_model(size: str, layers: int, folder: Path) -> float:
    """Writes a shard for each tensor or stack, and returns the largest one's GiB in fp32."""
    overrides = [f"model=k2_horizon_{size}", "model.model_name_or_path=null"]
    with hydra.initialize_config_dir(str(hydra_app.CONF), version_base="1.3"):
        arguments = composed.to_job(hydra.compose("config", overrides)).model
    arguments.extra["num_hidden_layers"] = layers
    model = build_meta_model(arguments, load_config(arguments))
    model.config.save_pretrained(folder)
    documents = list(training_texts(DataConfig()))
    fit_tokenizer(documents, model.config.vocab_size).save_pretrained(folder)
    (folder / "text.txt").write_text(documents[0][:2000])

    shards: dict[str, str] = {}
    for number, (name, parameter) in enumerate(model.named_parameters()):
        weight = torch.randn(parameter.shape).mul_(0.02).add_("norm" in name).bfloat16()
        tensors = {name: weight}
        if weight.ndim == 3:
            tensors = {
                name.replace("experts.", f"experts.{n}."): w.clone() for n, w in enumerate(weight)
            }
        save_file(tensors, folder / f"{number}.safetensors")
        shards |= dict.fromkeys(tensors, f"{number}.safetensors")
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return int(max(parameter.numel() for parameter in model.parameters())) * 4 / 2**30


def peaks_gib(*command: str | Path) -> dict[str, float]:
    """The command's peak resident memory, and llama.cpp's with and without the file it maps."""
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
    peaks = {"export": 0.0, "llama.cpp, own": 0.0, "llama.cpp, with the file": 0.0}

    def note(name: str, pid: int | str, key: str) -> None:
        if found := re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peaks[name] = max(peaks[name], int(found[1]) / 2**20)

    while process.poll() is None:
        try:
            note("export", process.pid, "VmHWM")
            for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                if "runtime_worker" in Path(f"/proc/{pid}/cmdline").read_text():
                    note("llama.cpp, own", pid, "RssAnon")
                    note("llama.cpp, with the file", pid, "VmHWM")
        except (FileNotFoundError, ProcessLookupError):
            pass  # it has just ended
        time.sleep(POLL_S)
    if process.returncode:
        sys.exit(process.returncode)
    return peaks


def main(size: str, layers: list[int], dtype: list[str]) -> None:
    hydra_app.register()
    interpreter = peaks_gib("-c", "import megaplug.jobs.saved_model")["export"]
    for count in layers:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            largest = write_model(size, count, folder)
            for kind in dtype:
                given = (f"model.model_name_or_path={folder}", f"data.eval={folder}/text.txt")
                run = folder / kind
                peaks = peaks_gib(EXPORT, *given, f"export.dtype={kind}", f"hydra.run.dir={run}")
                gib = {"interpreter": interpreter, "bound": interpreter + 1 + 3 * largest, **peaks}
                gib["file"] = (run / "model.gguf").stat().st_size / 2**30
                (run / "model.gguf").unlink()
                summary = json.loads((run / "summary.json").read_text())
                print(
                    f"{size}, {count} layers, {kind}, in GiB:",
                    "; ".join(f"{key} {value:.2f}" for key, value in gib.items()),
                    f"({summary['export/status']}: {summary['export/detail']})",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=("0.9b", "3.7b", "7b", "32b", "36b", "375b"))
    parser.add_argument("--layers", type=int, nargs="+", required=True)
    parser.add_argument("--dtype", nargs="+", default=["q8_0"])
    main(**vars(parser.parse_args()))
