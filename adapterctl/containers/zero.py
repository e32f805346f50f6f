"""DeepSpeed ZeRO checkpoints. Each trained tensor is a view of the processes' master weights."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, ShardedContainer, explain_missing_shards
from adapterctl.containers.torch_files import blame_file, load_pickled
from adapterctl.containers.unpickler import Pickled, as_count, as_shape, as_tensor
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, stays_inside
from adapterctl.tensors import views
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
_WRITER = "DeepSpeed"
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
        with blame_file(file, _WRITER):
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
        with blame_file(file, _WRITER):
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
        with blame_file(file, _WRITER):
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
        with blame_file(files[process], _WRITER):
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
