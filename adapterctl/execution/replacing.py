"""What `--force` may delete: the files of one model or adapter, and those that would be written again."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from adapterctl.containers.sidecars import is_loader_file
from adapterctl.containers.weight_files import SHARD_NUMBER
from adapterctl.dialects.diffusion.components import is_component
from adapterctl.dialects.peft.companions import COMPANIONS
from adapterctl.storage.files import LocalFile, is_listed, is_report
from adapterctl.storage.text import read_json_object

STAGE_SUFFIX = ".adapterctl-stage"
ENTRY_POINTS = ("config.json", "adapter_config.json", "model_index.json")
"""The files that loaders start from."""

_WEIGHTS = re.compile(
    r"(pytorch_)?(?P<stem>.+?)(\.(fp16|bf16|fp32))?\.(?P<format>safetensors|bin|gguf)(\.index(\.\w+)?\.json)?"
)
_STEMS_OF_BIN_FILES = ("model", "adapter_model", "diffusion_pytorch_model", "lora_weights")
_SAVED_WITH_WEIGHTS = re.compile(
    r"(scheduler|quant|quantize)_config\.json|vit_names\.json|training_args\.bin|\.gitattributes"
    r"|\w+\.jinja"
)
_LITTER = (".DS_Store", "Thumbs.db", "__pycache__")


def list_entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.name not in (STAGE_SUFFIX, "lost+found"))


def find_strangers(folder: Path, written: Collection[str], is_part: bool = False) -> Iterator[str]:
    """The entries that must not be deleted. A folder's name ends in `/`.

    `written` names the new output's files. A folder that `is_part` of a model may have no weights of its own.
    """
    entries = [entry for entry in list_entries(folder) if entry.name not in _LITTER and is_listed(entry.name)]
    folders = [entry.name for entry in entries if entry.is_dir() and not entry.is_symlink()]
    files = [entry.name for entry in entries if entry.name not in folders]
    inside = {name: _names_under(name, written) for name in folders}
    models = set(filter(None, map(_model_of, files)))
    components = _list_components(folder, folders, has_weights=bool(models))
    layers = [name for name in folders if (models or is_part) and _is_layer(folder, name)]
    if len(models) > 1 or components or any(inside[name] for name in folders if name not in layers):
        models &= set(map(_model_of, written))  # There are several, so none is the folder's one model.

    for name in files:
        if model := _model_of(name):
            belongs = model in models
        else:
            belongs = bool(models or components or is_part) and _is_side_file(folder / name)
        if not belongs and name not in written:
            yield name
    for name in folders:
        if inside[name] or name in (*components, *layers):
            strangers = find_strangers(folder / name, inside[name], name in (*components, *layers))
            yield from (f"{name}/{stranger}" for stranger in strangers)
        else:
            yield f"{name}/"


def _names_under(folder: str, names: Collection[str]) -> list[str]:
    return [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]


def _model_of(name: str) -> str | None:
    """For a weight file or an index, what it has in common with that model's other shards and formats."""
    found = _WEIGHTS.fullmatch(SHARD_NUMBER.sub("", name.lower()))
    if found is None or name in COMPANIONS or "/" in name:
        return None
    if found["format"] == "bin" and found["stem"] not in _STEMS_OF_BIN_FILES:
        return None
    return name if found["format"] == "gguf" else found["stem"]


def _list_components(folder: Path, folders: list[str], has_weights: bool) -> list[str]:
    """A pipeline has a subfolder for each of its models, and so may an adapter for one."""
    if (folder / "model_index.json").is_file():
        index = read_json_object(LocalFile(folder / "model_index.json"))
        return [name for name in folders if name in index]
    adapted = [name for name in folders if (folder / name / "adapter_config.json").is_file()]
    return [] if has_weights else list(filter(is_component, adapted))


def _is_layer(folder: Path, name: str) -> bool:
    """sentence-transformers numbers the folders of its layers, but so do people their own."""
    return is_loader_file(f"{name}/") and (not name[0].isdigit() or (folder / "modules.json").exists())


def _is_side_file(path: Path) -> bool:
    name = path.name
    if name.endswith(".py"):  # A model's code cannot be told from a script that exists nowhere else.
        return False
    if name in (*ENTRY_POINTS, *COMPANIONS) or is_loader_file(name) or _SAVED_WITH_WEIGHTS.fullmatch(name):
        return True
    return path.is_file() and is_report(path)
