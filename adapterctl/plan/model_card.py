"""The model card of a merged model. It says no more than the receipt and the base's own card do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from adapterctl.errors import Code, InputError
from adapterctl.plan.receipt import ReceiptMerge
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import RECEIPT
from adapterctl.storage.text import read_text

MODEL_CARD = "README.md"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?[\r\n])---[ \t]*([\r\n]|$)", re.DOTALL)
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


def list_texts(value: str | list[str] | None) -> list[str]:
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
    merges: Sequence[ReceiptMerge], base_id: str | None, inherited: dict[str, Any], licences: Sequence[str]
) -> bytes:
    """`base_id` is None for a base that is not known to be on the Hub, which refuses any other name.

    `licences` are those of the base and of the adapters.
    """
    from huggingface_hub.repocard_data import ModelCardData

    fields = {key: inherited[key] for key in _INHERITED if key in inherited}
    tags = list_texts(fields.pop("tags", None))
    if len(licences) > 1:
        fields["license"] = list(licences)
    data = ModelCardData(
        base_model=base_id,
        base_model_relation="finetune" if base_id else None,
        tags=[*tags, "adapterctl"],
        **fields,
    )
    base = f"[{_quote(base_id)}](https://huggingface.co/{base_id})" if base_id else _quote(merges[0].base)
    commit = f" at commit {_quote(merges[0].base_commit)}" if merges[0].base_commit else ""
    rows = [
        f"| {_quote(adapter.name)} | {adapter.weight:g} | {_quote(adapter.hash[:19])} |"
        for merge in merges
        for adapter in merge.adapters
    ]
    licence = (
        "The licence above is the base's. The adapters and their training data may have terms of their own."
        if "license" in fields
        else "No licence was found in the base's model card. Look it up before you publish this model."
    )
    if len(licences) > 1:
        licence = (
            f"The base and the adapters have different licences: {', '.join(map(_quote, licences))}. "
            "No single one of them covers this model, so read them all before you use or publish it."
        )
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
