"""What the parts of `remap-keys` share: the request, and the report."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adapterctl.adapters.selection import Selection
from adapterctl.containers.opening import Source
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.rules import Rules
from adapterctl.errors import Code
from adapterctl.execution.destination import Destination
from adapterctl.operations.report import WriteReport
from adapterctl.plan.plan import Plan
from adapterctl.tensors.dtypes import DType

NOT_ABOUT_NAMES = (Code.RESIDUAL_BASE, Code.NOT_MERGEABLE, Code.NO_FORMULA, Code.PROMPT_METHOD)
"""The faults that stop a merge or a conversion, and are none for an adapter that stays with peft."""

_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")


@dataclass
class KeyChange:
    old: str
    """With each layer number as `*`."""
    new: str
    count: int


@dataclass
class ConfigChange:
    field: str
    old: Any
    new: Any
    """Null also where the field is gone."""


@dataclass
class Remapped:
    """One adapter or model."""

    path: str
    folder: str = ""
    """Its subfolder in the output."""
    dialect: str | None = None
    """Null for a plain model."""
    to: str | None = None
    base: str | None = None
    tensors_read: int = 0
    tensors_written: int = 0
    renamed: int = 0
    recomputed: int = 0
    """The output tensors whose bytes are not a plain copy: scaled, transposed, joined, cast or new."""
    changes: list[KeyChange] = field(default_factory=list)
    config_changes: list[ConfigChange] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """Input tensors, each with the reason."""

    def note_keys(self, pairs: Iterable[tuple[str, str]]) -> None:
        """From pairs of an input key and an output key that it goes into."""
        changed = [(old, new) for old, new in pairs if old != new]
        self.renamed = len({old for old, _ in changed})
        groups: dict[tuple[str, str], list[tuple[str, str]]] = {}
        for old, new in changed:
            groups.setdefault((_NUMBER.sub("*", old), _NUMBER.sub("*", new)), []).append((old, new))
        for patterns, members in groups.items():
            # A pattern would hide a change of the numbers themselves.
            by_name = len(members) == 1 or patterns[0] == patterns[1]
            self.changes += (
                [KeyChange(*pair, 1) for pair in members] if by_name else [KeyChange(*patterns, len(members))]
            )

    def note_config(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        self.config_changes += [
            ConfigChange(name, old.get(name), new.get(name))
            for name in {**old, **new}
            if (name in old and name not in new) or (old.get(name) or None) != (new.get(name) or None)
        ]


@dataclass(kw_only=True)
class RemapReport(WriteReport):
    inputs: list[Remapped] = field(default_factory=list)
    """Several for a folder with one subfolder per named adapter."""


@dataclass
class RemapJob:
    destination: Destination
    options: ReadOptions
    rules: Rules
    selection: Selection
    base: Source | None
    to: str | None
    unwrap: bool
    wrap: bool
    fold_scale: bool
    experts: str | None
    peft_version: tuple[int, ...] | None
    revision: str | None
    dtype: DType | None
    max_shard_size: int | None
    plan: Plan = field(default_factory=lambda: Plan([]))
    report: RemapReport = field(default_factory=RemapReport)

    @property
    def by_hand(self) -> bool:
        return bool(self.rules.rules) or self.wrap or self.unwrap
