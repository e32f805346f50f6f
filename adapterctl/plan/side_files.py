"""All that an input holds besides tensors: each file and header entry is carried over, or listed as left out.

A writer adds its weights to the plan, and then calls one of these for each input that the output stands for.
"""

import contextlib
import fnmatch
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from adapterctl.architectures.language.family import has_known_loader
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.registry import find_by_name, list_suffixes
from adapterctl.containers.sidecars import (
    EMBEDDER_FILE,
    LICENCE_FILE,
    PROCESSOR_FILE,
    SWIFT_ARGUMENTS,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Sidecars,
    is_run_file,
    list_adapter_sidecars,
    list_model_sidecars,
    list_tokenizer_files,
)
from adapterctl.containers.sources import list_homes
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.models.model import find_own_base
from adapterctl.plan.plan import Plan, TensorFile
from adapterctl.plan.provenance import carry_licence, join_trigger_words, state_licences
from adapterctl.plan.tokenizer import (
    END_ID,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    Tokenizer,
    align_special_ids,
    doubt_clashes,
    doubt_sibling,
    holds_tokenizer,
    rebase_tokenizer,
    without,
)
from adapterctl.storage.files import EditedFile, Folder, InputFile, has_same_content
from adapterctl.storage.names import ADAPTER_CONFIG, HEADER_RECEIPT, MODEL_CONFIG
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
# These are compared elsewhere, or say nothing about what a model computes.
_NOT_TRAINED = re.compile(
    r".*\.md|(config|configuration|params|adapterctl_receipt|\w*quant\w*_config)\.json|.*\.(png|jpe?g)"
)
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
    origins = [(_name_origin(adapter) if len(adapters) > 1 else folder, adapter) for adapter in adapters]
    for start, adapter in origins:
        for source in (adapter, *open_companions(adapter).values()):
            _carry_header(plan, source, folder, start)
    beside = {start: _sort_adapter_files(plan, one, stays_adapter=True) for start, one in reversed(origins)}
    for number, (start, sidecars) in enumerate(reversed(beside.items())):
        _carry_licences(plan, sidecars, folder, start, is_own=number == 0)
    for start in _order_by_tokens(beside):
        _overlay(plan, beside[start], folder, start)
    state_licences(plan, adapters, folder)
    if len(adapters) > 1 and (entries := join_trigger_words([one.metadata for one in adapters])):
        for file in _find_free_headers(plan).values():
            file.metadata = {**file.metadata, **entries}
        note(Code.CONFIG_UPDATED, f"the trigger words of all inputs are in {' and '.join(entries)}")
        for key in [key for key in plan.left_out_header if key.rpartition("/")[2] in entries]:
            del plan.left_out_header[key]


def edit_header(plan: Plan, entries: Mapping[str, str], globs: Sequence[str]) -> None:
    """Set `entries`, and drop those that match `globs`. A wildcard spares those that loaders read."""
    files = plan.tensor_files
    if (entries or globs) and files.keys() - _find_free_headers(plan):
        raise UsageError("--set-header and --drop-header edit safetensors files", hint="Leave them out.")
    keys = {*(key for file in files.values() for key in file.metadata), *plan.left_out_header}
    for glob in globs:
        if not (matched := fnmatch.filter(sorted(keys), glob)):
            message = f"--drop-header {glob} matches no entry of the header"
            raise InputError(message, code=Code.UNUSED_PATTERN, hint="`inspect --json` shows the header.")
        for key in (key for key in matched if key == glob or not _is_read_by_loaders(key)):
            plan.leave_out_of_headers(key, "left out on request")
    if read := [key for key in (*entries, *globs) if _is_read_by_loaders(key)]:
        message = f"loaders compute with the header's {', '.join(read)}, so an edit may change the result"
        hint = "Leave that entry as it is. --scale changes an adapter's strength."
        doubt(Code.HEADER_SETTING, message, hint)
    plan.typed_entries |= entries


def _is_read_by_loaders(key: str) -> bool:
    is_setting = _ADAPTER_SETTING.fullmatch(key) and not key.startswith("ss_")
    return bool(is_setting) or key in ("format", "_quantization_metadata", HEADER_RECEIPT)


def carry_into_model(
    plan: Plan,
    model: Checkpoint,
    adapters: Sequence[Checkpoint],
    config: dict[str, Any],
    tokenizer: Folder | None,
) -> None:
    """Lay what training changed in the files of `adapters` over the model's, and make `config` agree.

    A `tokenizer` that the user has named goes on top of them all.
    """
    base, beside = Tokenizer(list_model_files(model).files if adapters or tokenizer else {}), {}
    origins = {_name_origin(adapter): adapter for adapter in adapters}
    for start, adapter in origins.items():
        _list_header(plan, adapter, "describes the adapter, not the model", start)
        beside[start] = _sort_adapter_files(plan, adapter, stays_adapter=False)
        _carry_licences(plan, beside[start], "", start)
    named = f"{tokenizer.label.rstrip('/')}/" if tokenizer else ""
    for start in _order_by_tokens(beside):
        sidecars = beside[start]
        _doubt_dropped(plan, origins[start], sidecars)
        if not named:
            _keep_changes(plan, model, origins[start], sidecars, base)
        elif start != named:
            _narrow(sidecars, without(TOKENIZER_FILE, sidecars.files), "--tokenizer names another")
        _overlay(plan, sidecars, "", start)
    if tokenizer:
        _overlay(plan, Sidecars(list_tokenizer_files(tokenizer)), "", named)
    brings_tokenizer = tokenizer or any(holds_tokenizer(one.files) for one in beside.values())
    if config and brings_tokenizer and not plan.single_file:
        _follow_tokenizer(plan, config, base, "the named" if tokenizer else "the adapter's")


