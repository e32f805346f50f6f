"""Tables of module names, in which `*` stands for a block's number."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")

_SLOT = re.compile(r"[0-9]+|\*")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,3}")
_LEAF = re.compile(r"\.(in_proj_)?(weight|bias)$")


class Names(Generic[Value]):
    """Knowing the names is the only way to undo kohya's flattening, which turns dots into underscores."""

    def __init__(self, entries: Iterable[tuple[str, Value]]) -> None:
        self._by_outline: dict[str, list[tuple[str, list[str], Value]]] = defaultdict(list)
        for pattern, value in entries:
            outline, slots = _take_numbers(pattern)
            self._by_outline[outline].append((pattern, slots, value))

    def match(self, name: str) -> Iterator[tuple[str, list[str], Value]]:
        """For each entry that `name` spells, flattened or not: its dotted form, its numbers and its value."""
        outline, given = _take_numbers(name)
        for pattern, slots, value in self._by_outline.get(outline, ()):
            numbers = [number for slot, number in zip(slots, given, strict=True) if slot == "*"]
            dotted = fill_in(pattern, numbers)
            if name in (dotted, flatten(dotted)) and all(map(_NUMBER.fullmatch, numbers)):
                yield dotted, numbers, value

    def find(self, name: str) -> str | None:
        return next((dotted for dotted, _, _ in self.match(name)), None)

    def __contains__(self, name: str) -> bool:
        return self.find(name) == name


def flatten(name: str) -> str:
    return name.replace(".", "_")


def fill_in(pattern: str, numbers: Sequence[str]) -> str:
    return pattern.replace("*", "{}").format(*numbers)


def find_owner(tensor: str) -> str:
    """The module that holds a weight or a bias. Any other tensor counts as a module of its own."""
    return _LEAF.sub("", tensor)


@functools.lru_cache(maxsize=1 << 13)  # Every family is asked about the same names.
def _take_numbers(name: str) -> tuple[str, list[str]]:
    return _SLOT.sub("*", flatten(name)), _SLOT.findall(name)
