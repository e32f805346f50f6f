"""The receipt and the model card that a merge leaves in its output."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import adapterctl
from adapterctl.adapters.adapter import Adapter
from adapterctl.commands.inputs import make_selection
from adapterctl.commands.merge.options import MergeOptions
from adapterctl.commands.options import Option, list_names
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import STEP_NAME
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note, warn
from adapterctl.models.model import Model
from adapterctl.plan.model_card import (
    HUB_ID,
    MODEL_CARD,
    find_licences,
    join_licences,
    list_texts,
    name_for_hub,
    read_card_fields,
    state_licences,
    write_card,
)
from adapterctl.plan.plan import Plan
from adapterctl.plan.receipt import ReceiptAdapter, ReceiptMerge, add_receipt
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import HUB_SNAPSHOT, MODEL_CONFIG
from adapterctl.storage.text import parse_json
from adapterctl.surgery.merge.history import doubt_missing_stages, refuse_doubled_stages
from adapterctl.surgery.merge.settings import MergeSettings
from adapterctl.surgery.receipts import NO_HASH, find_held_weight, hash_adapter, read_history

# These say where the inputs are or how the work is done, and leave no trace in the output's values.
_NOT_RECORDED = (
    *("adapters", "base", "revision", "checkpoint", "output", "force", "dry_run", "again"),
    *("jobs", "distributed", "no_cache", "trust_remote_code", "modelfile"),
)


def record_merge(
    adapters: Sequence[Adapter],
    weights: Sequence[float],
    base: Model,
    options: MergeOptions,
    settings: MergeSettings,
) -> list[ReceiptMerge]:
    """The receipt's entries, ending with this merge's. Refuses an adapter that the base holds already."""
    history = []
    try:
        history = read_history(base)
    except InputError as error:
        if not options.again:
            error.hint = f"{error.hint} Or pass --again, to merge without knowing what the base holds."
            raise
        warn(Code.BAD_RECEIPT, f"{error.message}, so the output's receipt lists this merge alone")
    needs_hashes = history or len(adapters) > 1 or not settings.destination.dry_run
    entries = []
    for adapter, weight in zip(adapters, weights, strict=True):
        name, commit = _name_input(adapter.checkpoint)
        content_hash = hash_adapter(adapter, options.jobs) if needs_hashes else NO_HASH
        scale = max((update.scale or 0.0 for update in adapter.updates.values()), key=abs, default=0.0)
        entry = ReceiptAdapter(name, weight, content_hash, commit, scale or None, adapter.scales)
        if adapter.part_of:
            entry.part_of = hash_adapter(adapter.part_of, options.jobs) if needs_hashes else NO_HASH
            entry.scales = adapter.scales or dict.fromkeys(adapter.updates, 1.0)
        entries.append(entry)
    this = ReceiptMerge(adapterctl.__version__, *_name_base(base), entries, _list_options(options, settings))
    if not options.again:
        _refuse_repeats(adapters, base, history, this)
    for adapter, weight in zip(adapters, weights, strict=True):
        doubt_missing_stages(adapter, base.label, [*history, this])
        if not options.again:
            refuse_doubled_stages(adapter, weight, [*history, this])
    return [*history, this]


def add_provenance(plan: Plan, adapters: Sequence[Adapter], base: Model, merges: list[ReceiptMerge]) -> None:
    add_receipt(plan, merges)
    stored, trained = base.parts[0].checkpoint, [adapter.checkpoint for adapter in adapters]
    further = [name for adapter in trained for name in find_licences(adapter, [stored])]
    card = plan.files.get(MODEL_CARD)
    plan.leave_out(MODEL_CARD, "describes the base; the output has its own model card")
    state_licences(plan, [stored, *trained])
    if plan.single_file:
        return
    inherited = {}
    if isinstance(card, InputFile):
        try:
            inherited = read_card_fields(card)
        except InputError as error:
            warn(Code.BAD_INPUT, f"{error.message}, so the output's model card lacks the licence and tags")
    if _changes_class(plan, base):
        inherited.pop("pipeline_tag", None)
    base_id = (
        inherited.get("base_model") if len(merges) > 1 else _find_base_id(adapters, base, merges[0].base)
    )
    base_id = base_id if isinstance(base_id, str) and HUB_ID.fullmatch(base_id) else None
    licences = join_licences(list_texts(inherited.get("license")), name_for_hub(further))
    if len(licences) > 1:
        note(
            Code.LICENCES_DIFFER,
            f"the inputs have different licences, and the card lists all: {', '.join(licences)}",
        )
    plan.files[MODEL_CARD] = write_card(merges, base_id, inherited, licences)


def _refuse_repeats(
    adapters: Sequence[Adapter], base: Model, history: list[ReceiptMerge], this: ReceiptMerge
) -> None:
    repeats = []
    for adapter, entry in zip(adapters, this.adapters, strict=True):
        for module in adapter.updates or [""]:
            held, after = (
                find_held_weight(merges, entry.part_of or entry.hash, module)
                for merges in (history, [*history, this])
            )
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


def _name_base(base: Model) -> tuple[str, str | None]:
    name, commit = _name_input(base.parts[0].checkpoint)
    if not base.is_pipeline:
        return name, commit
    return (name.rpartition("/")[0] if commit else _name_path(base.label)), commit


def _name_input(checkpoint: Checkpoint) -> tuple[str, str | None]:
    """A name that shows nothing of this machine, and the commit on the Hub."""
    if checkpoint.folder and checkpoint.folder.commit:
        return checkpoint.label, checkpoint.folder.commit
    path = PurePath(os.path.abspath(checkpoint.label))
    if cached := HUB_SNAPSHOT.search(path.as_posix()):
        return "/".join(filter(None, cached.group(1, 2, 4))), cached[3]
    name = _name_path(path)
    return f"{_name_path(path.parent)}/{name}" if STEP_NAME.fullmatch(name) else name, None


def _name_path(path: str | PurePath) -> str:
    """The last part of a path. That of the home folder is the user's name, so it is not given."""
    path = os.path.abspath(path)
    return "home" if path == os.path.expanduser("~") else PurePath(path).name


