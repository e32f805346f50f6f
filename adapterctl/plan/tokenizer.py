"""What a tokenizer's files say, what training changed in them, and the ids that configs share with them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from adapterctl.architectures.configs import text_configs
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sidecars import (
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    list_adapter_sidecars,
    list_model_sidecars,
)
from adapterctl.errors import Code
from adapterctl.errors.findings import doubt
from adapterctl.storage.files import EditedFile, InputFile, has_same_content
from adapterctl.storage.text import (
    as_number,
    encode_json,
    parse_json,
    parse_json_object,
    read_bytes,
    read_json_object,
    read_text,
)

TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
END_ID = "eos_token_id"
SPECIAL_IDS = (END_ID, "bos_token_id", "pad_token_id")

_DEFINITION = "tokenizer.json"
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

_STRING = rb'\s*"[^"\\]*(?:\\.[^"\\]*)*"\s*'
_SOME_MERGES = rb"(?:(?:%b|\s*\[%b,%b\]\s*),?){1,4096}" % ((_STRING,) * 3)
_definitions: dict[bytes, dict[str, Any]] = {}
"""The last two that were read, by their hash. A run meets the same ones in several folders."""


class Tokenizer:
    """Reads the JSON itself, because transformers takes seconds to import. `files` are those of a folder."""

    def __init__(self, files: Mapping[str, object]) -> None:
        self.files = dict(files)
        self._parsed: dict[str, dict[str, Any]] = {}

    @classmethod
    def of_model(cls, checkpoint: Checkpoint) -> Tokenizer:
        return cls(list_model_sidecars(checkpoint).files)

    @classmethod
    def of_adapter(cls, checkpoint: Checkpoint) -> Tokenizer:
        return cls(list_adapter_sidecars(checkpoint).files)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is not there."""
        if name not in self._parsed:
            content = self.files.get(name)
            if isinstance(content, InputFile):
                self._parsed[name] = (_read_definition if name == _DEFINITION else read_json_object)(content)
            else:
                self._parsed[name] = parse_json(content, name) if isinstance(content, bytes) else {}
        return self._parsed[name]

    @functools.cached_property
    def _added(self) -> list[dict[str, Any]]:
        """The entries of added tokens, from each of the three files that may list them."""
        entries = [{"content": text, "id": n} for text, n in self.read_json("added_tokens.json").items()]
        listed = self.read_json(_DEFINITION).get("added_tokens")
        entries += [token for token in listed if isinstance(token, dict)] if isinstance(listed, list) else []
        decoder = self.read_json(TOKENIZER_CONFIG).get("added_tokens_decoder")
        for number, token in decoder.items() if isinstance(decoder, dict) else ():
            entry = token if isinstance(token, dict) else {"content": token}
            entries.append(entry | {"id": as_number(number)})
        return entries

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        return {_spell_token(token): token["id"] for token in self._added if isinstance(token.get("id"), int)}

    @functools.cached_property
    def control_tokens(self) -> set[str]:
        """The added tokens that are marked as special, and so are not shown in generated text."""
        marked = {_spell_token(one) for one in self._added if one.get("special")}
        return marked.union(self.special_tokens.values())

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """Of every token, as far as JSON or a SentencePiece model holds them."""
        model = self.read_json(_DEFINITION).get("model")
        vocabulary = model.get("vocab") if isinstance(model, dict) else self.read_json("vocab.json")
        if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score.
            vocabulary = {str(one[0]): n for n, one in enumerate(vocabulary) if one and type(one) is list}
        pieces = self.files.get("tokenizer.model") or self.files.get("spiece.model")
        if not vocabulary and isinstance(pieces, InputFile):
            vocabulary = {text: n for n, text in enumerate(_read_pieces(pieces.read(0, pieces.size)))}
        pairs = vocabulary.items() if isinstance(vocabulary, dict) else ()
        return {text: number for text, number in pairs if isinstance(number, int)} | self.added_tokens

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    @property
    def used_size(self) -> int:
        """Its size without placeholders. Of tokenizers that agree, the largest has the tokens of all."""
        return self.size - sum(bool(_PLACEHOLDER.fullmatch(text)) for text in self.added_tokens)

    @property
    def settings(self) -> dict[str, Any]:
        stated = self.read_json(TOKENIZER_CONFIG)
        if "added_tokens_decoder" not in stated:  # Only then does transformers read the older file.
            stated = stated | self.read_json("special_tokens_map.json")
        return {key: _spell_token(v) or v if key.endswith("_token") else v for key, v in stated.items()}

    @property
    def special_tokens(self) -> dict[str, str]:
        """The end, start and padding tokens, by the config field that holds the id of each."""
        stated = self.settings
        tokens = {field: _spell_token(stated.get(field.removesuffix("_id"))) for field in SPECIAL_IDS}
        return {field: text for field, text in tokens.items() if text}

    @property
    def special_ids(self) -> dict[str, int]:
        return {field: self.ids[text] for field, text in self.special_tokens.items() if text in self.ids}

    def find_stated_ids(self, field: str, config: dict[str, Any]) -> list[int]:
        """The ids that generation uses. transformers takes `config`'s only without a generation config."""
        parts = [own] if (own := self.read_json(GENERATION_CONFIG)) else text_configs(config)
        return next(filter(None, (list_ids(part.get(field)) for part in parts)), [])

    @property
    def has_template(self) -> bool:
        in_file = any(map(TEMPLATE_FILE.fullmatch, self.files))
        return in_file or bool(self.read_json(TOKENIZER_CONFIG).get("chat_template"))

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. That of a file wins over the config's."""
        stated = self.read_json(TOKENIZER_CONFIG).get(_TEMPLATE)
        entries = stated if isinstance(stated, list) else [{"name": "default", "template": stated}]
        found = {str(one.get("name")): one.get("template") for one in entries[::-1] if isinstance(one, dict)}
        found["default"] = found.get("default") or self.read_json("chat_template.json").get(_TEMPLATE)
        for name, file in self.files.items():
            if name.endswith(".jinja") and TEMPLATE_FILE.fullmatch(name) and isinstance(file, InputFile):
                own = PurePosixPath(name).stem if "/" in name else "default"
                found[own] = read_text(file).replace("\r\n", "\n") if file.size else None
        return {name: text for name, text in found.items() if isinstance(text, str)}

    @property
    def template(self) -> str | None:
        return self.templates.get("default")


