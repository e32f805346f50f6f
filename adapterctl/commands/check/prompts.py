"""The prompts that `check --run` gives the models."""

from __future__ import annotations

from typing import Any

from adapterctl.containers.opening import Source, spell_path
from adapterctl.errors import InputError
from adapterctl.storage.registry import open_file
from adapterctl.storage.text import parse_json, read_text

Chat = list[dict[str, str]]

_BUILT_IN = (
    "Hello! Who are you, and what can you do?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that reverses a string.",
    "What is 17 times 23?",
    "Translate into French: The train leaves at noon.",
    "The film was far too long, but I loved the ending. Is this review positive?",
)


def read_prompts(source: Source | None) -> list[Chat]:
    """One prompt on each line. In a `.jsonl` or `.json` file, each is a text or an object."""
    if source is None:
        return [_make_chat(text) for text in _BUILT_IN]
    file = open_file(spell_path(source))
    text, name = read_text(file), file.label.lower()
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    entries: dict[str, Any] = {
        f"line {n} of {file.label}": s.strip() for n, s in enumerate(lines, 1) if s.strip()
    }
    if name.endswith(".json") and text.lstrip().startswith("["):
        listed = parse_json(text, file.label)
        entries = {f"entry {n} of {file.label}": entry for n, entry in enumerate(listed, 1)}
    elif name.endswith((".jsonl", ".json")):
        entries = {place: parse_json(line, place) for place, line in entries.items()}
    if not entries:
        raise InputError(f"{file.label} holds no prompt", hint="Write one prompt on each line.")
    return [_read_entry(entry, place) for place, entry in entries.items()]


def _read_entry(entry: Any, place: str) -> Chat:
    if isinstance(entry, dict):
        entry = entry.get("messages") or entry.get("prompt") or entry.get("text")
    if isinstance(entry, str) and entry.strip():
        return _make_chat(entry)
    if isinstance(entry, list) and all(map(_is_message, entry)):
        # A training example ends with its answer, which the model is to write here.
        chat = entry[:-1] if entry and entry[-1]["role"] == "assistant" else entry
        if chat:
            return [{"role": message["role"], "content": message["content"]} for message in chat]
    raise InputError(
        f"{place} is not a prompt",
        hint='Write it as "Hi", {"prompt": "Hi"} or {"messages": [{"role": "user", "content": "Hi"}]}.',
    )


def _is_message(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("role", "content"))


def _make_chat(text: str) -> Chat:
    return [{"role": "user", "content": text}]
