"""The files around the weights: which ones belong beside new weights, and why each of the others does not."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import has_weights
from adapterctl.containers.registry import list_suffixes
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import MODEL_CONFIG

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
TOKENIZER_FILE = re.compile(
    r"tokenizer.*\.(json|model(\.v\d+)?)|(\w+_)?vocab(-\w+)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes"
    r"|(added_tokens|special_tokens_map|normalizer|tekken|byte_maps|emoji|word_(shape|pronunciation))\.json"
    r"|.*\.(spm|tiktoken|tokenizer)|(spiece|spm\w*|sentencepiece.*|ice_text|tiktoken)\.model|tokenization_\w+\.py"
)
TEMPLATE_FILE = re.compile(r"chat_template\.(json|jinja)|additional_chat_templates/.*")
EMBEDDER_FILE = re.compile(r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json|\d+_\w+/.*")
"""sentence-transformers' settings, and its further layers in 1_Pooling, 2_Dense and so on."""
_PROCESSOR_FILE = re.compile(
    r"(\w*processor|audio_tokenizer|generation)_config\.json|(\w*processing|feature_extraction)_\w+\.py"
)
_ADAPTERS_OWN = re.compile(r"README\.md|(LICEN[CS]E|NOTICE)[\w.-]*|value_head\.(safetensors|bin)")
_MAX_DEPTH = 6


@dataclass
class Sidecars:
    """Each entry of a checkpoint's folder, apart from the weights that were read, is in one of the two."""

    files: dict[str, InputFile] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each name, with the reason. A folder's name ends in `/`."""


def list_model_sidecars(checkpoint: Checkpoint) -> Sidecars:
    """All of a model's folder but other copies of its weights, adapter files, trainer state and leftovers."""
    weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())

    def find_reason(folder: Folder, name: str) -> str | None:
        if name.endswith("/"):
            is_layer = folder.has("modules.json") and EMBEDDER_FILE.fullmatch(name)
            is_other_model = not is_layer and has_weights(folder.sub(name[:-1]))
            return "other weights or trainer state" if is_other_model else None
        if _ADAPTER.fullmatch(name):
            return "adapter file"
        is_copy = _is_weights(name) and folder.file(name).size > weight_bytes / 4
        return "another copy of the weights" if is_copy else None

    return _sort_files(checkpoint, find_reason)


def list_adapter_sidecars(checkpoint: Checkpoint, stays_adapter: bool = True) -> Sidecars:
    """What loaders read beside an adapter. Its folder is often a run's, with data that is not for sharing.

    Its model card and the like are kept only where the output `stays_adapter`.
    """
    names = checkpoint.folder.files() if checkpoint.folder and checkpoint.owns_folder else []
    # A model's config.json beside an adapter would make transformers look for that model there.
    is_alone = any(map(_ADAPTER.fullmatch, checkpoint.shards)) and not any(map(_is_model_weights, names))

    def find_reason(folder: Folder, name: str) -> str | None:
        if any(kind.fullmatch(name) for kind in (TOKENIZER_FILE, TEMPLATE_FILE, _PROCESSOR_FILE)):
            return None
        if "modules.json" in names and (EMBEDDER_FILE.fullmatch(name) or name.endswith(".py")):
            return None  # The code is that of its custom layers.
        if name == MODEL_CONFIG:
            return None if stays_adapter and is_alone else "the output has its own config"
        if _ADAPTERS_OWN.fullmatch(name):
            return None if stays_adapter else "belongs to the adapter, not to the model"
        return "adapter file" if _ADAPTER.fullmatch(name) else "no loader is known to read it"

    return _sort_files(checkpoint, find_reason)


def list_tokenizer_files(folder: Folder) -> dict[str, InputFile]:
    """With its chat templates."""
    files = {
        name: folder.file(name)
        for name in folder.files()
        if TOKENIZER_FILE.fullmatch(name) or TEMPLATE_FILE.fullmatch(name)
    }
    for name in folder.folders():
        if TEMPLATE_FILE.fullmatch(f"{name}/"):
            files |= list_files_under(folder.sub(name), f"{name}/").files
    return files


def is_loader_file(name: str) -> bool:
    """Whether a file of this name is known to belong beside the weights of a model or an adapter."""
    kinds = (TOKENIZER_FILE, TEMPLATE_FILE, EMBEDDER_FILE, _PROCESSOR_FILE, _ADAPTERS_OWN)
    return any(kind.fullmatch(name) for kind in kinds)


def list_unread_weights(checkpoint: Checkpoint) -> list[str]:
    """Weight files in an adapter's folder that are no copy of it, nor of a model, nor trainer state."""
    folder = checkpoint.folder if checkpoint.owns_folder else None
    return [
        name
        for name in (folder.files() if folder else ())
        if _is_weights(name) and name not in checkpoint.shards
        if not _ADAPTER.fullmatch(name) and not _explain_never_carried(name)
    ]


def list_files_under(folder: Folder, prefix: str = "") -> Sidecars:
    """A whole folder, without its hidden files and leftovers."""
    sidecars = Sidecars()
    for name in folder.list_entries():
        _add_entry(sidecars, folder, name, explain_clutter(name), prefix)
    return sidecars


def _sort_files(checkpoint: Checkpoint, find_reason: Callable[[Folder, str], str | None]) -> Sidecars:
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
        inner = list_files_under(folder.sub(name[:-1]), prefix + name)
        sidecars.files |= inner.files
        sidecars.left_out |= inner.left_out


def explain_clutter(name: str) -> str | None:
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
    return explain_clutter(name)
