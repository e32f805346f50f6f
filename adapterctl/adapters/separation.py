"""Telling an adapter from the base that a training checkpoint holds around it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import is_under
from adapterctl.tensors.ref import TensorRef

# With an update on one of these, peft saves the table too.
_TABLES = ("embed_tokens", "lm_head")


def without_base(adapter: Adapter, bias: str | None = None, changed: Collection[str] = ()) -> Adapter:
    """`adapter` with only the saved tensors that are its own.

    Those are what peft would save, all that the checkpoint records as trained, and the names in `changed`.
    `bias` overrules all of these, and the config, for the base's biases.
    """
    trainable = adapter.checkpoint.trainable
    alone = trainable is None and not is_whole_model(adapter)
    mode = bias or adapter.config.get("bias")
    has_tokens = any(update.token_indices for update in adapter.updates.values())
    tables = [name for name in adapter.updates if name.rpartition(".")[2] in _TABLES and not has_tokens]

    def belongs(name: str, source: str) -> bool:
        module, _, last = name.rpartition(".")
        by_mode = last == "bias" and (mode == "all" or (mode == "lora_only" and module in adapter.updates))
        if any(is_under(name, table) for table in tables):
            return True
        if bias and last == "bias":
            return by_mode
        return by_mode or alone or name in changed or source in (trainable or ())

    own = {
        name: saved
        for name, saved in adapter.saved.items()
        if saved.role == "module" or saved.companion or belongs(name, saved.source)
    }
    return replace(adapter, saved=own, originals={})


def is_whole_model(adapter: Adapter) -> bool:
    return (
        adapter.holds_base
        or bool(adapter.originals)
        or any(name in adapter.saved for name in adapter.updates)
    )


def base_tensors(adapter: Adapter) -> dict[str, TensorRef]:
    """The model under the adapter, by plain names. A module's frozen original wins over its trained copy."""
    tensors = {name: saved.tensor for name, saved in adapter.saved.items() if not saved.companion}
    return tensors | adapter.originals
