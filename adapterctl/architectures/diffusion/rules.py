"""Rules between one weight of a model's original code and diffusers' modules. Each runs both ways."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.kinds.rows import normalises_inputs, rows_of, stacked, swap_halves
from adapterctl.adapters.update import Update
from adapterctl.tensors import views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import split_rows


@dataclass(frozen=True)
class Rule:
    """The plain rule is a change of name."""

    native: str
    modules: tuple[str, ...]
    moves_rows: ClassVar[bool] = False

    def to_diffusers(self, update: Update) -> dict[str, Update] | None:
        """The updates by module, or None if `update` cannot be for this weight."""
        return {self.modules[0]: update}

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        """One update from those in `updates` that are for this rule's modules."""
        return updates[self.modules[0]]

    def fill_in(self, number: str) -> Self:
        modules = tuple(module.replace("*", number) for module in self.modules)
        return replace(self, native=self.native.replace("*", number), modules=modules)


@dataclass(frozen=True)
class _Widening(Rule):
    ratio: int

    def to_diffusers(self, update: Update) -> dict[str, Update] | None:
        fits = len(update.shape) != 2 or update.shape[0] == self.ratio * update.shape[1]
        return super().to_diffusers(update) if fits else None


@dataclass(frozen=True)
class _Fusion(Rule):
    shares: tuple[int, ...]
    moves_rows = True

    def to_diffusers(self, update: Update) -> dict[str, Update] | None:
        width, rest = divmod(update.shape[0], sum(self.shares))
        if rest or update.shape[1:] not in ((), (width,)) or normalises_inputs(update):
            return None
        edges = itertools.pairwise([0, *itertools.accumulate(share * width for share in self.shares)])
        parts = {module: rows_of(update, *edge) for module, edge in zip(self.modules, edges, strict=True)}
        loras = {module: lora for module, part in parts.items() if (lora := part.as_lora())}
        if all(read_floats(lora.b, 0, 1).all() for lora in loras.values()):  # One row shows a dense B.
            return parts
        # Fusing puts the parts' factors on a diagonal. Without this, each round trip would add ranks.
        narrow = {module: _drop_unused_ranks(lora) for module, lora in loras.items()}
        return {module: part for module, part in narrow.items() if part} or parts

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        parts = [updates.get(module) for module in self.modules]
        bands = list(zip(parts, self.shares, strict=True))
        width = next(part.shape[0] // share for part, share in bands if part)
        return stacked(parts, [part.shape[0] if part else share * width for part, share in bands])


@dataclass(frozen=True)
class _Swap(Rule):
    moves_rows = True

    def to_diffusers(self, update: Update) -> dict[str, Update] | None:
        return None if update.shape[0] % 2 else {self.modules[0]: swap_halves(update)}

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        return swap_halves(updates[self.modules[0]])


def rename(native: str, module: str, *, widens: int | None = None) -> Rule:
    """`widens` is the ratio of outputs to inputs, where only that tells a family from a relative."""
    return Rule(native, (module,)) if widens is None else _Widening(native, (module,), widens)


def fuse(native: str, *modules: str, shares: tuple[int, ...] | None = None) -> Rule:
    """`native` holds the rows of `modules` in turn. `shares` are their heights, in multiples of its width."""
    return _Fusion(native, modules, shares or (1,) * len(modules))


def swap(native: str, module: str) -> Rule:
    """The two have the halves of their rows in opposite order."""
    return _Swap(native, (module,))


def nest(native_block: str, block: str, rules: Iterable[Rule]) -> list[Rule]:
    """`rules` for the inside of a block."""
    return [
        replace(
            rule,
            native=f"{native_block}.{rule.native}",
            modules=tuple(f"{block}.{module}" for module in rule.modules),
        )
        for rule in rules
    ]


def _drop_unused_ranks(lora: Lora) -> Lora | None:
    """Without the ranks at either end that B does not use."""
    b = views.as_matrix(lora.b)
    used = np.zeros(lora.rank, bool)
    for start, stop in split_rows(b.rows, b.columns):
        used |= read_floats(b, start, stop).any(0)
    if not used.any():
        return lora if lora.magnitude or lora.bias else None
    first, last = (int(rank) for rank in np.flatnonzero(used)[[0, -1]])
    rank = last + 1 - first
    return replace(
        lora,
        a=views.take_rows(lora.a, first, last + 1),
        b=views.strided(b, first, (b.rows, rank), (b.columns, 1)),
        alpha=lora.scale * rank,
    )
