"""The stages of training that an adapter builds on, which its merge must hold exactly once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from adapterctl.adapters.adapter import Adapter
from adapterctl.containers.sources import list_homes, list_steps, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.errors.findings import doubt, keep_log
from adapterctl.models.model import find_own_base
from adapterctl.plan.receipt import ReceiptMerge, read_receipt_file
from adapterctl.storage.names import RECEIPT
from adapterctl.surgery.receipts import find_held_weight, hash_adapter

_REFERENCE = "ref"


def read_stages(adapter: Adapter) -> list[ReceiptMerge]:
    """The merges that made the model which `adapter` was trained on, if that is at hand."""
    home = find_own_base(adapter.checkpoint)
    with contextlib.suppress(InputError):
        return read_receipt_file(home.file(RECEIPT)) if home and home.has(RECEIPT) else []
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
