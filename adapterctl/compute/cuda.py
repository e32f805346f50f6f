"""Tiles on a torch device. Each worker has a stream of its own, so one's transfers overlap another's work."""

from typing import Any

import torch

from adapterctl.adapters.update import Matrix
from adapterctl.compute.cpu import Cpu
from adapterctl.errors import Code, UnsupportedError
from adapterctl.tensors import Array, DType, TensorRef, floats, np
from adapterctl.tensors.floats import Draws


def require_gpu(name: str) -> None:
    count = torch.cuda.device_count()
    if (torch.device(name).index or 0) >= count:
        raise UnsupportedError(
            f"--device {name} is not available, because torch {torch.__version__} sees {count} GPUs",
            code=Code.NO_DEVICE,
            hint="Leave out --device. The disk, and not the CPU, usually limits the speed of a merge.",
        )


class TorchDevice(Cpu):
    tile_elements = 1 << 22  # A launch and a transfer cost too much for cache-sized tiles.

    def __init__(self, name: str) -> None:
        super().__init__()
        self._device = torch.device(name)
        self._on_gpu = self._device.type == "cuda"
        self._host: Any = torch.empty(0, dtype=torch.uint8)
        if self._on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream(self._device))  # For this thread only.

    def load(self, tensor: TensorRef, start: int = 0, stop: int | None = None) -> Matrix:
        return torch.from_numpy(np.array(super().load(tensor, start, stop))).to(self._device)

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        tile.addmm_(left, right)

    def uses_kernel(self, *dtypes: DType) -> bool:
        return False

    def read_tile(self, tensor: TensorRef, start: int, stop: int) -> Matrix:
        if not tensor.dtype.is_float:
            return self.load(tensor, start, stop)
        host = self._reuse_host_bytes((stop - start) * tensor.columns * tensor.dtype.size)
        tensor.read_into(host.numpy().data, start * tensor.columns * tensor.dtype.size)
        stored = host.view(getattr(torch, tensor.dtype.name)).view(stop - start, -1)
        return stored.to(self._device, non_blocking=True).to(torch.float32, copy=True)

    def to_host(self, tile: Matrix) -> Array:
        return np.asarray(tile.cpu().numpy())

    def round_tile(self, tile: Matrix, dtype: DType, draws: Draws | None = None) -> Array | None:
        if draws and dtype.bits == 16:
            return super().round_tile(self.to_host(tile), dtype, draws)
        stored = tile.to(getattr(torch, dtype.name))
        if not torch.isfinite(stored).all():
            return None
        host = self._reuse_host_bytes(stored.numel() * dtype.size)
        host.view(stored.dtype).view(stored.shape).copy_(stored)
        return np.asarray(host.numpy()).view(floats.raw_type(dtype)).reshape(stored.shape)

    def _reuse_host_bytes(self, size: int) -> Any:
        """Pinned memory, once the transfer that was using it has ended."""
        if self._on_gpu:
            torch.cuda.current_stream(self._device).synchronize()
        if len(self._host) < size:
            self._host = torch.empty(size, dtype=torch.uint8, pin_memory=self._on_gpu)
        return self._host[:size]
