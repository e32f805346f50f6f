"""What a merge records in its receipt and its card, and what receipts show of earlier merges."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import PurePath

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import pattern_of
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, hash_table
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import STEP_NAME, list_homes, list_steps, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.errors.findings import Finding, doubt, keep_log, log, warn
from adapterctl.execution.destination import Destination
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model, find_own_base
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.provenance import (
    ReceiptAdapter,
    ReceiptMerge,
    read_folder_receipt,
    read_history,
    read_receipt,
)
from adapterctl.storage.names import HUB_SNAPSHOT
from adapterctl.tensors import TensorRef, split_rows
from adapterctl.text import counted

_NO_HASH = "sha256:" + "0" * 64
"""As long as a real one, for a dry run that needs only the receipt's size."""


def hash_adapter(adapter: Adapter, jobs: int | None = None) -> str:
    """Hash the trained tensors that take effect, without their names, so that a repaired copy is the same.

    Tensors of the base that were saved along stay out: they would cost a second pass over it.
    """
    others = {one.source for one in adapter.saved.values()}.union(adapter.skipped)
    originals, held = set(map(id, adapter.originals.values())), adapter.checkpoint.tensors
    tensors = [one.tensor for one in adapter.saved.values() if one.role == "module"]
    tensors += [tensor for key, tensor in held.items() if key not in others and id(tensor) not in originals]
    if not adapter.holds_base:
        for file in {file for tensor in tensors for file in tensor.files()}:
            file.prefetch()
    return "sha256:" + hashlib.sha256(b"".join(sorted(parallel_map(hash_tensor, tensors, jobs)))).hexdigest()


def hash_tensor(tensor: TensorRef) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype.name} {list(tensor.shape)}".encode())
    for start, stop in split_rows(tensor.nbytes, 1, 1 << 20):
        digest.update(tensor.read(start, stop - start))
    return digest.digest()


def review_receipt(model: Checkpoint) -> list[ReceiptMerge]:
    """Read a receipt for a command that only looks, to which a damaged one is one more finding."""
    try:
        return read_receipt(model)
    except InputError as error:
        log([Finding(error.code, model.label, error.message, hint=error.hint)])
        return []


def find_held_weight(history: Sequence[ReceiptMerge], content_hash: str, module: str | None = None) -> float:
    """How many times the model holds that adapter's update of `module`, or the one that it holds most."""
    entries = [one for merge in history for one in merge.adapters if content_hash in (one.hash, one.part_of)]
    modules = [module] if module else [name for one in entries for name in one.scales] or [""]
    # The hash ignores the alpha, so the first merge's is the measure.
    unit = next((one.scale for one in entries if one.scale), 1.0)
    held = dict.fromkeys(modules, 0.0)
    for name, one in itertools.product(held, entries):
        held[name] += one.weight * one.scales.get(name, not one.part_of) * (one.scale or unit) / unit
    most = max(held.values(), key=abs)
    return round(most, 9)


def record_merge(
    adapters: Sequence[Adapter], base: Model, this: ReceiptMerge, again: bool, destination: Destination
) -> list[ReceiptMerge]:
    """List the adapters in `this`, and give it after the base's merges. Refuse what those hold already."""
    history = []
    try:
        history = read_history(base)
    except InputError as error:
        if not again:
            error.hint = f"{error.hint} Or pass --again, to merge without knowing what the base holds."
            raise
        warn(Code.BAD_RECEIPT, f"{error.message}, so the output's receipt lists this merge alone")
    needs_hashes = history or len(adapters) > 1 or not destination.dry_run
    for adapter in adapters:
        name, commit = _name_input(adapter.checkpoint)
        content_hash = hash_adapter(adapter, destination.jobs) if needs_hashes else _NO_HASH
        scale = max((update.scale or 0.0 for update in adapter.updates.values()), key=abs, default=0.0)
        entry = ReceiptAdapter(name, adapter.weight, content_hash, commit, scale or None, adapter.scales)
        if adapter.part_of:
            entry.part_of = hash_adapter(adapter.part_of, destination.jobs) if needs_hashes else _NO_HASH
            entry.scales = adapter.scales or dict.fromkeys(adapter.updates, 1.0)
        this.adapters.append(entry)
    merges = [*history, this]
    if not again:
        _refuse_repeats(adapters, base, merges)
    for adapter in adapters:
        _doubt_missing_stages(adapter, base.label, merges)
        if not again:
            _refuse_doubled_stages(adapter, merges)
    return merges


