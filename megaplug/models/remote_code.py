"""The publisher's Python files in a K2-Horizon folder, which megaplug's own class stands in for."""

import logging
import shutil
from pathlib import Path
from typing import Any

from megaplug.models.checkpoint import optional_file
from megaplug.models.k2_horizon import K2HorizonConfig

log = logging.getLogger(__name__)


def warn_if_passed_over(config: Any) -> None:
    """For a user who has asked for the checkpoint's code to run."""
    if files := _named_files(config):
        log.warning("megaplug's own K2-Horizon is used, not the code in %s.", ", ".join(files))


def carry_code(config: Any, folder: Path) -> None:
    """Copies the files that the config names, so that the folder opens without megaplug too."""
    for name in _named_files(config):
        if config.name_or_path and (file := optional_file(config.name_or_path, name)):
            shutil.copyfile(file, folder / name)


def _named_files(config: Any) -> list[str]:
    if not isinstance(config, K2HorizonConfig):
        return []
    modules = {str(name).partition(".")[0] for name in getattr(config, "auto_map", {}).values()}
    return [f"{module}.py" for module in sorted(modules) if module.isidentifier()]
