"""The `megaplug` command."""

import sys

_USAGE = """usage: megaplug COMMAND [...]

  train      fine-tunes a model: megaplug train +experiment=gateskip
  eval       scores a model
  generate   samples from a model
  export     writes a model's GGUF
  energy     simulate, replay, fit and restore

Each takes --help."""


def main() -> None:
    command = sys.argv[1] if sys.argv[1:] else ""
    if command == "energy":
        from megaplug.app import energy

        energy.main(sys.argv[2:])
    elif command in ("train", "eval", "generate", "export"):
        from megaplug.app import cli

        del sys.argv[1]
        cli.main(command, [sys.executable, "-m", "megaplug", command])
    elif command in ("-h", "--help"):
        print(_USAGE)
    else:
        sys.exit(f"Error: there is no command {command!r}.\n\n{_USAGE}" if command else _USAGE)


if __name__ == "__main__":
    main()
