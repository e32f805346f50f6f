"""Between torch's tensors and ours."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from adapterctl.tensors.dtypes import BY_NAME
from adapterctl.tensors.ref import TensorRef


class TorchTensor(TensorRef):
    """A whole tensor in memory, on any device. It is not copied, so it must not change while it is read."""

    __slots__ = ("_bytes",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(BY_NAME[str(tensor.dtype).removeprefix("torch.")], tensor.shape)
        self._bytes = tensor.detach().contiguous().view(-1).view(torch.uint8)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self._bytes[offset : offset + len(buffer)].cpu().numpy())


def to_torch(tensor: TensorRef) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.numel:
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.frombuffer(tensor.read(), dtype=dtype).reshape(tensor.shape)


class ReadOnDemand(Mapping[str, torch.Tensor]):
    """Reads a tensor each time it is looked up, and keeps none."""

    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        return to_torch(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
