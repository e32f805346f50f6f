"""What a model says of where it came from: its receipt, card, licences and the notes of its trainer."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import types
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from pathlib import PurePosixPath
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Entry, make_entry
from adapterctl.containers.sidecars import LICENCE_FILE
from adapterctl.containers.sources import list_homes
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note, warn
from adapterctl.models.model import Model
from adapterctl.plan.plan import Plan
from adapterctl.storage.files import Folder, InputFile, has_same_content
from adapterctl.storage.names import HEADER_RECEIPT, MODEL_CARD, MODEL_CONFIG, RECEIPT
from adapterctl.storage.text import as_number, encode_json, parse_json, read_bytes, read_text

VERSION = 1
"""Fields may be added within a version. It rises only if an older reader would misread the rest."""

_OPTION_TYPES = {
    **dict.fromkeys(("scale", "include", "exclude", "ignore_field", "labels"), list[Any]),
    **dict.fromkeys(("alpha", "seed", "max_shard_size"), float),
}
TAGS, PHRASE = "ss_tag_frequency", "modelspec.trigger_phrase"
_PHRASES = (PHRASE, "ss_trigger_words", "trigger_words", "trigger_word", "instance_prompt")
_MOST_TAGS = 5
_HEADER_LICENCES = ("modelspec.license", "general.license")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?[\r\n])---[ \t]*([\r\n]|$)", re.DOTALL)
_INHERITED_LICENCE = (
    "The licence above is the base's. The adapters and their training data may have terms of their own."
)
_NULLS = ("", "~", "null", "Null", "NULL")
# The base's scores and data sets say nothing of the merged model.
_INHERITED = ("license", "license_name", "license_link", "language", "library_name", "pipeline_tag", "tags")


@dataclass
class ReceiptAdapter:
    name: str
    """The adapter's Hub id, or the name of its folder or file."""
    weight: float
    """The factor that its update was multiplied by."""
    hash: str
    """A hash of the trained tensors that were merged, whatever their names and their file format."""
    commit: str | None = None
    """The commit that was read, if the adapter is on the Hub."""
    scale: float | None = None
    """The largest scale that its updates were read at, which follows from their alpha and rank."""
    scales: dict[str, float] = field(default_factory=dict)
    """The factor of each module, if `--scale` matched any or a selection left some out."""
    part_of: str | None = None
    """The hash of the whole adapter, if a selection left out some of it."""
    changed: list[str] = field(default_factory=list)
    """The tensors that it changed, with each layer number as `*`."""
    replaced: list[str] = field(default_factory=list)
    """Those of them whose earlier values no opposite weight brings back."""

    @property
    def whole_hash(self) -> str:
        return self.part_of or self.hash


@dataclass
class ReceiptMerge:
    adapterctl: str
    """The release of adapterctl that merged."""
    base: str
    """The base's Hub id, or the name of its folder or file."""
    base_commit: str | None
    """The commit that was read, if the base is on the Hub."""
    adapters: list[ReceiptAdapter]
    """The adapters, in the order in which they were applied."""
    options: dict[str, Any]
    """The options that shaped the output, as far as they differ from their defaults."""
    tables: dict[str, int] = field(default_factory=dict)
    """A hash of each token table that it changed, as that was before, with the number of rows."""


def read_receipt(model: Checkpoint) -> list[ReceiptMerge]:
    """The merges, oldest first. Empty for a model that has no receipt."""
    if model.folder and model.owns_folder and model.folder.has(RECEIPT):
        return read_folder_receipt(model.folder)
    text = model.metadata.get(HEADER_RECEIPT)
    return [] if text is None else _parse_receipt(text, f"the receipt in the header of {model.label}")


def read_folder_receipt(folder: Folder | None) -> list[ReceiptMerge]:
    file = folder.file(RECEIPT) if folder and folder.has(RECEIPT) else None
    return _parse_receipt(file, file.label) if file else []


