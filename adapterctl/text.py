"""Counts, sizes and shell commands, as messages spell them."""

import os
import shlex
import subprocess
from collections.abc import Sequence


def first_few(items: Sequence[str], limit: int = 5) -> list[str]:
    if len(items) <= limit + 1:
        return list(items)
    return [*items[:limit], f"and {len(items) - limit} more"]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def command_line(*words: str) -> str:
    """An adapterctl command in which no path or name can be read as shell syntax."""
    words = ("adapterctl", *words)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def name_repaired_copy(path: str, suffix: str = "fixed") -> str:
    """A new name beside `path` for a repair command to write to."""
    path = os.path.normpath(path)
    if not os.path.exists(path):  # A Hub id.
        path = os.path.basename(path)
    elif os.path.isfile(path):
        path = os.path.splitext(path)[0]
    elif os.path.basename(path) in (".", ".."):
        path = os.path.abspath(path)
    return as_argument(f"{path}-{suffix}")


def last_name(path: str | None) -> str:
    """The last part of a model's path or Hub id, in lower case. One model has many paths, and one name."""
    return (path or "").rstrip("/").rpartition("/")[2].lower()
