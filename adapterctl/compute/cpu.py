"""Tiles on the CPU, with the kernel or numpy. One `Cpu` belongs to one thread and reuses its buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from adapterctl.adapters.update import Matrix, divide_by_root
from adapterctl.tensors import F32, TILE, Array, DType, TensorRef, floats, kernel, np
from adapterctl.tensors.floats import Draws, pick_neighbours


class Cpu:
    # Threads take turns at the interpreter between numpy calls, which costs more than the cache misses.
    tile_elements = 2 * TILE

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def load(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> Matrix:
        return floats.read_floats(tensor, start, stop).reshape(-1, tensor.columns)

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        if kernel.multiplies(len(right)):
            kernel.compiled.add_product(tile, F32.code, left, right, len(right), tile, F32.code, None)
        else:
            tile += np.matmul(left, right, out=self._reuse_buffer("scratch", tile.shape, np.float32))

    def rescale_rows(self, tile: Matrix, lengths: Matrix) -> None:
        if self.uses_kernel(F32):
            kernel.compiled.rescale_rows(tile, lengths)
        else:
            tile *= divide_by_root(lengths, (tile[:, None, :] @ tile[:, :, None]).reshape(-1, 1))

    def uses_kernel(self, *dtypes: DType) -> bool:
        return kernel.handles(*dtypes)

    def read_stored(self, tensor: TensorRef, start: int, stop: int) -> Array:
        """Rows as they are stored, in a buffer that the next tile overwrites."""
        name = "tile" if tensor.dtype == F32 else "raw"
        raw = self._reuse_buffer(name, (stop - start, tensor.columns), floats.raw_type(tensor.dtype))
        tensor.read_into(floats.as_bytes(raw), start * tensor.columns * tensor.dtype.size)
        return raw

    def read_tile(self, tensor: TensorRef, start: int, stop: int) -> Matrix:
        """As `load`, into a buffer that the next call overwrites."""
        raw = self.read_stored(tensor, start, stop)
        if tensor.dtype == F32:
            return raw
        return floats.widen(raw, tensor.dtype, self._reuse_buffer("tile", raw.shape, np.float32))

    def to_host(self, tile: Matrix) -> Array:
        return np.asarray(tile)

    def round_tile(self, tile: Matrix, dtype: DType, draws: Draws | None = None) -> Array | None:
        """`tile` as stored, valid until the next one is read. None if a value is not finite in `dtype`."""
        if dtype == F32:
            return self.to_host(tile) if floats.fits(tile, dtype) else None
        out = self._reuse_buffer("raw", tile.shape, floats.raw_type(dtype))
        if kernel.handles(dtype):
            return out if kernel.compiled.convert(tile, F32.code, out, dtype.code, draws) else None
        if not floats.fits(tile, dtype):
            return None
        values = pick_neighbours(tile, dtype, draws) if draws else tile
        return floats.narrow(values, dtype, out, self._reuse_buffer("scratch", tile.shape, np.uint32))

    def merge_product(
        self, tensor: TensorRef, start: int, factors: tuple[Array, Array], dtype: DType, draws: Draws | None
    ) -> Array | None:
        """What `read_tile`, `add_product` and `round_tile` give, in one pass of the kernel."""
        left, right = factors
        raw = self.read_stored(tensor, start, start + len(left))
        own, kind = tensor.dtype, floats.raw_type(dtype)
        out = raw if dtype == own else self._reuse_buffer("scratch", raw.shape, kind)
        fits = kernel.compiled.add_product(raw, own.code, left, right, len(right), out, dtype.code, draws)
        return out if fits else None

    def _reuse_buffer(self, name: str, shape: tuple[int, ...], kind: Any) -> Array:
        size = shape[0] * shape[1] * np.dtype(kind).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = _allocate_aligned(size)
        return np.ndarray(shape, kind, self._buffers[name].data)


class NumpyCpu(Cpu):
    """A device that uses only numpy, for where a kernel's or a GPU's last bit must not tip a choice."""

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        tile += left @ right

    def uses_kernel(self, *dtypes: DType) -> bool:
        return False


def _allocate_aligned(size: int) -> Array:
    """Allocate at the start of a cache line. A vector that straddles two takes twice as long to load."""
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep BLAS to one thread: workers fill the cores, and results must not depend on how it splits work."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, user_api="blas"):
        yield
