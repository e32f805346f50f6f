"""The files around the weights: which ones belong in a new model directory, and which would mislead."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from adapterctl.checkpoint.files import Folder, InputFile
from adapterctl.checkpoint.source import has_weights
from adapterctl.checkpoint.table import Checkpoint

_WEIGHT_ENDINGS = r"safetensors|bin|pt|pth|ckpt|npz"
_OTHER_WEIGHTS = re.compile(
    rf"(model|pytorch_model|diffusion_pytorch_model|consolidated)\b.*\.({_WEIGHT_ENDINGS})"
    r"|.*\.(gguf|onnx|onnx_data|h5|msgpack|ot|tflite|mlmodel|nemo|llamafile)|.*\.index(\.\w+)?\.json"
)
_ANY_WEIGHTS = re.compile(rf".*\.({_WEIGHT_ENDINGS})")
_ADAPTER = re.compile(r"adapter_(config|model)\b.*")
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states)[\w.-]*\.(pt|pth|bin|pkl)|training_args\.bin"
    r"|trainer_state\.json|trainer_log\.jsonl|(all|train|eval)_results\.json|latest|zero_to_\w+\.py"
    r"|events\.out\.tfevents.*"
)
_FOREIGN_FOLDER = re.compile(
    r"checkpoint-.*|global_step.*|runs|wandb|logs|original|onnx|openvino|coreml|metal|__pycache__|.*\.mlpackage"
    r"|(pytorch_model_fsdp|optimizer)_\d+"
)
_PREPROCESSING = re.compile(
    r"tokenizer.*\.(json|model(\.v\d+)?)|vocab\.(json|txt)|merges\.txt|added_tokens\.json|special_tokens_map\.json"
    r"|.*\.(spm|tiktoken)|(spiece|spm|sentencepiece.*|ice_text)\.model|normalizer\.json|tekken\.json"
    r"|chat_template\.(json|jinja)|(\w*processor|generation)_config\.json"
)
_MAX_DEPTH = 6


@dataclass
class Sidecars:
    files: dict[str, InputFile] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Each name, with the reason."""


def model_sidecars(checkpoint: Checkpoint) -> Sidecars:
    """All of a model's folder but its weights, other copies of them, adapter files and trainer state."""
    sidecars = Sidecars()
    folder = checkpoint.folder
    if folder is None or not checkpoint.owns_folder:
        return sidecars
    weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    for name in folder.files():
        if name.startswith(".") or name in checkpoint.shards:
            continue
        if _ADAPTER.fullmatch(name):
            sidecars.left_out[name] = "adapter file"
        elif _TRAINER_STATE.fullmatch(name):
            sidecars.left_out[name] = "trainer state"
        elif _OTHER_WEIGHTS.fullmatch(name) or (
            _ANY_WEIGHTS.fullmatch(name) and folder.file(name).size > weight_bytes / 4
        ):
            if not name.endswith(".json"):
                sidecars.left_out[name] = "another copy of the weights"
        else:
            sidecars.files[name] = folder.file(name)
    for name in folder.folders():
        if name.startswith("."):
            continue
        # sentence-transformers keeps further layers of the same model in 1_Pooling, 2_Dense and so on.
        is_layer = folder.has("modules.json") and re.match(r"\d+_", name)
        if _FOREIGN_FOLDER.fullmatch(name) or (has_weights(folder.sub(name)) and not is_layer):
            sidecars.left_out[f"{name}/"] = "other weights or trainer state"
        else:
            sidecars.files.update(files_under(folder.sub(name), f"{name}/"))
    return sidecars


def preprocessing_files(checkpoint: Checkpoint) -> dict[str, InputFile]:
    """The tokenizer, processor and generation files saved beside an adapter."""
    folder = checkpoint.folder
    if folder is None or not checkpoint.owns_folder:
        return {}
    files = {name: folder.file(name) for name in folder.files() if _PREPROCESSING.fullmatch(name)}
    has_layers = folder.has("modules.json")  # sentence-transformers saves its further layers, trained, here.
    files.update({"modules.json": folder.file("modules.json")} if has_layers else {})
    for name in folder.folders():
        if name == "additional_chat_templates" or (has_layers and re.match(r"\d+_", name)):
            files.update(files_under(folder.sub(name), f"{name}/"))
    return files


def unread_weights(checkpoint: Checkpoint) -> list[str]:
    """Weight files in an adapter's folder that are no copy of it, nor of a model, nor trainer state."""
    known = (_ADAPTER, _TRAINER_STATE, _OTHER_WEIGHTS)
    folder = checkpoint.folder if checkpoint.owns_folder else None
    return [
        name
        for name in (folder.files() if folder else ())
        if _ANY_WEIGHTS.fullmatch(name) and name not in checkpoint.shards
        if not any(pattern.fullmatch(name) for pattern in known)
    ]


def overlay(sidecars: Sidecars, newer: dict[str, InputFile]) -> None:
    """Put `newer` files in, and take out the older ones that a loader would prefer to them."""
    shadowing: list[str] = []
    if newer.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}:
        shadowing += ["tokenizer.json", "added_tokens.json", "special_tokens_map.json"]
    tokenizer_config = newer.get("tokenizer_config.json")
    if "chat_template.jinja" in newer:
        shadowing.append("chat_template.json")
    elif "chat_template.json" in newer or (
        tokenizer_config and b'"chat_template"' in tokenizer_config.read(0, 1 << 24)
    ):
        shadowing.append("chat_template.jinja")
    for name in shadowing:
        if name not in newer and name in sidecars.files:
            del sidecars.files[name]
            sidecars.left_out[name] = "the adapter's tokenizer replaces it"
    sidecars.files.update(newer)


def files_under(folder: Folder, prefix: str = "") -> dict[str, InputFile]:
    files = {prefix + name: folder.file(name) for name in folder.files() if not name.startswith(".")}
    if prefix.count("/") < _MAX_DEPTH:  # Links can form a loop.
        for name in folder.folders():
            if not name.startswith(".") and name != "__pycache__":
                files.update(files_under(folder.sub(name), f"{prefix}{name}/"))
    return files
