"""All that an input holds besides tensors: each file and header entry is carried over, or listed as left out.

A writer adds its weights to the plan, and then calls one of these for each input that the output stands for.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from adapterctl.architectures.language.family import has_known_loader
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.registry import find_by_name
from adapterctl.containers.sidecars import (
    EMBEDDER_FILE,
    LICENCE_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Sidecars,
    list_adapter_sidecars,
    list_model_sidecars,
    list_tokenizer_files,
)
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.plan.licences import carry_licence, state_licences
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.plan.tokenizer import (
    END_ID,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    Tokenizer,
    align_special_ids,
    find_stated_ids,
)
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG
from adapterctl.storage.text import encode_json

_DATA_HASH = re.compile(r"sshs_\w+_hash|(modelspec\.)?(hash|checksum|sha\d+|md5)(_\w+)?")
# Loaders scale by some of these, so only the writer of the tensors may state them.
_ADAPTER_SETTING = re.compile(
    r"adapter_config|lora_adapter_metadata|scale|placeholder_modules|ss_network_args"
    r"|((ss_)?(network|lora|conv)_)?(r|rank|dim|alpha)"
)
# kohya's training log, but for the entries by which front ends sort files and suggest trigger words.
_TRAINING_LOG = re.compile(r"ss_(?!(base_model_version|output_name|tag_frequency|clip_skip|v2)$).*")
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}
_PROCESSOR_CONFIG = "processor_config.json"
_PROCESSOR_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "audio_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def list_model_files(model: Checkpoint) -> Sidecars:
    """The files that an output gets from beside the weights of `model`."""
    return list_model_sidecars(model, has_known_loader(model.read_side_json(MODEL_CONFIG) or {}))


def carry_model(plan: Plan, model: Checkpoint, folder: str = "") -> None:
    """The output's `folder`, which is empty or ends in `/`, is `model` again."""
    carry_files(plan, list_model_files(model), folder, folder)
    _carry_header(plan, model, folder, folder)


def carry_adapters(plan: Plan, adapters: Sequence[Checkpoint], folder: str = "") -> None:
    """The output's `folder` is an adapter made of `adapters`, of which the first wins."""
    for adapter in adapters:
        start = _name_origin(adapter) if len(adapters) > 1 else folder
        for file in (adapter, *open_companions(adapter).values()):
            _carry_header(plan, file, folder, start)
    beside = {
        _name_origin(adapter) if len(adapters) > 1 else folder: _sort_adapter_files(
            plan, adapter, stays_adapter=True
        )
        for adapter in reversed(adapters)
    }
    for number, (start, sidecars) in enumerate(reversed(beside.items())):
        _carry_licences(plan, sidecars, folder, start, is_own=number == 0)
    _overlay_all(plan, beside, folder)
    state_licences(plan, adapters, folder)


def carry_into_model(
    plan: Plan, adapters: Sequence[Checkpoint], config: dict[str, Any], tokenizer: Folder | None = None
) -> None:
    """Lay the files of `adapters` over those of the model, and make `config` agree.

    A `tokenizer` that the user has named goes on top of them all.
    """
    beside = {}
    for adapter in adapters:
        _list_header(plan, adapter, "describes the adapter, not the model", _name_origin(adapter))
        beside[_name_origin(adapter)] = _sort_adapter_files(plan, adapter, stays_adapter=False)
        _carry_licences(plan, beside[_name_origin(adapter)], "", _name_origin(adapter))
    named = f"{tokenizer.label.rstrip('/')}/" if tokenizer else ""
    for sidecars in (sidecars for start, sidecars in beside.items() if named and start != named):
        for name in list(filter(TOKENIZER_FILE.fullmatch, sidecars.files)):
            del sidecars.files[name]
            sidecars.left_out[name] = "--tokenizer names another"
    _overlay_all(plan, beside, "")
    if tokenizer:
        _overlay(plan, Sidecars(list_tokenizer_files(tokenizer)), "", named)
    brings_tokenizer = any(TOKENIZER_FILE.fullmatch(name) for one in beside.values() for name in one.files)
    if config and (tokenizer or brings_tokenizer) and not plan.single_file:
        _follow_tokenizer(plan, config, "the named" if tokenizer else "the adapter's")


