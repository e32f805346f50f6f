"""The files around the weights: which ones belong beside new weights, and why each of the others does not."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.loader_files import (
    EMBEDDER_FILE,
    LICENCE_FILE,
    MODEL_PART,
    PROCESSOR_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    find_named_files,
    is_library_file,
    is_run_file,
)
from adapterctl.containers.registry import list_suffixes
from adapterctl.containers.sources import has_weights
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import HUB_SNAPSHOT, MODEL_CONFIG, PIPELINE_INDEX

_MODEL_STEM = re.compile(r"(model|pytorch_model|diffusion_pytorch_model|consolidated)\b", re.IGNORECASE)
_OTHER_FORMATS = re.compile(r".*\.(onnx|onnx_data|h5|msgpack|ot|tflite|mlmodel|nemo|llamafile)")
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_LEFTOVER = re.compile(
    r".*(\.(bak|backup|orig|old|tmp|part|partial|crdownload|download|incomplete|aria2|lock)\d*|~)",
    re.IGNORECASE,
)
_UNFINISHED = re.compile(r"(.*)\.(\d+|[\w-]{6,})")  # As wget, rsync and the AWS client name their files.
_ADAPTER = re.compile(r"adapter_(config|model)\b.*")
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states)[\w.-]*\.(pt|pth|bin|pkl)|training_args\.bin"
    r"|trainer_state\.json|trainer_log\.jsonl|(all|train|eval)_results\.json|latest|zero_to_\w+\.py"
    r"|events\.out\.tfevents.*"
)
_FOREIGN_FOLDER = re.compile(
    r"checkpoint-.*|global_step.*|runs|wandb|logs|original|onnx|openvino|coreml|metal|.*\.mlpackage"
    r"|(pytorch_model_fsdp|optimizer)_\d+"
)
_ADAPTERS_OWN = re.compile(r"README\.md|value_head\.(safetensors|bin)")
_UNREAD = "no loader is known to read it"
_LEFT_BY_RUN = "a training run's arguments, logs or data"
_MAX_DEPTH = 6

FindReason = Callable[[Folder, str], str | None]
"""Why an entry of a folder is left out, or None."""


@dataclass
class Sidecars:
    """Each entry of a checkpoint's folder, apart from the weights that were read, is in one of the two."""

    files: dict[str, InputFile] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each name, with the reason. A folder's name ends in `/`."""
    unknown: list[str] = field(default_factory=list)
    """Those of `files` that are there only because an unknown loader may read them."""


def list_model_sidecars(checkpoint: Checkpoint, is_known: bool = True) -> Sidecars:
    """The files that belong to a model. From the Hub, that is all but other weights, state and leftovers.

    Of any other folder it is what a loader reads, the model's code and the licences. Unless its loader
    `is_known`, that may be any file at the top that does not look like a training run's.
    """
    if checkpoint.folder is None or not checkpoint.owns_folder:
        return Sidecars()
    weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())

    def find_reason(folder: Folder, name: str) -> str | None:
        if MODEL_PART.fullmatch(name):
            return None
        if name.endswith("/"):
            is_layer = folder.has("modules.json") and EMBEDDER_FILE.fullmatch(name)
            is_other_model = not is_layer and has_weights(folder.sub(name[:-1]))
            return "other weights or trainer state" if is_other_model else None
        if _ADAPTER.fullmatch(name):
            return "adapter file"
        is_copy = _is_weights(name) and folder.file(name).size > weight_bytes / 4
        return "another copy of the weights" if is_copy else None

    return _keep_model_files(
        checkpoint.folder, find_reason, lambda why: _sort_files(checkpoint, why), is_known
    )


def list_pipeline_sidecars(folder: Folder, find_reason: FindReason) -> Sidecars:
    """The files that belong to a pipeline, from its own folder or that of a component without weights."""

    def sort(find_reason: FindReason) -> Sidecars:
        sidecars = Sidecars()
        for name in folder.list_entries():
            _add_entry(sidecars, folder, name, _explain_clutter(name) or find_reason(folder, name))
        return sidecars

    return _keep_model_files(folder, find_reason, sort, is_known=folder.has(PIPELINE_INDEX))


