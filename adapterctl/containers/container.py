"""What a file format for tensors provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf.header import Header
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage.files import Folder, InputFile
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import Shape, TensorRef
from adapterctl.text import counted


@dataclass
class Contents:
    tensors: dict[str, TensorRef]
    metadata: dict[str, str] = field(default_factory=dict)
    beside: dict[str, TensorRef] = field(default_factory=dict)
    """Tensors that are not weights, such as optimizer state."""
    header: Header | None = None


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
        """Judges by a file's first 512 bytes, because names can mislead."""

    @abstractmethod
    def read(self, file: InputFile) -> Contents:
        """Reads no more than it takes to say where each tensor lies."""

    def require_whole(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Raise if the files that were read say that there are more."""

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        """A new file from start to end: headers and padding as bytes, and each of `slots` once."""
        raise UnsupportedError(
            f"adapterctl reads {self.name} files, but does not write them", hint="Name a folder with -o."
        )


class ShardedContainer(ABC):
    """A format in which each process of a training run saves its own part of every tensor."""

    name: str
    adapter_folder: str | None = None
    """Where its trainer may have saved the adapter alone, beside the shards."""

    @abstractmethod
    def owns(self, file_name: str) -> bool: ...

    def is_partial(self, file_name: str) -> bool:
        """Whether this file means nothing without the other files of its folder."""
        return self.owns(file_name)

    @abstractmethod
    def read(self, folder: Folder, optimizer: Folder | None) -> Checkpoint:
        """`folder` holds one step's shards, and `optimizer` its optimizer state if that was saved apart."""


def explain_missing_shards(folder: Folder, names: list[str], advice: str = "") -> InputError:
    return InputError(
        f"{folder.label} lacks {names[0] if len(names) == 1 else counted(len(names), 'shard file')}",
        code=Code.MISSING_SHARD,
        details=names,
        hint=f"Each process writes its own files. Copy them from every node into this folder.{advice}",
    )
