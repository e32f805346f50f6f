"""A tensor whose place in its files is looked up on first use, so that unused ones cost no read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from adapterctl.errors import Code, InputError
from adapterctl.storage.files import InputFile
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import Span, TensorRef


class Deferred(TensorRef):
    def __init__(
        self, dtype: DType, shape: Iterable[int], files: Sequence[InputFile], find: Callable[[], TensorRef]
    ) -> None:
        super().__init__(dtype, shape)
        self._files, self._find = files, find
        self._found: TensorRef | None = None

    def _locate(self) -> TensorRef:
        if self._found is None:
            found = self._find()
            if (found.dtype, found.shape) != (self.dtype, self.shape):
                raise InputError(
                    f"{self._files[0].label} holds {found.dtype.name} {list(found.shape)} "
                    f"where {self.dtype.name} {list(self.shape)} is expected",
                    code=Code.BAD_SHARDS,
                    hint="The files come from different saves. Get them again.",
                )
            self._found = found
        return self._found

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._locate().read_into(buffer, offset)

    def spans(self) -> list[Span] | None:
        return self._locate().spans()

    def files(self) -> Iterator[InputFile]:
        return iter(self._files)
