"""Tiles on the CPU, with numpy. One `Cpu` belongs to one thread and reuses its buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from adapterctl.adapters.update import Matrix
from adapterctl.tensors import floats
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.ref import TILE, TensorRef


class Cpu:
    # Threads take turns at the interpreter between numpy calls, which costs more than the cache misses.
    tile_elements = 2 * TILE

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def load(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> Matrix:
        return floats.read_floats(tensor, start, stop).reshape(-1, tensor.columns)

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        tile += np.matmul(left, right, out=self._reuse_buffer("scratch", tile.shape, np.float32))

    def read_tile(self, tensor: TensorRef, start: int, stop: int) -> Matrix:
        """As `load`, into a buffer that the next call overwrites."""
        shape = (stop - start, tensor.columns)
        tile = self._reuse_buffer("tile", shape, np.float32)
        raw = tile if tensor.dtype == F32 else self._reuse_buffer("raw", shape, floats.raw_type(tensor.dtype))
        tensor.read_into(floats.as_bytes(raw), start * tensor.columns * tensor.dtype.size)
        return tile if raw is tile else floats.widen(raw, tensor.dtype, tile)

    def to_host(self, tile: Matrix) -> Array:
        return np.asarray(tile)

    def rounded(self, tile: Matrix, dtype: DType) -> Array | None:
        """`tile` as stored, valid until the next one is read. None if a value is not finite in `dtype`."""
        if not floats.fits(tile, dtype):
            return None
        if dtype == F32:
            return self.to_host(tile)
        out = self._reuse_buffer("raw", tile.shape, floats.raw_type(dtype))
        return floats.narrow(tile, dtype, out, self._reuse_buffer("scratch", tile.shape, np.uint32))

    def _reuse_buffer(self, name: str, shape: tuple[int, int], kind: Any) -> Array:
        size = shape[0] * shape[1] * np.dtype(kind).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = np.empty(size, np.uint8)
        return np.ndarray(shape, kind, self._buffers[name].data)


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Workers already fill the cores, and results must not depend on how a library splits a product."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, user_api="blas"):
        yield
