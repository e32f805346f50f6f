"""From what the user typed to a `Checkpoint`: a file, an index, a folder, a Hub id or a step of a run."""

import functools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from adapterctl.containers.checkpoint import Checkpoint, Container, Source
from adapterctl.containers.gguf_header import Header
from adapterctl.containers.registry import CONTAINERS, is_export, list_standard_names, list_suffixes
from adapterctl.containers.shards import LATEST, ONE_SAVE, find_shards, holds_shards, is_partial, open_shards
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.storage import limits
from adapterctl.storage.files import Folder, InputFile, explain_input, stays_inside
from adapterctl.storage.names import ADAPTER_CONFIG, ARCHIVE_SUFFIXES, ENTRY_POINTS, MODEL_CONFIG
from adapterctl.storage.registry import find_input
from adapterctl.storage.text import as_number, explain_archive, read_json_object, refuse_placeholder
from adapterctl.text import counted, first_few

Prefer = Literal["adapter", "model", "shards"]

_ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights", "adapters")
_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "pytorch_model_fsdp", "consolidated")
_LIBRARY_DEPTH = 6  # Links can form a loop.
_INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
_LAUNCH = re.compile(r"v\d+-\d{8}-\d{6}")
_TRAINER_FILE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")


@dataclass(frozen=True)
class Located:
    """A source whose folder is already open."""

    source: Source
    folder: Folder
    name: str | None

    def __fspath__(self) -> str:
        return os.fspath(self.source)


def open_checkpoint(source: Source, *, revision: str | None = None, prefer: Prefer = "adapter") -> Checkpoint:
    """Read the headers. `prefer` decides where a folder holds an adapter, a model or shards together."""
    return open_in(*locate(source, revision), prefer=prefer)


def spell_path(source: Source) -> str:
    if not isinstance(source, (str, os.PathLike)):
        raise UsageError(
            f"a path or a Hub id is expected, not a {type(source).__name__}",
            hint="Save it with save_pretrained and pass that folder. adapterctl.live takes models in memory.",
        )
    return os.fspath(source)


def locate(source: Source, revision: str | None = None) -> tuple[Folder, str | None]:
    """The folder that `source` names, or the folder and name of its file. A local path wins."""
    if isinstance(source, Located):
        return source.folder, source.name
    file_suffixes = (*list_suffixes(with_exports=True), *ARCHIVE_SUFFIXES, ".json")
    folder, name = find_input(spell_path(source), revision, file_suffixes)
    if name is not None and not is_partial(name) and name != LATEST:
        return folder, name
    folder = _enter_run(folder)
    around = folder.parent
    if around is None or not holds_shards(folder) or folder.has(ADAPTER_CONFIG):
        return folder, None
    # One step's shards count as a file of the folder around them, where trainers put the configs.
    if ONE_SAVE.fullmatch(folder.name) or around.has(LATEST) or around.has(ADAPTER_CONFIG):
        return around, folder.name
    return folder, None


def _enter_run(folder: Folder) -> Folder:
    """The run inside ms-swift's output folder, which has a subfolder for each launch. Or else `folder`."""
    runs = [name for name in folder.folders() if _LAUNCH.fullmatch(name) and list_steps(folder.sub(name))]
    if not runs or has_weights(folder) or list_steps(folder):
        return folder
    if len(runs) > 1:
        raise explain_input(Code.AMBIGUOUS, f"{folder.label} holds {len(runs)} runs", runs)
    return folder.sub(runs[0])


def _list_standard(prefer: Prefer = "adapter") -> list[str]:
    """The names under which loaders look for a folder's weights, the preferred kind first."""
    stems = _ADAPTER_STEMS + _MODEL_STEMS if prefer == "adapter" else _MODEL_STEMS + _ADAPTER_STEMS
    return [*list_standard_names(stems), "lit_model.pth.lora"]


def open_in(
    folder: Folder, name: str | None = None, *, prefer: Prefer = "adapter", tag: str | None = None
) -> Checkpoint:
    """Open the weights in `folder`, or its file or folder of shards `name`. `tag` picks one step's shards."""
    if name is not None and not folder.has(name) and name in folder.folders() and tag in (None, name):
        return open_shards(folder, name, folder.sub(name).label)
    if tag is not None and name is not None:
        raise UsageError(f"--tag picks a step in a folder of several, and {name} is not one")
    if name in (ADAPTER_CONFIG, MODEL_CONFIG):
        folder.file(name)  # Raises if it is not there.
        name, prefer = None, "model" if name == MODEL_CONFIG else "adapter"
    may_be_shards = name is None and (tag or prefer == "shards" or not any(map(folder.has, _list_standard())))
    if may_be_shards and (step := find_shards(folder, tag)) is not None:
        return open_shards(folder, step, folder.label, wants_adapter=prefer == "adapter")
    return _open_files(folder, name, [name] if name else _choose_weights(folder, prefer))


