"""Which files a loader reads beside a model's weights, and which ones a training run leaves there."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from adapterctl.errors import InputError
from adapterctl.storage.files import Folder, stays_inside
from adapterctl.storage.text import parse_json, read_text

TOKENIZER_FILE = re.compile(
    r"tokenizer.*\.(json|model(\.v\d+)?)|(\w+_)?vocab(-\w+)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes"
    r"|(added_tokens|special_tokens_map|normalizer|tekken|byte_maps|emoji|word_(shape|pronunciation))\.json"
    r"|.*\.(spm|tiktoken|tokenizer)|(spiece|spm\w*|sentencepiece.*|ice_text|tiktoken)\.model|tokenization_\w+\.py"
)
TEMPLATE_FILE = re.compile(r"chat_template\.(json|jinja)|additional_chat_templates/.*")
EMBEDDER_FILE = re.compile(r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json|\d+_\w+/.*")
"""sentence-transformers' settings, and its further layers in 1_Pooling, 2_Dense and so on."""
PROCESSOR_FILE = re.compile(
    r"(\w*processor|audio_tokenizer|generation)_config\.json|(\w*processing|feature_extraction)_\w+\.py"
)
LICENCE_FILE = re.compile(
    r"(([\w .-]*[ _.-])?(LICEN[CS]E|NOTICE|COPYING|COPYRIGHT|PATENTS|USE_POLICY|TERMS)S?([ _.-][\w .-]*)?"
    r"(?i:(?<!\.json)(?<!\.jsonl)(?<!\.csv))"
    r"|(?i:([\w .-]*[ _-])?(licen[cs]e([ _-]agreement)?|notice|copying|use[ _-]policy|terms[ _-]of[ _-]use)s?"
    r"(\.(md|txt|rst|pdf|html|docx))?)|(?i:licen[cs]es)/.*)"
)
MODEL_PART = re.compile(
    # transformers: voices, wav2vec2's languages and decoder, further tokenizers, heads and custom generation.
    r"spk_dict\.pt|speaker_embeddings(_path\.json|/)|adapter\.[\w-]+\.(bin|safetensors)|alphabet\.json"
    r"|language_model/[^/]+\.(arpa|bin|binary)|(language_model|custom_generate|\w*tokenizer|\w*processor|feature_extractor)/"
    r"|(attention_mask|head|readout)\.safetensors|(calibration|(decision|judge)_config)\.json"
    # Libraries that put a layer of their own on a transformers model: TRL, SetFit, FlagEmbedding, LLaVA.
    r"|(\w+_(head|linear|projector)|mtp)\.(safetensors|bin|pt|pkl)"
)
"""Parts of a model that lie apart from its weights, however large they are."""
_SETTINGS_FILE = re.compile(
    r"config(\.\d[\d.]*)?\.json|(modular_)?model_index\.json|README\.md|adapterctl_receipt\.json"
    r"|(scheduler|guider|mel|modular|mellon_pipeline|router|cnn|lstm|wordembedding|(phrase|whitespace)tokenizer"
    r"|open_clip|(hf_)?quant|quantize|quantization)_config\.json"
    r"|(params|configuration|config_setfit|idf|vit_names|dataset_statistics|policy_\w+processor)\.json"
    r"|(modeling|configuration)_\w+\.py"
    r"|artifact\.metadata|selected_tags\.csv|vit\.safetensors|\w+\.jinja|[A-Z_]*SYSTEM_PROMPT\.txt"
)
_RUN_FILE = re.compile(
    r"(.*[\W_])?(args|arguments|hparams|logs?|logging|(pre)?train(er|ing)?|fine_?tun\w+|eval\w*|val|valid\w*"
    r"|dev|tests?|results?|metrics|loss(es)?|predictions?|completions|samples?|data|datasets?|corpus|cached?"
    r"|runs?|outputs?|wandb|mlruns|tensorboard|deepspeed|ds_config|accelerate|axolotl|slurm|sft|dpo|grpo"
    r"|notes|secrets?|credentials|hf_token|api_key)\d*([\W_].*)?"
    r"|.*\.(jsonl|ndjson|csv|tsv|xlsx|parquet|arrow|db|sqlite3?|out|err|ipynb|sh|sbatch|env|pem|key"
    r"|zip|tar|t?gz|zst)|images/|token(\.txt)?",
    re.IGNORECASE,
)
RUN_FIELD = re.compile(
    r"(\w+_)?(output|logging|log|cache|save|run|data|dataset|train|eval|validation|test|image|video|resume)"
    r"(_\w+)?_(dir|folder|root|path|file)s?|adapter_path|resume_from\w*|pretrain_mm_mlp_adapter"
)
"""The fields of a config in which a trainer notes where its own files were."""
_MODELS_OWN = re.compile(r"config\.json|(modeling|configuration)_\w+\.py")
_PLACE_FIELD = re.compile(r"(?!_?name_or_path).*(path|dir|folder|tower)|structure")
_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE)
_LITERAL = re.compile(r"""["'}]/?([\w][\w./-]*)(?=["'])""")
_JOINS_PATH = re.compile(r"""join\(|subfolder|Path\(|/ ["']""")


