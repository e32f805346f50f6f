"""The files of which a saved model or adapter consists, by exact name. `--force` deletes no others."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from adapterctl.architectures.diffusion.family import is_component
from adapterctl.containers.registry import list_standard_names
from adapterctl.containers.sources import SHARD_NUMBER
from adapterctl.dialects.peft.companions import COMPANIONS
from adapterctl.errors import InputError
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import ADAPTER_CONFIG, ENTRY_POINTS, PIPELINE_INDEX, RECEIPT
from adapterctl.storage.text import read_leniently, read_report

_MODEL_STEMS = ("model", "diffusion_pytorch_model", "consolidated")
_ADAPTER_STEMS = ("adapter_model", "adapters", "lora", "lora_weights")
_MODEL_GGUF, _ADAPTER_GGUF = "model.gguf", "adapter.gguf"
# Each name under which a library saves weights or their index, and what it shares with their other forms.
_WEIGHTS = {
    name.replace(".index.json", f".index{variant}.json")
    if name.endswith(".json")
    else name.replace(".", f"{variant}."): stem
    for stem in (*_MODEL_STEMS, *_ADAPTER_STEMS)
    for name in list_standard_names((stem, f"pytorch_{stem}"))
    for variant in ("", ".fp16", ".bf16", ".fp32")
} | {_MODEL_GGUF: _MODEL_GGUF, _ADAPTER_GGUF: _ADAPTER_GGUF}

# What transformers, peft, diffusers and sentence-transformers save under a fixed name, and the licence.
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "tokenizer.json")
_SIDE_FILES = frozenset(
    (
        *ENTRY_POINTS,
        *COMPANIONS,
        *_TOKENIZER_CONFIGS,
        *("special_tokens_map.json", "added_tokens.json", "tokenizer.model", "tekken.json"),
        *("chat_template.jinja", "chat_template.json", "generation_config.json", "processor_config.json"),
        *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
        *("quantize_config.json", "quant_config.json", "hf_quant_config.json"),
        *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
        *("scheduler_config.json", "vit_names.json"),
        *("value_head.safetensors", "value_head.bin", "training_args.bin", ".gitattributes", RECEIPT),
        *("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt"),
    )
)
# Anyone may call a file `vocab.txt`, so these count only beside a tokenizer's config.
_VOCABULARIES = frozenset(
    (
        *("vocab.json", "vocab.txt", "merges.txt", "dict.txt", "bpe.codes", "normalizer.json", "emoji.json"),
        *("spiece.model", "spm.model", "spm_char.model", "sentencepiece.model", "sentencepiece.bpe.model"),
        *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
        *("entity_vocab.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
        "prophetnet.tokenizer",
    )
)
_TEMPLATES, _BYTECODE = "additional_chat_templates", "__pycache__"
_SUFFIX_IN = {_TEMPLATES: ".jinja", _BYTECODE: ".pyc"}
_LITTER = (".DS_Store", "Thumbs.db")


@dataclass
class Inventory:
    """A folder's entries, by their paths in it. A folder among the strangers ends in `/`."""

    own: list[str] = field(default_factory=list)
    strangers: list[str] = field(default_factory=list)
    is_model: bool = False


def is_model_weights(path: str) -> bool:
    return _identify_weights(path) in (*_MODEL_STEMS, _MODEL_GGUF)


def is_adapter_weights(path: str) -> bool:
    return _identify_weights(path) in (*_ADAPTER_STEMS, _ADAPTER_GGUF)


