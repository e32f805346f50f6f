"""A checkpoint, which is a table of tensors that are still on disk, and what its file format provides."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from adapterctl.containers.gguf_header import Header
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.store import Place
from adapterctl.storage.text import read_json_object
from adapterctl.tensors import DType, MemoryTensor, Shape, TensorRef

Source = str | os.PathLike[str]
"""A path, a Hub id or a bucket's address, as the user gives it."""


@dataclass
class Checkpoint:
    label: str
    """The path or Hub id, as the user would type it."""
    format: str
    tensors: dict[str, TensorRef]
    folder: Folder | None = None
    """Where its config and other side files are; for a lone file, the folder around it."""
    shards: dict[str, list[str]] = field(default_factory=dict)
    """Each weight file's name in `folder`, and the tensors in it."""
    metadata: dict[str, str] = field(default_factory=dict)
    beside: dict[str, TensorRef] = field(default_factory=dict)
    """Tensors in the same files that are not weights, such as optimizer state."""
    owns_folder: bool = True
    """False for a lone file with a name of its own, whose neighbours may be unrelated."""
    trainable: frozenset[str] | None = None
    """The tensors that were being trained, where the format records it."""
    is_sharded: bool = False
    """Whether it is put together from the parts that the processes of a training run saved."""
    has_master_weights: bool = False
    """Whether the trained tensors are the optimizer's copies, which are wider than the model's."""
    chosen_as: str | None = None
    """Why it was taken from its run folder, if `--checkpoint` chose it."""
    outer: Folder | None = None
    """The folder that the user named, if `--adapter-name` chose a subfolder of it."""
    companions: tuple[str, ...] = ()
    """Files in `folder` that no trainer is known for, and whose tensors fit the base."""
    header: Header | None = None
    """A GGUF file's typed entries and packed tensors."""

    @property
    def stored(self) -> Mapping[str, TensorRef]:
        """The tensors as they lie in the files. Those of a GGUF file are still packed."""
        return self.header.stored if self.header else self.tensors

    def read_side_json(self, name: str) -> dict[str, Any] | None:
        if self.folder is None or self.header:  # A GGUF file has its config inside.
            return None
        if self.folder.has(name):
            return read_json_object(self.folder.file(name))
        for misnamed in filter(self.folder.has, (f"{name}.txt", f"{name}.json")):
            raise InputError(
                f"{self.folder.file(misnamed).label} has one extension too many, so no loader finds it",
                code=Code.MISNAMED_FILE,
                hint=f"Rename it to {name}. Browsers and editors add such extensions.",
            )
        return None

    @property
    def revision_applies(self) -> bool:
        """Whether it lies in a store with revisions. `--revision` is then its own, and not its base's."""
        return self.folder is not None and self.folder.commit is not None

    def list_places(self) -> list[Place]:
        """What an output must not replace."""
        if self.folder is None:
            return []
        files: list[Place] = [self.folder.file(name) for name in self.shards if self.folder.has(name)]
        return [self.folder, *files] if self.owns_folder else files


def find_main_dtype(tensors: Iterable[TensorRef]) -> DType | None:
    """The floating-point type that holds the most elements."""
    elements: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_float:
            elements[tensor.dtype] += tensor.numel
    return elements.most_common(1)[0][0] if elements else None


class Slot(NamedTuple):
    """The place of one tensor in an output."""

    name: str
    dtype: DType
    shape: Shape
    source: TensorRef | None = None
    """Its values, unless they are computed while the file is written."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    @classmethod
    def holding(cls, name: str, dtype: DType, shape: Shape, data: bytes) -> Slot:
        return cls(name, dtype, shape, MemoryTensor(dtype, shape, data))


class Container(ABC):
    name: str
    """What reports give as the `format`."""
    suffixes: tuple[str, ...]
    """In lower case, with the dot. Files are written under the first."""
    loose_suffixes: tuple[str, ...] = ()
    """Further ones, under which no loader looks for a folder's weights."""
    is_self_contained = False
    """Whether a file holds its own config. Beside other weights it is then an export, and not one of them."""
    stands_alone = True
    """Whether an `-o` with its first suffix names a file, and not a folder."""
    has_free_metadata = False
    """Whether an output can take over any entry of an input's header."""

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether a file is in this format, by its first 512 bytes, because names can mislead."""

    @abstractmethod
    def read(self, file: InputFile) -> Checkpoint:
        """Read a file's table of tensors, and no more than it takes to say where each lies."""

    def require_whole(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Raise if the files that were read say that there are more."""

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        """A new file from start to end: headers and padding as bytes, and each of `slots` once."""
        raise UnsupportedError(
            f"adapterctl reads {self.name} files, but does not write them", hint="Name a folder with -o."
        )
