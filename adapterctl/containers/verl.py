"""verl's FSDP checkpoints: a torch file of DTensors for each process. A tensor is a view of its pieces."""

from __future__ import annotations

import re
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, ShardedContainer, explain_missing_shards
from adapterctl.containers.torch_files import blame_file, load_pickled, spell_key
from adapterctl.containers.unpickler import StandIn, as_count, as_shape, as_tensor
from adapterctl.errors import Code, InputError
from adapterctl.storage.files import Folder
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef

_MODEL_FILE = re.compile(r"model_world_size_(\d{1,5})_rank_\d+\.pt")


class Verl(ShardedContainer):
    name = "verl"
    adapter_folder = "lora_adapter"

    def owns(self, file_name: str) -> bool:
        return bool(_MODEL_FILE.fullmatch(file_name))

    def read(self, folder: Folder, optimizer: Folder | None) -> Checkpoint:
        sizes = sorted({int(found[1]) for found in map(_MODEL_FILE.fullmatch, folder.files()) if found})
        if len(sizes) > 1:
            raise InputError(
                f"{folder.label} holds the shards of runs on {' and on '.join(map(str, sizes))} processes",
                code=Code.AMBIGUOUS,
                hint="Move the files of one run into a folder of their own.",
            )
        names = [f"model_world_size_{sizes[0]}_rank_{process}.pt" for process in range(max(1, sizes[0]))]
        if missing := [name for name in names if not folder.has(name)]:
            raise explain_missing_shards(folder, missing)
        states = [load_pickled(folder.file(name)) for name in names]
        with blame_file(folder.file(names[0]), "verl"):
            tensors = {spell_key(key): _join_pieces([state[key] for state in states]) for key in states[0]}
        return Checkpoint(folder.label, self.name, tensors, folder, {name: [] for name in names})


def _join_pieces(values: list[Any]) -> TensorRef:
    """An ordinary tensor, such as a buffer, is the same in every file."""
    if not isinstance(values[0], StandIn):
        return as_tensor(values[0])
    shape = as_shape(values[0].args[2])
    pieces = [as_tensor(value.state[1]["_local_tensor"]) for value in values]
    *outer, last = values[0].state[1]["_spec"].state["placements"]
    kinds = [placement.qualified_name.rpartition(".")[2] for placement in (*outer, last)]
    if set(kinds) == {"Replicate"}:
        return pieces[0]
    if set(kinds[:-1]) - {"Replicate"} or kinds[-1] != "Shard":
        raise ValueError(f"a tensor is placed as {', '.join(kinds)}, which is not FSDP alone")
    # The first processes hold one whole copy, and any others repeat it.
    axis = as_count(last.state["dim"])
    whole: list[TensorRef] = []
    for piece in pieces:
        if piece.numel and sum(part.shape[axis] for part in whole) < shape[axis]:
            whole.append(piece)
    joined = views.join(whole, axis) if whole else pieces[0]
    if joined.shape != shape:
        raise ValueError(f"pieces add up to {list(joined.shape)} for a tensor of {list(shape)}")
    return joined
