"""Writing a state dict as `torch.save` does, without torch, for the loaders that read nothing else."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

from adapterctl.containers.container import Slot
from adapterctl.containers.pickled.unpickler import STORAGE_TYPES
from adapterctl.errors import Code, UnsupportedError
from adapterctl.tensors.ref import TensorRef
from adapterctl.tensors.views import compute_strides

_CHUNK = 1 << 22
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


def lay_out_archive(slots: Sequence[Slot]) -> list[bytes | Slot]:
    """A zip header holds its member's checksum, so this reads the tensors, and they must be plain copies."""
    tensors = [slot.source for slot in slots if slot.source]
    entries = (
        _pickle_text(slot.name) + _pickle_tensor(slot.name, str(key), tensor)
        for key, (slot, tensor) in enumerate(zip(slots, tensors, strict=True))
    )
    state = pickle.EMPTY_DICT + pickle.MARK + b"".join(entries) + pickle.SETITEMS
    outline = _Outline()
    # A bare ZipInfo is stored uncompressed, under a fixed date.
    with zipfile.ZipFile(outline, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.PROTO + b"\x02" + state + pickle.STOP)
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), "little")
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
        for key, tensor in enumerate(tensors):
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            entry.file_size = tensor.nbytes
            with archive.open(entry, "w") as file:
                outline.slots.append((outline.tell(), slots[key]))
                outline.takes_headers = False
                for offset in range(0, tensor.nbytes, _CHUNK):
                    file.write(tensor.read(offset, min(_CHUNK, tensor.nbytes - offset)))
                outline.takes_headers = True
    parts: list[tuple[int, bytes | Slot]] = [*outline.slots, *outline.headers.items()]
    return [part for _, part in sorted(parts, key=lambda placed: placed[0])]


def _pickle_tensor(name: str, key: str, tensor: TensorRef) -> bytes:
    if tensor.dtype.name not in _STORAGE_OF:
        raise UnsupportedError(
            f"{name} is {tensor.dtype.name}, which cannot be written to a torch file",
            code=Code.UNSUPPORTED_DTYPE,
        )
    kind = _pickle_global("torch", _STORAGE_OF[tensor.dtype.name])
    storage = _pickle_tuple(
        [_pickle_text("storage"), kind, _pickle_text(key), _pickle_text("cpu"), _pickle_number(tensor.numel)]
    )
    hooks = _pickle_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    shape, strides = (
        _pickle_tuple(map(_pickle_number, sizes)) for sizes in (tensor.shape, compute_strides(tensor.shape))
    )
    arguments = _pickle_tuple(
        [storage + pickle.BINPERSID, _pickle_number(0), shape, strides, pickle.NEWFALSE, hooks]
    )
    return _pickle_global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _pickle_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickle_tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _pickle_text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _pickle_number(number: int) -> bytes:
    return pickle.LONG1 + b"\x08" + number.to_bytes(8, "little")
