"""Checkpoints of which each process saved a part: ZeRO, FSDP and verl. A tensor is a view of its pieces."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from adapterctl.containers import unpickler
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.safetensors import read_header
from adapterctl.containers.torch_files import KeyPath, blame_file, load_pickled, separate_weights, spell_key
from adapterctl.containers.unpickler import Pickled, StandIn, as_count, as_shape, as_tensor
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, explain_input, stays_inside
from adapterctl.storage.text import parse_json, read_text
from adapterctl.tensors import Deferred, DType, Shape, TensorRef, views
from adapterctl.text import counted

LATEST = "latest"
ONE_SAVE = re.compile(r"global_step.*|pytorch_model.*")
"""What DeepSpeed and accelerate call the folder of one save."""
_OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_0)?")
_DCP_FILE = re.compile(r"(__\d+)?\.metadata|__\d+_\d+\.distcp")
_ZERO_FILE = re.compile(r"(.*_)?mp_rank_\d+_(model|optim)_states\.pt")
_VERL_FILE = re.compile(r"model_world_size_(\d{1,5})_rank_\d+\.pt")
_PIECE_FILE = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
_VERL_ADAPTER = "lora_adapter"


def is_partial(name: str) -> bool:
    """Whether a file means nothing without the other files of its folder."""
    if _ZERO_FILE.fullmatch(name):
        return "zero_pp_rank_" in name
    return any(kind.fullmatch(name) for kind in _READERS)


def holds_shards(folder: Folder) -> bool:
    return _find_kind(folder) is not None


def _find_kind(folder: Folder) -> re.Pattern[str] | None:
    names = folder.files()
    return next((kind for kind in _READERS if any(map(kind.fullmatch, names))), None)


def find_shards(folder: Folder, tag: str | None = None) -> str | None:
    """The subfolder with the shards, "" if they lie in `folder` itself, or None if there are none."""
    if tag is None and holds_shards(folder):
        return ""
    markers = list(filter(folder.has, (LATEST, "latest_universal")))
    steps = [
        name
        for name in folder.folders()
        if tag is not None or markers or ONE_SAVE.fullmatch(name) or name == "model"
        if not _OPTIMIZER_FOLDER.match(name) and holds_shards(folder.sub(name))
    ]
    if tag is None and not (steps and markers):
        if len(steps) < 2:
            return next(iter(steps), None)
        message = f"{folder.label} holds the shards of several steps, and no `{LATEST}` file"
        raise InputError(
            message, code=Code.AMBIGUOUS, details=steps, hint="Pick one with --tag, or name its folder."
        )
    wanted = read_text(folder.file(markers[0])).strip() if tag is None else tag.rstrip("/")
    if wanted not in steps:
        namer = "--tag" if tag else f"`{LATEST}`"
        raise InputError(
            f"{folder.label} holds no shards in {wanted[:80]}, which {namer} names",
            code=Code.MISSING_SHARD,
            details=steps,
            hint="Pick one of these with --tag." if steps else "Name the folder that DeepSpeed saved into.",
        )
    return wanted


def open_shards(folder: Folder, step: str, label: str, wants_adapter: bool = False) -> Checkpoint:
    """Open the `step` that `find_shards` gave. Side files are looked for in `folder`."""
    inner = folder.sub(step) if step else folder
    if (kind := _find_kind(inner)) is None:
        raise InputError(f"{inner.label} holds no shards", code=Code.MISSING_SHARD, hint="Check the path.")
    # The shards hold the whole base too, which is rarely meant.
    if wants_adapter and not step and kind is _VERL_FILE and _VERL_ADAPTER in folder.folders():
        raise InputError(
            f"{folder.label} holds verl's shards, with the adapter in a subfolder",
            code=Code.AMBIGUOUS,
            hint=f"Name {folder.label}/{_VERL_ADAPTER}, or take the adapter out of the shards "
            "with `adapterctl extract`.",
        )
    checkpoint = Checkpoint(label, "", {}, folder, is_sharded=True)
    names = _READERS[kind](inner, checkpoint)
    checkpoint.shards = {f"{step}/{name}" if step else name: [] for name in names}
    return checkpoint


def _open_all(folder: Folder, names: list[str], advice: str = "") -> list[InputFile]:
    """Open the files of all processes, or name those that are missing."""
    if missing := [name for name in names if not stays_inside(name) or not folder.has(name)]:
        what = missing[0] if len(missing) == 1 else counted(len(missing), "shard file")
        raise InputError(
            f"{folder.label} lacks {what}",
            code=Code.MISSING_SHARD,
            details=missing,
            hint=f"Each process writes its own files. Copy them from every node into this folder.{advice}",
        )
    return list(map(folder.file, names))


_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_RANK_NAME = "zero_pp_rank_{}_mp_rank_00_{}_states.pt"
_RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d{1,9})_mp_rank_00_(model|optim)_states\.pt")
_OTHER_LAYOUTS = {
    r"(.*_)?mp_rank_(?!00_)\d+_\w+_states\.pt": "tensor or pipeline parallelism",
    r"layer_\d+-model_\w+\.pt": "pipeline parallelism",
    r"(expp_rank|layer_\d+_expert)_\w+\.pt": "expert parallelism",
    r"offloaded_tensors": "NVMe offloading",
}
_DEEPSPEED = "DeepSpeed"
_UNIVERSAL = "zero"
"""Where `ds_to_universal` puts a folder for each parameter, in the place of the optimizer's files."""


