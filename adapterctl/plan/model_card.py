"""The model card of a merged model. It says no more than the receipt and the base's own card do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from adapterctl.errors import Code, InputError
from adapterctl.plan.receipt import ReceiptMerge
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import RECEIPT
from adapterctl.storage.text import read_text

MODEL_CARD = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n](.*?[\r\n])---[ \t]*([\r\n]|$)", re.DOTALL)
# The base's scores and data sets say nothing of the merged model.
_INHERITED = ("license", "license_name", "license_link", "language", "library_name", "pipeline_tag", "tags")


def read_card_fields(file: InputFile) -> dict[str, Any]:
    """A card's metadata. `ModelCard` would read it too, but takes six times as long to import as its data."""
    import yaml

    found = _FRONT_MATTER.match(read_text(file)) if file.size else None
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(fields := (yaml.safe_load(found[1]) if found else None) or {}, dict):
            return {key: value for key, value in fields.items() if _is_plain(value)}
    raise InputError(f"the metadata at the top of {file.label} is not valid YAML", code=Code.BAD_FORMAT)


def write_card(merges: Sequence[ReceiptMerge], base_id: str | None, inherited: dict[str, Any]) -> bytes:
    """`base_id` is None for a base that is not known to be on the Hub, which refuses any other name."""
    from huggingface_hub.repocard_data import ModelCardData

    fields = {key: inherited[key] for key in _INHERITED if key in inherited}
    tags = fields.pop("tags", [])
    data = ModelCardData(
        base_model=base_id,
        base_model_relation="finetune" if base_id else None,
        tags=[*([tags] if isinstance(tags, str) else tags), "adapterctl"],
        **fields,
    )
    base = f"[{base_id}](https://huggingface.co/{base_id})" if base_id else _quote(merges[0].base)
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
    lines = [
        *("---", data.to_yaml(line_break="\n"), "---", ""),
        *(f"# {merges[0].base.rpartition('/')[2]}, fine-tuned", ""),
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