def read_history(model: Model) -> list[ReceiptMerge]:
    """Read a model's receipt. A pipeline has one, beside its components' folders."""
    return read_folder_receipt(model.folder) if model.is_pipeline else read_receipt(model.stored.checkpoint)


def add_receipt(plan: Plan, merges: list[ReceiptMerge]) -> None:
    """Call once the base's files and header have been carried, because it replaces their receipt."""
    drop_receipt(plan, "the output has its own receipt")
    values = {"receipt_version": VERSION, "merges": [dataclasses.asdict(merge) for merge in merges]}
    if not plan.single_file:
        plan.files[RECEIPT] = encode_json(values)
        return
    for file in plan.tensor_files.values():
        file.metadata = {**file.metadata, HEADER_RECEIPT: json.dumps(values)}


def record_files(plan: Plan) -> None:
    """Have the output's own receipt list its files, which are then all that `--force` may delete."""
    if isinstance(receipt := plan.files.get(RECEIPT), bytes):
        plan.files[RECEIPT] = encode_json(json.loads(receipt) | {"files": sorted(plan.files)})


def drop_receipt(plan: Plan, reason: str) -> None:
    plan.leave_out(RECEIPT, reason)
    if any(HEADER_RECEIPT in file.metadata for file in plan.tensor_files.values()):
        plan.leave_out_of_headers(HEADER_RECEIPT, reason)


def add_provenance(plan: Plan, adapters: Sequence[Adapter], base: Model, merges: list[ReceiptMerge]) -> None:
    """Add the receipt, and a model card that takes the place of the base's."""
    add_receipt(plan, merges)
    stored, trained = base.parts[0], [adapter.checkpoint for adapter in adapters]
    card, config, inherited = plan.files.get(MODEL_CARD), plan.files.get(MODEL_CONFIG), {}
    plan.leave_out(MODEL_CARD, "describes the base; the output has its own model card")
    further = state_licences(plan, [stored.checkpoint, *trained])
    if plan.single_file:
        return
    try:
        inherited = _read_card_fields(card) if isinstance(card, InputFile) else {}
    except InputError as error:
        warn(Code.BAD_INPUT, f"{error.message}, so the output's model card lacks the licence and tags")
    written = parse_json(config, MODEL_CONFIG) if isinstance(config, bytes) else stored.config
    if written.get("architectures") != stored.config.get("architectures"):
        inherited.pop("pipeline_tag", None)
    name = inherited.get("base_model") if len(merges) > 1 else _find_base_id(adapters, base, merges[0])
    base_id = name if isinstance(name, str) and HUB_ID.fullmatch(name) else None
    plan.files[MODEL_CARD] = _write_card(merges, base_id, inherited, further)


def _find_base_id(adapters: Sequence[Adapter], base: Model, merge: ReceiptMerge) -> str | None:
    """A local base counts as the Hub's model that an adapter names, if its folder has that model's name."""
    if merge.base_commit:
        return (base.folder and base.folder.repository) or "/".join(merge.base.split("/")[:2])
    pattern = rf"\w[\w.-]*/{re.escape(merge.base)}"
    stated = (adapter.base_model or "" for adapter in adapters)
    return next((one for one in stated if re.fullmatch(pattern, one, re.I) and not os.path.exists(one)), None)


def _parse_receipt(source: str | InputFile, label: str) -> list[ReceiptMerge]:
    try:
        text = source if isinstance(source, str) else read_bytes(source)
        values = _parse(dict[str, Any], parse_json(text, label), "receipt_version")
        if (version := _parse(float, values.get("receipt_version"), "receipt_version")) == VERSION:
            merges: list[ReceiptMerge] = _parse(list[ReceiptMerge], values.get("merges"), "merges")
            for options in (merge.options for merge in merges):
                for key in options.keys() & _OPTION_TYPES:
                    value = _parse(_OPTION_TYPES[key], options[key], key)
                    options[key] = list(map(str, value)) if isinstance(value, list) else value
            return merges
        message = f"{label} is of version {version}, and this release reads receipts of version {VERSION}"
        hint = "Upgrade adapterctl."
    except (InputError, ValueError) as error:
        message = error.message if isinstance(error, InputError) else f"{label} is damaged: {error}"
        hint = "Get the receipt again from where the model came."
    raise InputError(message, code=Code.BAD_RECEIPT, hint=hint)