def carry_difference(plan: Plan, tuned: Checkpoint) -> None:
    """The output is an adapter that stands for the model `tuned`."""
    sidecars = list_adapter_sidecars(tuned)
    if sidecars.files.pop("README.md", None):
        sidecars.left_out["README.md"] = "describes the model, not the adapter"
    carry_files(plan, sidecars)
    _list_header(plan, tuned, "describes the model, not the adapter", "")


def leave_out_adapter(plan: Plan, adapter: Checkpoint, reason: str) -> None:
    sidecars = _sort_adapter_files(plan, adapter, stays_adapter=True)
    _doubt_lost_tensors(sidecars)
    leave_out_model(plan, adapter, reason, sidecars)


def leave_out_model(plan: Plan, source: Checkpoint, reason: str, sidecars: Sidecars | None = None) -> None:
    """The output takes nothing from `source` but tensors and licences."""
    sidecars, start = sidecars or list_model_sidecars(source), _name_origin(source)
    _carry_licences(plan, sidecars, "", start)
    carry_files(plan, Sidecars({}, dict.fromkeys(sidecars.files, reason) | sidecars.left_out), start=start)
    _list_header(plan, source, reason, start)


def _doubt_lost_tensors(sidecars: Sidecars) -> None:
    if lost := [name for name in sidecars.files if name.endswith(list_suffixes())]:
        message = f"the output has no room for the trained tensors in {', '.join(lost)}"
        doubt(Code.UNREAD_WEIGHTS, message, "Write the folder of an adapter or of a transformers model.")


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
            if name == SWIFT_ARGUMENTS and isinstance(file, EditedFile):
                note(Code.CONFIG_UPDATED, f"{name} keeps only ms-swift's system prompt and template settings")


def _carry_licences(plan: Plan, sidecars: Sidecars, folder: str, start: str, is_own: bool = False) -> None:
    """Takes them out of `sidecars`, where they would replace another input's."""
    for name in [] if plan.single_file else list(filter(LICENCE_FILE.fullmatch, sidecars.files)):
        carry_licence(plan, name, sidecars.files.pop(name), folder, start, is_own)


def _name_origin(checkpoint: Checkpoint) -> str:
    place = checkpoint.folder.label if checkpoint.folder and checkpoint.owns_folder else checkpoint.label
    return f"{place.rstrip('/')}/"


def _sort_adapter_files(plan: Plan, adapter: Checkpoint, stays_adapter: bool) -> Sidecars:
    """Does not list what the plan uses: the config, the companions, and other inputs in the same folder."""
    sidecars, start = list_adapter_sidecars(adapter, stays_adapter), _name_origin(adapter)
    planned = {file.label for file in plan.files.values() if isinstance(file, InputFile)}
    _note_borrowed(adapter, sidecars, planned)
    used = {PurePath(_name_origin(other), name) for other in plan.inputs for name in ("", *other.shards)}
    used |= {PurePath(start, name) for name in (ADAPTER_CONFIG, *open_companions(adapter))}
    used |= set(map(PurePath, planned))
    sidecars.left_out = {n: why for n, why in sidecars.left_out.items() if PurePath(start, n) not in used}
    return sidecars


def _note_borrowed(adapter: Checkpoint, sidecars: Sidecars, planned: set[str]) -> None:
    """Say which files come from the folders around the adapter's, unless the plan has those already."""
    for home in list_homes(adapter)[1:]:
        labels = {home.file(name).label for name in sidecars.files if home.has(name)}
        borrowed = [name for name, file in sidecars.files.items() if file.label in labels]
        if labels & planned:
            sidecars.files = {name: file for name, file in sidecars.files.items() if name not in borrowed}
        elif borrowed:
            note(Code.INPUT_CHOSEN, f"from {home.label}, the adapter takes {', '.join(borrowed)}")


def _order_by_tokens(beside: dict[str, Sidecars]) -> list[str]:
    """The last wins, but for one whose tokenizer has more tokens: the weights have rows for those."""
    found = {start: Tokenizer(one.files) for start, one in beside.items() if len(beside) > 1}
    doubt_clashes({start.rstrip("/"): tokenizer for start, tokenizer in found.items()})
    return sorted(beside, key=lambda start: found[start].used_size if found else 0)


