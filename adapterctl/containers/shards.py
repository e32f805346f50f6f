"""Checkpoints of which each process saved a part: ZeRO, FSDP and verl. A tensor is a view of its pieces."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, ShardedContainer
from adapterctl.containers.safetensors import read_header
from adapterctl.containers.torch_files import (
    KeyPath,
    blame_file,
    load_pickled,
    separate_weights,
    spell_key,
)
from adapterctl.containers.unpickler import Pickled, StandIn, as_count, as_shape, as_tensor, unpickle
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, stays_inside
from adapterctl.storage.text import (
    parse_json,
    read_text,
)
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import Deferred, Shape, TensorRef
from adapterctl.text import counted

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_SHARD_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d{1,9})_mp_rank_00_(model|optim)_states\.pt")
_OTHER_LAYOUTS = {
    r"(.*_)?mp_rank_(?!00_)\d+_\w+_states\.pt": "tensor or pipeline parallelism",
    r"layer_\d+-model_\w+\.pt": "pipeline parallelism",
    r"(expp_rank|layer_\d+_expert)_\w+\.pt": "expert parallelism",
    r"offloaded_tensors": "NVMe offloading",
}
_DEEPSPEED = "DeepSpeed"
_UNIVERSAL = "zero"
"""Where `ds_to_universal` puts a folder for each parameter, in the place of the optimizer's files."""

Shapes = dict[str, Shape]


class Zero(ShardedContainer):
    name = "zero"

    def owns(self, file_name: str) -> bool:
        return bool(re.fullmatch(r"(.*_)?mp_rank_\d+_(model|optim)_states\.pt", file_name))

    def is_partial(self, file_name: str) -> bool:
        return self.owns(file_name) and "zero_pp_rank_" in file_name

    def read(self, folder: Folder, optimizer: Folder | None) -> Checkpoint:
        _refuse_other_layouts(folder)
        found = [match for name in folder.files() if (match := _SHARD_FILE.fullmatch(name))]
        partitioned = any(match[3] == "model" for match in found)
        first = _name_shard(0, "model") if partitioned else _WHOLE_MODEL
        if not folder.has(first):
            raise explain_missing_shards(
                folder, [first] if partitioned else [f"{first}, or {_name_shard(0, 'model')}"]
            )
        model = _ModelState(folder.file(first))
        is_universal = _UNIVERSAL in folder.folders() and not any(match[3] == "optim" for match in found)
        model_files, optimizer_files = _list_files(folder, found, model, partitioned, is_universal)
        if is_universal:
            trained = _read_universal(folder, optimizer_files, model, partitioned)
        else:
            trained = _read_master_weights([*map(folder.file, optimizer_files)], model.groups, partitioned)
        tensors = model.tensors
        if partitioned:
            tensors |= _read_frozen([*map(folder.file, model_files)], model.state, model.frozen)
        tensors |= trained
        for alias, name in model.aliases.items():
            if name not in tensors:  # A frozen weight that the save left out, but for its second name.
                tensors.pop(alias, None)
            elif alias not in trained:
                tensors[alias] = tensors[name]
        checkpoint = Checkpoint(
            folder.label, "zero", tensors, folder, {n: [] for n in model_files + optimizer_files}
        )
        if not model.groups:
            return checkpoint
        trainable = frozenset(trained) | {alias for alias, name in model.aliases.items() if name in trained}
        return replace(checkpoint, trainable=trainable, has_master_weights=bool(trainable))


class _ModelState:
    """What the first process's model file says."""

    def __init__(self, file: InputFile) -> None:
        with blame_file(file, _DEEPSPEED):
            state = self.state = load_pickled(file)
            module, shared = state["module"], state.get("shared_params") or {}
            self.tensors = {_as_name(n): one.tensor for n, one in module.items() if isinstance(one, Pickled)}
            self.groups = [_as_shapes(group) for group in state.get("param_shapes") or ()]
            self.frozen = _as_shapes(state.get("frozen_param_shapes") or {})
            self.aliases = {_as_name(alias): _as_name(name) for alias, name in shared.items()}
            self.processes = as_count(state.get("dp_world_size", 1))
            settings = (state.get("ds_config") or {}).get("zero_optimization")
            self.is_round_robin = isinstance(settings, dict) and bool(settings.get("round_robin_gradients"))


