"""From what the user typed to a `Checkpoint`: a file, an index, a folder or a Hub id."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from adapterctl.checkpoint import limits
from adapterctl.checkpoint.files import Folder, InputFile, LocalFolder, stays_inside
from adapterctl.checkpoint.safetensors import is_safetensors, read_safetensors
from adapterctl.checkpoint.shard_folders import (
    LATEST,
    STEP_FOLDER,
    find_shards,
    holds_shards,
    is_partial,
    open_shards,
)
from adapterctl.checkpoint.table import Checkpoint
from adapterctl.checkpoint.text import read_json_object, refuse_placeholder
from adapterctl.errors import InputError, UsageError, counted, first_few

Source = str | os.PathLike[str]
Prefer = Literal["adapter", "model", "shards"]

_ENDINGS = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json", ".pt")
_ADAPTER_FILES = [
    stem + end for stem in ("adapter_model", "pytorch_lora_weights", "adapters") for end in _ENDINGS
]
_MODEL_FILES = [
    stem + end
    for stem in ("model", "pytorch_model", "diffusion_pytorch_model", "pytorch_model_fsdp")
    for end in _ENDINGS
]
_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt)$")
_TRAINER_FILE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")
_SHARD = re.compile(r"-\d+-of-\d+\b")
_HUB_PATH = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(?P<inside>.*))?", re.ASCII)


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
    folder, name = locate(source, revision)
    return open_in(folder, name, prefer=prefer)


def path_text(source: Source) -> str:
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
    text = path_text(source)
    path = Path(os.path.expanduser(text))
    if text and os.path.isdir(path):
        return _locate_local_folder(path)
    if text and os.path.lexists(path) and (is_partial(path.name) or path.name == LATEST):
        return _locate_local_folder(path.parent)
    if text and os.path.lexists(path):
        return LocalFolder(path.parent), path.name
    found = _HUB_PATH.fullmatch(text)
    if found is None or not _may_be_on_hub(found["repo"], found["inside"]):
        raise InputError(
            f"{text or 'an empty path'} does not exist", code="not-found", hint="Check the path."
        )
    from adapterctl.checkpoint.hub import open_repository

    return _locate_inside(open_repository(found["repo"], revision), (found["inside"] or "").rstrip("/"))


def _may_be_on_hub(repo: str, inside: str | None) -> bool:
    """A longer path that starts in a local folder is a mistyped one, and the Hub need not hear of it."""
    owner, slash, _ = repo.partition("/")
    if inside is not None and (not slash or os.path.isdir(owner)):
        return False
    return not (_WEIGHT_FILE.search(repo) or repo.endswith(".json"))


def _locate_inside(repository: Folder, path: str) -> tuple[Folder, str | None]:
    if not path:
        return repository, None
    parent, _, name = path.rpartition("/")
    around = repository.sub(parent) if parent else repository
    if around.has(name):
        return around, None if is_partial(name) or name == LATEST else name
    if name not in around.folders():
        raise InputError(
            f"{repository.label} has no file or folder {path}",
            code="not-found",
            details=[*around.files(), *around.folders()],
            hint="Check the path and --revision.",
        )
    return _locate_folder(around.sub(name), around, name)


def _locate_local_folder(path: Path) -> tuple[Folder, str | None]:
    named = path.resolve() if path.name in ("", "..") else path
    return _locate_folder(LocalFolder(path), LocalFolder(named.parent), named.name)


def _locate_folder(folder: Folder, around: Folder, name: str) -> tuple[Folder, str | None]:
    """One step's shards count as a file of the folder around them, where trainers put the configs."""
    if not holds_shards(folder) or folder.has("adapter_config.json"):
        return folder, None
    if STEP_FOLDER.fullmatch(name) or around.has(LATEST) or around.has("adapter_config.json"):
        return around, name
    return folder, None


def open_in(
    folder: Folder, name: str | None = None, *, prefer: Prefer = "adapter", tag: str | None = None
) -> Checkpoint:
    """`name` is a file in `folder`, or a folder of shards. `tag` picks one step's shards."""
    if name is not None and not folder.has(name) and name in folder.folders() and tag in (None, name):
        return open_shards(folder, name, folder.sub(name).label)
    if tag is not None and name is not None:
        raise UsageError(f"--tag picks a step in a folder of several, and {name} is not one")
    if name is None and (
        tag or prefer == "shards" or not any(map(folder.has, _ADAPTER_FILES + _MODEL_FILES))
    ):
        step = find_shards(folder, tag)
        if step is not None:
            return open_shards(folder, step, folder.label)
    label = folder.label if name is None else folder.file(name).label
    owns_folder = name is None or name in _ADAPTER_FILES or name in _MODEL_FILES
    if name in ("adapter_config.json", "config.json"):
        return open_in(folder, prefer="model" if name == "config.json" else "adapter")
    name = name or _weight_file(folder, prefer)
    checkpoint = Checkpoint(label, "", {}, folder, owns_folder=owns_folder)
    if name.endswith(".json"):
        _add_indexed(checkpoint, folder, name)
    else:
        _add_file(checkpoint, folder.file(name), name)
    return checkpoint


