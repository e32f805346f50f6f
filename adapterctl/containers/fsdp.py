"""FSDP's checkpoints, from torch.distributed.checkpoint or verl. Each tensor is a view of its pieces."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, ShardedContainer, explain_missing_shards
from adapterctl.containers.safetensors import read_header
from adapterctl.containers.torch_files import KeyPath, blame_file, load_pickled, separate_weights, spell_key
from adapterctl.containers.unpickler import StandIn, as_count, as_shape, as_tensor, unpickle
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, stays_inside
from adapterctl.storage.text import parse_json
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import Deferred, Shape, TensorRef

_WRITER = "torch.distributed.checkpoint"

_TableReader = Callable[[InputFile, int], tuple[dict[str, TensorRef], dict[str, str]]]


@dataclass(frozen=True)
class _Chunk:
    sizes: Shape
    file: str
    offset: int
    length: int
    name: str


@dataclass
class _Entry:
    dtype: DType
    shape: Shape
    chunks: dict[Shape, _Chunk] = field(default_factory=dict)
    """By the position of their first element."""


class Dcp(ShardedContainer):
    name = "dcp"

    def owns(self, file_name: str) -> bool:
        return bool(re.fullmatch(r"(__\d+)?\.metadata|__\d+_\d+\.distcp", file_name))

    def read(self, folder: Folder, optimizer: Folder | None) -> Checkpoint:
        """Put the tensors together from their chunks. The optimizer's state tells what was trained."""
        entries = _read_entries(folder)
        names = sorted({chunk.file for entry in entries.values() for chunk in entry.chunks.values()})
        if missing := [name for name in names if not stays_inside(name) or not folder.has(name)]:
            raise explain_missing_shards(folder, missing)
        files = {name: folder.file(name) for name in names}
        read_table = functools.cache(read_header)
        tensors = {
            path: _assemble_tensor(".".join(path), entry, files, folder.label, read_table)
            for path, entry in entries.items()
        }
        weights, beside = separate_weights(tensors, folder.label)
        state = [*entries, *(_read_entries(optimizer) if optimizer and _list_indexes(optimizer) else ())]
        shards: dict[str, list[str]] = {name: [] for name in names}
        return Checkpoint(
            folder.label,
            "dcp",
            weights,
            folder,
            shards,
            beside=beside,
            trainable=_find_trained(state, weights),
        )


_PIECE_FILE = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
_OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)?optim(izer)?\.")


class DistributedSafetensors(ShardedContainer):
    """What `HuggingFaceStorageWriter` leaves with `save_distributed`. The headers place the pieces."""

    name = "distributed-safetensors"

    def owns(self, file_name: str) -> bool:
        return bool(_PIECE_FILE.fullmatch(file_name))

    def read(self, folder: Folder, optimizer: Folder | None) -> Checkpoint:
        names = list(filter(self.owns, folder.files()))
        pieces: dict[str, dict[Shape, TensorRef]] = defaultdict(dict)
        for file in map(folder.file, names):
            table, metadata = read_header(file)
            with blame_file(file, _WRITER):
                places = parse_json(metadata["DCP_SHARDING_INFO"], f"the header of {file.label}")
                for name, piece in table.items():
                    offsets = as_shape(places[name]["saved_offsets"])
                    if len(offsets) != len(piece.shape) or (piece.numel and offsets in pieces[name]):
                        raise ValueError(f"a piece of {name} has no place of its own")
                    pieces[name] |= {offsets: piece} if piece.numel else {}
        tensors = {
            _split_optimizer_key(name): _join_chunks(name, own, _measure_pieces(own), folder.label)
            for name, own in pieces.items()
        }
        weights, beside = separate_weights(tensors, folder.label)
        return Checkpoint(folder.label, self.name, weights, folder, {n: [] for n in names}, beside=beside)


def _measure_pieces(pieces: dict[Shape, TensorRef]) -> Shape:
    ends = [map(sum, zip(offsets, piece.shape, strict=True)) for offsets, piece in pieces.items()]
    return tuple(map(max, zip(*ends, strict=False)))


def _split_optimizer_key(name: str) -> KeyPath:
    """The path of a name that was flattened, as far as it takes to tell optimizer state from weights."""
    return ("optimizer", name) if _OPTIMIZER_KEY.match(name) else (name,)


def _list_indexes(folder: Folder) -> list[str]:
    """The index files. A save without collectives leaves one for each process."""
    return [name for name in folder.files() if name.endswith(".metadata")]


def _read_entries(folder: Folder) -> dict[KeyPath, _Entry]:
    if not _list_indexes(folder):
        raise InputError(
            f"{folder.label} lacks .metadata, the index of its shards",
            code=Code.MISSING_SHARD,
            hint="It is written last, and `cp *` skips it. Copy it too, or use an earlier checkpoint.",
        )
    if folder.has(".metadata") and len(_list_indexes(folder)) > 1:
        raise InputError(
            f"{folder.label} holds the indexes of two saves, one for all processes and one for each",
            code=Code.BAD_SHARDS,
            details=_list_indexes(folder),
            hint="Delete those of the older save.",
        )
    entries: dict[KeyPath, _Entry] = {}
    for file in map(folder.file, _list_indexes(folder)):
        with blame_file(file, _WRITER):
            limits.check_pickle_size(file.size)
            _add_entries(entries, unpickle(file.read(0, file.size)).state, file.label)
    return entries


