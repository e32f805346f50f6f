"""Tensors that are computed before the plan is made, kept out of memory until they are written."""

import contextlib
import tempfile
import threading
from collections.abc import Iterable, Iterator

from adapterctl.errors import OutputError
from adapterctl.execution.destination import Destination
from adapterctl.tensors import F32, Array, Shape, TensorRef, views
from adapterctl.tensors.floats import as_bytes

_IN_MEMORY = 1 << 23


class Spill:
    """A temporary file that has no name."""

    def __init__(self, destination: Destination) -> None:
        self._destination, folder = destination, destination.target.scratch_folder
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder) if folder else None)  # noqa: SIM115
        self.lock = threading.Lock()

    def close(self) -> None:
        self.file.close()

    def keep(self, values: Array) -> TensorRef:
        """Store float32 `values`. Safe to call from several threads."""
        data = as_bytes(values)
        try:
            with self.lock:
                offset = self.file.seek(0, 2)
                self.file.write(data)
        except OSError as error:
            raise OutputError(
                f"{self._destination.label} cannot be written: {error.strerror or error}",
                hint="Choose a folder that you may write to, on a disk with room for twice the output.",
            ) from error
        return _Spilled(values.shape, self, offset)

    @contextlib.contextmanager
    def keep_tiles(self, tiles: Iterable[Array]) -> Iterator[TensorRef]:
        """Store tiles that are slow to compute and needed often, in a file of their own."""
        with contextlib.closing(Spill(self._destination)) as spill:
            yield views.join([spill.keep(tile) for tile in tiles])


class _Spilled(TensorRef):
    def __init__(self, shape: Shape, spill: Spill, offset: int) -> None:
        super().__init__(F32, shape)
        self._spill, self._offset = spill, offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._spill.lock:
            self._spill.file.seek(self._offset + offset)
            self._spill.file.readinto(buffer)