def carry_difference(plan: Plan, tuned: Checkpoint) -> None:
    """The output is an adapter that stands for the model `tuned`."""
    sidecars = list_adapter_sidecars(tuned)
    if sidecars.files.pop("README.md", None):
        sidecars.left_out["README.md"] = "describes the model, not the adapter"
    carry_files(plan, sidecars)
    _list_header(plan, tuned, "describes the model, not the adapter", "")


def leave_out_adapter(plan: Plan, adapter: Checkpoint, reason: str) -> None:
    """The output takes nothing from `adapter` but tensors and licences."""
    _leave_out_input(plan, adapter, _sort_adapter_files(plan, adapter, stays_adapter=True), reason)


def leave_out_model(plan: Plan, model: Checkpoint, reason: str) -> None:
    _leave_out_input(plan, model, list_model_sidecars(model), reason)


def _leave_out_input(plan: Plan, source: Checkpoint, sidecars: Sidecars, reason: str) -> None:
    _carry_licences(plan, sidecars, "", _name_origin(source))
    left_out = dict.fromkeys(sidecars.files, reason) | sidecars.left_out
    carry_files(plan, Sidecars({}, left_out), start=_name_origin(source))
    _list_header(plan, source, reason, _name_origin(source))


def carry_files(plan: Plan, sidecars: Sidecars, folder: str = "", start: str = "") -> None:
    """In the report, `start` comes before each name: the output's `folder`, or a further input's path."""
    plan.left_out_files |= {start + name: reason for name, reason in sidecars.left_out.items()}
    if sidecars.unknown and not plan.single_file:
        names = ", ".join(folder + name for name in sidecars.unknown)
        note(Code.UNKNOWN_FILES, f"these files are copied in case the model's loader reads them: {names}")
    for name, file in sidecars.files.items():
        if plan.single_file:
            plan.left_out_files[start + name] = "the output is one file"
        elif folder + name in plan.files and folder + name not in plan.carried:
            plan.left_out_files[start + name] = "the output has its own"
        elif getattr(plan.files.get(folder + name), "label", None) != file.label:
            plan.leave_out(folder + name, f"replaced by the one in {start}")
            plan.files[folder + name], plan.carried[folder + name] = file, start + name


def _carry_licences(plan: Plan, sidecars: Sidecars, folder: str, start: str, is_own: bool = False) -> None:
    """Takes them out of `sidecars`, where they would replace another input's."""
    for name in [] if plan.single_file else list(filter(LICENCE_FILE.fullmatch, sidecars.files)):
        carry_licence(plan, name, sidecars.files.pop(name), folder, start, is_own)


def _name_origin(checkpoint: Checkpoint) -> str:
    place = checkpoint.folder.label if checkpoint.folder and checkpoint.owns_folder else checkpoint.label
    return f"{place.rstrip('/')}/"


def _sort_adapter_files(plan: Plan, adapter: Checkpoint, stays_adapter: bool) -> Sidecars:
    """Does not list what the plan uses: the config, the companions, and other inputs in the same folder."""
    sidecars = list_adapter_sidecars(adapter, stays_adapter)
    read = {ADAPTER_CONFIG, *open_companions(adapter)}
    used = {PurePath(_name_origin(other), name) for other in plan.inputs for name in ("", *other.shards)}
    used |= {PurePath(file.label) for file in plan.files.values() if isinstance(file, InputFile)}
    sidecars.left_out = {
        name: reason
        for name, reason in sidecars.left_out.items()
        if name not in read and PurePath(_name_origin(adapter), name) not in used
    }
    return sidecars


def _overlay_all(plan: Plan, beside: dict[str, Sidecars], folder: str) -> None:
    """The last wins, but for one whose tokenizer has more tokens: the weights have rows for those."""
    starts = [start for start in beside if any(map(TOKENIZER_FILE.fullmatch, beside[start].files))]
    if len(starts) > 1 and not plan.single_file:
        starts.sort(key=lambda start: Tokenizer(beside[start].files).size)
        note(
            Code.TOKENIZER_UPDATED,
            f"the tokenizer is that of {starts[-1].rstrip('/')}, because no other has more tokens",
        )
    for start in [*(start for start in beside if start not in starts), *starts]:
        _overlay(plan, beside[start], folder, start)