def _list_files(
    folder: Folder, found: list[re.Match[str]], model: _ModelState, partitioned: bool, is_universal: bool
) -> tuple[list[str], list[str]]:
    """The model files and the optimizer files of all processes. Raises if one is missing."""
    count = max([model.processes, *(int(match[2]) + 1 for match in found), 1])
    if count > limits.TENSORS:
        raise InputError(f"{folder.label} claims to come from {count:,} processes", code=Code.LIMIT)
    prefix = "bf16_" if any(match[1] for match in found) else ""
    models = [_name_shard(process, "model") for process in range(count)] if partitioned else [_WHOLE_MODEL]
    optimizers = [prefix + _name_shard(process, "optim") for process in range(count)] if model.groups else []
    if is_universal:
        optimizers = [f"{_UNIVERSAL}/{name}/fp32.pt" for group in model.groups for name in group]
    if missing := [name for name in models + optimizers if not stays_inside(name) or not folder.has(name)]:
        advice = f" Or name its {_WHOLE_MODEL}, which holds the weights in the training dtype."
        raise explain_missing_shards(folder, missing, "" if partitioned else advice)
    return models, optimizers


def _read_universal(
    folder: Folder, paths: Sequence[str], model: _ModelState, partitioned: bool
) -> dict[str, TensorRef]:
    shapes = [item for group in model.groups for item in group.items()]
    tensors = {}
    for (name, shape), file in zip(shapes, map(folder.file, paths), strict=True):
        with blame_file(file, _DEEPSPEED):
            value = load_pickled(file)
            tensor = as_tensor(value["param"] if isinstance(value, dict) else value)
            # With this setting DeepSpeed's converter cuts at the wrong places. The model's file is right.
            if model.is_round_robin and not partitioned:
                tensor = model.tensors[name]
        if tensor.numel != math.prod(shape):
            raise _explain_mismatch(file, f"holds {tensor.numel:,} values for a tensor of {list(shape)}")
        tensors[name] = views.reshape(tensor, shape)
    return tensors


def _read_master_weights(
    files: Sequence[InputFile], groups: Sequence[Shapes], partitioned: bool
) -> dict[str, TensorRef]:
    vectors: list[list[TensorRef]] = []
    paddings: list[list[int]] = []
    for file in files:
        with blame_file(file, _DEEPSPEED):
            state = load_pickled(file)["optimizer_state_dict"]
            counts = state["partition_count"]
            counts = set(map(as_count, counts if isinstance(counts, list) else [counts]))
            if state.get("ds_zero_partition_groups") or len(counts) > 1:
                raise _explain_layout(file.label, "expert parallelism")
            if counts != {len(files)}:
                raise _explain_mismatch(
                    file, f"is one of {counts.pop()} parts, but the model ran on {len(files)} processes"
                )
            flat = state["fp32_flat_groups" if partitioned else "single_partition_of_fp32_groups"]
            vectors.append([views.reshape(vector, (vector.numel,)) for vector in map(as_tensor, flat)])
            paddings = [[*map(as_count, group)] for group in state.get("param_alignment_paddings") or ()]
        if len(vectors[-1]) != len(groups):
            raise _explain_mismatch(
                file, f"holds {counted(len(vectors[-1]), 'group')} for the model's {len(groups)}"
            )
    tensors: dict[str, TensorRef] = {}
    for index, shapes in enumerate(groups):
        parts = [of_process[index] for of_process in vectors]
        if partitioned:
            tensors.update(_split_by_parameter(files, parts, shapes))
        else:
            tensors.update(_split_by_group(files, parts, shapes, paddings[index] if paddings[index:] else []))
    return tensors


