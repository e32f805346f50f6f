"""From what the user typed to a `Checkpoint`: a file, an index, a folder or a Hub id."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sharded.folders import (
    LATEST,
    STEP_FOLDER,
    find_shards,
    holds_shards,
    is_partial,
    open_shards,
)
from adapterctl.containers.weight_files import SHARD_NUMBER, add_file, add_indexed, add_numbered
from adapterctl.errors import Code, InputError, UsageError, first_few
from adapterctl.storage.files import Folder, LocalFolder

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
_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt)$", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar)$", re.IGNORECASE)
_INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
_TRAINER_FILE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states")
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
            f"{text or 'an empty path'} does not exist", code=Code.NOT_FOUND, hint="Check the path."
        )
    from adapterctl.storage.hub.folder import open_repository

    return _locate_inside(open_repository(found["repo"], revision), (found["inside"] or "").rstrip("/"))


def _may_be_on_hub(repo: str, inside: str | None) -> bool:
    """A longer path that starts in a local folder is a mistyped one, and the Hub need not hear of it."""
    owner, slash, _ = repo.partition("/")
    if inside is not None and (not slash or os.path.isdir(owner)):
        return False
    return not (_WEIGHT_FILE.search(repo) or _ARCHIVE.search(repo) or repo.endswith(".json"))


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
            code=Code.NOT_FOUND,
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
    owns_folder = name is None or name.lower() in _ADAPTER_FILES + _MODEL_FILES
    if name in ("adapter_config.json", "config.json"):
        return open_in(folder, prefer="model" if name == "config.json" else "adapter")
    names = [name] if name else _choose_weights(folder, prefer)
    checkpoint = Checkpoint(label, "", {}, folder, owns_folder=owns_folder)
    if names[0].lower().endswith(".json"):
        add_indexed(checkpoint, folder, names[0])
    elif name is None and SHARD_NUMBER.search(names[0]):
        add_numbered(checkpoint, folder, names)
    else:
        add_file(checkpoint, folder.file(names[0]), names[0])
    return checkpoint


def has_weights(folder: Folder) -> bool:
    return bool(_weight_files(folder))


def _weight_files(folder: Folder) -> list[str]:
    return [name for name in folder.files() if _WEIGHT_FILE.search(name) and not _TRAINER_FILE.match(name)]


def _choose_weights(folder: Folder, prefer: Prefer) -> list[str]:
    """One weight file, one index, or the shards of a set that has no index."""
    standard = _ADAPTER_FILES + _MODEL_FILES if prefer == "adapter" else _MODEL_FILES + _ADAPTER_FILES
    spellings = {name.lower(): name for name in folder.files()}  # Lower case sorts last, and so wins.
    if found := next(filter(None, map(spellings.get, standard)), None):
        return [found]
    indexes = [name for name in folder.files() if _INDEX.search(name)]
    sets: dict[str, list[str]] = {}
    for name in indexes or _weight_files(folder):
        sets.setdefault(SHARD_NUMBER.sub("", name), []).append(name)
    if len(sets) == 1:
        return sets.popitem()[1]
    if shards := next(filter(None, map(sets.get, standard)), None):
        return shards
    others = indexes or _weight_files(folder)
    if others:
        raise InputError(
            f"{folder.label} holds several weight files",
            code=Code.AMBIGUOUS,
            details=others,
            hint="Name one of them.",
        )
    raise InputError(f"{folder.label} holds no weight file", code=Code.NO_WEIGHTS, hint=_where_else(folder))


def _where_else(folder: Folder) -> str:
    inner = [
        name
        for name in folder.folders()
        if not name.startswith(".") and (has_weights(folder.sub(name)) or folder.sub(name).has(LATEST))
    ]
    if inner:
        return f"Name one of its subfolders: {', '.join(first_few(inner))}."
    if archive := next(filter(_ARCHIVE.search, folder.files()), None):
        return f"Unpack {archive}, and name the folder or the file that comes out."
    return "Name a folder with a .safetensors or .bin file in it."
