"""The receipt of a merged model: a stored, versioned record of every merge that went into it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import Code, InputError
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import RECEIPT
from adapterctl.storage.text import as_number, encode_json, parse_json, read_bytes

VERSION = 1
"""Fields may be added within a version. It rises only if an older reader would misread the rest."""
HEADER_RECEIPT = "adapterctl_receipt"
_LIST_OPTIONS = {"scale", "include", "exclude", "ignore_field", "labels"}
_NUMBER_OPTIONS = {"alpha", "seed", "max_shard_size"}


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
        return read_receipt_file(model.folder.file(RECEIPT))
    if HEADER_RECEIPT in model.metadata:
        return _parse_receipt(model.metadata[HEADER_RECEIPT], f"the receipt in the header of {model.label}")
    return []


def read_receipt_file(file: InputFile) -> list[ReceiptMerge]:
    try:
        text = read_bytes(file)
    except InputError as error:
        raise _explain_damage(error.message) from None
    return _parse_receipt(text, file.label)


def add_receipt(plan: Plan, merges: list[ReceiptMerge]) -> None:
    """Call once the base's files and header have been carried, because it replaces their receipt."""
    drop_receipt(plan, "the output has its own receipt")
    values = {"receipt_version": VERSION, "merges": [dataclasses.asdict(merge) for merge in merges]}
    if not plan.single_file:
        plan.files[RECEIPT] = encode_json(values)
        return
    for file in plan.files.values():
        if isinstance(file, TensorFile):
            file.metadata = {**file.metadata, HEADER_RECEIPT: json.dumps(values)}


def record_files(plan: Plan) -> None:
    """Have the output's own receipt list its files, which are then all that `--force` may delete."""
    if isinstance(receipt := plan.files.get(RECEIPT), bytes):
        plan.files[RECEIPT] = encode_json(json.loads(receipt) | {"files": sorted(plan.files)})


def drop_receipt(plan: Plan, reason: str) -> None:
    plan.leave_out(RECEIPT, reason)
    for file in plan.files.values():
        if isinstance(file, TensorFile) and HEADER_RECEIPT in file.metadata:
            file.metadata = {key: text for key, text in file.metadata.items() if key != HEADER_RECEIPT}
            plan.left_out_header[HEADER_RECEIPT] = reason


def _parse_receipt(text: str | bytes, label: str) -> list[ReceiptMerge]:
    try:
        values = parse_json(text, label)
        version = _take_number(values, "receipt_version")
        if version == VERSION:
            return [_parse_merge(entry) for entry in _take(values, "merges", list)]
    except InputError as error:
        raise _explain_damage(error.message) from None
    except ValueError as error:
        raise _explain_damage(f"{label} is damaged: {error}") from None
    raise InputError(
        f"{label} is of version {version}, and this release reads receipts of version {VERSION}",
        code=Code.BAD_RECEIPT,
        hint="Upgrade adapterctl.",
    )


def _parse_merge(entry: Any) -> ReceiptMerge:
    adapters = [
        ReceiptAdapter(
            _take(one, "name", str),
            float(_take_number(one, "weight")),
            _take(one, "hash", str),
            _take(one, "commit", str | None),
            _take(one, "scale", int | float | None),
            _take_all(one, "scales", dict, int | float),
            _take(one, "part_of", str | None),
            _take_all(one, "changed", list, str),
            _take_all(one, "replaced", list, str),
        )
        for one in _take(entry, "adapters", list)
    ]
    options = _take(entry, "options", dict)
    for key in options.keys() & _NUMBER_OPTIONS:
        _take(options, key, int | float)
    for key in options.keys() & _LIST_OPTIONS:
        options[key] = list(map(str, _take(options, key, list)))
    return ReceiptMerge(
        _take(entry, "adapterctl", str),
        _take(entry, "base", str),
        _take(entry, "base_commit", str | None),
        adapters,
        options,
        _take_all(entry, "tables", dict, int),
    )


def _take(values: Any, key: str, kind: Any) -> Any:
    if not isinstance(values, dict) or not isinstance(values.get(key), kind):
        raise ValueError(f"its field {key} is missing or of the wrong type")
    return values.get(key)


def _take_all(values: Any, key: str, container: type, kind: Any) -> Any:
    """Take a list or a dict, which older receipts lack."""
    found = _take(values, key, container | None) or container()
    if not all(isinstance(item, kind) for item in (found.values() if container is dict else found)):
        raise ValueError(f"its field {key} holds a value of the wrong type")
    return found


def _take_number(values: Any, key: str) -> float:
    if (number := as_number(_take(values, key, int | float | str))) is None:
        raise ValueError(f"its field {key} is not a number")
    return number


def _explain_damage(message: str) -> InputError:
    return InputError(message, code=Code.BAD_RECEIPT, hint="Get the receipt again from where the model came.")