def _find_base_id(adapters: Sequence[Adapter], base: Model, name: str) -> str | None:
    """A local base counts as the Hub's model that an adapter names, if its folder has that model's name."""
    if _name_base(base)[1]:
        return (base.folder and base.folder.repository) or "/".join(name.split("/")[:2])
    pattern = rf"\w[\w.-]*/{re.escape(name)}"
    stated = (adapter.base_model or "" for adapter in adapters)
    return next((one for one in stated if re.fullmatch(pattern, one, re.I) and not os.path.exists(one)), None)


def _changes_class(plan: Plan, base: Model) -> bool:
    written = plan.files.get(MODEL_CONFIG)
    stored = base.parts[0].config
    return isinstance(written, bytes) and (
        parse_json(written, MODEL_CONFIG).get("architectures") != stored.get("architectures")
    )


def _list_options(options: MergeOptions, settings: MergeSettings) -> dict[str, Any]:
    """Spelled alike whether they came from the command line or from Python."""
    parsed = {
        "dtype": settings.dtype.name if settings.dtype else None,
        "max_shard_size": settings.max_shard_size,
        "engine": "model" if settings.engine == "model" else None,
        "labels": list(settings.labels) or None,
        "layers": ",".join(make_selection(options).layers) or None,
    }
    values = {
        option.name: _spell_value(option, getattr(options, option.name))
        for option in options.describe()
        if option.name not in (*_NOT_RECORDED, *parsed)
    }
    return {name: value for name, value in sorted((values | parsed).items()) if value is not None}


def _spell_value(option: Option, value: Any) -> Any:
    if value is None or value == option.default or option.flag is None:
        return None
    if option.flag.metavar in ("PATH", "FILE", "DIR"):
        return _name_path(value)
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()] or None
    return (list(map(str, list_names(value))) or None) if option.flag.repeats else value
