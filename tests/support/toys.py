"""A kind, a dialect and a container that the package does not know, and a command line that has them.

Run as `python -m tests.support.toys ARGUMENTS`. docs/architecture.md points here as the example.
"""

import json
import struct
import sys
from dataclasses import dataclass

from adapterctl.adapters import kinds
from adapterctl.adapters.kind import Kind
from adapterctl.adapters.update import Formula, Update
from adapterctl.cli.main import run
from adapterctl.containers import registry as containers
from adapterctl.containers.checkpoint import Checkpoint, Container
from adapterctl.dialects import registry as dialects
from adapterctl.dialects.dialect import Dialect
from adapterctl.tensors import F32, StoredTensor, TensorRef


@dataclass(frozen=True, kw_only=True)
class Shift(Update):
    """Adds one number to all of each row."""

    kind = "shift"
    peft_method = "SHIFT"
    column: TensorRef

    @property
    def shape(self):
        return self.column.shape

    def fits(self, shape):
        return shape[0] == self.column.rows

    def tensors(self):
        return {"shift_by": self.column}

    def formula(self, device, weight, transposed):
        def apply(tile, start):
            tile += device.load(self.column, start, start + len(tile)) * weight

        return Formula(apply)


def read_shift(module, tensors, config):
    return Shift(column=tensors["shift_by"]) if tensors.keys() == {"shift_by"} else None


def read_slashes(adapter, options):
    """Keys such as `toy/model/layers/0/mlp/up_proj`."""
    adapter.method = "SHIFT"
    for key, tensor in adapter.checkpoint.tensors.items():
        adapter.add_update(key.removeprefix("toy/").replace("/", "."), Shift(column=tensor, sources=(key,)))
    return adapter


SLASHES = Dialect(
    "slashes",
    recognises=lambda checkpoint: any(key.startswith("toy/") for key in checkpoint.tensors),
    reader=read_slashes,
)


class ToyFile(Container):
    """`TOY!`, the length of a JSON table of shapes, that table, and then the float32 values."""

    name = "toy"
    suffixes = (".toy",)

    def recognises(self, head):
        return head.startswith(b"TOY!")

    def read(self, file):
        (length,) = struct.unpack("<I", file.read(4, 4))
        offset, tensors = 8 + length, {}
        for name, shape in json.loads(file.read(8, length)).items():
            tensors[name] = StoredTensor(F32, shape, file, offset)
            offset += tensors[name].nbytes
        return Checkpoint(file.label, self.name, tensors)

    def lay_out(self, slots, metadata):
        table = json.dumps({slot.name: slot.shape for slot in slots}).encode()
        return [b"TOY!" + struct.pack("<I", len(table)) + table, *slots]


if __name__ == "__main__":
    kinds.register(Kind("SHIFT", ("shift_by",), read_shift))
    dialects.register(SLASHES)
    containers.register(ToyFile())
    sys.exit(run(sys.argv[1:]))
