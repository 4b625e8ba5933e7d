"""Registers K2-Horizon, native-sparse and gated folders with transformers, once that is imported.

Registering brings torch, which takes seconds to import. `--help` must not wait for it.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTERING = (
    "megaplug.models.k2_horizon",
    "megaplug.models.fast.native_sparse",
    "megaplug.attachment.auto_model",
)


def _register() -> None:
    for name in _REGISTERING:
        importlib.import_module(name)


def register_with_transformers() -> None:
    if "transformers" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterTransformers())


class _AfterTransformers:
    """An import hook that finds transformers as usual, and registers once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "transformers":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                _register()

        loader.exec_module = execute_and_register
        return spec
