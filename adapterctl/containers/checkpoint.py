"""A checkpoint: a table of tensors that are still on disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.gguf.header import Header
from adapterctl.errors import Code, InputError
from adapterctl.storage.files import Folder
from adapterctl.storage.output import Place
from adapterctl.storage.text import read_json_object
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TensorRef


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
    header: Header | None = None
    """A GGUF file's typed entries and packed tensors."""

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