def is_library_file(name: str) -> bool:
    """Whether a known library reads a file or folder of this name from a model's folder."""
    kinds = (TOKENIZER_FILE, TEMPLATE_FILE, EMBEDDER_FILE, PROCESSOR_FILE, MODEL_PART, _SETTINGS_FILE)
    is_numbered = name.endswith("/") and name[0].isdigit()  # Only modules.json tells a layer from a data set.
    return not is_numbered and any(kind.fullmatch(name) for kind in kinds)


def is_run_file(name: str) -> bool:
    """Whether the name is that of a training run's arguments, scripts, logs, results or data."""
    return bool(_RUN_FILE.fullmatch(name)) and not is_library_file(name) and not LICENCE_FILE.fullmatch(name)


def find_named_files(folder: Folder, with_model: bool = True) -> set[str]:
    """The files and folders that the configs in `folder` name, with the code they name and what that uses.

    Without `with_model`, the model's own config and code are not followed.
    """
    entries, named = set(folder.list_entries()), set()
    modules = []
    for name in (name for name in entries if with_model or not _MODELS_OWN.fullmatch(name)):
        if name.endswith(".py") and is_library_file(name):
            modules.append(name)
        elif name.endswith(".json") and is_library_file(name) and _may_name_files(name):
            for fields, text in _list_texts(_read_settings(folder, name)):
                if {"auto_map", "custom_pipelines", "type"}.intersection(fields):
                    modules.append(text.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py")
                elif not any(map(RUN_FIELD.fullmatch, fields)):
                    named |= _match_entry(text, entries, any(map(_PLACE_FIELD.fullmatch, fields)))
    for module, code in _follow_imports(folder, modules).items():
        named |= {module, module.partition("/")[0] + "/"}
        for line in code.splitlines():
            for text in _LITERAL.findall(line):
                is_opened = bool(_JOINS_PATH.search(line))
                named |= _match_entry(text, entries, is_opened) | (
                    {text} if is_opened and "." in text else set()
                )
    return named


def _may_name_files(name: str) -> bool:
    return "config" in name or name == "modules.json" or name.startswith("policy_")


def _read_settings(folder: Folder, name: str) -> Any:
    with contextlib.suppress(InputError):  # No loader gets a name out of it either.
        return parse_json(read_text(folder.file(name)), name)


def _list_texts(value: Any, fields: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in a JSON value, after the names of the fields that lead to it."""
    if isinstance(value, str):
        yield fields, value
    elif isinstance(value, list):
        for item in value:
            yield from _list_texts(item, fields)
    elif isinstance(value, dict):
        for field, item in value.items():
            yield from _list_texts(item, (*fields, field))


def _match_entry(text: str, entries: set[str], is_place: bool) -> set[str]:
    """A bare word is taken for a folder only where it `is_place`, since it is more often just a word."""
    first, slash, _ = text.removeprefix("./").partition("/")
    names = {f"{first}/"} if slash or is_place else set()
    names |= {first} if "." in first and not slash else set()
    return {name for name in names & entries if not is_run_file(name)}


def _follow_imports(folder: Folder, modules: list[str]) -> dict[str, str]:
    """The text of each of `modules` that exists, and of all that they import from the same model."""
    found: dict[str, str] = {}
    while modules:
        module = modules.pop()
        if module in found or not stays_inside(module) or not folder.has(module):
            continue
        found[module] = ""
        with contextlib.suppress(InputError):
            found[module] = read_text(folder.file(module))
        for dots, source, names in _IMPORT.findall(found[module]):
            start = posixpath.join(module, *[".."] * len(dots), *source.split("."))
            for name in ("", *re.findall(r"\w+", names)):
                stem = posixpath.normpath(posixpath.join(start, name))
                modules += [f"{stem}.py", posixpath.normpath(f"{stem}/__init__.py")]
    return found
