"""A plan: every file of an output, as plain data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Spelled
from adapterctl.errors import UsageError
from adapterctl.plan.steps import Step, copy_step
from adapterctl.storage.files import InputFile
from adapterctl.tensors.dtypes import DType

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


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
    carried: dict[str, str] = field(default_factory=dict)
    """The files that come from beside an input's weights, each with the name that reports give its origin."""
    left_out_files: dict[str, str] = field(default_factory=dict)
    left_out_header: dict[str, str] = field(default_factory=dict)

    def steps(self) -> Iterator[Step]:
        for content in self.files.values():
            if isinstance(content, TensorFile):
                yield from content.steps

    def list_input_files(self) -> list[InputFile]:
        read = {file for step in self.steps() for tensor in step.inputs() for file in tensor.files()}
        copied = {content for content in self.files.values() if isinstance(content, InputFile)}
        return sorted(read | copied, key=lambda file: file.label)

    def add_adapter(self, spelled: Spelled, *, dtype: DType | None = None, folder: str = "") -> None:
        for file_name, tensors in {spelled.file_name: spelled.tensors, **spelled.companions}.items():
            steps = [copy_step(name, tensor, dtype) for name, tensor in tensors.items()]
            metadata = spelled.metadata if file_name == spelled.file_name else {"format": "pt"}
            self.files[folder + file_name] = TensorFile(steps, metadata)
        self.add_files(spelled.side_files, folder)

    def add_files(self, files: Mapping[str, bytes | InputFile], folder: str = "") -> None:
        self.files.update({folder + name: content for name, content in files.items()})

    def leave_out_of_headers(self, key: str, reason: str) -> None:
        for file in self.files.values():
            if isinstance(file, TensorFile):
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