def _open_files(folder: Folder, typed: str | None, names: list[str]) -> Checkpoint:
    """Open the files `names`. `typed` is the one that the user has named, if it was not their folder."""
    first = names[0]
    if is_export(first):  # Any one file of a split model stands for all of them.
        label, pattern = folder.file(first).label, SHARD_NUMBER.sub("*", first)
        split = [name for name in folder.files() if SHARD_NUMBER.sub("*", name) == pattern]
        return replace(read_weights(folder, split or [first], label), owns_folder=False)
    label, is_index = folder.file(typed).label if typed else folder.label, first.lower().endswith(".json")
    if not typed and not is_index and SHARD_NUMBER.search(first):
        _require_whole_set(folder, names)
    checkpoint = _read_indexed(folder, first, label) if is_index else read_weights(folder, names, label)
    return replace(checkpoint, owns_folder=not typed or typed.lower() in _list_standard())


def _require_whole_set(folder: Folder, names: list[str]) -> None:
    """Raise unless these shards, which have no index, are as many as their names say."""
    numbers = sorted((int(found[1]), int(found[2])) for found in map(SHARD_NUMBER.search, names) if found)
    total = max(last for _, last in numbers)
    expected = range(min(1, numbers[0][0]), total + 1)  # Most writers count from 1, and gpt-oss from 0.
    if len(names) != len(expected) or numbers != [(number, total) for number in expected]:
        raise InputError(
            f"{folder.label} has no index file, and its shards are not a whole set of {len(expected)}",
            code=Code.MISSING_SHARD,
            details=names,
            hint="The save or download did not finish. Get the *.index.json file and all its shards.",
        )


def has_weights(folder: Folder) -> bool:
    return bool(_list_weight_files(folder))


def _list_weight_files(folder: Folder) -> list[str]:
    names = [name for name in folder.files() if not _TRAINER_FILE.match(name)]
    return [name for name in names if name.lower().endswith(list_suffixes())]


def _choose_weights(folder: Folder, prefer: Prefer) -> list[str]:
    """One weight file, one index, or the shards of a set that has no index."""
    standard, files = _list_standard(prefer), folder.files()
    spellings = {name.lower(): name for name in files}  # Lower case sorts last, and so wins.
    found = next(filter(None, map(spellings.get, standard)), None)
    if found and not found.startswith("consolidated"):  # Mistral's own file yields even to unindexed shards.
        return [found]
    others = [*filter(_INDEX.search, files)] or _list_weight_files(folder) or [*filter(is_export, files)]
    if not others:
        hint = _suggest_other_place(folder)
        raise InputError(f"{folder.label} holds no weight file", code=Code.NO_WEIGHTS, hint=hint)
    sets: dict[str, list[str]] = {}
    for name in others:
        sets.setdefault(SHARD_NUMBER.sub("", name), []).append(name)
    if shards := others if len(sets) == 1 else next(filter(None, map(sets.get, standard)), None):
        return shards
    raise explain_input(Code.AMBIGUOUS, f"{folder.label} holds several weight files", others)


def _suggest_other_place(folder: Folder) -> str:
    inner = [
        name
        for name in folder.folders()
        if not name.startswith(".")
        if has_weights(sub := folder.sub(name)) or sub.has(LATEST) or holds_shards(sub)
    ]
    if steps := list_steps(folder):
        names = ", ".join(first_few([saved.folder.name for saved in steps]))
        return f"Pass --checkpoint best, last or a step's number, or name one of its subfolders: {names}."
    if inner:
        return f"Name one of its subfolders: {', '.join(first_few(inner))}."
    if archives := [name for name in folder.files() if name.lower().endswith(ARCHIVE_SUFFIXES)]:
        return f"Unpack {archives[0]}, and name the folder or the file that comes out."
    return "Name a folder with a .safetensors, .bin or .gguf file in it."


SHARD_NUMBER = re.compile(r"-(\d{1,9})-of-(\d{1,9})\b")

# Zip is not here: torch files are zip archives too.
_ARCHIVES = {
    "tar": re.compile(rb".{257}ustar", re.DOTALL),
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh\d1AY"),
    "xz": re.compile(rb"\xfd7zXZ"),
    "Zstandard": re.compile(rb"\x28\xb5\x2f\xfd"),
    "7-Zip": re.compile(rb"7z\xbc\xaf"),
    "RAR": re.compile(rb"Rar!\x1a"),
}
_HEAD_BYTES = 512


