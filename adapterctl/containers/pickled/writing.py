"""Writing a state dict as `torch.save` does, without torch, for the loaders that read nothing else."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from adapterctl.containers.pickled.unpickler import STORAGE_TYPES
from adapterctl.errors import Code, UnsupportedError
from adapterctl.tensors.ref import TensorRef
from adapterctl.tensors.views import row_major

_CHUNK = 1 << 22
_STORAGE_OF = {dtype: storage for storage, dtype in STORAGE_TYPES.items() if storage != "UntypedStorage"}


def write_torch(tensors: Mapping[str, TensorRef], path: Path) -> None:
    entries = (_text(name) + _tensor(name, str(key), t) for key, (name, t) in enumerate(tensors.items()))
    state = pickle.EMPTY_DICT + pickle.MARK + b"".join(entries) + pickle.SETITEMS
    # A bare ZipInfo is stored uncompressed, under a fixed date.
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.PROTO + b"\x02" + state + pickle.STOP)
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), "little")
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
        for key, tensor in enumerate(tensors.values()):
            entry = zipfile.ZipInfo(f"archive/data/{key}")
            entry.file_size = tensor.nbytes
            with archive.open(entry, "w") as file:
                for offset in range(0, tensor.nbytes, _CHUNK):
                    file.write(tensor.read(offset, min(_CHUNK, tensor.nbytes - offset)))


def _tensor(name: str, key: str, tensor: TensorRef) -> bytes:
    if tensor.dtype.name not in _STORAGE_OF:
        raise UnsupportedError(
            f"{name} is {tensor.dtype.name}, which cannot be written to a torch file",
            code=Code.UNSUPPORTED_DTYPE,
        )
    kind = _global("torch", _STORAGE_OF[tensor.dtype.name])
    storage = _tuple([_text("storage"), kind, _text(key), _text("cpu"), _number(tensor.numel)])
    hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    shape, strides = (_tuple(map(_number, sizes)) for sizes in (tensor.shape, row_major(tensor.shape)))
    arguments = _tuple([storage + pickle.BINPERSID, _number(0), shape, strides, pickle.NEWFALSE, hooks])
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _number(number: int) -> bytes:
    return pickle.LONG1 + b"\x08" + number.to_bytes(8, "little")