def _split_by_parameter(
    files: Sequence[InputFile], parts: Sequence[TensorRef], shapes: Shapes
) -> Iterator[tuple[str, TensorRef]]:
    """Split stage 3's vectors, in which every process holds an equal slice of each parameter."""
    lengths = [_count_slice(shape, len(parts)) for shape in shapes.values()]
    for file, part in zip(files, parts, strict=True):
        if part.numel != sum(lengths):
            raise _explain_mismatch(
                file, f"holds {part.numel:,} values where the model needs {sum(lengths):,}"
            )
    offset = 0
    for (name, shape), length in zip(shapes.items(), lengths, strict=True):
        yield (
            name,
            views.window(views.join([views.window(part, offset, (length,)) for part in parts]), 0, shape),
        )
        offset += length


def _split_by_group(
    files: Sequence[InputFile], parts: Sequence[TensorRef], shapes: Shapes, paddings: Sequence[int]
) -> Iterator[tuple[str, TensorRef]]:
    """Split the vector of stages 1 and 2, in which parameters lie end to end across the processes."""
    whole = views.join(parts)
    needed = sum(map(math.prod, shapes.values())) + sum(paddings)
    # Some optimizers keep the padding that makes a group divide among the processes.
    if not 0 <= whole.numel - needed < 2 * len(parts) or len(paddings) not in (0, len(shapes)):
        raise _explain_mismatch(
            files[0], f"and its peers hold {whole.numel:,} values where the model needs {needed:,}"
        )
    offset = 0
    for index, (name, shape) in enumerate(shapes.items()):
        yield name, views.window(whole, offset, shape)
        offset += math.prod(shape) + (paddings[index] if paddings else 0)


def _read_frozen(files: Sequence[InputFile], first_state: Any, shapes: Shapes) -> dict[str, TensorRef]:
    """Stage 3's frozen tensors. The other processes' model files are opened only when one is read."""

    @functools.cache
    def load_state(process: int) -> Any:
        return load_pickled(files[process]) if process else first_state

    def read_fragment(process: int, name: str) -> TensorRef:
        with blame_file(files[process], _DEEPSPEED):
            piece = as_tensor(load_state(process)["frozen_param_fragments"][name])
            return views.window(piece, 0, (_count_slice(shapes[name], len(files)),))

    def make_finder(name: str) -> Callable[[], TensorRef]:
        return lambda: views.window(
            views.join([read_fragment(process, name) for process in range(len(files))]), 0, shapes[name]
        )

    return {
        name: Deferred(read_fragment(0, name).dtype, shapes[name], files, make_finder(name))
        for name in shapes
    }


def _count_slice(shape: Shape, processes: int) -> int:
    return -(-math.prod(shape) // processes)


def _name_shard(process: int, kind: str) -> str:
    return f"zero_pp_rank_{process}_mp_rank_00_{kind}_states.pt"


def _as_name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a parameter's name is not text")
    return value


def _as_shapes(entries: Any) -> Shapes:
    return {_as_name(name): as_shape(shape) for name, shape in entries.items()}


def _refuse_other_layouts(folder: Folder) -> None:
    for name in (*folder.files(), *folder.folders()):
        for pattern, layout in _OTHER_LAYOUTS.items():
            if re.fullmatch(pattern, name):
                raise _explain_layout(folder.label, f"{layout} ({name})")


def _explain_layout(label: str, layout: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} was saved with {layout}, and only plain ZeRO shards can be put together offline",
        code=Code.UNSUPPORTED_LAYOUT,
        hint="Resume the run with the same settings, and save a gathered state dict from it.",
    )


def _explain_mismatch(file: InputFile, problem: str) -> InputError:
    return InputError(
        f"{file.label} {problem}",
        code=Code.BAD_SHARDS,
        hint="The files come from different saves. Copy one step's folder again.",
    )


_DCP = "torch.distributed.checkpoint"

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
            with blame_file(file, _DCP):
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
        with blame_file(file, _DCP):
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
    with blame_file(file, _DCP):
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


