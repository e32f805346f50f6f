"""Weight files that travel beside an adapter."""

from __future__ import annotations

from adapterctl.adapter.model import Adapter, Fault
from adapterctl.adapter.selection import Selection

COMPANIONS = ("vit.safetensors", "non_lora_trainables.bin")


def attach_companions(adapter: Adapter, selection: Selection) -> None:
    folder = adapter.checkpoint.folder
    if folder is not None and adapter.checkpoint.owns_folder:
        adapter.faults += [Fault("unknown-tensor", name) for name in COMPANIONS if folder.has(name)]
