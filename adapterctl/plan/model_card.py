"""Model cards, and the licences that cards, headers and files state."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import Entry, make_entry
from adapterctl.containers.sidecars import LICENCE_FILE
from adapterctl.containers.sources import list_homes
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.plan.plan import Plan
from adapterctl.plan.receipt import ReceiptMerge
from adapterctl.storage.files import InputFile, has_same_content
from adapterctl.storage.names import RECEIPT
from adapterctl.storage.text import read_text

MODEL_CARD = "README.md"

_HEADER_LICENCES = ("modelspec.license", "general.license")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?[\r\n])---[ \t]*([\r\n]|$)", re.DOTALL)
_INHERITED_LICENCE = (
    "The licence above is the base's. The adapters and their training data may have terms of their own."
)
_NULLS = ("", "~", "null", "Null", "NULL")
# The base's scores and data sets say nothing of the merged model.
_INHERITED = ("license", "license_name", "license_link", "language", "library_name", "pipeline_tag", "tags")


def read_card_fields(file: InputFile) -> dict[str, Any]:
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


def write_card(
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
    rows = [
        f"| {_quote(adapter.name)} | {adapter.weight:g} | {_quote(adapter.hash[:19])} |"
        for merge in merges
        for adapter in merge.adapters
    ]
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
            card = read_card_fields(folder.file(MODEL_CARD)) if folder.has(MODEL_CARD) else {}
            if stated := _list_texts(card.get("license")):
                return stated
    for key in _HEADER_LICENCES:
        if text := checkpoint.header.get(key, str) if checkpoint.header else checkpoint.metadata.get(key):
            return text.split(" AND ")
    shared = [file for other in others if other is not checkpoint for file in _list_files(other)]
    is_new = any(not any(has_same_content(file, one) for one in shared) for file in _list_files(checkpoint))
    return ["other"] if is_new else []


def _join_licences(first: Sequence[str], further: Iterable[str]) -> list[str]:
    """The terms of one input are not those of the whole, so a `first` without any counts as `unknown`."""
    further = list(further)
    return list(dict.fromkeys([*(first or ["unknown"] * bool(further)), *further]))


def _name_for_hub(licences: Iterable[str]) -> list[str]:
    """A header may describe its licence in words, and the Hub refuses a card that does."""
    return [name.lower() if re.fullmatch(r"[\w.+-]+", name) else "other" for name in licences]


def state_licences(plan: Plan, inputs: Sequence[Checkpoint], folder: str = "") -> list[str]:
    """Make the card and headers of the first of `inputs` state all their licences. Returns the others'."""
    further = [name for other in inputs[1:] for name in _find_licences(other, inputs[:1])]
    if not further:
        return []
    ids = _name_for_hub(
        [*_find_licences(inputs[0], inputs[1:]), *further]
    )  # The card may be a later input's.
    if isinstance(card := plan.files.get(path := folder + MODEL_CARD), InputFile):
        with contextlib.suppress(InputError):
            old = read_text(card)
            new = edit_card_fields(
                old, lambda key, own: _join_licences(own, ids) if key == "license" else own
            )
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
