"""The dialects, and how an input is matched to one."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Protocol, cast

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.peft.companions import attach_companions
from adapterctl.dialects.peft.keys import has_role
from adapterctl.errors import Code, InputError

# Readers are asked in this order; each is a module of this package.
READABLE = ("mlx", "kohya", "comfy", "diffusers", "peft")
WRITABLE = ("peft", "diffusers", "kohya", "comfy", "mlx", "gguf")


class Dialect(Protocol):
    def recognises(self, checkpoint: Checkpoint) -> bool: ...

    def read(self, checkpoint: Checkpoint, options: ReadOptions) -> Adapter: ...

    def write(self, adapter: Adapter, options: WriteOptions) -> Spelled: ...


def dialect(name: str) -> Dialect:
    package = "diffusion." if name in ("kohya", "comfy", "diffusers") else ""
    name = "peft.reading" if name == "peft" else name
    return cast(Dialect, importlib.import_module(f"adapterctl.dialects.{package}{name}"))


def detect(checkpoint: Checkpoint) -> str | None:
    """The dialect of an adapter, or None for a plain model."""
    return next((name for name in READABLE if dialect(name).recognises(checkpoint)), None)


def read_adapter(checkpoint: Checkpoint, options: ReadOptions, selection: Selection | None = None) -> Adapter:
    name = detect(checkpoint)
    if name is None and checkpoint.tensors:
        raise InputError(
            f"{checkpoint.label} holds no adapter tensors; it looks like a plain model",
            code=Code.NOT_AN_ADAPTER,
            hint="Name the adapter, and give the model with --base. To make an adapter from a tuned "
            "model, use `adapterctl extract TUNED --base BASE --rank R`.",
        )
    selection = selection or Selection()
    excluded = {
        key: "left out on request" for key in checkpoint.tensors if selection and not selection.keeps(key)
    }
    if excluded:
        kept = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in excluded}
        checkpoint = replace(checkpoint, tensors=kept)
    adapter = dialect(name or "peft").read(checkpoint, options)
    if {update.describe()[3] for update in adapter.updates.values()} - {None} == {0}:
        adapter.faults.append(Fault(Code.ZERO_ALPHA, adapter.label))
    adapter.skipped.update(excluded)
    if any(map(has_role, excluded)):
        adapter.configured_modules = frozenset()
    adapter.flags = options.flags
    attach_companions(adapter, selection)
    return adapter