def _refuse_repeats(adapters: Sequence[Adapter], base: Model, merges: list[ReceiptMerge]) -> None:
    repeats = []
    for adapter, entry in zip(adapters, merges[-1].adapters, strict=True):
        for module in adapter.updates or [""]:
            held, after = (find_held_weight(own, entry.whole_hash, module) for own in (merges[:-1], merges))
            if held and not 0 <= after / held <= 1:
                repeats.append(f"{adapter.label} is in it at weight {held:g}, which would become {after:g}")
                break
    if repeats:
        raise InputError(
            f"{base.label} already holds what is to be merged into it, as its receipt shows",
            code=Code.ALREADY_MERGED,
            details=repeats,
            hint="Merge into the original base, or pass --again if you mean it. "
            "The opposite weight, as in ADAPTER:-1, takes an adapter out.",
        )


def name_base(base: Model) -> tuple[str, str | None]:
    name, commit = _name_input(base.parts[0].checkpoint)
    if not base.is_pipeline:
        return name, commit
    return (name.rpartition("/")[0] if commit else name_path(base.label)), commit


def _name_input(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """Give a name that shows nothing of this machine, and the commit on the Hub."""
    if checkpoint.folder and checkpoint.folder.commit:
        return checkpoint.label, checkpoint.folder.commit
    path = PurePath(os.path.abspath(checkpoint.label))
    if cached := HUB_SNAPSHOT.search(path.as_posix()):
        return "/".join(filter(None, cached.group(1, 2, 4))), cached[3]
    name = name_path(path)
    return f"{name_path(path.parent)}/{name}" if STEP_NAME.fullmatch(name) else name, None


def name_path(path: str | PurePath) -> str:
    """Give the last part of a path. That of the home folder is the user's name, so it is not given."""
    path = os.path.abspath(path)
    return "home" if path == os.path.expanduser("~") else PurePath(path).name


def list_old_tables(base: Model) -> dict[str, int]:
    with contextlib.suppress(InputError):  # `merge` and `check` report a damaged receipt themselves.
        return {digest: rows for merge in read_history(base) for digest, rows in merge.tables.items()}
    return {}


def record_changes(merges: Sequence[ReceiptMerge], parts: Sequence[MergedPart], dry_run: bool) -> None:
    """Complete the last of `merges`, and doubt it where merging in turn differs from merging at once."""
    *history, this = merges
    tables = set()
    for binding, entry in (pair for part in parts for pair in zip(part.bindings, this.adapters, strict=True)):
        base = binding.base
        saved = {name for name, one in binding.saved.items() if not base.holds(name, one.tensor)}
        changed = saved.union(name for name, _ in binding.placements)
        rescaled = (name for name, placement in binding.placements if not placement.update.is_additive)
        entry.changed = sorted(_list_patterns(changed, base).union(entry.changed))
        entry.replaced = sorted(_list_patterns(saved.union(rescaled), base).union(entry.replaced))
        tables |= {base.all_tensors[name] for name in changed if base.is_table(name)}
        _doubt_overwriting(binding, saved, history)
    earlier = [entry for merge in history for entry in merge.adapters]
    for adapter, entry in zip(parts[0].adapters, this.adapters, strict=True):
        _doubt_taking_out(adapter, entry, earlier)
        earlier.append(entry)
    hashed = parallel_map(lambda t: (_NO_HASH if dry_run else hash_table(t, t.rows), t.rows), list(tables))
    this.tables = dict(sorted(hashed))


def _list_patterns(names: set[str], base: Part) -> set[str]:
    """List the patterns of `names` and of their ties, which a change either reaches or parts from them."""
    tied = (name for tie in base.ties if not names.isdisjoint(tie.members) for name in tie.members)
    return {base.folder + pattern_of(name) for name in names.union(tied)}


def _doubt_overwriting(binding: Binding, saved: set[str], history: Sequence[ReceiptMerge]) -> None:
    """Doubt the values that an adapter sets, where a merge that its training did not see has changed them."""
    base, trained_on = binding.base, PurePath(binding.adapter.base_model or "").name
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
    opposite = [one.whole_hash == entry.whole_hash and one.weight * entry.weight < 0 for one in earlier]
    if not any(opposite):
        return
    start = opposite.index(True)
    since = {name for one in earlier[start:] for name in one.replaced}
    if stuck := {*earlier[start].replaced, *entry.replaced, *since.intersection(entry.changed)}:
        doubt(
            Code.NOT_REVERSIBLE,
            f"{adapter.label} cannot be taken out, because a merge replaced or rescaled some of its weights",
            "Start again from the original base.",
            sorted(stuck),
        )


def _read_stages(adapter: Adapter) -> list[ReceiptMerge]:
    """The merges that made the model which `adapter` was trained on, if that is at hand."""
    with contextlib.suppress(InputError):
        return read_folder_receipt(find_own_base(adapter.checkpoint))
    return []


def _doubt_missing_stages(adapter: Adapter, base: str, merges: Sequence[ReceiptMerge]) -> None:
    """Doubt an output, made by `merges`, that lacks an adapter which the base of training held."""
    stages = _read_stages(adapter)
    held = {one.hash: one.name for m in stages for one in m.adapters if find_held_weight(stages, one.hash)}
    if missing := [name for content_hash, name in held.items() if not find_held_weight(merges, content_hash)]:
        doubt(
            Code.MISSING_STAGE,
            f"{adapter.label} was trained on {adapter.base_model}, which holds {', '.join(missing)}, and no "
            f"receipt shows that {base} does",
            "Leave out --base, or merge the earlier adapters along with this one.",
        )


def _refuse_doubled_stages(adapter: Adapter, merges: Sequence[ReceiptMerge]) -> None:
    """An adapter that was trained further takes the place of its earlier state, and does not add to it."""
    others = [one.name for merge in merges for one in merge.adapters]
    for earlier in _open_earlier_states(adapter, others) if adapter.weight > 0 and len(others) > 1 else ():
        content_hash = hash_adapter(earlier)
        held = find_held_weight(merges, content_hash) - find_held_weight(_read_stages(adapter), content_hash)
        if held > 0 and round(held + adapter.weight, 9) > 1 and content_hash != hash_adapter(adapter):
            raise InputError(
                f"{adapter.label} is {earlier.label} trained further, and the output would hold both",
                code=Code.ALREADY_MERGED,
                hint="Merge the later one alone into the original base, or pass --again if you mean it.",
            )


def _open_earlier_states(adapter: Adapter, merged: Sequence[str]) -> list[Adapter]:
    """TRL's copy of the adapter that a run started from, and the run's steps that are among the `merged`."""
    homes, states = list_homes(adapter.checkpoint), []
    folders = [home.sub("ref") for home in homes[:1] if "ref" in home.folders()]
    for run in homes[-1:]:
        folders += [s.folder for s in list_steps(run) if f"{run.name}/{s.folder.name}" in merged]
    for folder in folders:
        with contextlib.suppress(AdapterctlError), keep_log():
            states.append(read_adapter(open_in(folder), ReadOptions(None)))
    return states