def _read_definition(file: InputFile) -> dict[str, Any]:
    """Read a tokenizer.json, with a hash as its only merge. As objects, merges take hundreds of megabytes."""
    data = read_bytes(file)
    if (known := _definitions.get(key := hashlib.sha256(data).digest())) is None:
        with contextlib.suppress(ValueError):  # The parser will say what is wrong.
            data = _hash_merges(data)
        known = parse_json_object(data, file.label)
        for older in list(_definitions)[:-1]:
            _definitions.pop(older, None)
        _definitions[key] = known
    return known


def _hash_merges(data: bytes) -> bytes:
    """Older files spell a merge as one string with a space, and get the same hash."""
    if not (opening := re.search(rb'"merges"\s*:\s*\[', data)):
        return data
    digest, position = hashlib.sha256(), opening.end()
    while some := re.compile(_SOME_MERGES).match(data, position):
        merges = json.loads(b"[%b]" % some[0].removesuffix(b","))
        lines = (f"{merge if isinstance(merge, str) else ' '.join(merge)}\n" for merge in merges)
        digest.update("".join(lines).encode())
        position = some.end()
    if position == opening.end():
        return data
    return b'%b"%b"%b' % (data[: opening.end()], digest.hexdigest().encode(), data[position:])


def list_ids(value: object) -> list[int]:
    """A config gives one id, several, or none."""
    return [number for number in (value if isinstance(value, list) else [value]) if isinstance(number, int)]


