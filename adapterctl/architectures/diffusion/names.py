"""Sets of module names, in which `*` stands for a block's number."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NUMBER = re.compile(r"(?<=[._])(?:0|[1-9][0-9]{0,3}|\*)(?=[._]|$)")


class Names:
    """Knowing the names is the only way to undo kohya's flattening, which turns dots into underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self._dotted = {flatten(pattern): pattern for pattern in {_NUMBER.sub("*", name) for name in names}}

    def find(self, name: str) -> str | None:
        """`name` with its dots, if it is one of these, flattened or not."""
        pattern = self._dotted.get(_NUMBER.sub("*", flatten(name)))
        if pattern is None or "*" in name:
            return None
        found = pattern.replace("*", "{}").format(*_NUMBER.findall(name))
        return found if name in (found, flatten(found)) else None

    def __contains__(self, name: str) -> bool:
        return self.find(name) == name


def flatten(name: str) -> str:
    return name.replace(".", "_")