def _overlay(plan: Plan, newer: Sidecars, folder: str, start: str) -> None:
    """Put `newer` in, and take out what a loader would prefer to it."""
    older = {name.removeprefix(folder): plan.files[name] for name in plan.carried if name.startswith(folder)}
    old, new = Tokenizer(older), Tokenizer(newer.files)
    for name in _list_shadowing(list(older), newer, new) if older else ():
        plan.leave_out(folder + name, f"it would override the files of {start}")
    carry_files(plan, newer, folder, start)
    if TOKENIZER_CONFIG in older and TOKENIZER_CONFIG in newer.files and not new.has_template:
        if template := old.read_json(TOKENIZER_CONFIG).get("chat_template"):
            settings = new.read_json(TOKENIZER_CONFIG) | {"chat_template": template}
            plan.files[folder + TOKENIZER_CONFIG] = encode_json(settings)
        if old.has_template:
            note(
                Code.TOKENIZER_UPDATED,
                f"the tokenizer of {start.rstrip('/')} has no chat template, so the earlier one is kept",
            )
    parts = [part for part, name in _PROCESSOR_PARTS.items() if name in newer.files]
    if parts and _PROCESSOR_CONFIG in older and _PROCESSOR_CONFIG not in newer.files:
        # transformers prefers a part that is nested there to the file of that part.
        settings = {key: value for key, value in old.read_json(_PROCESSOR_CONFIG).items() if key not in parts}
        plan.files[folder + _PROCESSOR_CONFIG] = encode_json(settings)


def _list_shadowing(older: list[str], newer: Sidecars, tokenizer: Tokenizer) -> list[str]:
    names = []
    if newer.files.keys() & _VOCABULARIES:
        names += ["tokenizer.json", "added_tokens.json"]
    if newer.files.keys() & {*_VOCABULARIES, TOKENIZER_CONFIG}:
        names.append("special_tokens_map.json")
    if tokenizer.has_template:
        names += filter(TEMPLATE_FILE.fullmatch, older)
    if "modules.json" in newer.files:
        names += filter(EMBEDDER_FILE.fullmatch, older)
    return [name for name in names if name not in newer.files]


def _follow_tokenizer(plan: Plan, config: dict[str, Any], owner: str) -> None:
    tokenizer = Tokenizer(plan.files)
    ids, generation = tokenizer.special_ids, dict(tokenizer.read_json(GENERATION_CONFIG))
    changed = align_special_ids(ids, config, generation)
    if generation != tokenizer.read_json(GENERATION_CONFIG):
        plan.files[GENERATION_CONFIG] = encode_json(generation)
    for field in changed:
        numbers = find_stated_ids(field, config, generation)
        value = json.dumps(numbers if len(numbers) > 1 else numbers[0])
        note(Code.CONFIG_UPDATED, f"{field} is now {value}, as in {owner} tokenizer")
    if END_ID in tokenizer.special_tokens and END_ID not in ids:
        note(
            Code.STALE_TOKEN_ID,
            f"no JSON file gives the id of the end token {tokenizer.special_tokens[END_ID]}, so {END_ID} "
            "stays as the base has it",
        )


def _carry_header(plan: Plan, source: Checkpoint, folder: str, start: str) -> None:
    inside = {
        name.removeprefix(folder): file
        for name, file in plan.files.items()
        if isinstance(file, TensorFile) and name.startswith(folder)
        if (container := find_by_name(name)) and container.has_free_metadata
    }
    # Subfolders are other adapters', unless this one has a part in each.
    files = [file for name, file in inside.items() if "/" not in name] or list(inside.values())
    if not files or source.header:
        _list_header(plan, source, "the output's format has no such header", start)
        return
    for key, text in source.metadata.items():
        if key != "format" and (reason := _carry_entry(files, key, text)):
            plan.left_out_header[start + key] = reason


def _carry_entry(files: list[TensorFile], key: str, text: str) -> str | None:
    """Put one header entry into `files`, or give the reason why it is left out."""
    is_written = any(key in file.metadata for file in files)
    if _DATA_HASH.fullmatch(key):
        for file in files:
            file.metadata = {name: value for name, value in file.metadata.items() if name != key}
        return "a hash of the old data"
    if _ADAPTER_SETTING.fullmatch(key):
        return None if is_written else "a setting of the input's tensors"
    if _TRAINING_LOG.fullmatch(key) and not is_written:
        return "the training log, which can hold private paths"
    for file in files:
        file.metadata = {key: text, **file.metadata}
    return None if files[0].metadata[key] == text else "the output has another value"


def _list_header(plan: Plan, source: Checkpoint, reason: str, start: str) -> None:
    plan.left_out_header |= {start + key: reason for key in source.metadata if key != "format"}