def align_special_ids(
    ids: Mapping[str, int], config: dict[str, Any], generation: dict[str, Any]
) -> list[str]:
    """Put a tokenizer's `ids` in both configs, as transformers' Trainer does before it trains.

    The old end tokens still stop. `generation` stays empty if it is. Returns the fields that changed.
    """
    parts = list(text_configs(config))
    sizes = [size for part in parts if isinstance(size := part.get("vocab_size"), int)]
    changed = []
    for field, number in ids.items():
        if sizes and number >= sizes[-1]:  # torch refuses a padding id outside the embedding.
            continue
        holders = [part for part in parts if part.get(field) is not None] or parts[-1:]
        for part in [*holders, generation] if generation else holders:
            old = list_ids(part.get(field))
            if number in old:
                continue
            # Some models need a single id in their own config, so a list goes there only if it must.
            takes_list = part is generation or not generation or len(old) > 1
            part[field] = [number, *old] if field == END_ID and old and takes_list else number
            changed.append(field)
    return list(dict.fromkeys(changed))


def _spell_token(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _read_pieces(model: bytes) -> list[str]:
    """The tokens of a SentencePiece model, which starts with one protobuf message for each."""

    def read_field(at: int) -> tuple[int, int]:
        length = shift = 0
        for at in range(at + 1, min(at + 6, len(model))):  # noqa: B020
            length, shift = length | (model[at] & 0x7F) << shift, shift + 7
            if model[at] < 0x80:
                break
        return at + 1, at + 1 + length

    pieces, position = [], 0
    while model[position : position + 1] == b"\n":  # The tag of field 1, in the model and in each piece.
        start, position = read_field(position)
        pieces.append(model[slice(*read_field(start))].decode(errors="replace"))
    return pieces


def rebase_tokenizer(
    files: Mapping[str, InputFile], own: Tokenizer, onto: Tokenizer | None
) -> dict[str, InputFile]:
    """`files`, with only what training changed in the tokenizer of `own`, to be laid over `onto`.

    Without `onto`, the tokenizer's config holds nothing but the changes.
    """
    trained, target = Tokenizer(files), onto or own
    if not holds_tokenizer(target.files):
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
    if trained.templates == own.templates and target.has_template:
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


def holds_tokenizer(names: Iterable[str]) -> bool:
    return any(map(TOKENIZER_FILE.fullmatch, names))


def _list_changes(new: Tokenizer, old: Tokenizer) -> dict[str, Any]:
    """The settings that differ. Saving again also spells out defaults, which are no changes."""
    before = {"padding_side": "right", "truncation_side": "right"} | old.settings
    return {
        key: value
        for key, value in new.settings.items()
        if not _SPELLING.fullmatch(key) and value != before.get(key)
        if (key in before and value is not None) or (value and (as_number(value) or 0) < _NO_LIMIT)
    }


def _keeps_vocabulary(trained: Tokenizer, own: Tokenizer, target: Tokenizer) -> bool:
    """Whether `target` has every token that training needs, and training kept the rules of splitting."""
    taken = set(target.ids.values())
    for text, number in trained.ids.items() - target.ids.items():
        if number not in taken or own.ids.get(text) != number:
            return False
    known = {*own.added_tokens, *target.added_tokens, *map(str, own.settings.values())}
    if not known.issuperset(trained.added_tokens):
        return False
    new, old = (one.read_json(_DEFINITION) for one in (trained, own))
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


def doubt_clashes(tokenizers: Mapping[str, Tokenizer]) -> None:
    """Stop if the tokenizers, which come by their owners, do not give the same ids to their added tokens."""
    seen: dict[int | str, tuple[str, int, str]] = {}
    clashes = []
    for owner, tokenizer in tokenizers.items():
        for text, number in tokenizer.added_tokens.items():
            for key in () if not text or _PLACEHOLDER.fullmatch(text) else (text, number):
                first = seen.setdefault(key, (text, number, owner))
                if first[:2] != (text, number) and first[2] != owner:
                    earlier = f"{first[0]} is token {first[1]} in {first[2]}"
                    clashes.append(f"{earlier}, and {text} is {number} in {owner}")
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
