"""Edits that keep a GGUF model's tokenizer true to the one that training used, and to the embedding."""

from __future__ import annotations

from collections.abc import Iterator

from adapterctl.containers.gguf_header import FLOAT32, INT32, STRING, Entry, Header, make_array, make_entry
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import doubt, note
from adapterctl.plan.tokenizer import END_ID, Tokenizer
from adapterctl.text import counted, first_few

_TOKENS, _TYPES, _SCORES = (f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores"))
TEMPLATE = "tokenizer.chat_template"
_SPECIAL_IDS = {
    END_ID: "tokenizer.ggml.eos_token_id",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "pad_token_id": "tokenizer.ggml.padding_token_id",
}
_OTHER_END_IDS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_ALL_END_IDS = "tokenizer.ggml.eos_token_ids"
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_LOWEST_SCORE = -1000.0
# SentencePiece and tokenizer.json spell a few pieces differently, such as the tab.
_TOLERATED_SHARE = 0.001


def edit_tokenizer(
    header: Header, tokenizer: Tokenizer, template: str | None, rows: tuple[int, int], label: str
) -> dict[str, Entry]:
    """The entries that change. `rows` are the embedding's before and after the merge."""
    edits: dict[str, Entry] = {}
    if tokenizer.ids or rows[0] != rows[1]:
        _edit_tokens(edits, header, tokenizer, rows[1], label)
    _edit_special_ids(edits, header, tokenizer, rows[1], label)
    if template and template != header.get(TEMPLATE, str):
        edits[TEMPLATE] = make_entry(template)
        note(Code.TOKENIZER_UPDATED, "the chat template is now the one that training used")
    return edits


def _edit_tokens(
    edits: dict[str, Entry], header: Header, tokenizer: Tokenizer, rows: int, label: str
) -> None:
    old = header.get(_TOKENS, list) or []
    old_types = header.get(_TYPES, list) or [_NORMAL] * len(old)
    if not old or len(old_types) != len(old) or not isinstance(old[0], str) or type(old_types[0]) is not int:
        raise _explain_mismatch(f"{label} has no sound list of tokens to add to", [])
    if conflicts := list(_find_conflicts(old, old_types, tokenizer, rows)):
        raise _explain_mismatch(
            f"the adapter's vocabulary is not that of {label} with tokens added", conflicts
        )
    tokens = [*old[:rows], *(f"[PAD{number}]" for number in range(len(old), rows))]
    types = [*old_types[:rows], *[_UNUSED] * (rows - len(old))]
    added = []
    for text, number in tokenizer.added_tokens.items():
        if 0 <= number < rows and not _is_same(tokens[number], text):
            tokens[number] = text
            types[number] = _CONTROL if text in tokenizer.control_tokens else _USER_DEFINED
            added.append(text)
    if tokens == old:
        return
    edits |= {_TOKENS: make_array(STRING, tokens), _TYPES: make_array(INT32, types)}
    if (scores := header.get(_SCORES, list)) and isinstance(scores[0], float):
        edits[_SCORES] = make_array(FLOAT32, [*scores[:rows], *[_LOWEST_SCORE] * (rows - len(scores))])
    if (size := f"{header.architecture}.vocab_size") in header.entries:
        edits[size] = make_entry(rows)
    if added:
        note(
            Code.TOKENIZER_UPDATED,
            f"the tokenizer gains {counted(len(added), 'token')}: {' '.join(first_few(added))}",
        )
    elif rows > len(old) and not tokenizer.ids:
        doubt(
            Code.NO_TOKENIZER,
            f"the embedding gains {counted(rows - len(old), 'row')}, and no tokenizer says for which tokens, "
            "so they are marked as unused",
            "Pass the one that training used with --tokenizer.",
        )


def _find_conflicts(tokens: list[str], types: list[int], tokenizer: Tokenizer, rows: int) -> Iterator[str]:
    """Only added tokens can be written. Others would need new merges, which decide how all text is split."""
    respelled = []
    for text, number in tokenizer.ids.items():
        if not 0 <= number < len(tokens):
            if text not in tokenizer.added_tokens:
                yield f"{text!r} is token {number}, and not an added one"
        elif not _is_same(tokens[number], text):
            difference = f"token {number} is {text!r}, and {tokens[number]!r} in the base"
            if text not in tokenizer.added_tokens:
                respelled.append(difference)
            elif types[number] == _NORMAL:
                yield difference
    if len(respelled) > _TOLERATED_SHARE * len(tokens):
        yield from respelled
    for number in range(rows, len(tokens)):
        if types[number] == _NORMAL:
            yield f"the embedding has no row left for {tokens[number]!r}"


def _is_same(stored: str, text: str) -> bool:
    """llama.cpp's converter writes a space for SentencePiece's mark in added tokens."""
    return stored == text or stored.replace("▁", " ") == text.replace("▁", " ")


def _edit_special_ids(
    edits: dict[str, Entry], header: Header, tokenizer: Tokenizer, rows: int, label: str
) -> None:
    for name, text in tokenizer.special_tokens.items():
        key, number = _SPECIAL_IDS[name], tokenizer.special_ids.get(name)
        if number is None and text in (tokens := header.get(_TOKENS, list) or []):
            number = tokens.index(text)
        if number is None or not 0 <= number < rows:
            if name == END_ID:
                raise _explain_mismatch(f"merged into {label}, the end token {text} would have no row", [])
            continue
        if number == (old := header.get(key, int)):
            continue
        edits[key] = make_entry(number)
        note(Code.TOKENIZER_UPDATED, f"{key} is now {number}, which is {text}")
        if name != END_ID:
            continue
        # The old end token still stops, as it does after a merge into safetensors.
        free = [other for other in _OTHER_END_IDS if other not in header.entries]
        if free and old is not None and 0 <= old < rows:
            edits[free[0]] = make_entry(old)
        if listed := header.get(_ALL_END_IDS, list):
            kept = [one for one in listed if type(one) is int and 0 <= one < rows and one != number]
            edits[_ALL_END_IDS] = make_array(INT32, [number, *kept])


def _explain_mismatch(message: str, details: list[str]) -> InputError:
    return InputError(
        message,
        code=Code.VOCABULARY_MISMATCH,
        details=details,
        hint="Pass the GGUF file of the model that training started from. If this is it, merge into the "
        "safetensors model, and convert the result.",
    )
