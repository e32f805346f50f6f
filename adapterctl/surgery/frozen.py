"""The tensors that an adapter saved whole although training never changed them."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter
from adapterctl.binding.bind import HEADS, Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.faults import require_sound
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.surgery.conversion import RemapSettings
from adapterctl.surgery.renaming import Renaming, make_whole_model_error
from adapterctl.surgery.targets import bind_everywhere
from adapterctl.tensors import views
from adapterctl.tensors.ref import has_same_bytes
from adapterctl.text import counted, human_size


def drop_frozen(renaming: Renaming, settings: RemapSettings) -> Renaming:
    adapter = read_adapter(renaming.make_checkpoint(), renaming.follow_config(settings.reading))
    if adapter.holds_base:
        raise make_whole_model_error(adapter)
    frozen: set[str] = set()
    for lookup, binding in bind_everywhere(adapter, settings.open_base(adapter)):
        require_sound(adapter, binding.faults, lookup.base.label, allow=(Code.MISSING_BIAS,))
        grown = _list_grown_tables(binding, lookup)
        dropped = _keep_whole_groups(binding.copies_of_base(lookup) | grown.keys(), binding, lookup)
        frozen |= dropped
        if rows := [grown[key] for key in dropped & grown.keys()]:
            note(
                Code.VOCABULARY_RESIZED,
                f"the added tokens' rows remain as trainable tokens; resize the base to {rows[0]:,} tokens "
                "before peft loads the result, which `adapterctl merge` does by itself",
            )
    keys = [old for old, new in renaming.keys.items() if new in frozen]
    files = (renaming.source, *renaming.companions.values())
    size = sum(file.tensors[key].nbytes for file in files for key in keys if key in file.tensors)
    note(Code.FROZEN_DROPPED, f"--drop-frozen removes {counted(len(keys), 'tensor')} ({human_size(size)})")
    result = renaming.leave_out(dict.fromkeys(keys, "equal to the base's own"))
    return replace(result, dropped=[*renaming.dropped, *keys])


def _list_grown_tables(binding: Binding, lookup: Lookup) -> dict[str, int]:
    """The saved tables whose old rows are the base's, and whose new rows trainable tokens all replace."""
    grown = {}
    for name, saved in binding.saved.items():
        own, table = lookup.tensors.get(name), saved.tensor
        if saved.role != "base" or own is None or table.rows <= own.rows or not own.dtype.is_float:
            continue
        group = _list_tied(name, lookup)
        replaced = {i for n, p in binding.placements if n in group for i in p.update.token_indices or ()}
        if replaced.issuperset(range(own.rows, table.rows)) and has_same_bytes(
            views.take_rows(table, 0, own.rows), views.cast(own, table.dtype)
        ):
            grown[saved.source] = table.rows
    resized = [
        s for n, s in binding.saved.items() if n in lookup.tensors and s.tensor.rows != lookup.tensors[n].rows
    ]
    return grown if len(grown) == len(resized) else {}


def _keep_whole_groups(equal: set[str], binding: Binding, lookup: Lookup) -> set[str]:
    """Of the `equal` keys, those that a loader does not miss."""
    groups = _list_saved_modules(binding.adapter)
    needed = set()
    if binding.adapter.config.get("task_type") in HEAD_TASKS:  # peft always loads these tasks' heads.
        needed |= {s.source for name, s in binding.adapter.saved.items() if name.partition(".")[0] in HEADS}
    updated = {name for name, _ in binding.placements}
    for name, saved in binding.saved.items():
        tied = _list_tied(name, lookup)
        groups.append({binding.saved[member].source for member in tied if member in binding.saved})
        if saved.role == "module" and len(tied) > 1 and not updated.isdisjoint(tied):
            needed.add(saved.source)  # The copy is what keeps its twin's update away from it.
    dropped = equal - needed
    while partial := [group for group in groups if group & dropped and not group <= dropped]:
        dropped = dropped.difference(*partial)
    return dropped


def _list_saved_modules(adapter: Adapter) -> list[set[str]]:
    """peft loads all tensors of an entry of `modules_to_save`, or fails."""
    config, modules = PeftConfig(adapter.config, adapter.label), dict[object, set[str]]()
    for name, saved in adapter.saved.items():
        if saved.role == "module" and not saved.companion:
            modules.setdefault(config.saved_module(name), set()).add(saved.source)
    return list(modules.values())


def _list_tied(name: str, lookup: Lookup) -> set[str]:
    return {name}.union(*(tie.members for tie in lookup.ties if name in tie.members))