def _read_zero(folder: Folder, checkpoint: Checkpoint) -> list[str]:
    """Read DeepSpeed's ZeRO shards. Each trained tensor is a view of the processes' master weights."""
    for name, pattern in itertools.product([*folder.files(), *folder.folders()], _OTHER_LAYOUTS):
        if re.fullmatch(pattern, name):
            raise _explain_layout(folder.label, f"{_OTHER_LAYOUTS[pattern]} ({name})")
    zero = _Zero(folder)
    tensors = zero.tensors | zero.view_frozen() | (trained := dict(zero.view_trained()))
    for alias, name in zero.aliases.items():
        if name not in tensors:  # A frozen weight that the save left out, but for its second name.
            tensors.pop(alias, None)
        elif alias not in trained:
            tensors[alias] = tensors[name]
    checkpoint.format, checkpoint.tensors, checkpoint.has_master_weights = "zero", tensors, bool(trained)
    if zero.groups:
        aliases = {alias for alias, name in zero.aliases.items() if name in trained}
        checkpoint.trainable = frozenset(trained) | aliases
    return zero.names


class _Zero:
    """What the first process's model file says, and the files of all processes."""

    def __init__(self, folder: Folder) -> None:
        found = [match for name in folder.files() if (match := _RANK_FILE.fullmatch(name))]
        kinds = {match[3] for match in found}
        self.is_stage_3 = "model" in kinds
        self.is_universal = _UNIVERSAL in folder.folders() and "optim" not in kinds
        first = _RANK_NAME.format(0, "model")
        if not self.is_stage_3:
            first = _WHOLE_MODEL if folder.has(_WHOLE_MODEL) else f"{_WHOLE_MODEL}, or {first}"
        self._read_state(*_open_all(folder, [first]))
        count = max([self.processes, *(int(match[2]) + 1 for match in found), 1])
        if count > limits.TENSORS:
            raise InputError(f"{folder.label} claims to come from {count:,} processes", code=Code.LIMIT)

        prefix = "bf16_" if any(match[1] for match in found) else ""
        models = [_RANK_NAME.format(n, "model") for n in range(count)] if self.is_stage_3 else [first]
        optimizers = [prefix + _RANK_NAME.format(n, "optim") for n in range(count if self.groups else 0)]
        if self.is_universal:
            optimizers = [f"{_UNIVERSAL}/{name}/fp32.pt" for group in self.groups for name in group]
        self.names = models + optimizers
        advice = f" Or name its {_WHOLE_MODEL}, which holds the weights in the training dtype."
        files = _open_all(folder, self.names, "" if self.is_stage_3 else advice)
        self.models, self.optimizers = files[: len(models)], files[len(models) :]

    def _read_state(self, file: InputFile) -> None:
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

    def view_frozen(self) -> dict[str, TensorRef]:
        """Stage 3's frozen tensors. The other processes' model files are opened only when one is read."""
        files, shapes = self.models, self.frozen if self.is_stage_3 else {}
        load_state = functools.cache(lambda rank: load_pickled(files[rank]) if rank else self.state)

        def view_fragment(rank: int, name: str) -> TensorRef:
            with blame_file(files[rank], _DEEPSPEED):
                piece = as_tensor(load_state(rank)["frozen_param_fragments"][name])
                return views.window(piece, 0, (-(-math.prod(shapes[name]) // len(files)),))

        def join(name: str) -> TensorRef:
            fragments = [view_fragment(rank, name) for rank in range(len(files))]
            return views.reshape(views.join(fragments), shapes[name])

        return {
            name: Deferred(view_fragment(0, name).dtype, shape, files, functools.partial(join, name))
            for name, shape in shapes.items()
        }

    def view_trained(self) -> Iterator[tuple[str, TensorRef]]:
        if self.is_universal:
            shapes = [item for group in self.groups for item in group.items()]
            for (name, shape), file in zip(shapes, self.optimizers, strict=True):
                yield name, self._view_whole(file, name, shape)
            return
        states = list(map(self._read_vectors, self.optimizers))
        for index, group in enumerate(self.groups):
            parts, paddings = [vectors[index] for vectors, _ in states], states[-1][1]
            if self.is_stage_3:
                yield from self._split_by_parameter(parts, group)
            else:
                yield from self._split_by_group(parts, group, paddings[index] if paddings[index:] else [])

    def _view_whole(self, file: InputFile, name: str, shape: Shape) -> TensorRef:
        with blame_file(file, _DEEPSPEED):
            value = load_pickled(file)
            tensor = as_tensor(value["param"] if isinstance(value, dict) else value)
            # With this setting DeepSpeed's converter cuts at the wrong places. The model's file is right.
            if self.is_round_robin and not self.is_stage_3:
                tensor = self.tensors[name]
        if tensor.numel != math.prod(shape):
            raise _explain_mismatch(file, f"holds {tensor.numel:,} values for a tensor of {list(shape)}")
        return views.reshape(tensor, shape)

    def _read_vectors(self, file: InputFile) -> tuple[list[TensorRef], list[list[int]]]:
        """For each group, one process's master weights, and the padding after each parameter."""
        with blame_file(file, _DEEPSPEED):
            state, size = load_pickled(file)["optimizer_state_dict"], len(self.optimizers)
            counts = state["partition_count"]
            counts = set(map(as_count, counts if isinstance(counts, list) else [counts]))
            if state.get("ds_zero_partition_groups") or len(counts) > 1:
                raise _explain_layout(file.label, "expert parallelism")
            if (count := counts.pop()) != size:
                problem = f"is one of {count} parts, but the model ran on {size} processes"
                raise _explain_mismatch(file, problem)
            flat = state["fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"]
            vectors = [views.flatten(as_tensor(vector)) for vector in flat]
            if len(vectors) != len(self.groups):
                problem = f"holds {counted(len(vectors), 'group')} for the model's {len(self.groups)}"
                raise _explain_mismatch(file, problem)
            return vectors, [[*map(as_count, one)] for one in state.get("param_alignment_paddings") or ()]

    def _split_by_parameter(self, parts: list[TensorRef], shapes: _Shapes) -> Iterator[tuple[str, TensorRef]]:
        """Split stage 3's vectors, in which every process holds an equal slice of each parameter."""
        lengths = [-(-math.prod(shape) // len(parts)) for shape in shapes.values()]
        *offsets, needed = itertools.accumulate(lengths, initial=0)
        for file, part in zip(self.optimizers, parts, strict=True):
            if part.numel != needed:
                raise _explain_mismatch(file, f"holds {part.numel:,} values where the model needs {needed:,}")
        for (name, shape), offset, length in zip(shapes.items(), offsets, lengths, strict=True):
            slices = [views.window(part, offset, (length,)) for part in parts]
            yield name, views.reshape(views.join(slices), shape)

    def _split_by_group(
        self, parts: list[TensorRef], shapes: _Shapes, paddings: list[int]
    ) -> Iterator[tuple[str, TensorRef]]:
        """Split the vector of stages 1 and 2, in which parameters lie end to end across the processes."""
        whole, offset = views.join(parts), 0
        needed = sum(map(math.prod, shapes.values())) + sum(paddings)
        # Some optimizers keep the padding that makes a group divide among the processes.
        if not 0 <= whole.numel - needed < 2 * len(parts) or len(paddings) not in (0, len(shapes)):
            problem = f"and its peers hold {whole.numel:,} values where the model needs {needed:,}"
            raise _explain_mismatch(self.optimizers[0], problem)
        for (name, shape), padding in itertools.zip_longest(shapes.items(), paddings):
            yield name, views.window(whole, offset, shape)
            offset += math.prod(shape) + (padding or 0)


_Shapes = dict[str, Shape]


def _as_name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a parameter's name is not text")
    return value


def _as_shapes(entries: Any) -> _Shapes:
    return {_as_name(name): as_shape(shape) for name, shape in entries.items()}


def _explain_layout(label: str, layout: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} was saved with {layout}, and only plain ZeRO shards can be put together offline",
        code=Code.UNSUPPORTED_LAYOUT,
        hint="Resume the run with the same settings, and save a gathered state dict from it.",
    )


def _explain_mismatch(file: InputFile, problem: str) -> InputError:
    return explain_input(Code.BAD_SHARDS, f"{file.label} {problem}")


_DCP = "torch.distributed.checkpoint"
_OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)?optim(izer)?\.")


class _Chunk(NamedTuple):
    name: str
    sizes: Shape
    file: str
    offset: int
    length: int


class _Entry(NamedTuple):
    dtype: DType
    shape: Shape
    chunks: dict[Shape, _Chunk]
    """By the position of their first element."""


def _read_dcp(folder: Folder, checkpoint: Checkpoint) -> list[str]:
    """Read torch.distributed.checkpoint's chunks. The optimizer's state tells what was trained."""
    if not (entries := _read_entries(folder)) and not _list_indexes(folder):
        raise InputError(
            f"{folder.label} lacks .metadata, the index of its shards",
            code=Code.MISSING_SHARD,
            hint="It is written last, and `cp *` skips it. Copy it too, or use an earlier checkpoint.",
        )
    names = sorted({chunk.file for entry in entries.values() for chunk in entry.chunks.values()})
    files, read_table = dict(zip(names, _open_all(folder, names), strict=True)), functools.cache(read_header)

    def load(chunk: _Chunk, dtype: DType) -> TensorRef:
        with blame_file(file := files[chunk.file], _DCP):
            # With no room for a pickle around it, it is in the safetensors table that ends the file.
            if chunk.length == math.prod(chunk.sizes) * dtype.size:
                return read_table(file, chunk.offset).tensors[chunk.name]
            return as_tensor(load_pickled(file, chunk.offset, chunk.length))

    def defer(chunk: _Chunk, dtype: DType) -> TensorRef:
        files[chunk.file].require_size(chunk.offset + chunk.length)
        return Deferred(dtype, chunk.sizes, [files[chunk.file]], functools.partial(load, chunk, dtype))

    tensors = {}
    for path, (dtype, shape, chunks) in entries.items():
        pieces = {offsets: defer(chunk, dtype) for offsets, chunk in chunks.items()}
        is_empty, name = not math.prod(shape), ".".join(path)
        tensors[path] = views.zeros(dtype, shape) if is_empty else _join_chunks(folder, name, pieces, shape)
    checkpoint.format = "dcp"
    checkpoint.tensors, checkpoint.beside = separate_weights(tensors, folder.label)
    assert checkpoint.folder is not None
    apart = next(filter(_OPTIMIZER_FOLDER.fullmatch, checkpoint.folder.folders()), None)
    state = [*entries, *(_read_entries(checkpoint.folder.sub(apart)) if apart else ())]
    trained = frozenset(path[-2] for path in state if len(path) > 2 and path[-3] == "state")
    # The state may go by numbers, and not by the weights' names.
    checkpoint.trainable = trained if trained and trained <= checkpoint.tensors.keys() else None
    return names


def _list_indexes(folder: Folder) -> list[str]:
    """The index files. A save without collectives leaves one for each process."""
    return [name for name in folder.files() if name.endswith(".metadata")]


def _read_entries(folder: Folder) -> dict[KeyPath, _Entry]:
    if len(indexes := _list_indexes(folder)) > 1 and folder.has(".metadata"):
        message = f"{folder.label} holds the indexes of two saves, one for all processes and one for each"
        raise InputError(
            message, code=Code.BAD_SHARDS, details=indexes, hint="Delete those of the older save."
        )
    entries: dict[KeyPath, _Entry] = {}
    for file in map(folder.file, indexes):
        with blame_file(file, _DCP):
            limits.check_pickle_size(file.size)
            _add_entries(entries, unpickler.unpickle(file.read(0, file.size)).state, file.label)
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
        dtype = unpickler.as_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])
        path = tuple(map(spell_key, paths.get(name, _split_optimizer_key(name))))
        entry = entries.setdefault(path, _Entry(dtype, as_shape(stored.state["size"]), {}))
        for chunk in stored.state["chunks"]:
            offsets, sizes = as_shape(chunk.state["offsets"]), as_shape(chunk.state["sizes"])
            if not path or not len(offsets) == len(sizes) == len(entry.shape):
                raise ValueError("a chunk has other axes than its tensor")
            if math.prod(sizes) and (place := places.get((name, offsets))):
                start, length = as_count(place["offset"]), as_count(place["length"])
                entry.chunks[offsets] = _Chunk(name, sizes, spell_key(place["relative_path"]), start, length)


def _split_optimizer_key(name: str) -> KeyPath:
    """The path of a name that was flattened, as far as it takes to tell optimizer state from weights."""
    return ("optimizer", name) if _OPTIMIZER_KEY.match(name) else (name,)


def _join_chunks(folder: Folder, name: str, pieces: dict[Shape, TensorRef], shape: Shape) -> TensorRef:
    def join(pieces: dict[Shape, TensorRef], axis: int) -> TensorRef:
        """Join pieces that start together on the axes before `axis`, on it and on all later ones."""
        if axis == len(shape):
            (piece,) = pieces.values()
            return piece
        bands: dict[int, dict[Shape, TensorRef]] = defaultdict(dict)
        for offsets, piece in sorted(pieces.items()):
            bands[offsets[axis]][offsets] = piece
        parts = [join(band, axis + 1) for band in bands.values()]
        if [*bands, shape[axis]] != [0, *itertools.accumulate(part.shape[axis] for part in parts)]:
            raise ValueError("a gap or an overlap")
        return views.join(parts, axis)

    try:
        return join(pieces, 0)
    except ValueError:
        message = f"{folder.label}: the chunks of {name} do not add up to its shape, {list(shape)}"
        raise explain_input(Code.MISSING_SHARD, message) from None


def _read_pieces(folder: Folder, checkpoint: Checkpoint) -> list[str]:
    """Read what `HuggingFaceStorageWriter` leaves with `save_distributed`. The headers place the pieces."""
    names = list(filter(_PIECE_FILE.fullmatch, folder.files()))
    pieces: dict[str, dict[Shape, TensorRef]] = defaultdict(dict)
    for file in map(folder.file, names):
        contents = read_header(file)
        with blame_file(file, _DCP):
            places = parse_json(contents.metadata["DCP_SHARDING_INFO"], f"the header of {file.label}")
            for name, piece in contents.tensors.items():
                offsets = as_shape(places[name]["saved_offsets"])
                if len(offsets) != len(piece.shape) or (piece.numel and offsets in pieces[name]):
                    raise ValueError(f"a piece of {name} has no place of its own")
                pieces[name] |= {offsets: piece} if piece.numel else {}
    tensors = {}
    for name, own in pieces.items():
        ends = [map(sum, zip(offsets, piece.shape, strict=True)) for offsets, piece in own.items()]
        shape = tuple(map(max, zip(*ends, strict=False)))
        tensors[_split_optimizer_key(name)] = _join_chunks(folder, name, own, shape)
    checkpoint.format = "distributed-safetensors"
    checkpoint.tensors, checkpoint.beside = separate_weights(tensors, folder.label)
    return names


def _read_verl(folder: Folder, checkpoint: Checkpoint) -> list[str]:
    """Read verl's format: a torch file of DTensors for each process."""
    sizes = sorted({int(found[1]) for found in map(_VERL_FILE.fullmatch, folder.files()) if found})
    if len(sizes) > 1:
        raise InputError(
            f"{folder.label} holds the shards of runs on {' and on '.join(map(str, sizes))} processes",
            code=Code.AMBIGUOUS,
            hint="Move the files of one run into a folder of their own.",
        )
    names = [f"model_world_size_{sizes[0]}_rank_{process}.pt" for process in range(max(1, sizes[0]))]
    states = [load_pickled(file) for file in _open_all(folder, names)]
    checkpoint.format = "verl"
    with blame_file(folder.file(names[0]), "verl"):
        for key in states[0]:
            checkpoint.tensors[spell_key(key)] = _join_local_tensors([state[key] for state in states])
    return names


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


_READERS = {_DCP_FILE: _read_dcp, _ZERO_FILE: _read_zero, _VERL_FILE: _read_verl, _PIECE_FILE: _read_pieces}
"""By the names of each format's files. A reader fills a checkpoint and returns the names that it used."""