def _keep_changes(
    plan: Plan, model: Checkpoint, adapter: Checkpoint, sidecars: Sidecars, base: Tokenizer
) -> None:
    """Leave out of `sidecars` what the adapter's own base had already, or else what `base` has."""
    if not sidecars.files:
        return
    trained, home = Tokenizer(sidecars.files), find_own_base(adapter)
    own = base
    if home and holds_tokenizer(home.files()):
        own = Tokenizer({name: home.file(name) for name in home.files()} | list_tokenizer_files(home))
    elif not home:
        doubt_sibling(adapter.label, trained, base)
    kept = rebase_tokenizer(sidecars.files, own, None if plan.single_file else Tokenizer(plan.files))
    # Training may rename a token that its own base had, but not one that the model has gained since.
    if kept.keys() & {*_VOCABULARIES, "added_tokens.json"} and (
        own is base or own.added_tokens != base.added_tokens
    ):
        doubt_clashes({model.label: base, adapter.label: trained})
    for name in filter(PROCESSOR_FILE.fullmatch, kept.keys() & own.files.keys() & base.files.keys()):
        if _says_the_same(name, trained, own):
            del kept[name]
    if plan.single_file and own.ids and _changes_text(Tokenizer(kept), own):
        message = f"one file has no room for the tokens or the template that {adapter.label} was trained with"
        doubt(Code.CONFIG_DIFFERS, message, "Name a folder with -o.")
    _narrow(sidecars, kept, "training did not change it")


def _changes_text(changes: Tokenizer, own: Tokenizer) -> bool:
    is_new_template = changes.template not in (None, own.template)
    return is_new_template or bool(changes.ids) or END_ID in changes.special_tokens


def _narrow(sidecars: Sidecars, kept: dict[str, InputFile], reason: str) -> None:
    sidecars.left_out |= {name: reason for name in sidecars.files if name not in kept}
    sidecars.files = kept


def _says_the_same(name: str, first: Tokenizer, second: Tokenizer) -> bool:
    if isinstance(file := first.files[name], InputFile) and has_same_content(file, second.files[name]):
        return True
    blank = {"transformers_version": None, "_from_model_config": None}
    with contextlib.suppress(InputError):
        return name.endswith(".json") and first.read_json(name) | blank == second.read_json(name) | blank
    return False


def _doubt_dropped(plan: Plan, adapter: Checkpoint, sidecars: Sidecars) -> None:
    """Stop if the base's loader reads a file that the adapter has in another version, which is left out."""
    folder, base = adapter.folder, Tokenizer(plan.files)
    if differing := [
        name
        for name in sidecars.left_out
        if folder and name in plan.carried and not _NOT_TRAINED.fullmatch(name) and not is_run_file(name)
        if folder.has(name) and not _says_the_same(name, Tokenizer({name: folder.file(name)}), base)
    ]:
        message = f"{adapter.label} has its own {', '.join(differing)}, and the output would get the base's"
        hint = "If training used these files, put them into a copy of the base, and merge into that."
        doubt(Code.CONFIG_DIFFERS, message, hint)


def _overlay(plan: Plan, newer: Sidecars, folder: str, start: str) -> None:
    """Put `newer` in, and take out what a loader would prefer to it."""
    if plan.single_file:
        _doubt_lost_tensors(newer)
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
            message = f"the tokenizer of {start.rstrip('/')} has no chat template, so the earlier one is kept"
            note(Code.TOKENIZER_UPDATED, message)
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


def _follow_tokenizer(plan: Plan, config: dict[str, Any], base: Tokenizer, owner: str) -> None:
    tokenizer = Tokenizer(plan.files)
    ids, generation = tokenizer.special_ids, dict(tokenizer.read_json(GENERATION_CONFIG))
    changed = align_special_ids(ids, config, generation)
    if generation != tokenizer.read_json(GENERATION_CONFIG):
        plan.files[GENERATION_CONFIG] = encode_json(generation)
    for field in changed:
        numbers = Tokenizer(plan.files).find_stated_ids(field, config)
        value = json.dumps(numbers if len(numbers) > 1 else numbers[0])
        note(Code.CONFIG_UPDATED, f"{field} is now {value}, as in {owner} tokenizer")
    end = tokenizer.special_tokens.get(END_ID)
    if end and END_ID not in ids and base.special_tokens.get(END_ID, end) != end:
        message = f"no file gives the id of the new end token {end}, so the output would not stop there"
        hint = "Save the tokenizer with a tokenizer.json, and pass it with --tokenizer."
        doubt(Code.STALE_TOKEN_ID, message, hint)


def _find_free_headers(plan: Plan) -> dict[str, TensorFile]:
    """The output's files whose headers take any entry."""
    return {n: f for n, f in plan.tensor_files.items() if (c := find_by_name(n)) and c.has_free_metadata}


def _carry_header(plan: Plan, source: Checkpoint, folder: str, start: str) -> None:
    inside = {n.removeprefix(folder): f for n, f in _find_free_headers(plan).items() if n.startswith(folder)}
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
