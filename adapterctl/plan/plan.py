"""A plan: every file of an output, and the step that makes each tensor, as plain data."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from adapterctl.binding.bind import Placement
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.checkpoint import Slot as Slot
from adapterctl.containers.registry import find_by_name
from adapterctl.dialects.dialect import Spelled
from adapterctl.errors import UsageError
from adapterctl.quantization.codec import Encoder, Packing
from adapterctl.storage.files import InputFile
from adapterctl.tensors import DType, TensorRef, views


class RoundingRule(NamedTuple):
    method: str = "nearest"
    """`nearest`, `stochastic`, or `auto`, which takes the first for a weight whose update survives it."""
    seed: str = ""
    """What the draws follow from, beside a tensor's name."""


NEAREST = RoundingRule()

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True, slots=True)
class Merge:
    """`source` with each placement applied in float32, and rounded once."""

    source: TensorRef
    placements: tuple[Placement, ...]
    dtype: DType
    original: TensorRef | None = None
    """The base's tensor, where `source` is a saved one that replaces it."""
    rounding: RoundingRule = NEAREST

    def inputs(self) -> Iterator[TensorRef]:
        yield self.source
        yield from filter(None, [self.original])
        for placement in self.placements:
            yield from placement.update.tensors().values()


@dataclass(frozen=True, slots=True)
class Step:
    """A copy, unless it has a `merge`."""

    slots: tuple[Slot, ...]
    """One, unless an encoder also makes scales."""
    source: TensorRef
    merge: Merge | None = None
    encoder: Encoder | None = None
    """Quantizes the merged values, straight from float32."""
    packing: Packing | None = None
    """Stores them on the levels of the base's own quantized weight."""

    def inputs(self) -> Iterator[TensorRef]:
        return self.merge.inputs() if self.merge else iter([self.source])

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self.slots)


def copy_step(name: str, tensor: TensorRef, dtype: DType | None = None) -> Step:
    """A copy, in which floating-point values are cast to `dtype` if that is given."""
    if dtype is not None and tensor.dtype.is_float:
        tensor = views.cast(tensor, dtype)
    return Step((Slot(name, tensor.dtype, tensor.shape, tensor),), tensor)


def quantize_step(name: str, merge: Merge, encoder: Encoder) -> Step:
    encoder = replace(encoder, weight_type=merge.dtype)
    slots = tuple(encoder.list_slots(name, merge.source.shape, merge.dtype))
    return Step(slots, merge.source, merge, encoder)


@dataclass
class TensorFile:
    """Its name in the output decides the container."""

    steps: list[Step]
    metadata: Mapping[str, Any]


Content = TensorFile | bytes | InputFile


@dataclass
class Plan:
    inputs: list[Checkpoint]
    """The output may not be, or contain, any of these."""
    files: dict[str, Content] = field(default_factory=dict)
    """By path inside the output, with `/`."""
    single_file: bool = False
    """The output is one file, with no room for others beside it."""
    dtype: DType | None = None
    """The type that was asked for, if any."""
    max_shard_size: int | None = None
    carried: dict[str, str] = field(default_factory=dict)
    """The files that come from beside an input's weights, each with the name that reports give its origin."""
    left_out_files: dict[str, str] = field(default_factory=dict)
    left_out_header: dict[str, str] = field(default_factory=dict)
    typed_entries: dict[str, str] = field(default_factory=dict)
    """The header entries that the user has given, which every file of tensors gets as they are."""

    @property
    def tensor_files(self) -> dict[str, TensorFile]:
        return {name: file for name, file in self.files.items() if isinstance(file, TensorFile)}

    def steps(self) -> Iterator[Step]:
        return (step for file in self.tensor_files.values() for step in file.steps)

    def list_input_files(self) -> list[InputFile]:
        read = {file for step in self.steps() for tensor in step.inputs() for file in tensor.files()}
        copied = {content for content in self.files.values() if isinstance(content, InputFile)}
        return sorted(read | copied, key=lambda file: file.label)

    def add_adapter(self, spelled: Spelled, *, dtype: DType | None = None, folder: str = "") -> None:
        for file_name, tensors in {spelled.file_name: spelled.tensors, **spelled.companions}.items():
            steps = [copy_step(name, tensor, dtype) for name, tensor in tensors.items()]
            metadata = spelled.metadata if file_name == spelled.file_name else {"format": "pt"}
            suffix = "" if find_by_name(file_name) else ".safetensors"
            self.files[folder + file_name + suffix] = TensorFile(steps, metadata)
        self.add_files(spelled.side_files, folder)

    def add_files(self, files: Mapping[str, bytes | InputFile], folder: str = "") -> None:
        self.files.update({folder + name: content for name, content in files.items()})

    def leave_out_of_headers(self, key: str, reason: str) -> None:
        for file in self.tensor_files.values():
            file.metadata = {name: value for name, value in file.metadata.items() if name != key}
        self.left_out_header[key] = reason

    def leave_out(self, name: str, reason: str) -> None:
        """Take out a file that was carried, if there is one of that name."""
        if name in self.carried:
            del self.files[name]
            self.left_out_files[self.carried.pop(name)] = reason


def parse_size(size: str | int | None) -> int | None:
    """`5GB`, `500 MiB` or a number of bytes."""
    if size is None:
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?)\s*([kmgt]?)(i?)b?", str(size).strip().lower())
    count = int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2]]) if found else 0
    if not count:
        raise UsageError(f"--max-shard-size {size} is not a size", hint="Write it as 5GB or 500MiB.")
    return count