def read_weights(folder: Folder, names: list[str], label: str) -> Checkpoint:
    """Read one weight file, or all the shards of a set."""
    checkpoint = Checkpoint(label, "", {}, folder)
    for name in names:
        file = folder.file(name)
        container = _recognise_container(file)
        contents = container.read(file)
        if checkpoint.shards and bool(contents.header) != bool(checkpoint.header):
            raise explain_input(Code.BAD_INDEX, f"{file.label} is in another format than the other shards")
        if twice := [key for key in contents.tensors if key in checkpoint.tensors]:
            message = f"{file.label} repeats {counted(len(twice), 'tensor')} of another shard"
            raise explain_input(Code.BAD_INDEX, message, twice)
        checkpoint.format = container.name
        checkpoint.tensors |= contents.tensors
        checkpoint.metadata |= contents.metadata
        checkpoint.beside |= contents.beside
        if header := contents.header:  # The first file of a split model has the entries.
            first = checkpoint.header or header
            checkpoint.header = Header(first.entries, first.stored | header.stored)
        checkpoint.shards[name] = list(contents.tensors)
        if len(checkpoint.tensors) > limits.TENSORS:
            raise limits.explain_excess(label, f"more than {limits.TENSORS:,} tensors")
    container.require_whole(checkpoint)
    return checkpoint


def _recognise_container(file: InputFile) -> Container:
    head = file.read(0, _HEAD_BYTES)
    refuse_placeholder(file.label, head)
    for container in reversed(CONTAINERS):  # Safetensors has no magic number, and so is asked last.
        if container.recognises(head):
            return container
    if kind := next((kind for kind, magic in _ARCHIVES.items() if magic.match(head)), None):
        raise explain_archive(file.label, kind)
    raise InputError(
        f"{file.label} is neither a safetensors file nor a torch file",
        code=Code.BAD_FORMAT,
        hint="Check the path. If it is right, the file is damaged and must be fetched again.",
    )


def _read_indexed(folder: Folder, index_name: str, label: str) -> Checkpoint:
    index = folder.file(index_name)
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise InputError(
            f"{index.label} is not an index: it has no weight_map of tensor names to files",
            code=Code.BAD_INDEX,
            hint="Name the model's folder, its *.index.json file or a weight file.",
        )
    shards = sorted(set(weight_map.values()))
    if outside := [name for name in shards if not stays_inside(name)]:
        raise InputError(
            f"{index.label} names files outside its folder",
            code=Code.BAD_INDEX,
            details=outside,
            hint="Put the shards beside the index, and name them without a path.",
        )
    if missing := [name for name in shards if not folder.has(name)]:
        message = f"{index.label} lists {counted(len(shards), 'shard')}, and its folder lacks {len(missing)}"
        raise explain_input(Code.MISSING_SHARD, message, missing)
    checkpoint = read_weights(folder, shards, label)
    if absent := [f"{key} (in {name})" for key, name in weight_map.items() if key not in checkpoint.tensors]:
        message = f"{index.label} lists {counted(len(absent), 'tensor')} that no shard holds"
        raise explain_input(Code.BAD_INDEX, message, absent)
    return checkpoint


STEP_NAME = re.compile(r"checkpoint-(\d{1,15})")
_STATE = "trainer_state.json"
_NO_LOSS = re.compile(r"[+-]?(nan|inf|infinity)|", re.IGNORECASE)


@dataclass
class SavedStep:
    step: int
    folder: Folder

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        return read_json_object(self.folder.file(_STATE)) if self.folder.has(_STATE) else {}

    @property
    def train_loss(self) -> float | None:
        """The last training loss that was logged up to this step."""
        logged = self.read_log("loss")
        return _as_loss(logged[max(logged)]) if logged else None

    @property
    def eval_loss(self) -> float | None:
        """The loss of an evaluation at this very step. No other speaks for these weights."""
        logged = self.read_log("eval_loss")
        return _as_loss(logged[self.step]) if self.step in logged else None

    def read_log(self, metric: str) -> dict[float, Any]:
        """A metric's values up to this step, by their steps."""
        history = self.state.get("log_history")
        return {
            step: entry[metric]
            for entry in (history if isinstance(history, list) else ())
            if isinstance(entry, dict) and entry.get(metric) is not None
            if (step := as_number(entry.get("step"))) is not None and step <= self.step
        }


def _as_loss(value: Any) -> float:
    return math.nan if (number := as_number(value)) is None else float(number)


def list_steps(folder: Folder) -> list[SavedStep]:
    """A run's saved steps, in the order of training. Any other folder has none."""
    found = filter(None, map(STEP_NAME.fullmatch, folder.folders()))
    return sorted((SavedStep(int(name[1]), folder.sub(name[0])) for name in found), key=lambda s: s.step)


