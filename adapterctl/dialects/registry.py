"""The dialects, and how an input is matched to one."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects import chatglm, gguf, mlx
from adapterctl.dialects.dialect import Dialect, ReadOptions
from adapterctl.dialects.diffusion import comfy, diffusers, kohya
from adapterctl.dialects.peft.companions import attach_companions
from adapterctl.dialects.peft.keys import has_role
from adapterctl.dialects.peft.reading import LORALIB, PEFT
from adapterctl.errors import Code, InputError

DIALECTS: dict[str, Dialect] = {}
WRITABLE: list[str] = []
READABLE: list[str] = []
"""Those that are read as well as written."""


def register(dialect: Dialect) -> None:
    """A later dialect is asked before the earlier ones whether a file is its own."""
    DIALECTS[dialect.name] = dialect
    if dialect.writer:
        WRITABLE.append(dialect.name)
    if dialect.writer and dialect.reader:
        READABLE.append(dialect.name)


register(PEFT)
register(LORALIB)
register(chatglm.DIALECT)
register(diffusers.DIALECT)
register(comfy.DIALECT)
register(kohya.DIALECT)
register(mlx.DIALECT)
register(gguf.DIALECT)


def detect(checkpoint: Checkpoint) -> Dialect | None:
    """The dialect of an adapter, or None for a plain model."""
    return next((dialect for dialect in reversed(DIALECTS.values()) if dialect.recognises(checkpoint)), None)


def list_keys_outside_layers(checkpoint: Checkpoint, options: ReadOptions, selection: Selection) -> list[str]:
    """What `--layers` leaves out. An adapter keeps all that it saves whole: peft loads no part of a tower."""
    if not selection.layers:
        return []
    owners = {}
    if dialect := detect(checkpoint):
        adapter = dialect.read(checkpoint, options)
        owners = {key: module for module, update in adapter.updates.items() for key in update.sources}
        owners |= {saved.source: "" for saved in adapter.saved.values()}
    return [key for key in checkpoint.tensors if not selection.keeps_layer(owners.get(key, key))]


def read_adapter(checkpoint: Checkpoint, options: ReadOptions, selection: Selection | None = None) -> Adapter:
    dialect = detect(checkpoint)
    if dialect is None and checkpoint.tensors:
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
    excluded |= dict.fromkeys(list_keys_outside_layers(checkpoint, options, selection), "left out on request")
    if excluded:
        kept = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in excluded}
        checkpoint = replace(checkpoint, tensors=kept)
    adapter = (dialect or PEFT).read(checkpoint, options)
    if {update.scale for update in adapter.updates.values()} - {None} == {0}:
        adapter.faults.append(Fault(Code.ZERO_ALPHA, adapter.label))
    adapter.skipped.update(excluded)
    if any(map(has_role, excluded)):
        adapter.configured_modules = frozenset()
    adapter.flags = options.flags
    attach_companions(adapter, selection)
    return adapter