def _parse(kind: Any, value: Any, name: str) -> Any:
    """Read the JSON of the field `name` as its type says. Older receipts lack the fields with defaults."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(inner[0], value, name)
    if origin is list and isinstance(value, list):
        return [_parse(inner[0], item, name) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(inner[1], item, name) for key, item in value.items()}
    if isinstance(value, dict) and kind in (ReceiptMerge, ReceiptAdapter):
        fields = (f for f in dataclasses.fields(kind) if f.default_factory is MISSING or value.get(f.name))
        hints = typing.get_type_hints(kind)
        return kind(**{f.name: _parse(hints[f.name], value.get(f.name), f.name) for f in fields})
    if kind is float and (number := as_number(value)) is not None:
        return value if isinstance(value, float) else number
    if kind is Any or type(value) is kind is not float:
        return value
    raise ValueError(f"its field {name} is missing or of the wrong type")


def _read_card_fields(file: InputFile) -> dict[str, Any]:
    """A card's metadata. `ModelCard` would read it too, but takes six times as long to import as its data."""
    import yaml

    # YAML 1.1 would take Norway's `no` for false, so every value is read as text.
    found = _FRONT_MATTER.match(read_text(file)) if file.size else None
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(fields := (yaml.load(found[1], yaml.BaseLoader) if found else None) or {}, dict):
            return {key: value for key, value in fields.items() if _is_plain(value) and value not in _NULLS}
    raise InputError(f"the metadata at the top of {file.label} is not valid YAML", code=Code.BAD_FORMAT)


def _list_texts(value: str | list[str] | None) -> list[str]:
    """A field of a card holds one text, or several."""
    return [value] if isinstance(value, str) else value or []


def edit_card_fields(card: str, edit: Callable[[str, list[str]], list[str]]) -> str:
    """`card` with the texts of each field as `edit` gives them. A field that is left with none is removed."""
    import yaml

    found, root = _FRONT_MATTER.match(card), None
    with contextlib.suppress(yaml.YAMLError, RecursionError):
        root = yaml.compose(found[1], yaml.BaseLoader) if found else None
    if not found or not isinstance(root, yaml.MappingNode):
        return card
    matter, position = "", 0
    for key, node in sorted(root.value, key=lambda pair: pair[0].start_mark.index):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        texts = [item.value for item in items]
        if _is_plain(texts) and isinstance(key.value, str) and (new := edit(key.value, texts)) != texts:
            value = new if len(new) != 1 or items != [node] else new[0]
            matter += found[1][position : key.start_mark.index]
            matter += yaml.safe_dump({key.value: value}, allow_unicode=True) if new else ""
            end = (node if getattr(node, "flow_style", True) else items[-1]).end_mark.index
            position = found[1].find("\n", end - 1) + 1 or len(found[1])
    return card[: found.start(1)] + matter + found[1][position:] + card[found.end(1) :]


