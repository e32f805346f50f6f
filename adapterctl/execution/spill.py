"""Tensors that are computed before the plan is made, kept out of memory until they are written."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterable, Iterator

from adapterctl.compute.lowrank import Tiles
from adapterctl.errors import OutputError
from adapterctl.execution.destination import Destination
from adapterctl.tensors.arrays import Array
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import as_bytes, read_floats
from adapterctl.tensors.ref import Shape, TensorRef

_IN_MEMORY = 1 << 23


class Spill:
    """A temporary file that has no name."""

    def __init__(self, destination: Destination) -> None:
        self._label = destination.label
        self._destination, folder = destination, destination.target.scratch_folder
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder) if folder else None)  # noqa: SIM115
        self._lock = threading.Lock()

    def close(self) -> None:
        self._file.close()

    def keep(self, values: Array) -> TensorRef:
        """Store float32 `values`. Safe to call from several threads."""
        data = as_bytes(values)
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(data)
        except OSError as error:
            raise OutputError(
                f"{self._label} cannot be written: {error.strerror or error}",
                hint="Choose a folder that you may write to, on a disk with room for twice the output.",
            ) from error
        return _Spilled(values.shape, self, offset)

    @contextlib.contextmanager
    def keep_tiles(self, tiles: Iterable[Array]) -> Iterator[Tiles]:
        """Store tiles that are slow to compute and needed often, in a file of their own."""
        with contextlib.closing(Spill(self._destination)) as spill:
            kept = [spill.keep(tile) for tile in tiles]
            yield lambda: map(read_floats, kept)

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


class _Spilled(TensorRef):
    def __init__(self, shape: Shape, spill: Spill, offset: int) -> None:
        super().__init__(F32, shape)
        self._spill, self._offset = spill, offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._spill.read(self._offset + offset, len(buffer))
