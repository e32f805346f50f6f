"""What `--force` may delete: the files of one model or adapter, and those that would be written again."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from adapterctl.architectures.diffusion.components import is_component
from adapterctl.containers.registry import find_by_name
from adapterctl.containers.sidecars import is_loader_file
from adapterctl.containers.weight_files import SHARD_NUMBER
from adapterctl.dialects.peft.companions import COMPANIONS
from adapterctl.errors import InputError
from adapterctl.storage.files import Folder, is_listed, starts_as_report
from adapterctl.storage.names import ADAPTER_CONFIG, ENTRY_POINTS, PIPELINE_INDEX, RECEIPT
from adapterctl.storage.text import read_json_object

_WEIGHTS = re.compile(
    r"(pytorch_)?(?P<stem>.+?)(\.(fp16|bf16|fp32))?(?P<suffix>\.\w+)(\.index(\.\w+)?\.json)?"
)
_USUAL_STEMS = ("model", "adapter_model", "diffusion_pytorch_model", "lora_weights")
_SAVED_WITH_WEIGHTS = re.compile(
    r"(scheduler|quant|quantize)_config\.json|vit_names\.json|training_args\.bin|\.gitattributes"
    r"|\w+\.jinja"
)
_LITTER = (".DS_Store", "Thumbs.db", "__pycache__")


def find_strangers(folder: Folder, written: Collection[str], is_part: bool = False) -> Iterator[str]:
    """The entries that must not be deleted. A folder's name ends in `/`.

    `written` names the new output's files. A folder that `is_part` of a model may have no weights of its own.
    """
    files, folders = (
        [name for name in names if name not in _LITTER and is_listed(name)]
        for names in (folder.files(), folder.folders())
    )
    inside = {name: _list_names_under(name, written) for name in folders}
    models = set(filter(None, map(_identify_model, files)))
    components = _list_components(folder, folders, has_weights=bool(models))
    layers = [name for name in folders if (models or is_part) and _is_layer(folder, name)]
    if len(models) > 1 or components or any(inside[name] for name in folders if name not in layers):
        models &= set(map(_identify_model, written))  # There are several, so none is the folder's one model.

    for name in files:
        if model := _identify_model(name):
            belongs = model in models
        else:
            belongs = bool(models or components or is_part) and _is_side_file(folder, name)
        if not belongs and name not in written:
            yield name
    for name in folders:
        if inside[name] or name in (*components, *layers):
            strangers = find_strangers(folder.sub(name), inside[name], name in (*components, *layers))
            yield from (f"{name}/{stranger}" for stranger in strangers)
        else:
            yield f"{name}/"


def _list_names_under(folder: str, names: Collection[str]) -> list[str]:
    return [name.removeprefix(f"{folder}/") for name in names if name.startswith(f"{folder}/")]


def _identify_model(name: str) -> str | None:
    """For a weight file or an index, what it has in common with that model's other shards and formats."""
    found = _WEIGHTS.fullmatch(SHARD_NUMBER.sub("", name.lower()))
    container = find_by_name(found["suffix"]) if found else None
    if found is None or container is None or name in COMPANIONS or "/" in name:
        return None
    if not container.stands_alone and found["stem"] not in _USUAL_STEMS:  # Any data may end in `.bin`.
        return None
    return name if container.is_self_contained else found["stem"]


def _list_components(folder: Folder, folders: list[str], has_weights: bool) -> list[str]:
    """A pipeline has a subfolder for each of its models, and so may an adapter for one."""
    if folder.has(PIPELINE_INDEX):
        index = read_json_object(folder.file(PIPELINE_INDEX))
        return [name for name in folders if name in index]
    adapted = [name for name in folders if folder.sub(name).has(ADAPTER_CONFIG)]
    return [] if has_weights else list(filter(is_component, adapted))


def _is_layer(folder: Folder, name: str) -> bool:
    """sentence-transformers numbers the folders of its layers, but so do people their own."""
    return is_loader_file(f"{name}/") and (not name[0].isdigit() or folder.has("modules.json"))


def _is_side_file(folder: Folder, name: str) -> bool:
    if name.endswith(".py"):  # A model's code cannot be told from a script that exists nowhere else.
        return False
    if (
        name in (*ENTRY_POINTS, *COMPANIONS, RECEIPT)
        or is_loader_file(name)
        or _SAVED_WITH_WEIGHTS.fullmatch(name)
    ):
        return True
    try:
        return starts_as_report(folder.file(name).read(0, 16))
    except InputError:  # A broken link, a pipe, or a file that we may not read.
        return False