def _add_entries(entries: dict[KeyPath, _Entry], metadata: dict[str, Any], label: str) -> None:
    places = {
        (index.state["fqn"], as_shape(index.state.get("offset") or ())): place.state
        for index, place in metadata["storage_data"].items()
    }
    if any(place.get("transform_descriptors") for place in places.values()):
        raise UnsupportedError(
            f"{label} describes compressed or otherwise transformed shards",
            code=Code.UNSUPPORTED_LAYOUT,
            hint="Load them with the same extensions, and save them again without.",
        )
    paths = metadata.get("planner_data") or {}
    for name, stored in metadata["state_dict_metadata"].items():
        if not stored.qualified_name.endswith(".TensorStorageMetadata"):
            continue
        properties = stored.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        if not isinstance(dtype, DType):
            raise ValueError("a tensor has a dtype that is not known")
        path = tuple(map(spell_key, paths.get(name, _split_optimizer_key(name))))
        entry = entries.setdefault(path, _Entry(dtype, as_shape(stored.state["size"])))
        for chunk in stored.state["chunks"]:
            offsets, sizes = as_shape(chunk.state["offsets"]), as_shape(chunk.state["sizes"])
            if not path or not len(offsets) == len(sizes) == len(entry.shape):
                raise ValueError("a chunk has other axes than its tensor")
            if math.prod(sizes) and (place := places.get((name, offsets))):
                file, start, length = place["relative_path"], place["offset"], place["length"]
                entry.chunks[offsets] = _Chunk(
                    sizes, spell_key(file), as_count(start), as_count(length), name
                )


def _assemble_tensor(
    name: str, entry: _Entry, files: dict[str, InputFile], label: str, read_table: _TableReader
) -> TensorRef:
    if not math.prod(entry.shape):
        return views.zeros(entry.dtype, entry.shape)
    pieces: dict[Shape, TensorRef] = {}
    for offsets, chunk in entry.chunks.items():
        file = files[chunk.file]
        if chunk.offset + chunk.length > file.size:
            raise InputError(
                f"{file.label} is truncated", code=Code.TRUNCATED, hint="The save or copy did not finish."
            )
        pieces[offsets] = Deferred(
            entry.dtype,
            chunk.sizes,
            [file],
            functools.partial(_load_chunk, file, chunk, entry.dtype, read_table),
        )
    return _join_chunks(name, pieces, entry.shape, label)


def _join_chunks(name: str, pieces: dict[Shape, TensorRef], shape: Shape, label: str) -> TensorRef:
    try:
        return _join_pieces(pieces, shape, 0)
    except ValueError:
        raise InputError(
            f"{label}: the chunks of {name} do not add up to its shape, {list(shape)}",
            code=Code.MISSING_SHARD,
            hint="A process's files are missing, or the save did not finish.",
        ) from None


def _join_pieces(pieces: dict[Shape, TensorRef], shape: Shape, axis: int) -> TensorRef:
    """Pieces that start together on the axes before `axis`, joined on it and on all later ones."""
    if axis == len(shape):
        (piece,) = pieces.values()
        return piece
    bands: dict[int, dict[Shape, TensorRef]] = defaultdict(dict)
    for offsets, piece in pieces.items():
        bands[offsets[axis]][offsets] = piece
    parts: list[TensorRef] = []
    position = 0
    for start in sorted(bands):
        if start != position:
            raise ValueError("a gap or an overlap")
        parts.append(_join_pieces(bands[start], shape, axis + 1))
        position += parts[-1].shape[axis]
    if position != shape[axis]:
        raise ValueError("too short or too long")
    return views.join(parts, axis)


def _load_chunk(file: InputFile, chunk: _Chunk, dtype: DType, read_table: _TableReader) -> TensorRef:
    with blame_file(file, _WRITER):
        # With no room for a pickle around it, it is in the safetensors table that ends the file.
        if chunk.length == math.prod(chunk.sizes) * dtype.size:
            return read_table(file, chunk.offset)[0][chunk.name]
        return as_tensor(load_pickled(file, chunk.offset, chunk.length))


def _find_trained(paths: Iterable[Sequence[str]], weights: dict[str, TensorRef]) -> frozenset[str] | None:
    """The weights that have optimizer state, if that state goes by their names."""
    names = frozenset(path[-2] for path in paths if len(path) > 2 and path[-3] == "state")
    return names if names and names <= weights.keys() else None


_MODEL_FILE = re.compile(r"model_world_size_(\d{1,5})_rank_\d+\.pt")


class Verl(ShardedContainer):
    """verl's format: a torch file of DTensors for each process."""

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
            tensors = {
                spell_key(key): _join_local_tensors([state[key] for state in states]) for key in states[0]
            }
        return Checkpoint(folder.label, self.name, tensors, folder, {name: [] for name in names})


def _join_local_tensors(values: list[Any]) -> TensorRef:
    """Join the processes' pieces. An ordinary tensor, such as a buffer, is the same in every file."""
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
