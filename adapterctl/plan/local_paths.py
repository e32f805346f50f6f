"""Local paths in an output's configs, headers and cards. Only those that a loader needs are published."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from typing import Any

from adapterctl.architectures.language.family import has_known_loader
from adapterctl.containers.gguf_header import STRING, Entry, make_entry
from adapterctl.containers.sidecars import RUN_FIELD, is_library_file
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.plan.plan import Content, Plan, TensorFile
from adapterctl.plan.provenance import HUB_ID, TAGS, count_tags, edit_card_fields, parse_object
from adapterctl.storage import names
from adapterctl.storage.files import InputFile
from adapterctl.storage.text import encode_json, read_text

_PATH_IN_TEXT = re.compile(
    r"(?:https://huggingface\.co/|file://|(?<![\w+/.~-]))"
    r"(?:(?:[A-Za-z]:)?[\\/]+Users[\\/]+[\w.-]+ [\w.-]+(?=[\\/])|~/|[A-Za-z]:(?:\\+|/)(?=\w\w)|\\\\[\w.-]+\\"
    r"|/(?:home|Users|root|mnt|media|Volumes|private|tmp|var|opt|srv|data|scratch|work|workspace|content"
    r"|kaggle|projects?|fsx|gpfs|lustre|nfs|net|cluster|storage)\d*/)[^\s\"'`<>|,;)\]]*"
)
_PATH_START = re.compile(r"/[^/\s]+/|(~\w*|\.\.?|[A-Za-z]:)[\\/]|\\\\\w|(file|s3|gs|az)://")
_DATA_OR_STEP = re.compile(r".*(\.(jsonl?|txt|csv|parquet|safetensors|ckpt|bin|pt)|/checkpoint-\d+)")
_PLACE_FIELD = re.compile(r"(.*[._])?(path|file|dir|folder|model|datasets?|tower|checkpoint)s?")
_OWN_NAME = re.compile(r"_?name_or_path")
# What a model says or is told may look like a path.
_CONTENT_FIELD = re.compile(r"id2label|label2id|\w*(tokens?(_decoder)?|template|prompts?|_text)|label_names")
_LOADED_FIELD = re.compile(
    r"(audio_)?tokenizer_name_or_path|(mm_)?\w+_tower|backbone|(index|passages|repo)_path|adapters"
    r"|class_info_file|sudachi_\w+"
)
_TRAINING_ENTRY = re.compile(
    r"ss_(datasets|(sd_model|vae)_name|\w+_(dirs?|path|file|config))|ot_config"
    r"|quantize\.imatrix\.(file|dataset)"
)
_IsNeeded = Callable[[str, str], bool]  # Takes the name of the field above, and the field's own.
_HIDDEN = "(local-path)"


def remove_local_paths(plan: Plan) -> None:
    """Edit the plan's configs, headers and cards, and report each edit."""
    for name, content in plan.files.items():
        last = name.rpartition("/")[2]
        if isinstance(content, TensorFile):
            _clean_header(plan, content)
        elif last == names.MODEL_CARD:
            _clean_card(plan, name)
        elif last == names.PIPELINE_INDEX or (last.endswith(".json") and "config" in last):
            _clean_config(plan, name)
        elif last.endswith((".yaml", ".yml", ".toml")) and _PATH_IN_TEXT.search(_read_text(content)):
            note(Code.LOCAL_PATH, f"{name} keeps a local path, which its loader may need")


def _read_text(content: Content | None) -> str:
    """Empty for a file that is not text. It is copied as it is, for its loader to judge."""
    with contextlib.suppress(InputError):
        if isinstance(content, InputFile):
            return read_text(content)
    return content.decode() if isinstance(content, bytes) else ""


