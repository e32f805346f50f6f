"""Findings about what an adapter brings besides its updates."""

from __future__ import annotations

import glob
import shlex
from collections.abc import Iterator

from adapterctl.adapter.model import Adapter
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.checkpoint.sidecars import unread_weights
from adapterctl.diagnoses.finding import Finding
from adapterctl.dialects.companions import COMPANIONS


def unread_findings(adapter: Adapter) -> Iterator[Finding]:
    is_peft_folder = any(name.startswith("adapter_model.") for name in adapter.checkpoint.shards)
    if is_peft_folder and (names := [n for n in unread_weights(adapter.checkpoint) if n not in COMPANIONS]):
        message = f"weights beside it are not part of the adapter: {', '.join(names)}"
        hint = "If they were trained with it, as a value head is, your own code must load them."
        yield Finding("unread-weights", "warning", adapter.label, message, hint=hint)


def overwrite_findings(binding: Binding, lookup: Lookup) -> Iterator[Finding]:
    """peft saves the frozen table under an adapted embedding, which undoes any later change to it."""
    frozen = [
        saved.source
        for name, saved in binding.saved.items()
        if saved.source.endswith(".base_layer.weight")
        and lookup.stored_shape(lookup.memory_name(name)) == saved.tensor.shape
    ]
    if not frozen or binding.adapter.holds_base:
        return
    for checkpoint in (binding.adapter.checkpoint, lookup.base.checkpoint):
        checkpoint.download()
    if differing := sorted(set(frozen) - binding.copies_of_base(lookup)):
        flags = " ".join(f"--exclude {shlex.quote(glob.escape(key))}" for key in differing)
        message = "it saves an embedding that differs from the base's, and takes its place"
        hint = f"If the base was changed after training, as by another merge, keep its own with {flags}"
        yield Finding("embedding-replaced", "warning", binding.adapter.label, message, hint=hint)
