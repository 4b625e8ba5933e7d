"""Makes a function an operator, `torch.ops.megaplug.NAME`, which the compiler leaves whole.

Some run hundreds of times a step, and `custom_op`'s checks would cost more than the launch does.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("megaplug", "FRAGMENT")


def launching(module: str, function: str) -> Callable[..., Any]:
    """A function of a kernel's module. That needs Triton, so the first call imports it."""
    return lambda *arguments: getattr(
        importlib.import_module(f"megaplug.kernels.{module}"), function
    )(*arguments)


def define(
    schema: str,
    run: Callable[..., Any],
    empty_result: Callable[..., Any],
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """`empty_result` takes the same arguments as `run`, and shows the compiler its shapes."""
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"megaplug::{name}", empty_result, lib=_LIBRARY)