def explain_missing_shards(folder: Folder, names: list[str], advice: str = "") -> InputError:
    return InputError(
        f"{folder.label} lacks {names[0] if len(names) == 1 else counted(len(names), 'shard file')}",
        code=Code.MISSING_SHARD,
        details=names,
        hint=f"Each process writes its own files. Copy them from every node into this folder.{advice}",
    )


SHARDED_CONTAINERS: list[ShardedContainer] = [Dcp(), Zero(), Verl(), DistributedSafetensors()]


LATEST = "latest"

_LATEST_UNIVERSAL = "latest_universal"

STEP_FOLDER = re.compile(r"global_step.*|pytorch_model.*")
"""What DeepSpeed and accelerate call the folder of one save."""

_OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_0)?")


def is_partial(name: str) -> bool:
    """Whether a file means nothing without the other files of its folder."""
    return any(container.is_partial(name) for container in SHARDED_CONTAINERS)


def holds_shards(folder: Folder) -> bool:
    return _find_container(folder) is not None


def _find_container(folder: Folder) -> ShardedContainer | None:
    names = folder.files()
    return next((container for container in SHARDED_CONTAINERS if any(map(container.owns, names))), None)


def find_shards(folder: Folder, tag: str | None = None) -> str | None:
    """The subfolder with the shards, "" if they lie in `folder` itself, or None if there are none."""
    if tag is None and holds_shards(folder):
        return ""
    markers = list(filter(folder.has, (LATEST, _LATEST_UNIVERSAL)))
    steps = _list_step_folders(folder, any_name=tag is not None or bool(markers))
    wanted = tag and tag.rstrip("/")
    if tag is None and steps and markers:
        wanted = read_text(folder.file(markers[0])).strip()
    if wanted is None and len(steps) < 2:
        return next(iter(steps), None)
    if wanted is None:
        raise InputError(
            f"{folder.label} holds the shards of several steps, and no `{LATEST}` file",
            code=Code.AMBIGUOUS,
            details=steps,
            hint="Pick one with --tag, or name its folder.",
        )
    if wanted not in steps:
        namer = "--tag" if tag else f"`{LATEST}`"
        raise InputError(
            f"{folder.label} holds no shards in {wanted[:80]}, which {namer} names",
            code=Code.MISSING_SHARD,
            details=steps,
            hint="Pick one of these with --tag." if steps else "Name the folder that DeepSpeed saved into.",
        )
    return wanted


def _list_step_folders(folder: Folder, any_name: bool) -> list[str]:
    names = [name for name in folder.folders() if any_name or STEP_FOLDER.fullmatch(name) or name == "model"]
    return [name for name in names if not _OPTIMIZER_FOLDER.match(name) and holds_shards(folder.sub(name))]


def point_to_adapter(folder: Folder) -> None:
    """Raise if the adapter lies beside the shards. They hold the whole base too, which is rarely meant."""
    container = _find_container(folder)
    if container and container.adapter_folder in folder.folders():
        raise InputError(
            f"{folder.label} holds {container.name}'s shards, with the adapter in a subfolder",
            code=Code.AMBIGUOUS,
            hint=f"Name {folder.label}/{container.adapter_folder}, or take the adapter out of the shards "
            "with `adapterctl extract`.",
        )


def open_shards(folder: Folder, step: str, label: str) -> Checkpoint:
    """Open the `step` that `find_shards` gave. Side files are looked for in `folder`."""
    inner = folder.sub(step) if step else folder
    optimizers = [folder.sub(name) for name in folder.folders() if _OPTIMIZER_FOLDER.fullmatch(name)]
    container = _find_container(inner)
    if container is None:
        raise InputError(f"{inner.label} holds no shards", code=Code.MISSING_SHARD, hint="Check the path.")
    checkpoint = container.read(inner, next(iter(optimizers), None))
    shards: dict[str, list[str]] = {f"{step}/{name}" if step else name: [] for name in checkpoint.shards}
    return replace(checkpoint, label=label, folder=folder, shards=shards, is_sharded=True)
