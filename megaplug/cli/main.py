"""The `megaplug` command."""

import importlib
import sys

from megaplug import __version__
from megaplug.cli import flags
from megaplug.errors import import_extra

_USAGE = """usage: megaplug COMMAND [...]

  train      fine-tunes a model, then scores, samples and exports it
  eval       scores a model
  generate   samples from a model
  chat       talks to a run's model
  export     writes a model's GGUF
  report     ranks a sweep's jobs, and plots quality against compute
  dashboard  saves a W&B workspace
  lm-eval    scores a model at a budget on lm-evaluation-harness's tasks
  energy     simulate, replay, fit and restore

  megaplug train +experiment=gateskip
  megaplug train +experiment=sft data.train=chats.jsonl lora.enabled=true
  megaplug chat outputs/DATE/TIME
  megaplug report multirun/DATE/TIME

Each takes --help, and `megaplug train --help` lists the config groups."""


def main() -> None:
    command, arguments = sys.argv[1] if sys.argv[1:] else "", sys.argv[2:]
    if command in ("train", "eval", "generate", "export"):
        from megaplug.cli import hydra_app

        del sys.argv[1]
        hydra_app.main(command, [sys.executable, "-m", "megaplug", command])
    elif command in ("chat", "energy", "report", "dashboard"):
        importlib.import_module(f"megaplug.cli.{command}").main(arguments)
    elif command == "lm-eval":
        with flags.exit_on_error():
            import_extra("megaplug.plugins.harness", "lm-eval", "megaplug lm-eval").main(arguments)
    elif command in ("-h", "--help"):
        print(_USAGE)
    elif command == "--version":
        print(f"megaplug {__version__}")
    else:
        sys.exit(f"Error: there is no command {command!r}.\n\n{_USAGE}" if command else _USAGE)
