"""Files written by `torch.save`, zip or legacy, as byte ranges."""

from __future__ import annotations

import contextlib
import functools
import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from adapterctl.containers.pickled.unpickler import Pickled, StandIn, measure_pickle, unpickle
from adapterctl.containers.pickled.zip_members import LOCAL_HEADER, ZIP_MAGIC, ZipMember, has_checksum
from adapterctl.errors import Code, InputError
from adapterctl.storage import limits
from adapterctl.storage.files import FileStream, InputFile
from adapterctl.storage.text import explain_archive
from adapterctl.tensors.deferred import Deferred
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import StoredTensor, TensorRef

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# Where trainers put the weights, when other state lies beside them.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "app")
_TRAINING_KEYS = ("optimizer", "optim", "optimizer_state_dict", "optimizer_states", "lr_scheduler")

KeyPath = tuple[str, ...]
"""The keys that lead to a value in nested dicts."""


def load_pickled(file: InputFile, start: int = 0, length: int | None = None) -> Any:
    """The saved value, with each tensor as a `Pickled`. `start` and `length` select an embedded file."""
    stream = io.BufferedReader(FileStream(file, start, length), 1 << 16)
    try:
        return (_load_zip if file.read(start, 4) == ZIP_MAGIC else _load_legacy)(file, start, stream)
    except limits.Exceeded as error:
        raise error.in_file(file.label) from None
    except (
        ValueError,
        OSError,
        EOFError,
        RuntimeError,
        OverflowError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        cut_short = (
            isinstance(error, zipfile.BadZipFile) or "exhausted" in str(error) or "truncated" in str(error)
        )
        raise InputError(
            f"{file.label} is {'truncated or damaged' if cut_short else 'not a valid torch file'}: {error}",
            code=Code.TRUNCATED if cut_short else Code.BAD_PICKLE,
            hint="Get the file again, or save it again with torch.save.",
        ) from error


def read_pickled(file: InputFile) -> tuple[dict[str, TensorRef], dict[str, TensorRef]]:
    """The weights by name, and the tensors that lie beside them, such as optimizer state."""
    value = load_pickled(file)
    if isinstance(value, StandIn) and not value.items:
        raise InputError(
            f"{file.label} holds a pickled {value.qualified_name}, not a state dict",
            code=Code.BAD_PICKLE,
            hint="Its code is never run here. Save the weights alone: torch.save(model.state_dict(), path).",
        )
    return split_weights(_name_tensors(value, file.label), file.label)


def split_weights(
    tensors: dict[KeyPath, TensorRef], label: str
) -> tuple[dict[str, TensorRef], dict[str, TensorRef]]:
    """The tensors of nested dicts, as the weights by name and the rest."""
    root = _find_weights_root(list(tensors))
    weights, beside = {}, {}
    for path, tensor in tensors.items():
        inner = path[len(root) :]
        if path[: len(root)] == root and not (len(inner) > 1 and inner[0] in _TRAINING_KEYS):
            weights[".".join(inner)] = tensor
        else:
            beside[".".join(path)] = tensor
    if len(weights) + len(beside) < len(tensors):
        raise InputError(f"{label} holds two tensors under one name", code=Code.COLLISION)
    return weights, beside


def _find_weights_root(paths: list[KeyPath]) -> KeyPath:
    if any(len(path) == 1 and "." in path[0] for path in paths):
        return ()  # This level is a state dict already.
    nested = {path[0] for path in paths if len(path) > 1}
    key = next((key for key in _WEIGHT_KEYS if key in nested), None)
    if key is None:
        return ()
    return (key, *_find_weights_root([path[1:] for path in paths if path[0] == key and len(path) > 1]))


@contextlib.contextmanager
def blame_file(file: InputFile, writer: str) -> Iterator[None]:
    """Around code that picks a pickled value apart: an unexpected structure is the file's fault."""
    try:
        yield
    except limits.Exceeded as error:
        raise error.in_file(file.label) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{file.label} is not laid out as {writer} writes it: {cause[:200]}",
            code=Code.BAD_SHARDS,
            hint="Get the file again. If it is intact, save a gathered state dict from the run instead.",
        ) from error


