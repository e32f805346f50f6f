"""What `remap-keys` reports."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adapterctl.commands.report import WriteReport

_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")


@dataclass
class KeyChange:
    old: str
    """A key of the input. Where it stands for several, each layer number is `*`."""
    new: str
    """The key of the output that it goes into."""
    count: int
    """The number of keys that changed in this way."""


@dataclass
class ConfigChange:
    field: str
    """The name of the field in adapter_config.json."""
    old: Any
    """Its value in the input, or null if it had none."""
    new: Any
    """Its value in the output, or null if it has none."""


@dataclass
class Remapped:
    """One adapter or model."""

    path: str
    """Where it was read from."""
    folder: str = ""
    """Its subfolder in the output."""
    dialect: str | None = None
    """The input's dialect, or null for a plain model."""
    to: str | None = None
    """The output's dialect, or null for a plain model."""
    base: str | None = None
    """The base that its names were matched to, if any."""
    tensors_read: int = 0
    """The number of tensors in the input and its companion files."""
    tensors_written: int = 0
    """The number of tensors in the output."""
    renamed: int = 0
    """The number of input tensors whose key changed."""
    recomputed: int = 0
    """The number of output tensors that are not plain copies: scaled, transposed, joined, cast or new."""
    changes: list[KeyChange] = field(default_factory=list)
    """The keys that changed, grouped over layers."""
    config_changes: list[ConfigChange] = field(default_factory=list)
    """The fields of the config that changed."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The input tensors that the output lacks, each with the reason."""


@dataclass(kw_only=True)
class RemapReport(WriteReport):
    inputs: list[Remapped] = field(default_factory=list)
    """One entry for each input. A folder with a subfolder for each named adapter gives several."""


def group_changes(pairs: Iterable[tuple[str, str]]) -> list[KeyChange]:
    """From pairs of an input key and another key that it goes into."""
    groups: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for old, new in pairs:
        groups[_NUMBER.sub("*", old), _NUMBER.sub("*", new)].append((old, new))
    changes = []
    for patterns, members in groups.items():
        # A pattern would hide a change of the numbers themselves.
        if len(members) == 1 or patterns[0] == patterns[1]:
            changes += [KeyChange(*pair, 1) for pair in members]
        else:
            changes.append(KeyChange(*patterns, len(members)))
    return changes


def compare_configs(old: dict[str, Any], new: dict[str, Any]) -> list[ConfigChange]:
    return [
        ConfigChange(name, old.get(name), new.get(name))
        for name in {**old, **new}
        if (name in old and name not in new) or (old.get(name) or None) != (new.get(name) or None)
    ]
