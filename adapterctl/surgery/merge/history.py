"""What a merge changes, as its receipt records it, and whether that would undo or garble earlier merges."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import PurePath

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import pattern_of
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup, hash_table
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import doubt
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.receipt import ReceiptAdapter, ReceiptMerge
from adapterctl.surgery.receipts import NO_HASH, read_history
from adapterctl.text import counted


def list_earlier_tables(base: Model) -> dict[str, int]:
    with contextlib.suppress(InputError):  # `merge` and `check` report a damaged receipt themselves.
        return {digest: rows for merge in read_history(base) for digest, rows in merge.tables.items()}
    return {}


def record_changes(merges: Sequence[ReceiptMerge], parts: Sequence[MergedPart], dry_run: bool) -> None:
    """Complete the last of `merges`, and doubt it where merging in turn differs from merging at once."""
    *history, this = merges
    tables = set()
    for part in parts:
        lookup = part.lookup
        for binding, entry in zip(part.bindings, this.adapters, strict=True):
            saved = {name for name, one in binding.saved.items() if not lookup.holds(name, one.tensor)}
            changed = saved.union(name for name, _ in binding.placements)
            rescaled = (name for name, placement in binding.placements if not placement.update.is_additive)
            entry.changed = sorted(_list_patterns(changed, lookup).union(entry.changed))
            entry.replaced = sorted(_list_patterns(saved.union(rescaled), lookup).union(entry.replaced))
            tables |= {lookup.tensors[name] for name in changed if lookup.is_table(name)}
            _doubt_overwriting(binding, saved, lookup, history)
    earlier = [entry for merge in history for entry in merge.adapters]
    for binding, entry in zip(parts[0].bindings, this.adapters, strict=True):
        _doubt_taking_out(binding.adapter, entry, earlier)
        earlier.append(entry)
    hashed = parallel_map(
        lambda t: (NO_HASH if dry_run else hash_table(t, t.rows), t.rows), list(tables), None
    )
    this.tables = dict(sorted(hashed))


def _list_patterns(names: set[str], lookup: Lookup) -> set[str]:
    """With the weights that are tied to them, which a change either reaches or parts from them."""
    tied = (name for tie in lookup.ties if not names.isdisjoint(tie.members) for name in tie.members)
    return {lookup.base.folder + pattern_of(name) for name in names.union(tied)}


def _doubt_overwriting(
    binding: Binding, saved: set[str], lookup: Lookup, history: Sequence[ReceiptMerge]
) -> None:
    """Doubt the values that an adapter sets, where a merge that its training did not see has changed them."""
    trained_on = PurePath(binding.adapter.base_model or "").name
    if not history or (trained_on and trained_on == PurePath(lookup.base.label).name):
        return
    bases = [PurePath(merge.base).name for merge in history]
    unseen = history[bases.index(trained_on) :] if trained_on in bases else [] if trained_on else history
    names = saved.union(name for name, placement in binding.placements if placement.update.token_indices)
    changed = {name for merge in unseen for entry in merge.adapters for name in entry.changed}
    if lost := sorted(name for name in names if lookup.base.folder + pattern_of(name) in changed):
        doubt(
            Code.MERGE_UNDONE,
            f"{binding.adapter.label} would overwrite what an earlier merge did to "
            f"{counted(len(lost), 'tensor')} of {lookup.base.label}",
            "Merge all the adapters into the original base in one command, or keep the base's tensors with "
            "--exclude.",
            lost,
        )


def _doubt_taking_out(adapter: Adapter, entry: ReceiptAdapter, earlier: Sequence[ReceiptAdapter]) -> None:
    starts = (
        n
        for n, one in enumerate(earlier)
        if (one.part_of or one.hash) == (entry.part_of or entry.hash) and one.weight * entry.weight < 0
    )
    if (start := next(starts, None)) is None:
        return
    since = {name for one in earlier[start:] for name in one.replaced}
    if stuck := {*earlier[start].replaced, *entry.replaced, *since.intersection(entry.changed)}:
        doubt(
            Code.NOT_REVERSIBLE,
            f"{adapter.label} cannot be taken out, because a merge replaced or rescaled some of its weights",
            "Start again from the original base.",
            sorted(stuck),
        )