def list_homes(checkpoint: Checkpoint) -> list[Folder]:
    """The checkpoint's folder, and then those around it in which the same run saved files.

    Those are the run's folder around a step, and the folder around an adapter that peft saved by name.
    """
    homes = [checkpoint.folder] if checkpoint.folder and checkpoint.owns_folder else []
    homes += [checkpoint.outer] if homes and checkpoint.outer else []
    while homes and len(homes) < 3 and (around := homes[-1].parent):
        if not (STEP_NAME.fullmatch(homes[-1].name) or STEP_NAME.fullmatch(around.name)):
            break
        if around.path and not os.access(around.path, os.R_OK):
            break
        homes.append(around)
    return homes


def choose_step(run: Folder, steps: list[SavedStep], choice: str) -> tuple[SavedStep, str]:
    """Choose `best`, `last` or a step's number, and give the reason in a report's words."""
    if choice == "best":
        return find_best_step(run, steps)
    if choice == "last":
        return steps[-1], f"the last of {len(steps)}"
    for saved in steps:
        if saved.step == int(choice):
            return saved, f"one of {len(steps)}"
    raise _make_choice_error(f"{run.label} has no checkpoint of step {choice}", Code.NOT_FOUND, steps)


def find_best_step(run: Folder, steps: list[SavedStep]) -> tuple[SavedStep, str]:
    """The trainer's own choice, which follows `metric_for_best_model`, or else the lowest eval_loss."""
    state = next((saved.state for saved in reversed(steps) if saved.state), {})
    if named := re.search(rf"{STEP_NAME.pattern}[/\\]*$", str(state.get("best_model_checkpoint"))):
        best = next((saved for saved in steps if saved.step == int(named[1])), None)
        if best is None:
            message = f"the trainer's best checkpoint, of step {named[1]}, is no longer in {run.label}"
            raise _make_choice_error(message, Code.NO_BEST_CHECKPOINT, steps)
        score = as_number(state.get("best_metric"))
        if score is None:
            return best, f"the trainer's best of {len(steps)}"
        metric = "eval_loss" if score == best.eval_loss else "the trainer's metric"
        return best, f"{metric} {score:.3g}, the best of {len(steps)}"
    losses = []
    for place, saved in enumerate(steps):
        value = saved.read_log("eval_loss").get(saved.step, math.nan)
        if (loss := as_number(value)) is not None:
            losses.append((loss, place))
        elif not _NO_LOSS.fullmatch(str(value)):
            message = f"a {_STATE} in {run.label} has an eval_loss that is no number: {value!s:.40}"
            raise _make_choice_error(message, Code.NO_BEST_CHECKPOINT, steps)
    if not losses:
        message = f"no {_STATE} in {run.label} names a best checkpoint or has an eval_loss for its step"
        raise _make_choice_error(message, Code.NO_BEST_CHECKPOINT, steps)
    loss, place = min(losses)
    among = f"{len(steps)}" if len(losses) == len(steps) else f"the {len(losses)} that were evaluated"
    return steps[place], f"eval_loss {loss:.3g}, the best of {among}"


def _make_choice_error(message: str, code: Code, steps: list[SavedStep]) -> InputError:
    hint = "Pass --checkpoint last, or the number of one of these steps."
    return InputError(message, code=code, details=[saved.folder.label for saved in steps], hint=hint)


def list_library(source: Source, revision: str | None = None) -> dict[str, Located]:
    """List the members of a folder of LoRA files, by their paths in it. Any other input has none."""
    folder, file_name = locate(source, revision)
    if file_name or _is_one_checkpoint(folder) or list_steps(folder) or find_shards(folder) is not None:
        return {}
    members = dict(_list_members(folder, "", _LIBRARY_DEPTH))
    places = Counter(path.rpartition("/")[0] for path, member in members.items() if member.name)
    # One file in each subfolder is how named adapters and a pipeline's components are saved.
    return members if places.total() > 1 and (places[""] or max(places.values()) > 1) else {}


def _is_one_checkpoint(folder: Folder) -> bool:
    standard = {*_list_standard(), *ENTRY_POINTS}
    return any(
        name.lower() in standard or _INDEX.search(name) or SHARD_NUMBER.search(name)
        for name in folder.files()
    )


def _list_members(folder: Folder, start: str, depth: int) -> Iterator[tuple[str, Located]]:
    for name in _list_weight_files(folder):
        yield start + name, Located(folder.file(name).label, folder, name)
    for name in folder.folders() if depth else ():
        if name.startswith("."):
            continue
        if _is_one_checkpoint(inner := folder.sub(name)):
            yield start + name, Located(inner.label, inner, None)
        else:
            yield from _list_members(inner, f"{start}{name}/", depth - 1)
