"""The receipt of a merged model: a stored, versioned record of every merge that went into it."""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code, InputError
from adapterctl.plan.plan import Plan
from adapterctl.storage.files import Folder
from adapterctl.storage.names import RECEIPT
from adapterctl.storage.text import as_number, encode_json, parse_json, read_json_object

VERSION = 1
"""Fields may be added within a version. It rises only if an older reader would misread the rest."""
HEADER_RECEIPT = "adapterctl_receipt"

_OPTION_TYPES = {
    **dict.fromkeys(("scale", "include", "exclude", "ignore_field", "labels"), list[Any]),
    **dict.fromkeys(("alpha", "seed", "max_shard_size"), float),
}


@dataclass
class ReceiptAdapter:
    name: str
    """The adapter's Hub id, or the name of its folder or file."""
    weight: float
    """The factor that its update was multiplied by."""
    hash: str
    """A hash of the trained tensors that were merged, whatever their names and their file format."""
    commit: str | None = None
    """The commit that was read, if the adapter is on the Hub."""
    scale: float | None = None
    """The largest scale that its updates were read at, which follows from their alpha and rank."""
    scales: dict[str, float] = field(default_factory=dict)
    """The factor of each module, if `--scale` matched any or a selection left some out."""
    part_of: str | None = None
    """The hash of the whole adapter, if a selection left out some of it."""
    changed: list[str] = field(default_factory=list)
    """The tensors that it changed, with each layer number as `*`."""
    replaced: list[str] = field(default_factory=list)
    """Those of them whose earlier values no opposite weight brings back."""

    @property
    def whole_hash(self) -> str:
        return self.part_of or self.hash


@dataclass
class ReceiptMerge:
    adapterctl: str
    """The release of adapterctl that merged."""
    base: str
    """The base's Hub id, or the name of its folder or file."""
    base_commit: str | None
    """The commit that was read, if the base is on the Hub."""
    adapters: list[ReceiptAdapter]
    """The adapters, in the order in which they were applied."""
    options: dict[str, Any]
    """The options that shaped the output, as far as they differ from their defaults."""
    tables: dict[str, int] = field(default_factory=dict)
    """A hash of each token table that it changed, as that was before, with the number of rows."""


def read_receipt(model: Checkpoint) -> list[ReceiptMerge]:
    """The merges, oldest first. Empty for a model that has no receipt."""
    if model.folder and model.owns_folder and model.folder.has(RECEIPT):
        return read_folder_receipt(model.folder)
    text, label = model.metadata.get(HEADER_RECEIPT), f"the receipt in the header of {model.label}"
    return [] if text is None else _parse_receipt(lambda: parse_json(text, label), label)


def read_folder_receipt(folder: Folder | None) -> list[ReceiptMerge]:
    file = folder.file(RECEIPT) if folder and folder.has(RECEIPT) else None
    return _parse_receipt(lambda: read_json_object(file), file.label) if file else []


def add_receipt(plan: Plan, merges: list[ReceiptMerge]) -> None:
    """Call once the base's files and header have been carried, because it replaces their receipt."""
    drop_receipt(plan, "the output has its own receipt")
    values = {"receipt_version": VERSION, "merges": [dataclasses.asdict(merge) for merge in merges]}
    if not plan.single_file:
        plan.files[RECEIPT] = encode_json(values)
        return
    for file in plan.tensor_files.values():
        file.metadata = {**file.metadata, HEADER_RECEIPT: json.dumps(values)}


def record_files(plan: Plan) -> None:
    """Have the output's own receipt list its files, which are then all that `--force` may delete."""
    if isinstance(receipt := plan.files.get(RECEIPT), bytes):
        plan.files[RECEIPT] = encode_json(json.loads(receipt) | {"files": sorted(plan.files)})


def drop_receipt(plan: Plan, reason: str) -> None:
    plan.leave_out(RECEIPT, reason)
    if any(HEADER_RECEIPT in file.metadata for file in plan.tensor_files.values()):
        plan.leave_out_of_headers(HEADER_RECEIPT, reason)


def _parse_receipt(read: Callable[[], Any], label: str) -> list[ReceiptMerge]:
    try:
        values = _parse(dict[str, Any], read(), "receipt_version")
        if (version := _parse(float, values.get("receipt_version"), "receipt_version")) == VERSION:
            merges: list[ReceiptMerge] = _parse(list[ReceiptMerge], values.get("merges"), "merges")
            for options in (merge.options for merge in merges):
                for key in options.keys() & _OPTION_TYPES:
                    value = _parse(_OPTION_TYPES[key], options[key], key)
                    options[key] = list(map(str, value)) if isinstance(value, list) else value
            return merges
        message = f"{label} is of version {version}, and this release reads receipts of version {VERSION}"
        hint = "Upgrade adapterctl."
    except (InputError, ValueError) as error:
        message = error.message if isinstance(error, InputError) else f"{label} is damaged: {error}"
        hint = "Get the receipt again from where the model came."
    raise InputError(message, code=Code.BAD_RECEIPT, hint=hint)


def _parse(kind: Any, value: Any, name: str) -> Any:
    """Read the JSON of the field `name` as its type says. Older receipts lack the fields with defaults."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(inner[0], value, name)
    if origin is list and isinstance(value, list):
        return [_parse(inner[0], item, name) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(inner[1], item, name) for key, item in value.items()}
    if isinstance(value, dict) and kind in (ReceiptMerge, ReceiptAdapter):
        fields = (f for f in dataclasses.fields(kind) if f.default_factory is MISSING or value.get(f.name))
        hints = typing.get_type_hints(kind)
        return kind(**{f.name: _parse(hints[f.name], value.get(f.name), f.name) for f in fields})
    if kind is float and (number := as_number(value)) is not None:
        return value if isinstance(value, float) else number
    if kind is Any or type(value) is kind is not float:
        return value
    raise ValueError(f"its field {name} is missing or of the wrong type")