def _name_tensors(value: Any, label: str) -> dict[KeyPath, TensorRef]:
    found: dict[KeyPath, TensorRef] = {}
    seen: set[int] = set()
    pending: list[tuple[KeyPath, Any]] = [((), value)]
    while pending:
        path, item = pending.pop()
        if isinstance(item, Pickled):
            found[path or ("tensor",)] = item.tensor
            continue
        if isinstance(item, StandIn):
            if item.qualified_name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild")):
                raise InputError(
                    f"{label}: {'.'.join(path)} is a sparse, quantized, sharded or meta tensor",
                    code=Code.BAD_PICKLE,
                    hint="Save a plain, gathered state dict.",
                )
            item = item.items
        if not isinstance(item, (dict, list, tuple)) or id(item) in seen:
            continue
        seen.add(id(item))
        if len(path) >= limits.JSON_DEPTH:
            raise InputError(f"{label} is nested more than {limits.JSON_DEPTH} levels deep", code=Code.LIMIT)
        children: Iterable[tuple[Any, Any]] = item.items() if isinstance(item, dict) else enumerate(item)
        pending += reversed([((*path, spell_key(key)), child) for key, child in children])
    return found


def spell_key(key: Any) -> str:
    return (
        str(key)
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63)
        else type(key).__name__
    )


def _load_zip(file: InputFile, start: int, stream: io.BufferedReader[Any]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in members:
            raise explain_archive(file.label, "zip", code=Code.BAD_PICKLE)
        limits.check_pickle_size(members["data.pkl"].file_size)
        if "byteorder" in members and members["byteorder"].file_size == len("big"):
            raise ValueError("it was saved on a big-endian machine")
        if not has_checksum(members["data.pkl"]):
            del members["data.pkl"].CRC  # zipfile would hold the zeros against it.
        data = archive.read(members["data.pkl"])

    @functools.cache  # Tensors that share a storage share its checksum.
    def member(key: str) -> ZipMember:
        return ZipMember(file, start, members[f"data/{key}"])

    def storage(key: str, dtype: DType, count: int) -> TensorRef:
        info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was packed again with compression")
        if (
            count * dtype.size > info.file_size
            or start + info.header_offset + LOCAL_HEADER.size + info.file_size > file.size
        ):
            raise ValueError(f"storage {key} is truncated")
        return Deferred(dtype, (count,), [file], lambda: StoredTensor(dtype, (count,), member(key), 0))

    return unpickle(data, storage)


def _load_legacy(file: InputFile, start: int, stream: io.BufferedReader[Any]) -> Any:
    # Nothing says how long these pickles are, and scanning one up to the limit in bytes takes minutes.
    most_opcodes = limits.LEGACY_PICKLE_OPCODES if file.size > limits.PICKLE_BYTES else None

    def read_next_pickle() -> bytes:
        return file.read(start + stream.tell(), measure_pickle(stream, most_opcodes))

    if unpickle(read_next_pickle()) != _LEGACY_MAGIC:
        raise ValueError("it is a pickle that torch.save did not write")
    read_next_pickle()  # The protocol version.
    read_next_pickle()  # Facts about the machine that saved it.
    storages: dict[str, StoredTensor] = {}
    value = unpickle(
        read_next_pickle(),
        lambda key, dtype, count: storages.setdefault(key, StoredTensor(dtype, (count,), file, 0)),
    )
    # The data follows in the order of this list, each storage after its 8-byte count.
    keys = unpickle(read_next_pickle())
    if (
        not isinstance(keys, list)
        or not all(isinstance(key, str) for key in keys)
        or set(keys) != set(storages)
    ):
        raise ValueError("its list of storages is wrong")
    position = start + stream.tell()
    for key in keys:
        storages[key].offset = position + 8
        position += 8 + storages[key].nbytes
    if position > file.size:
        raise ValueError("its data is truncated")
    return value
