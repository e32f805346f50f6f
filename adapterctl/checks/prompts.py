"""The prompts that `check --run` gives the models, from the files that TRL and OpenAI's fine-tuning take."""

import re
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import spell_path
from adapterctl.errors import InputError
from adapterctl.storage.registry import open_file
from adapterctl.storage.text import parse_json, read_text

Chat = list[dict[str, Any]]

_BUILT_IN = (
    "Hello! Who are you, and what can you do?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that reverses a string.",
    "What is 17 times 23?",
    "Translate into French: The train leaves at noon.",
    "The film was far too long, but I loved the ending. Is this review positive?",
)
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Example:
    chat: Chat
    reference: Chat = field(default_factory=list)
    """The messages that answer it, if the file has them."""
    is_plain: bool = False
    """Whether it is a text and its completion, which TRL trains on without a chat template."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Further arguments of the chat template, such as `tools`."""


def join_texts(chat: Chat) -> str:
    return "\n".join(message.get("content") or "" for message in chat)


def read_prompts(source: Source | None) -> list[Example]:
    """Read one prompt from each line. In a `.jsonl` or `.json` file, each is a text or an object."""
    if source is None:
        return [_read_entry(text, "") for text in _BUILT_IN]
    file = open_file(spell_path(source))
    text = read_text(file)
    lines = map(str.strip, re.split(r"\r\n?|\n", text))
    entries: dict[str, Any] = {f"line {n} of {file.label}": line for n, line in enumerate(lines, 1) if line}
    is_json = file.label.lower().endswith((".jsonl", ".json", ".ndjson")) or text.lstrip().startswith('{"')
    if is_json and re.match(r'\s*\[\s*(\n|"|\{\s*"(?!role|content))', text):
        entries = {f"entry {n} of {file.label}": one for n, one in enumerate(parse_json(text, file.label), 1)}
    elif is_json:
        entries = {place: parse_json(line, place) for place, line in entries.items()}
    if not entries:
        raise InputError(f"{file.label} holds no prompt", hint="Write one prompt on each line.")
    return [_read_entry(entry, place) for place, entry in entries.items()]


def _read_entry(entry: Any, place: str) -> Example:
    row = entry if isinstance(entry, dict) else {"prompt": entry}
    row = row | row["input"] if isinstance(row.get("input"), dict) else row
    asked: Any = next(filter(None, map(row.get, ("messages", "conversations", "prompt", "text"))), [])
    answer: Any = next(filter(None, map(row.get, ("completion", "chosen", "preferred_output"))), [])
    chat, reference = _read_chat(asked, "user", place), _read_chat(answer, "assistant", place)
    if reference and reference[0]["role"] != "assistant":  # A chosen answer may repeat its prompt.
        chat, reference = reference, []
    if not reference and chat and chat[-1]["role"] == "assistant":
        chat, reference = chat[:-1], chat[-1:]
    if not chat:
        raise _explain_shape(place)
    settings = dict(stated) if isinstance(stated := row.get("chat_template_kwargs"), dict) else {}
    settings |= {"tools": row["tools"]} if row.get("tools") else {}
    is_unwanted = row.get("label") is False or any(message.get("weight") == 0 for message in reference)
    is_plain = isinstance(asked, str) and isinstance(answer, str)
    return Example(chat, [] if is_unwanted else reference, is_plain, settings)


def _read_chat(value: Any, role: str, place: str) -> Chat:
    if isinstance(value, str):
        return [{"role": role, "content": value}] if value.strip() else []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise _explain_shape(place)
    return [_read_message(message, place) for message in value]


def _read_message(message: dict[str, Any], place: str) -> dict[str, Any]:
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(role, str) or not (isinstance(content, str) or message.get("tool_calls")):
        raise _explain_shape(place)
    stated = {key: value for key, value in message.items() if value is not None}  # Tables fill in nulls.
    return stated | {"role": _ROLES.get(role.lower(), role.lower()), "content": content or ""}


def _explain_shape(place: str) -> InputError:
    return InputError(
        f"{place} is not a prompt",
        hint='Write it as "Hi", {"prompt": "Hi", "completion": "Hello."} or '
        '{"messages": [{"role": "user", "content": "Hi"}]}.',
    )
