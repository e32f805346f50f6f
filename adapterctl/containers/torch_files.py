"""The files that `torch.save` writes, zip or legacy: read as byte ranges, and written without torch."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, Container, Slot
from adapterctl.containers.safetensors import Safetensors
from adapterctl.containers.unpickler import STORAGE_TYPES, Pickled, StandIn, measure_pickle, unpickle
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import FileStream, InputFile, explain_input
from adapterctl.storage.text import explain_archive
from adapterctl.tensors import Deferred, DType, StoredTensor, TensorRef
from adapterctl.tensors.views import compute_strides


class Torch(Container):
    name = "torch"
    suffixes = (".bin", ".pt")
    loose_suffixes = (".pth", ".ckpt", ".pth.lora")
    stands_alone = False

    def recognises(self, head: bytes) -> bool:
        is_pickle = head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05"
        # The length of a safetensors header may start with the same two bytes.
        return head.startswith(ZIP_MAGIC) or (is_pickle and not Safetensors().recognises(head))

    def read(self, file: InputFile) -> Checkpoint:
        value = load_pickled(file)
        if isinstance(value, StandIn) and not value.items:
            raise InputError(
                f"{file.label} holds a pickled {value.qualified_name}, not a state dict",
                code=Code.BAD_PICKLE,
                hint="Its code is never run here. Save the weights alone: "
                "torch.save(model.state_dict(), path).",
            )
        weights, beside = separate_weights(_name_tensors(value, file.label), file.label)
        return Checkpoint(file.label, self.name, weights, beside=beside)

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        """Lay out plain copies. It reads them, since a zip header holds its member's checksum."""
        tensors = [slot.source for slot in slots if slot.source]
        assert len(tensors) == len(slots)
        entries = (_pickle_tensor(slots[key].name, str(key), tensor) for key, tensor in enumerate(tensors))
        state = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + pickle.MARK + b"".join(entries) + pickle.SETITEMS
        outline = _Outline()
        # A bare ZipInfo is stored uncompressed, under a fixed date.
        with zipfile.ZipFile(outline, "w") as archive:
            records = {"data.pkl": state + pickle.STOP, "byteorder": b"little", "version": b"3\n"}
            for name, data in records.items():
                archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
            for key, tensor in enumerate(tensors):
                entry = zipfile.ZipInfo(f"archive/data/{key}")
                entry.file_size = tensor.nbytes
                with archive.open(entry, "w") as file:
                    outline.slots.append((outline.tell(), slots[key]))
                    outline.takes_headers = False
                    for offset in range(0, tensor.nbytes, _CHUNK_BYTES):
                        file.write(tensor.read(offset, min(_CHUNK_BYTES, tensor.nbytes - offset)))
                    outline.takes_headers = True
        parts: list[tuple[int, bytes | Slot]] = [*outline.slots, *outline.headers.items()]
        return [part for _, part in sorted(parts, key=lambda placed: placed[0])]


ZIP_MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")

_CHUNK_BYTES = 1 << 20
_PADDING_BYTES = 1 << 16