def _write_card(
    merges: Sequence[ReceiptMerge], base_id: str | None, inherited: dict[str, Any], further: Sequence[str]
) -> bytes:
    """Write the card of a merged model. It says no more than the receipt and the base's own card do.

    `base_id` is None for a base that is not known to be on the Hub, which refuses any other name.
    `further` are the adapters' licences.
    """
    from huggingface_hub.repocard_data import ModelCardData

    fields = {key: inherited[key] for key in _INHERITED if key in inherited}
    tags = _list_texts(fields.pop("tags", None))
    licence = "No licence was found in the base's model card. Look it up before you publish this model."
    if len(licences := _join_licences(_list_texts(fields.get("license")), _name_for_hub(further))) > 1:
        fields["license"], listed = licences, ", ".join(licences)
        note(Code.LICENCES_DIFFER, f"the inputs have different licences, and the card lists all: {listed}")
        licence = (
            f"The base and the adapters have different licences: {', '.join(map(_quote, licences))}. "
            "No single one of them covers this model, so read them all before you use or publish it."
        )
    elif "license" in fields:
        licence = _INHERITED_LICENCE
    fields |= {"base_model": base_id, "base_model_relation": "finetune"} if base_id else {}
    data = ModelCardData(tags=[*tags, "adapterctl"], **fields)
    base = f"[{_quote(base_id)}](https://huggingface.co/{base_id})" if base_id else _quote(merges[0].base)
    commit = f" at commit {_quote(merges[0].base_commit)}" if merges[0].base_commit else ""
    adapters = (adapter for merge in merges for adapter in merge.adapters)
    rows = [f"| {_quote(one.name)} | {one.weight:g} | {_quote(one.hash[:19])} |" for one in adapters]
    lines = [
        *("---", data.to_yaml(line_break="\n"), "---", ""),
        *(f"# {_quote(merges[0].base.rpartition('/')[2])}, fine-tuned", ""),
        *(f"This is {base}{commit}, with these adapters merged into its weights:", ""),
        *("| Adapter | Weight | Content hash |", "|---|--:|---|", *rows, ""),
        *(f"It loads without peft. `{RECEIPT}` records how adapterctl made it.", ""),
        licence,
    ]
    return ("\n".join(lines) + "\n").encode(errors="replace")


def _is_plain(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))


def _quote(name: str) -> str:
    return "`" + re.sub(r"[`|\r\n]", " ", name) + "`"


def carry_licence(plan: Plan, name: str, file: InputFile, folder: str, start: str, is_own: bool) -> None:
    """Add a licence file, and replace none. One that is not the output's own gets its input's name added."""
    path, owner = PurePosixPath(name), re.sub(r"[^\w-]+", "-", PurePosixPath(start).name).strip("-")
    suffix = path.suffix if path.suffix[1:].isalpha() and path.suffix.islower() else ""
    # In capitals, the name is known for a licence's whatever follows it.
    stem = folder + (name.removesuffix(suffix) if "/" in name else name.removesuffix(suffix).upper())
    if has_same_content(file, plan.files.get(folder + name)):
        return
    further = (f"{stem}-{owner or 'adapter'}{f'-{n}' * (n > 1)}{suffix}" for n in itertools.count(1))
    names = itertools.chain([folder + name] * is_own, further)
    free = next(one for one in names if one not in plan.files or has_same_content(file, plan.files[one]))
    plan.files[free], plan.carried[free] = file, start + name


def _find_licences(checkpoint: Checkpoint, others: Sequence[Checkpoint] = ()) -> list[str]:
    """The Hub's ids of the licences that it states. A licence file that `others` lack counts as `other`."""
    for folder in list_homes(checkpoint):
        with contextlib.suppress(InputError):
            card = _read_card_fields(folder.file(MODEL_CARD)) if folder.has(MODEL_CARD) else {}
            if stated := _list_texts(card.get("license")):
                return stated
    for key in _HEADER_LICENCES:
        if text := checkpoint.header.get(key, str) if checkpoint.header else checkpoint.metadata.get(key):
            return text.split(" AND ")
    shared = [file for other in others if other is not checkpoint for file in _list_files(other)]
    is_new = any(not any(has_same_content(file, one) for one in shared) for file in _list_files(checkpoint))
    return ["other"] if is_new else []


def _join_licences(first: Sequence[str], further: Sequence[str]) -> list[str]:
    """The terms of one input are not those of the whole, so a `first` without any counts as `unknown`."""
    return list(dict.fromkeys([*(first or ["unknown"] * bool(further)), *further]))


