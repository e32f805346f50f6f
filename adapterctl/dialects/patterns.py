"""Regular expressions from files and flags, with a bound on what they may cost."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from adapterctl.adapters.names import tails
from adapterctl.errors import Code, InputError
from adapterctl.storage import limits

Value = TypeVar("Value")

_PLAIN_NAME = re.compile(r"\^?\w+(\\?\.\w+)*", re.ASCII)
_LARGEST_REPEAT = 10_000


def fullmatch(pattern: str, text: str, where: str) -> bool:
    with _explained(pattern, where):
        return _compiled(pattern).fullmatch(text, timeout=limits.PATTERN_SECONDS) is not None


def substitute(pattern: str, replacement: str, text: str, where: str) -> tuple[str, int]:
    """The new text, and the number of matches."""
    with _explained(pattern, where):
        result, count = _compiled(pattern).subn(replacement, text, timeout=limits.PATTERN_SECONDS)
    return result, count


class PatternMap(Generic[Value]):
    """peft's rank and alpha patterns: the first key that matches a name, or a dotted tail of it, wins."""

    def __init__(self, entries: Mapping[str, Value], where: str) -> None:
        self._where = where
        self._plain: dict[str, tuple[int, Value]] = {}
        self._regular: list[tuple[int, str, Value]] = []
        # Large maps list module names, which a lookup settles without trying each in turn.
        for position, (key, value) in enumerate(entries.items()):
            if len(entries) > 16 and _PLAIN_NAME.fullmatch(key):
                self._plain.setdefault(key.replace("\\", ""), (position, value))
            else:
                self._regular.append((position, key, value))
        if len(self._regular) > limits.PATTERNS:
            raise limits.explain_excess(where, f"more than {limits.PATTERNS:,} regular expressions")

    def get(self, name: str, default: Value) -> Value:
        found = [self._plain[tail] for tail in (f"^{name}", *tails(name)) if tail in self._plain]
        first, value = min(found, key=lambda entry: entry[0]) if found else (None, default)
        for position, key, candidate in self._regular:
            if first is not None and position > first:
                break
            if fullmatch(rf"(.*\.)?({key})", name, self._where):
                return candidate
        return value


@functools.lru_cache(maxsize=2 * limits.PATTERNS)
def _compiled(pattern: str) -> Any:
    import regex

    # The engine unrolls counted repeats as it compiles, and nested ones multiply.
    unrolled = 1
    for count in re.findall(r"\{(\d+)", pattern):
        unrolled = min(unrolled * max(1, int(count[:9])), _LARGEST_REPEAT + 1)
    if len(pattern) > limits.PATTERN_CHARACTERS or unrolled > _LARGEST_REPEAT:
        raise TimeoutError
    return regex.compile(pattern)


@contextlib.contextmanager
def _explained(pattern: str, where: str) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, RecursionError, MemoryError):
        raise InputError(
            f"{where}: the pattern {pattern[:80]} is too costly to match",
            code=Code.LIMIT,
            hint="Simplify it; nested repeats such as (a+)+ are the usual cause.",
        ) from None
    except Exception as error:  # The parser raises several unrelated types for bad patterns.
        raise InputError(
            f"{where}: {pattern[:80]} is not a valid regular expression: {error}",
            code=Code.BAD_PATTERN,
            hint="Correct it. A literal dot, bracket or star needs a backslash.",
        ) from None
