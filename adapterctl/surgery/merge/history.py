"""What a merge changes, as its receipt records it, and whether that would undo or garble earlier merges."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import pattern_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, hash_table
from adapterctl.containers.sources import list_homes, list_steps, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.errors.findings import doubt, keep_log
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model, find_own_base
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.receipt import ReceiptAdapter, ReceiptMerge, read_folder_receipt
from adapterctl.surgery.receipts import NO_HASH, find_held_weight, hash_adapter, read_history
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
        base = part.base
        for binding, entry in zip(part.bindings, this.adapters, strict=True):
            saved = {name for name, one in binding.saved.items() if not base.holds(name, one.tensor)}
            changed = saved.union(name for name, _ in binding.placements)
            rescaled = (name for name, placement in binding.placements if not placement.update.is_additive)
            entry.changed = sorted(_list_patterns(changed, base).union(entry.changed))
            entry.replaced = sorted(_list_patterns(saved.union(rescaled), base).union(entry.replaced))
            tables |= {base.all_tensors[name] for name in changed if base.is_table(name)}
            _doubt_overwriting(binding, saved, base, history)
    earlier = [entry for merge in history for entry in merge.adapters]
    for binding, entry in zip(parts[0].bindings, this.adapters, strict=True):
        _doubt_taking_out(binding.adapter, entry, earlier)
        earlier.append(entry)
    hashed = parallel_map(
        lambda t: (NO_HASH if dry_run else hash_table(t, t.rows), t.rows), list(tables), None
    )
    this.tables = dict(sorted(hashed))


def _list_patterns(names: set[str], base: Part) -> set[str]:
    """With the weights that are tied to them, which a change either reaches or parts from them."""
    tied = (name for tie in base.ties if not names.isdisjoint(tie.members) for name in tie.members)
    return {base.folder + pattern_of(name) for name in names.union(tied)}


def _doubt_overwriting(
    binding: Binding, saved: set[str], base: Part, history: Sequence[ReceiptMerge]
) -> None:
    """Doubt the values that an adapter sets, where a merge that its training did not see has changed them."""
    trained_on = PurePath(binding.adapter.base_model or "").name
    if not history or (trained_on and trained_on == PurePath(base.label).name):
        return
    bases = [PurePath(merge.base).name for merge in history]
    unseen = history[bases.index(trained_on) :] if trained_on in bases else [] if trained_on else history
    names = saved.union(name for name, placement in binding.placements if placement.update.token_indices)
    changed = {name for merge in unseen for entry in merge.adapters for name in entry.changed}
    if lost := sorted(name for name in names if base.folder + pattern_of(name) in changed):
        doubt(
            Code.MERGE_UNDONE,
            f"{binding.adapter.label} would overwrite what an earlier merge did to "
            f"{counted(len(lost), 'tensor')} of {base.label}",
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


_REFERENCE = "ref"


def read_stages(adapter: Adapter) -> list[ReceiptMerge]:
    """The merges that made the model which `adapter` was trained on, if that is at hand."""
    with contextlib.suppress(InputError):
        return read_folder_receipt(find_own_base(adapter.checkpoint))
    return []


def doubt_missing_stages(adapter: Adapter, base: str, merges: Sequence[ReceiptMerge]) -> None:
    """`merges` are those of the output."""
    stages = read_stages(adapter)
    earlier = {one.hash: one.name for merge in stages for one in merge.adapters}
    if missing := [
        name
        for content_hash, name in earlier.items()
        if find_held_weight(stages, content_hash) and not find_held_weight(merges, content_hash)
    ]:
        doubt(
            Code.MISSING_STAGE,
            f"{adapter.label} was trained on {adapter.base_model}, which holds {', '.join(missing)}, and no "
            f"receipt shows that {base} does",
            "Leave out --base, or merge the earlier adapters along with this one.",
        )


def refuse_doubled_stages(adapter: Adapter, weight: float, merges: Sequence[ReceiptMerge]) -> None:
    """An adapter that was trained further takes the place of its earlier state, and does not add to it."""
    others = [one.name for merge in merges for one in merge.adapters]
    for earlier in _open_earlier_states(adapter, others) if weight > 0 and len(others) > 1 else ():
        content_hash = hash_adapter(earlier)
        held = find_held_weight(merges, content_hash) - find_held_weight(read_stages(adapter), content_hash)
        if held > 0 and round(held + weight, 9) > 1 and content_hash != hash_adapter(adapter):
            raise InputError(
                f"{adapter.label} is {earlier.label} trained further, and the output would hold both",
                code=Code.ALREADY_MERGED,
                hint="Merge the later one alone into the original base, or pass --again if you mean it.",
            )


def _open_earlier_states(adapter: Adapter, merged: Sequence[str]) -> Iterator[Adapter]:
    """TRL's copy of the adapter that a run started from, and the run's steps that are among the `merged`."""
    homes = list_homes(adapter.checkpoint)
    folders = [home.sub(_REFERENCE) for home in homes[:1] if _REFERENCE in home.folders()]
    for run in homes[-1:]:
        folders += [s.folder for s in list_steps(run) if f"{run.name}/{s.folder.name}" in merged]
    for folder in folders:
        try:
            with keep_log():
                earlier = read_adapter(open_in(folder), ReadOptions(None))
        except AdapterctlError:
            continue
        yield earlier
