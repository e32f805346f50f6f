"""An adapter's tokenizer as a difference from that of its own base."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from adapterctl.containers.sidecars import TEMPLATE_FILE, TOKENIZER_FILE
from adapterctl.errors import Code
from adapterctl.errors.findings import doubt
from adapterctl.plan.tokenizer import END_ID, TOKENIZER_CONFIG, Tokenizer
from adapterctl.storage.files import EditedFile, InputFile, has_same_content
from adapterctl.storage.text import as_number, encode_json

_TEMPLATE = "chat_template"
# What a release of transformers writes in its own way, or what the vocabulary shows for itself.
_SPELLING = re.compile(
    r"tokenizer_class|backend|is_local|local_files_only|errors|legacy|from_slow|chat_template|auto_map"
    r"|added_tokens_decoder|(extra|additional|model_specific)_special_tokens|\w*(_file|_path)"
    r"|vocab_size|max_length|stride|truncation_strategy|pad_to_multiple_of|pad_token_type_id|_\w+"
)
_PLACEHOLDER = re.compile(
    r"[<\[].*(reserved|unused|placeholder|dummy|(extra|special|control|pad)_?\d).*", re.IGNORECASE
)
_NO_LIMIT = 1e20
# Parts of tokenizer.json. Each call of a tokenizer sets its own truncation and padding.
_COMPARED_APART = ("version", "truncation", "padding", "added_tokens", "model", "post_processor")
# transformers 5 builds these anew from the tokenizer's class.
_REBUILT = ("normalizer", "pre_tokenizer", "decoder")


def rebase_tokenizer(
    files: Mapping[str, InputFile], own: Tokenizer, onto: Tokenizer | None
) -> dict[str, InputFile]:
    """`files`, with only what training changed in the tokenizer of `own`, to be laid over `onto`.

    Without `onto`, the tokenizer's config holds nothing but the changes.
    """
    trained, target = Tokenizer(files), onto or own
    if not any(map(TOKENIZER_FILE.fullmatch, target.files)):
        return dict(files)
    kept, stated = dict(files), trained.read_json(TOKENIZER_CONFIG)
    if _keeps_vocabulary(trained, own, target):
        kept = without(TOKENIZER_FILE, kept)
        before = onto.settings if onto else {}
        settings = before | _list_changes(trained, own)
    else:
        before = trained.settings
        # Where training changed nothing, the model that takes the adapter decides.
        changed = _list_changes(trained, own)
        settings = before | {k: v for k, v in _list_changes(target, own).items() if k not in changed}
    if _list_templates(trained) == _list_templates(own) and target.has_template:
        kept = without(TEMPLATE_FILE, kept)
        if TOKENIZER_CONFIG in kept:
            settings.pop(_TEMPLATE, None)
    elif stated.get(_TEMPLATE):
        settings[_TEMPLATE] = stated[_TEMPLATE]
    if settings != before:
        if not stated.get(_TEMPLATE) and any(map(TEMPLATE_FILE.fullmatch, kept)):
            settings.pop(_TEMPLATE, None)
        label = getattr(files.get(TOKENIZER_CONFIG), "label", TOKENIZER_CONFIG)
        kept[TOKENIZER_CONFIG] = EditedFile(label, encode_json(settings))
        kept.pop("special_tokens_map.json", None)
    return kept


def without(kind: re.Pattern[str], files: Mapping[str, InputFile]) -> dict[str, InputFile]:
    """The files whose names are not of this kind."""
    return {name: file for name, file in files.items() if not kind.fullmatch(name)}


def _list_changes(new: Tokenizer, old: Tokenizer) -> dict[str, Any]:
    """The settings that differ. Saving again also spells out defaults, which are no changes."""
    before = {"padding_side": "right", "truncation_side": "right"} | old.settings
    return {
        key: value
        for key, value in new.settings.items()
        if not _SPELLING.fullmatch(key) and value != before.get(key)
        if (key in before and value is not None) or (value and (as_number(value) or 0) < _NO_LIMIT)
    }


def _list_templates(tokenizer: Tokenizer) -> tuple[object, ...]:
    further = {
        name: file.read(0, file.size)
        for name, file in tokenizer.files.items()
        if name.startswith("additional_chat_templates/") and isinstance(file, InputFile)
    }
    stated = tokenizer.read_json(TOKENIZER_CONFIG).get(_TEMPLATE)
    for entry in stated if isinstance(stated, list) else ():
        if isinstance(entry, dict) and entry.get("name") != "default":
            further[f"additional_chat_templates/{entry.get('name')}.jinja"] = str(
                entry.get("template")
            ).encode()
    return tokenizer.template, further


def _keeps_vocabulary(trained: Tokenizer, own: Tokenizer, target: Tokenizer) -> bool:
    """Whether `target` has every token that training needs, and training kept the rules of splitting."""
    taken = set(target.ids.values())
    for text, number in trained.ids.items() - target.ids.items():
        if number not in taken or own.ids.get(text) != number:
            return False
    if trained.added_tokens.keys() - {
        *own.added_tokens,
        *target.added_tokens,
        *map(str, own.settings.values()),
    }:
        return False
    new, old = (one.read_json("tokenizer.json") for one in (trained, own))
    if new and old:
        is_resaved = ("backend" in trained.settings) != ("backend" in own.settings)
        parts = (new | old).keys() - {*_COMPARED_APART, *(_REBUILT if is_resaved else ())}
        return _describe_rules(new) == _describe_rules(old) and all(new.get(k) == old.get(k) for k in parts)
    return all(
        has_same_content(file, own.files[name]) if name in own.files else bool(own.ids and trained.ids)
        for name, file in trained.files.items()
        if TOKENIZER_FILE.fullmatch(name) and not name.endswith(".json") and isinstance(file, InputFile)
    )


def _describe_rules(tokenizer: dict[str, Any]) -> tuple[object, ...]:
    """The hash of the merges, and the special tokens that are put around a text."""
    model, ending = tokenizer.get("model"), tokenizer.get("post_processor")
    merges = model.get("merges") if isinstance(model, dict) else None
    steps = ending.get("processors", [ending]) if isinstance(ending, dict) else []
    around = [
        step.get("single") or [step.get("cls"), step.get("sep")]
        for step in steps
        if isinstance(step, dict) and (len(step.get("single") or ()) > 1 or "cls" in step)
    ]
    return merges or [], around


def count_tokens_in_use(tokenizer: Tokenizer) -> int:
    """Of several tokenizers that agree, the one with the most of these has those of all."""
    return tokenizer.size - sum(bool(_PLACEHOLDER.fullmatch(text)) for text in tokenizer.added_tokens)


def doubt_clashes(tokenizers: Mapping[str, Tokenizer]) -> None:
    """Stop if the tokenizers, which come by their owners, do not give the same ids to their added tokens."""
    seen: dict[int | str, tuple[str, int, str]] = {}
    clashes = []
    for owner, tokenizer in tokenizers.items():
        for text, number in tokenizer.added_tokens.items():
            for key in () if not text or _PLACEHOLDER.fullmatch(text) else (text, number):
                first = seen.setdefault(key, (text, number, owner))
                if first[:2] != (text, number) and first[2] != owner:
                    clashes.append(
                        f"{first[0]} is token {first[1]} in {first[2]}, and {text} is {number} in {owner}"
                    )
    if clashes:
        doubt(
            Code.TOKEN_CLASH,
            f"the tokenizers clash: {clashes[0]}",
            "One token would vanish, and its row would serve another. Keep these adapters apart, or train "
            "them with one tokenizer that has the tokens of both.",
            clashes[1:],
        )


def doubt_sibling(label: str, trained: Tokenizer, base: Tokenizer) -> None:
    """Stop at what looks like a pretrained model's tokenizer, where that model is not at hand to compare."""
    end, other = (one.special_tokens.get(END_ID) for one in (trained, base))
    if end and other and end != other and end in base.ids and base.has_template and not trained.has_template:
        doubt(
            Code.CONFIG_DIFFERS,
            f"{label} ends a text with {end}, and the base with {other}; its own base is not at hand to show "
            "whether training chose that",
            "Name the tokenizer that the output should have with --tokenizer.",
        )
