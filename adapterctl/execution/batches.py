"""Tensors that exist only while their batch is in memory, such as the layers that peft merges."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from adapterctl.plan.plan import Step
from adapterctl.storage.files import InputFile
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import Shape, TensorRef


class Batch(ABC):
    """A process fetches a batch at most once for itself, and then computes, reads and releases it."""

    @abstractmethod
    def files(self) -> Iterator[InputFile]:
        """What its values come from."""

    @abstractmethod
    def fetch(self, keep: bool) -> None:
        """Every process calls this at once, as the inputs may be spread over all. Those that `keep` go on."""

    @abstractmethod
    def compute(self) -> None: ...

    @abstractmethod
    def values(self, name: str) -> memoryview: ...

    @abstractmethod
    def release(self) -> None: ...


class BatchTensor(TensorRef):
    def __init__(self, dtype: DType, shape: Shape, batch: Batch, name: str) -> None:
        super().__init__(dtype, shape)
        self.batch, self.name = batch, name

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.batch.values(self.name)[offset : offset + len(buffer)]

    def files(self) -> Iterator[InputFile]:
        return self.batch.files()


def find_batch(work: object) -> Batch | None:
    inputs = work.inputs() if isinstance(work, Step) else ()
    return next((tensor.batch for tensor in inputs if isinstance(tensor, BatchTensor)), None)
