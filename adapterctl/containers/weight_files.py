"""Reading a checkpoint's weight files into its table: one file, an index's shards, or numbered shards."""

from __future__ import annotations

import re

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.container import Container
from adapterctl.containers.gguf.header import Header
from adapterctl.containers.registry import find_by_head
from adapterctl.errors import Code, InputError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, stays_inside
from adapterctl.storage.text import explain_archive, read_json_object, refuse_placeholder
from adapterctl.text import counted

SHARD_NUMBER = re.compile(r"-(\d{1,9})-of-(\d{1,9})\b")

# Zip is not here: torch files are zip archives too.
_ARCHIVES = {
    "tar": re.compile(rb".{257}ustar", re.DOTALL),
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh\d1AY"),
    "xz": re.compile(rb"\xfd7zXZ"),
    "Zstandard": re.compile(rb"\x28\xb5\x2f\xfd"),
    "7-Zip": re.compile(rb"7z\xbc\xaf"),
    "RAR": re.compile(rb"Rar!\x1a"),
}
_HEAD_BYTES = 512


def read_weights(folder: Folder, names: list[str], label: str) -> Checkpoint:
    """`names` is one weight file, or all the shards of a set."""
    checkpoint = Checkpoint(label, "", {}, folder)
    for name in names:
        file = folder.file(name)
        container = _recognise_container(file)
        contents = container.read(file)
        if checkpoint.shards and bool(contents.header) != bool(checkpoint.header):
            raise InputError(
                f"{file.label} is in another format than the other shards",
                code=Code.BAD_INDEX,
                hint="The shards come from different saves. Get them again.",
            )
        if twice := [key for key in contents.tensors if key in checkpoint.tensors]:
            raise InputError(
                f"{file.label} repeats {counted(len(twice), 'tensor')} of another shard",
                code=Code.BAD_INDEX,
                details=twice,
                hint="The shards come from different saves. Get them again.",
            )
        checkpoint.format = container.name
        checkpoint.tensors |= contents.tensors
        checkpoint.metadata |= contents.metadata
        checkpoint.beside |= contents.beside
        if header := contents.header:  # The first file of a split model has the entries.
            first = checkpoint.header or header
            checkpoint.header = Header(first.entries, first.stored | header.stored)
        checkpoint.shards[name] = list(contents.tensors)
        if len(checkpoint.tensors) > limits.TENSORS:
            raise InputError(f"{label} holds more than {limits.TENSORS:,} tensors", code=Code.LIMIT)
    container.require_whole(checkpoint)
    return checkpoint


def _recognise_container(file: InputFile) -> Container:
    head = file.read(0, _HEAD_BYTES)
    refuse_placeholder(file.label, head)
    if container := find_by_head(head):
        return container
    if kind := next((kind for kind, magic in _ARCHIVES.items() if magic.match(head)), None):
        raise explain_archive(file.label, kind)
    raise InputError(
        f"{file.label} is neither a safetensors file nor a torch file",
        code=Code.BAD_FORMAT,
        hint="Check the path. If it is right, the file is damaged and must be fetched again.",
    )


def read_indexed(folder: Folder, index_name: str, label: str) -> Checkpoint:
    index = folder.file(index_name)
    weight_map = read_json_object(index).get("weight_map")
    if (
        not weight_map
        or not isinstance(weight_map, dict)
        or not all(isinstance(v, str) for v in weight_map.values())
    ):
        raise InputError(
            f"{index.label} is not an index: it has no weight_map of tensor names to files",
            code=Code.BAD_INDEX,
            hint="Name the model's folder, its *.index.json file or a weight file.",
        )
    shards = sorted(set(weight_map.values()))
    if outside := [name for name in shards if not stays_inside(name)]:
        raise InputError(
            f"{index.label} names files outside its folder",
            code=Code.BAD_INDEX,
            details=outside,
            hint="Put the shards beside the index, and name them without a path.",
        )
    if missing := [name for name in shards if not folder.has(name)]:
        raise InputError(
            f"{index.label} lists {counted(len(shards), 'shard')}, and its folder lacks {len(missing)}",
            code=Code.MISSING_SHARD,
            details=missing,
            hint="The save, copy or download did not finish; get the missing files.",
        )
    checkpoint = read_weights(folder, shards, label)
    if absent := [
        f"{key} (in {shard})" for key, shard in weight_map.items() if key not in checkpoint.tensors
    ]:
        raise InputError(
            f"{index.label} lists {counted(len(absent), 'tensor')} that no shard holds",
            code=Code.BAD_INDEX,
            details=absent,
            hint="The index and the shards come from different saves. Get them again.",
        )
    return checkpoint


def require_whole_set(folder: Folder, names: list[str]) -> None:
    """Shards that have no index. Their names say how many there are."""
    numbers = [(int(found[1]), int(found[2])) for found in map(SHARD_NUMBER.search, names) if found]
    total = max(last for _, last in numbers)
    first = min(1, min(numbers)[0])  # Most writers count from 1, and gpt-oss from 0.
    expected = total + 1 - first
    if len(names) != expected or sorted(numbers) != [(first + index, total) for index in range(expected)]:
        raise InputError(
            f"{folder.label} has no index file, and its shards are not a whole set of {expected}",
            code=Code.MISSING_SHARD,
            details=names,
            hint="The save or download did not finish. Get the *.index.json file and all its shards.",
        )