def has_weights(folder: Folder) -> bool:
    return bool(_weight_files(folder))


def _weight_files(folder: Folder) -> list[str]:
    return [name for name in folder.files() if _WEIGHT_FILE.search(name) and not _TRAINER_FILE.match(name)]


def _weight_file(folder: Folder, prefer: Prefer) -> str:
    names = set(folder.files())
    for name in _ADAPTER_FILES + _MODEL_FILES if prefer == "adapter" else _MODEL_FILES + _ADAPTER_FILES:
        if name in names:
            return name
    indexes = [name for name in sorted(names) if re.search(r"\.index(\.\w+)?\.json$", name)]
    others = indexes or _weight_files(folder)
    if not indexes and any(_SHARD.search(name) for name in others):
        raise InputError(
            f"{folder.label} holds shards but no index file",
            code="missing-shard",
            hint="The save or download did not finish. Get the *.index.json file and all its shards.",
        )
    if len(others) == 1:
        return others[0]
    if others:
        raise InputError(
            f"{folder.label} holds several weight files",
            code="ambiguous",
            details=others,
            hint="Name one of them.",
        )
    inner = [
        name
        for name in folder.folders()
        if not name.startswith(".") and (has_weights(folder.sub(name)) or folder.sub(name).has(LATEST))
    ]
    raise InputError(
        f"{folder.label} holds no weight file",
        code="no-weights",
        hint=f"Name one of its subfolders: {', '.join(first_few(inner))}."
        if inner
        else "Name a folder with a .safetensors or .bin file in it.",
    )


def _add_file(checkpoint: Checkpoint, file: InputFile, name: str) -> None:
    head = file.read(0, 64)
    refuse_placeholder(file.label, head)
    if head.startswith(b"GGUF"):
        raise InputError(
            f"{file.label} is a GGUF file, which adapterctl writes but does not read",
            code="bad-format",
            hint="Use the safetensors files that it was made from.",
        )
    if is_safetensors(head) and not head.startswith(b"PK\x03\x04"):
        checkpoint.format = "safetensors"
        tensors, metadata = read_safetensors(file)
        checkpoint.metadata.update(metadata)
    else:
        from adapterctl.checkpoint.pickled import is_pickled, read_pickled

        if not is_pickled(head):
            raise InputError(
                f"{file.label} is neither a safetensors file nor a torch file",
                code="bad-format",
                hint="Check the path; if it is right, the file is damaged and must be fetched again.",
            )
        checkpoint.format = "torch"
        tensors, beside = read_pickled(file)
        checkpoint.beside.update(beside)
    if twice := [key for key in tensors if key in checkpoint.tensors]:
        raise InputError(
            f"{file.label} repeats {counted(len(twice), 'tensor')} of another shard",
            code="bad-index",
            details=twice,
            hint="The shards come from different saves. Get them again.",
        )
    checkpoint.tensors.update(tensors)
    checkpoint.shards[name] = list(tensors)
    if len(checkpoint.tensors) > limits.TENSORS:
        raise InputError(f"{checkpoint.label} holds more than {limits.TENSORS:,} tensors", code="limit")


def _add_indexed(checkpoint: Checkpoint, folder: Folder, index_name: str) -> None:
    index = folder.file(index_name)
    weight_map = read_json_object(index).get("weight_map")
    if (
        not weight_map
        or not isinstance(weight_map, dict)
        or not all(isinstance(v, str) for v in weight_map.values())
    ):
        raise InputError(
            f"{index.label} is not an index: it has no weight_map of tensor names to files",
            code="bad-index",
            hint="Name the model's folder, its *.index.json file or a weight file.",
        )
    shards = sorted(set(weight_map.values()))
    if outside := [name for name in shards if not stays_inside(name)]:
        raise InputError(
            f"{index.label} names files outside its folder",
            code="bad-index",
            details=outside,
            hint="Put the shards beside the index, and name them without a path.",
        )
    if missing := [name for name in shards if not folder.has(name)]:
        raise InputError(
            f"{index.label}: {len(missing)} of {counted(len(shards), 'shard')} missing",
            code="missing-shard",
            details=missing,
            hint="The save, copy or download did not finish; get the missing files.",
        )
    for name in shards:
        _add_file(checkpoint, folder.file(name), name)
    if absent := [
        f"{key} (in {shard})" for key, shard in weight_map.items() if key not in checkpoint.tensors
    ]:
        raise InputError(
            f"{index.label} lists {counted(len(absent), 'tensor')} that no shard holds",
            code="bad-index",
            details=absent,
            hint="The index and the shards come from different saves. Get them again.",
        )
