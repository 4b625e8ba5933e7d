"""The publisher's Python files in a K2-Horizon folder, which megaplug's own class stands in for."""

from typing import Any

from megaplug.errors import ConfigError
from megaplug.models.k2_horizon import K2HorizonConfig
from megaplug.models.origin import Files, read_files


def refuse_to_pass_over(config: Any) -> None:
    """For a user who has asked for the checkpoint's code, which may differ from megaplug's."""
    if files := _named_files(config):
        raise ConfigError(
            "model.trust_remote_code cannot be true for this model: megaplug runs its own "
            f"K2-Horizon, and never the code in {', '.join(files)}. Set it to false if that code "
            "is the publisher's, unchanged."
        )


def code_files(config: Any) -> Files:
    """The files that the config names, with which a saved folder opens without megaplug too."""
    return read_files(config.name_or_path, _named_files(config)) if config.name_or_path else {}


def _named_files(config: Any) -> list[str]:
    if not isinstance(config, K2HorizonConfig):
        return []
    modules = {str(name).partition(".")[0] for name in getattr(config, "auto_map", {}).values()}
    return [f"{module}.py" for module in sorted(modules) if module.isidentifier()]