def take_inventory(folder: Folder, known: Collection[str] = (), is_part: bool = False) -> Inventory:
    """Sort `folder` into the files of its one model or adapter, and strangers.

    The paths in `known` are no strangers. A folder that `is_part` of a model needs no weights of its own.
    """
    files, folders = folder.files(), folder.folders()
    recorded = _read_names(folder, RECEIPT, "files")
    parts = _list_parts(folder, folders)
    weights = _list_weights(folder, known, parts)
    # Another command may have carried the receipt along. It is the whole list only if it has these weights.
    is_listed = bool(recorded) and weights <= recorded
    is_saved = not is_listed and any((weights, parts, is_part))
    known = {*known, *recorded}
    own = {*known, *weights, *_LITTER, *(_list_side_files(folder, is_part) if is_saved else ())}

    inventory = Inventory(is_model=PIPELINE_INDEX in files or any(map(is_model_weights, files)))
    for name in files:
        # On other file systems, macOS keeps the attributes of `NAME` in `._NAME`.
        is_own = not own.isdisjoint((name, name.removeprefix("._"))) or _is_own_report(folder, name)
        (inventory.own if is_own else inventory.strangers).append(name)
    for name in folders:
        inside = _list_under(name, own)
        if name == _BYTECODE or (name == _TEMPLATES and is_saved):
            inside += [file for file in folder.sub(name).files() if file.endswith(_SUFFIX_IN[name])]
        elif not inside and name not in parts:
            inventory.strangers.append(f"{name}/")
            continue
        inner = take_inventory(folder.sub(name), inside, is_part=is_saved and name in parts)
        inventory.own += [f"{name}/{path}" for path in inner.own]
        inventory.strangers += [f"{name}/{path}" for path in inner.strangers]
    return inventory


def open_files(folder: Folder, paths: Iterable[str]) -> Iterator[InputFile]:
    """Those of `paths` that are regular files, or links to one."""
    for path in paths:
        with contextlib.suppress(InputError):
            yield folder.file(path)


def _identify_weights(path: str) -> str | None:
    return _WEIGHTS.get(SHARD_NUMBER.sub("", path.rpartition("/")[2]))


def _list_weights(folder: Folder, known: Collection[str], parts: list[str]) -> set[str]:
    """The weight files and indexes of the folder's one model, and the shards that those indexes name."""
    names = [name for name in folder.files() if name in _WEIGHTS]
    others = [name for name in folder.folders() if name not in parts and name not in _SUFFIX_IN]
    has_rivals = any(map(is_component, parts)) or any(_list_under(name, known) for name in others)
    if has_rivals or len({_WEIGHTS[name] for name in names}) > 1:  # Only one that is written again is meant.
        again = {_identify_weights(path) for path in known if "/" not in path}
        names = [name for name in names if _WEIGHTS[name] in again]
    indexes = [name for name in names if name.endswith(".json")]
    return {*names, *(shard for index in indexes for shard in _read_names(folder, index, "weight_map"))}


def _list_side_files(folder: Folder, is_part: bool) -> frozenset[str]:
    has_tokenizer = is_part or any(map(folder.has, _TOKENIZER_CONFIGS))
    return _SIDE_FILES | _VOCABULARIES if has_tokenizer else _SIDE_FILES


def _list_parts(folder: Folder, folders: list[str]) -> list[str]:
    """The subfolders of a pipeline's models, of an adapter for them, or of sentence-transformers' layers."""
    if isinstance(index := read_leniently(folder, PIPELINE_INDEX), dict):
        return [name for name in folders if name in index]
    if isinstance(layers := read_leniently(folder, "modules.json"), list):
        paths = [layer.get("path") for layer in layers if isinstance(layer, dict)]
        return [name for name in folders if name in paths]
    if any(name in _WEIGHTS for name in folder.files()):
        return []
    return [name for name in folders if is_component(name) and folder.sub(name).has(ADAPTER_CONFIG)]


def _list_under(folder: str, paths: Iterable[str]) -> list[str]:
    return [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]


def _read_names(folder: Folder, name: str, key: str) -> set[str]:
    values = read_leniently(folder, name)
    names = values.get(key) if isinstance(values, dict) else None
    names = list(names.values()) if isinstance(names, dict) else names
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


def _is_own_report(folder: Folder, name: str) -> bool:
    """Whether `--report` wrote this file about the files around it, or about a failure."""
    report = next(map(read_report, open_files(folder, [name])), None) or {}
    files = report.get("files") if "replaced_paths" in report else None
    is_failure = isinstance(report.get("error"), dict)
    return is_failure or (isinstance(files, list) and all(folder.has(str(path)) for path in files))
