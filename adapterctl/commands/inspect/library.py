"""`inspect FOLDER`: one row for each LoRA file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.registry import name_release
from adapterctl.commands.command import reading_files
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import Located, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.diffusion.names import list_families, names_a_denoiser, standardise_names
from adapterctl.dialects.registry import is_plain_model, read_adapter
from adapterctl.errors import AdapterctlError
from adapterctl.errors.codes import Code
from adapterctl.errors.findings import keep_log
from adapterctl.plan.training_header import list_trigger_words
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.surgery.receipts import hash_tensor

# One file's alphas say nothing of another's.
_IN_VALUES = (Code.NOT_FINITE, Code.ZERO_ALPHA)
_SETTINGS = ("lora_adapter_metadata", "adapter_config")
_READ_ENTRIES = ("modelspec.architecture", "ss_base_model_version", *_SETTINGS)


@dataclass
class LibraryRow:
    path: str
    """The file's path in the folder."""
    model: str | None = None
    """The model that it fits."""
    kind: str | None = None
    """The kind of its updates, or `model` if it is no adapter."""
    ranks: list[int] = field(default_factory=list)
    """The different ranks that its modules have."""
    size_bytes: int = 0
    """The size of its tensors."""
    trigger_words: list[str] = field(default_factory=list)
    """The words that its header gives for prompts."""
    faults: list[str] = field(default_factory=list)
    """The codes of the errors that its header shows. `check` explains them."""
    duplicates: list[str] = field(default_factory=list)
    """The other files that hold the same tensors and settings."""


def name_model(adapter: Adapter) -> str | None:
    """Name the released model that an adapter's names and shapes fit."""
    if not (adapter.dialect.for_diffusion or names_a_denoiser(adapter)):
        return adapter.base_model
    standard = adapter if adapter.families else standardise_names(adapter)
    shapes = {module: update.shape for module, update in standard.updates.items() if len(update.shape) > 1}
    names = {family.title: name_release(family, shapes) for family in list_families(standard)}
    return " or ".join([name for title, name in names.items() if name != title] or names) or None


def describe_library(members: Mapping[str, Located], reading: ReadOptions) -> list[LibraryRow]:
    """Most files of a library have the names and shapes of some other, so each such table is read once."""
    rows: dict[str, LibraryRow] = {}
    known: dict[Hashable, LibraryRow] = {}
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for path, member in members.items():
        try:
            with reading_files(), keep_log():
                checkpoint = open_in(member.folder, member.name)
                table = hash(
                    frozenset((name, t.dtype.code, t.shape) for name, t in checkpoint.tensors.items())
                )
                key = table, member.name is None and path, *map(checkpoint.metadata.get, _READ_ENTRIES)
                known[key] = known.get(key) or _describe_table(checkpoint, reading)
                rows[path] = replace(
                    known[key], path=path, trigger_words=list_trigger_words(checkpoint.metadata)
                )
                config = member.name is None and str(checkpoint.read_side_json(ADAPTER_CONFIG))
                settings = config, *map(checkpoint.metadata.get, _SETTINGS)
                alike[table, settings, _sample_values(checkpoint)].append(path)
        except AdapterctlError as error:
            rows[path] = LibraryRow(path, faults=[error.code])
    for paths in (paths for paths in alike.values() if len(paths) > 1):
        hashes = {path: _hash_values(members[path]) for path in paths}
        for path in paths:
            rows[path].duplicates = [
                other for other in paths if other != path and hashes[other] == hashes[path]
            ]
    return list(rows.values())


def _describe_table(checkpoint: Checkpoint, reading: ReadOptions) -> LibraryRow:
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if is_plain_model(checkpoint):
        return LibraryRow("", kind="model", size_bytes=size)
    adapter = read_adapter(checkpoint, reading)
    updates, codes = adapter.updates.values(), dict.fromkeys(fault.code for fault in adapter.faults)
    return LibraryRow(
        "",
        name_model(adapter),
        ", ".join(dict.fromkeys(update.label for update in updates)) or adapter.method.lower(),
        sorted({update.rank for update in updates if update.rank}),
        size,
        faults=[code for code in codes if code.severity == "error" and code not in _IN_VALUES],
    )


def _sample_values(checkpoint: Checkpoint) -> bytes:
    """Read a few values, which tell most files apart. Both factors are among the last three names."""
    tensors = [checkpoint.tensors[name] for name in sorted(checkpoint.tensors)[-3:]]
    return b"".join(tensor.read(0, min(64, tensor.nbytes)) for tensor in tensors)


def _hash_values(member: Located) -> list[bytes]:
    tensors = open_in(member.folder, member.name).tensors
    return [hash_tensor(tensors[name]) for name in sorted(tensors)]