def _name_for_hub(licences: Iterable[str]) -> list[str]:
    """A header may describe its licence in words, and the Hub refuses a card that does."""
    return [name.lower() if re.fullmatch(r"[\w.+-]+", name) else "other" for name in licences]


def state_licences(plan: Plan, inputs: Sequence[Checkpoint], folder: str = "") -> list[str]:
    """Make the card and headers of the first of `inputs` state all their licences. Returns the others'."""
    further = [name for other in inputs[1:] for name in _find_licences(other, inputs[:1])]
    if not further:
        return []
    ids = _name_for_hub(_find_licences(inputs[0], inputs[1:]) + further)  # The card may be a later input's.
    if isinstance(card := plan.files.get(path := folder + MODEL_CARD), InputFile):
        with contextlib.suppress(InputError):
            old = read_text(card)
            new = edit_card_fields(old, lambda k, own: _join_licences(own, ids) if k == "license" else own)
            if new != old:
                plan.files[path] = new.encode()
                note(Code.LICENCES_DIFFER, f"{path} lists the licences of all inputs, which differ")
    for file in (file for name, file in plan.tensor_files.items() if name.startswith(folder)):
        for key in file.metadata.keys() & _HEADER_LICENCES:
            old = file.metadata[key]
            stated = str(old.value if isinstance(old, Entry) else old)
            if (new := " AND ".join(_join_licences(stated.split(" AND "), further))) != stated:
                note(Code.LICENCES_DIFFER, f"the header's {key} is now {new}, as the inputs' licences differ")
            file.metadata = {**file.metadata, key: make_entry(new) if isinstance(old, Entry) else new}
    return further


def _list_files(checkpoint: Checkpoint) -> list[InputFile]:
    homes = list_homes(checkpoint)
    return [home.file(name) for home in homes for name in home.files() if LICENCE_FILE.fullmatch(name)]


def parse_object(text: str) -> dict[str, Any]:
    """Parse a JSON object. Any other text gives an empty one."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return values if isinstance(values, dict) else {}


def count_tags(*texts: str) -> Counter[str]:
    """Add up kohya's counts of the captions' words, which it keeps for each folder of pictures."""
    counts: Counter[str] = Counter()
    for tags in (tags for text in texts for tags in parse_object(text).values() if isinstance(tags, dict)):
        counts.update({tag: count for tag, count in tags.items() if isinstance(count, int | float)})
    return counts


def list_trigger_words(header: Mapping[str, str]) -> list[str]:
    """List those that the header states, or else the tags that nearly every caption had."""
    if stated := next(filter(None, map(header.get, _PHRASES)), None):
        words = [word.strip(" []\"'") for word in stated.split(",")]
    else:
        tags = count_tags(header.get(TAGS, "")).most_common(_MOST_TAGS)
        words = [tag.strip() for tag, count in tags if count >= 0.9 * tags[0][1]]
    return list(dict.fromkeys(filter(None, words)))


def join_trigger_words(headers: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Give the entries by which a mix has the trigger words of all its inputs."""
    words = dict.fromkeys(word for header in headers for word in list_trigger_words(header))
    tags = count_tags(*(header.get(TAGS, "") for header in headers))
    entries = {PHRASE: ", ".join(words), TAGS: json.dumps({"dataset": tags}) if tags else ""}
    return {key: text for key, text in entries.items() if text}


def find_training_base(header: Mapping[str, str]) -> str | None:
    file = re.split(r"[/\\]", header.get("ss_sd_model_name", ""))[-1]
    names = (file, header.get("ss_base_model_version"), header.get("modelspec.architecture"))
    return next((name for name in names if name and name != "None"), None)


def find_training_steps(header: Mapping[str, str]) -> int | None:
    reached = parse_object(header.get("training_info", "")).get("step")
    stated = (header.get("ss_steps"), reached, header.get("ss_max_train_steps"))
    return next((int(steps) for steps in map(as_number, stated) if steps), None)