class ZipMember(InputFile):
    """A member of the archive. Reads in order add to its checksum, so a streamed tensor is read only once.

    The rest is read for the checksum's sake once little is left, as with ZeRO's padding, or once much has
    been read out of order. A look at a small part of a large member thus stays cheap, and is not checked.
    """

    is_checked_in_order = True

    def __init__(self, file: InputFile, archive_start: int, info: zipfile.ZipInfo) -> None:
        self.label, self.version, self.size = file.label, file.version, info.file_size
        header = archive_start + info.header_offset
        fields = file.read(header, LOCAL_HEADER.size).ljust(LOCAL_HEADER.size)
        magic, name, extra = LOCAL_HEADER.unpack(fields)
        self._file, self._info, self._start = file, info, header + LOCAL_HEADER.size + name + extra
        if magic != ZIP_MAGIC or self._start + self.size > file.size:
            raise explain_input(Code.BAD_PICKLE, f"{file.label} is damaged")
        self._checksum = self._summed = self._read_ahead = 0
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._file.read_into(buffer, self._start + offset)
        if not self._info.CRC:  # `torch.serialization.set_crc32_options(False)` writes zeros.
            return
        with self._lock:
            if offset <= self._summed:
                self._add(buffer[self._summed - offset :])
            else:
                self._read_ahead += len(buffer)
            much = self.size // 16
            if self._read_ahead > much or self.size - self._summed <= max(much, _PADDING_BYTES):
                self.verify()

    def verify(self) -> None:
        while self._summed < self.size:
            length = min(_CHUNK_BYTES, self.size - self._summed)
            self._add(self._file.read(self._start + self._summed, length))
        if self._checksum != self._info.CRC:
            raise InputError(
                f"{self.label} is damaged: the data of {self._info.filename} does not match its checksum",
                code=Code.BAD_CHECKSUM,
                hint="It has changed since torch.save wrote it. Copy or download the file again.",
            )

    def _add(self, data: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._summed += len(data)


def verify_archive(file: InputFile) -> None:
    """Verify the checksums of a torch file that is copied as it is. Any other file passes."""
    if file.read(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
        return
    try:
        with zipfile.ZipFile(FileStream(file)) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        return  # No loader opens it, so nobody is misled.
    is_torch_file = any(info.filename.endswith("/data.pkl") for info in members)
    for info in members if is_torch_file else ():
        if info.compress_type == zipfile.ZIP_STORED and info.CRC:
            ZipMember(file, 0, info).verify()


_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# Where trainers put the weights, when other state lies beside them.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "app")
_TRAINING_KEYS = ("optimizer", "optim", "optimizer_state_dict", "optimizer_states", "lr_scheduler")

KeyPath = tuple[str, ...]
"""The keys that lead to a value in nested dicts."""


_DAMAGE = (ValueError, OSError, EOFError, RuntimeError, OverflowError, zipfile.BadZipFile, zlib.error)


def load_pickled(file: InputFile, start: int = 0, length: int | None = None) -> Any:
    """The saved value, with each tensor as a `Pickled`. `start` and `length` select an embedded file."""
    stream = io.BufferedReader(FileStream(file, start, length), 1 << 16)
    try:
        return (_load_zip if file.read(start, 4) == ZIP_MAGIC else _load_legacy)(file, start, stream)
    except limits.Exceeded as error:
        raise limits.explain_excess(file.label, error) from None
    except _DAMAGE as error:
        if isinstance(error, zipfile.BadZipFile) or re.search("exhausted|truncated", str(error)):
            raise explain_input(Code.TRUNCATED, f"{file.label} is truncated or damaged: {error}") from error
        raise explain_input(Code.BAD_PICKLE, f"{file.label} is not a valid torch file: {error}") from error


def separate_weights(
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
    """Report an unexpected structure as the file's fault, around code that picks a pickled value apart."""
    try:
        yield
    except limits.Exceeded as error:
        raise limits.explain_excess(file.label, error) from None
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
            raise limits.explain_depth(label)
        children: Iterable[tuple[Any, Any]] = item.items() if isinstance(item, dict) else enumerate(item)
        pending += reversed([((*path, spell_key(key)), child) for key, child in children])
    return found


def spell_key(key: Any) -> str:
    is_plain = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**63)
    return str(key) if is_plain else type(key).__name__


def _load_zip(file: InputFile, start: int, stream: io.BufferedReader[Any]) -> Any:
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in members:
            raise explain_archive(file.label, "zip", code=Code.BAD_PICKLE)
        limits.check_pickle_size(members["data.pkl"].file_size)
        if "byteorder" in members and members["byteorder"].file_size == len("big"):
            raise ValueError("it was saved on a big-endian machine")
        if not members["data.pkl"].CRC:
            del members["data.pkl"].CRC  # zipfile would hold the zeros against it.
        data = archive.read(members["data.pkl"])

    @functools.cache  # Tensors that share a storage share its checksum.
    def member(key: str) -> ZipMember:
        return ZipMember(file, start, members[f"data/{key}"])

    def storage(key: str, dtype: DType, count: int) -> TensorRef:
        info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was packed again with compression")
        room = file.size - (start + info.header_offset + LOCAL_HEADER.size)
        if not count * dtype.size <= info.file_size <= room:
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
    if not isinstance(keys, list) or {key if isinstance(key, str) else None for key in keys} != set(storages):
        raise ValueError("its list of storages is wrong")
    position = start + stream.tell()
    for key in keys:
        storages[key].offset = position + 8
        position += 8 + storages[key].nbytes
    if position > file.size:
        raise ValueError("its data is truncated")
    return value


_STORAGE_OF = {dtype: storage for storage, dtype in STORAGE_TYPES.items() if storage != "UntypedStorage"}


class _Outline(io.RawIOBase):
    """What zipfile writes, with a slot in the place of each tensor's bytes."""

    def __init__(self) -> None:
        self.headers: dict[int, bytes] = {}
        self.slots: list[tuple[int, Slot]] = []
        self.takes_headers = True
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset if whence == io.SEEK_SET else self._position + offset
        return self._position

    def write(self, data: Any) -> int:
        if self.takes_headers and data:
            self.headers[self._position] = bytes(data)
        self._position += len(data)
        return len(data)


def _pickle_tensor(name: str, key: str, tensor: TensorRef) -> bytes:
    if tensor.dtype.name not in _STORAGE_OF:
        message = f"{name} is {tensor.dtype.name}, which cannot be written to a torch file"
        raise UnsupportedError(message, code=Code.UNSUPPORTED_DTYPE)
    kind = pickle.GLOBAL + f"torch\n{_STORAGE_OF[tensor.dtype.name]}\n".encode()
    storage = _pickle(("storage", kind, key, "cpu", tensor.numel)) + pickle.BINPERSID
    hooks = pickle.GLOBAL + b"collections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _pickle((storage, 0, tensor.shape, compute_strides(tensor.shape), pickle.NEWFALSE, hooks))
    return _pickle(name) + pickle.GLOBAL + b"torch._utils\n_rebuild_tensor_v2\n" + arguments + pickle.REDUCE


def _pickle(value: bytes | str | int | tuple[Any, ...]) -> bytes:
    """The opcodes that build `value`. Bytes are opcodes already."""
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_pickle, value)) + pickle.TUPLE
    if isinstance(value, str):
        data = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data
    return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little") if isinstance(value, int) else value
