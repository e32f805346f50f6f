"""Surgery on LoRA/PEFT checkpoints: one function per command, each returning its report."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from adapterctl.errors import AdapterctlError, InputError, OutputError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from adapterctl.commands.check.run import check
    from adapterctl.commands.combine import combine
    from adapterctl.commands.diff import diff
    from adapterctl.commands.extract import extract
    from adapterctl.commands.inspect import inspect
    from adapterctl.commands.load_prefix import load_prefix
    from adapterctl.commands.merge import merge
    from adapterctl.commands.remap_keys import remap_keys
    from adapterctl.commands.resize import resize
    from adapterctl.commands.split_vit import split_vit

__version__ = "0.3.0"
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
        module = importlib.import_module(f"adapterctl.commands.{name}")
        is_folder = hasattr(module, "__path__")
        return getattr(importlib.import_module(".run", module.__name__) if is_folder else module, name)
    raise AttributeError(f"module 'adapterctl' has no attribute {name!r}")
