"""Surgery on LoRA/PEFT checkpoints: one function per command, each returning its report."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from adapterctl.errors import AdapterctlError, InputError, OutputError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from adapterctl.operations.check import check
    from adapterctl.operations.combine import combine
    from adapterctl.operations.diff import diff
    from adapterctl.operations.extract import extract
    from adapterctl.operations.inspect import inspect
    from adapterctl.operations.load_prefix import load_prefix
    from adapterctl.operations.merge import merge
    from adapterctl.operations.remap_keys import remap_keys
    from adapterctl.operations.resize import resize
    from adapterctl.operations.split_vit import split_vit

__version__ = "0.1.0"
__all__ = [
    "AdapterctlError",
    "InputError",
    "OutputError",
    "UnsupportedError",
    "UsageError",
    "check",
    "combine",
    "diff",
    "extract",
    "inspect",
    "load_prefix",
    "merge",
    "remap_keys",
    "resize",
    "split_vit",
]


def __getattr__(name: str) -> Any:
    # Each command is imported on first use, so that none pays for another's start-up.
    if name in __all__:
        return getattr(importlib.import_module(f"adapterctl.operations.{name}"), name)
    raise AttributeError(f"module 'adapterctl' has no attribute {name!r}")