def list_adapter_sidecars(checkpoint: Checkpoint, stays_adapter: bool = True) -> Sidecars:
    """What loaders read beside an adapter. Its folder is often a run's, with data that is not for sharing.

    Its model card and the like are kept only where the output `stays_adapter`.
    """
    names = checkpoint.folder.files() if checkpoint.folder and checkpoint.owns_folder else []
    # A model's config.json beside an adapter would make transformers look for that model there.
    is_alone = any(map(_ADAPTER.fullmatch, checkpoint.shards)) and not any(map(_is_model_weights, names))
    named = find_named_files(checkpoint.folder, with_model=False) if checkpoint.folder and names else set()

    def find_reason(folder: Folder, name: str) -> str | None:
        if any(
            kind.fullmatch(name) for kind in (TOKENIZER_FILE, TEMPLATE_FILE, PROCESSOR_FILE, LICENCE_FILE)
        ):
            return None
        if name in named:
            return None
        if "modules.json" in names and EMBEDDER_FILE.fullmatch(name):
            return _LEFT_BY_RUN if name.endswith("/") and not _holds_layer(folder.sub(name[:-1])) else None
        if name == MODEL_CONFIG:
            return None if stays_adapter and is_alone else "the output has its own config"
        if _ADAPTERS_OWN.fullmatch(name):
            return None if stays_adapter else "belongs to the adapter, not to the model"
        return "adapter file" if _ADAPTER.fullmatch(name) else _UNREAD

    return _without_run_files(_sort_files(checkpoint, find_reason), named)


def list_tokenizer_files(folder: Folder) -> dict[str, InputFile]:
    """With its chat templates."""
    files = {
        name: folder.file(name)
        for name in folder.files()
        if TOKENIZER_FILE.fullmatch(name) or TEMPLATE_FILE.fullmatch(name)
    }
    for name in folder.folders():
        if TEMPLATE_FILE.fullmatch(f"{name}/"):
            files |= _list_files_under(folder.sub(name), f"{name}/").files
    return files


def list_unread_weights(checkpoint: Checkpoint) -> list[str]:
    """Weight files in an adapter's folder that are no copy of it, nor of a model, nor trainer state."""
    folder = checkpoint.folder if checkpoint.owns_folder else None
    return [
        name
        for name in (folder.files() if folder else ())
        if _is_weights(name) and name not in checkpoint.shards
        if not _ADAPTER.fullmatch(name) and not _explain_never_carried(name)
    ]


def _list_files_under(folder: Folder, prefix: str = "") -> Sidecars:
    """A whole folder, without its hidden files and leftovers."""
    sidecars = Sidecars()
    for name in folder.list_entries():
        _add_entry(sidecars, folder, name, _explain_clutter(name), prefix)
    return sidecars


def _is_published(folder: Folder) -> bool:
    """Whether it is a repository of the Hub, also where it is named by its place in the Hub's cache."""
    return folder.commit is not None or bool(
        folder.path and HUB_SNAPSHOT.search(folder.path.resolve().as_posix())
    )


def _holds_layer(folder: Folder) -> bool:
    """sentence-transformers numbers the folders of its layers, but so do people their data sets."""
    return has_weights(folder) or any(map(is_library_file, folder.files()))