def _is_local(field: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_local(field, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    is_absolute = value[0] == "/" and (_DATA_OR_STEP.fullmatch(value) or os.path.exists(value))
    if is_absolute or RUN_FIELD.fullmatch(field) or _PATH_IN_TEXT.match(value):
        return value.strip("/") != ""
    if not _PLACE_FIELD.fullmatch(field) or not re.search(r"[\\/]", value) or value.startswith("http"):
        return False
    return not HUB_ID.fullmatch(value) or bool(_DATA_OR_STEP.fullmatch(value)) or os.path.exists(value)


def _clean_fields(value: Any, is_needed: _IsNeeded, removed: list[str], above: str = "") -> Any:
    """`value` without the fields that hold a needless path. Their names are added to `removed`."""
    if isinstance(value, list):
        return [_clean_fields(item, is_needed, removed, above) for item in value]
    if not isinstance(value, dict):
        return value
    cleaned = {}
    for field, item in value.items():
        if _CONTENT_FIELD.fullmatch(field):
            cleaned[field] = item
        elif not _is_local(field, item) or is_needed(above, field):
            cleaned[field] = _clean_fields(item, is_needed, removed, field)
        else:
            removed.append(field)
            cached = names.HUB_SNAPSHOT.search(item) if isinstance(item, str) else None
            if cached and not cached[4] and field.endswith("name_or_path"):
                cleaned[field] = f"{cached[1]}/{cached[2]}"
    return cleaned


def _clean_config(plan: Plan, name: str) -> None:
    folder, slash, last = name.rpartition("/")
    text = _read_text(plan.files[name])
    if not (values := parse_object(text)):
        _replace_text(plan, name, text, _PATH_IN_TEXT.sub(_HIDDEN, text))
        return
    is_known = has_known_loader(values) if last == names.MODEL_CONFIG else is_library_file(last)
    is_known = (is_known or last == names.ADAPTER_CONFIG) and "auto_map" not in values
    modules = [f for n, f in plan.files.items() if n.startswith(folder + slash) and n.endswith(".py")]
    kept: list[str] = []

    def is_needed(above: str, field: str) -> bool:
        if last == names.ADAPTER_CONFIG and field == "base_model_name_or_path":
            return True
        code = "" if is_known else "".join(map(_read_text, modules))
        if _OWN_NAME.fullmatch(field):  # Loaders overwrite the outermost one.
            needed = bool(above and re.search(rf"{re.escape(above)}\._?name_or_path", code))
        elif RUN_FIELD.fullmatch(field) or (last.startswith("tokenizer") and field.endswith("_file")):
            needed = not last.startswith("tokenizer") and f".{field}" in code
        else:
            needed = bool(_LOADED_FIELD.fullmatch(field)) or (not is_known and (not code or field in code))
        kept.extend([field] * needed)
        return needed

    removed: list[str] = []
    cleaned = _clean_fields(values, is_needed, removed)
    if last == names.ADAPTER_CONFIG and cleaned.pop("data", None):  # mlx-lm's name for the data set's folder.
        removed.append("data")
    if removed:
        plan.files[name] = encode_json(cleaned)
        note(Code.LOCAL_PATH, f"the local path in {', '.join(dict.fromkeys(removed))} is left out of {name}")
    if fields := ", ".join(dict.fromkeys(kept)):
        note(Code.LOCAL_PATH, f"{name} keeps the path in {fields}, which its loader may need")


def _clean_header(plan: Plan, file: TensorFile) -> None:
    cleaned = {}
    for key, value in file.metadata.items():
        old = value.value if isinstance(value, Entry) and value.kind == STRING else value
        if not isinstance(old, str) or key == names.HEADER_RECEIPT or key.startswith("tokenizer."):
            cleaned[key] = value
        elif (new := _clean_entry(key, old)) is None:
            plan.left_out_header[key] = "names local files or folders"
        else:
            cleaned[key] = make_entry(new) if isinstance(value, Entry) else new
            if new != old:
                note(Code.LOCAL_PATH, f"local paths and folder names are left out of the header's {key}")
    file.metadata = cleaned | plan.typed_entries


def _clean_entry(key: str, text: str) -> str | None:
    """None if nothing of it is to be kept."""
    if key == TAGS:  # Front ends add up the folders, whose names are private.
        return json.dumps({"dataset": counts}) if (counts := count_tags(text)) else None
    if values := parse_object(text):
        removed: list[str] = []
        values = _clean_fields(values, lambda above, field: False, removed)
        return None if _TRAINING_ENTRY.fullmatch(key) else json.dumps(values) if removed else text
    if _TRAINING_ENTRY.fullmatch(key) or _PATH_START.match(text) or _is_local(key, text):
        return None
    return _PATH_IN_TEXT.sub(_HIDDEN, text)


def _clean_card(plan: Plan, name: str) -> None:
    old, paths = _read_text(plan.files[name]), set()

    def edit(field: str, texts: list[str]) -> list[str]:
        local = {text for text in texts if _is_local(field, text) or _PATH_IN_TEXT.search(text)}
        paths.update(local)
        endings = tuple(f":{path}" for path in paths)
        return [text for text in texts if text not in local and not text.endswith(endings)]

    new = edit_card_fields(old, edit)
    for path in sorted(paths, key=len, reverse=True):
        new = re.sub(rf"(https://huggingface\.co/|(?<![\w/])){re.escape(path)}(?![\w/])", _HIDDEN, new)
    new = _PATH_IN_TEXT.sub(_HIDDEN, new).replace(f"[{_HIDDEN}]({_HIDDEN})", _HIDDEN)
    _replace_text(plan, name, old, new)


def _replace_text(plan: Plan, name: str, old: str, new: str) -> None:
    if new != old:
        plan.files[name] = new.encode()
        note(Code.LOCAL_PATH, f"local paths are left out of {name}")