def _keep_model_files(
    folder: Folder, find_reason: FindReason, sort: Callable[[FindReason], Sidecars], is_known: bool
) -> Sidecars:
    """What `sort` gives, but of a folder that is not published only the model, its code and its licences."""
    if _is_published(folder):
        return sort(find_reason)
    named, unknown = find_named_files(folder), []
    has_own_classes = folder.has(PIPELINE_INDEX) or any(
        name.startswith("diffusion_") for name in folder.files()
    )

    def find_local_reason(folder: Folder, name: str) -> str | None:
        if name in named and not _ADAPTER.fullmatch(name):
            return None
        if reason := find_reason(folder, name):
            return reason
        if is_library_file(name) or LICENCE_FILE.fullmatch(name):
            return None
        if is_run_file(name):
            return _LEFT_BY_RUN
        if name.endswith("/"):
            is_layer = folder.has("modules.json") and EMBEDDER_FILE.fullmatch(name)
            return None if is_layer and _holds_layer(folder.sub(name[:-1])) else _UNREAD
        if is_known and not name.endswith((".safetensors", *[".py"] * has_own_classes)):
            return _UNREAD
        unknown.append(name)
        return None

    return replace(_without_run_files(sort(find_local_reason), named), unknown=unknown)


def _without_run_files(sidecars: Sidecars, named: set[str]) -> Sidecars:
    """A folder that a loader reads may hold a run's files too."""
    for path in list(sidecars.files):
        *folders, name = path.split("/")
        inner = [*(f"{one}/" for one in folders[1:]), name] if folders else []
        if path not in named and not MODEL_PART.fullmatch(path) and any(map(is_run_file, inner)):
            del sidecars.files[path]
            sidecars.left_out[path] = _LEFT_BY_RUN
    return sidecars


def _sort_files(checkpoint: Checkpoint, find_reason: FindReason) -> Sidecars:
    sidecars, folder = Sidecars(), checkpoint.folder
    if folder is None or not checkpoint.owns_folder:
        return sidecars
    read = {*checkpoint.shards, *(shard.partition("/")[0] + "/" for shard in checkpoint.shards)}
    stems = [set(re.sub(r"-\d+-of-\d+", "", shard).split(".")) for shard in checkpoint.shards]
    for name in folder.list_entries():
        is_own_index = _INDEX.fullmatch(name) and set(name.split(".")) - {"index", "json"} in stems
        if name not in read and not is_own_index:
            _add_entry(sidecars, folder, name, _explain_never_carried(name) or find_reason(folder, name))
    return sidecars


def _add_entry(sidecars: Sidecars, folder: Folder, name: str, reason: str | None, prefix: str = "") -> None:
    if reason:
        sidecars.left_out[prefix + name] = reason
    elif not name.endswith("/"):
        sidecars.files[prefix + name] = folder.file(name)
    elif prefix.count("/") == _MAX_DEPTH:  # Links can form a loop.
        sidecars.left_out[prefix + name] = f"more than {_MAX_DEPTH} folders deep"
    else:
        inner = _list_files_under(folder.sub(name[:-1]), prefix + name)
        sidecars.files |= inner.files
        sidecars.left_out |= inner.left_out


def _explain_clutter(name: str) -> str | None:
    if name.startswith(".") or name == "__pycache__/":
        return "hidden"
    name = name.removesuffix("/")
    unfinished = _UNFINISHED.fullmatch(name)
    if _LEFTOVER.fullmatch(name) or (
        unfinished and (_is_weights(unfinished[1]) or _is_export(unfinished[1]))
    ):
        return "a backup or an unfinished download"
    return None


def _is_weights(name: str) -> bool:
    return name.lower().endswith((*list_suffixes(), ".npz"))


def _is_model_weights(name: str) -> bool:
    return bool(_MODEL_STEM.match(name)) and _is_weights(name)


def _is_export(name: str) -> bool:
    return name.lower().endswith(list_suffixes(self_contained=True))


def _explain_never_carried(name: str) -> str | None:
    if name.endswith("/") and _FOREIGN_FOLDER.fullmatch(name[:-1]):
        return "other weights or trainer state"
    if _TRAINER_STATE.fullmatch(name):
        return "trainer state"
    if (
        _is_model_weights(name)
        or _is_export(name)
        or _OTHER_FORMATS.fullmatch(name)
        or _INDEX.fullmatch(name)
    ):
        return "another copy of the weights"
    return _explain_clutter(name)
