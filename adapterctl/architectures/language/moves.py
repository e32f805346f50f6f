"""Prefix changes that take an adapter's names to a base's, where no known rename does."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from adapterctl.adapters.adapter import Fault
from adapterctl.adapters.names import is_number, is_under
from adapterctl.errors import Code
from adapterctl.tensors import Shape

_TOWER = re.compile(r"(^|[._])(vision|visual|image|video|audio|speech|vpm|apm|sam)($|[._])")
_NEUTRAL = frozenset(("model", "transformer", "base_model", "backbone"))


class Move(NamedTuple):
    old: str
    new: str

    def apply(self, name: str) -> str:
        rest = name[len(self.old) :].lstrip(".")
        return f"{self.new}.{rest}" if self.new else rest

    def __str__(self) -> str:
        return f"{self.old + '.' if self.old else ''}* → {self.new + '.' if self.new else ''}*"


@dataclass
class Found:
    names: dict[str, str]
    """From each name that was found to its name in memory."""
    moves: list[Move] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


def stem_of(name: str) -> str:
    """A tensor's name up to its layer number, or else its module."""
    segments = name.split(".")
    return ".".join(segments[: next((i for i, s in enumerate(segments) if is_number(s)), len(segments) - 1)])


def side_of(name: str) -> str:
    """Tell a tower, an encoder and a decoder apart. They share names, so no move crosses sides."""
    stem = stem_of(name)
    if _TOWER.search(stem):
        return "tower"
    return next((segment for segment in stem.split(".") if segment in ("encoder", "decoder")), "")


def possible_moves(name: str, base_stems: Collection[str]) -> list[Move]:
    """The moves that take `name`'s stem to one of the base's with the same last segment."""
    old = stem_of(name).split(".")
    in_layer = any(map(is_number, name.split(".")))
    moves = []
    for stem in base_stems:
        new = stem.split(".")
        if new[-1] != old[-1] or new == old or side_of(f"{stem}.0") != side_of(name):
            continue
        shared = next(
            (n for n, (a, b) in enumerate(zip(old[::-1], new[::-1], strict=False)) if a != b),
            min(len(old), len(new)),
        )
        before, after = set(old[:-shared]) - _NEUTRAL, set(new[:-shared]) - _NEUTRAL
        # Outside the layers one name says too little: `classifier.dense` is not `pooler.dense`.
        if in_layer or before <= after or after <= before:
            moves.append(Move(".".join(old[:-shared]), ".".join(new[:-shared])))
    return moves


def find_moved(
    found: Found,
    pending: dict[str, tuple[str, Callable[[Shape], bool]]],
    base_names: Iterable[str],
    shape_of: Callable[[str], Shape | None],
) -> None:
    """Add the names that fit after a change of prefix. Each has its key in `found`, and a test of a shape."""
    taken, stems = set(found.names.values()), dict.fromkeys(map(stem_of, base_names))
    settled = set(map(stem_of, taken))

    def is_free(name: str) -> bool:
        return name not in taken and shape_of(name) is not None

    def score(move: Move, stack: list[str]) -> tuple[int, int]:
        targets = {name: target for name in stack if is_free(target := move.apply(name))}
        return sum(pending[name][1](shape_of(target) or ()) for name, target in targets.items()), len(targets)

    # Stacks of layers come first: they are the best evidence, and other names follow their move.
    for name in sorted(pending, key=lambda name: not any(map(str.isdigit, name.split(".")))):
        if name not in pending or (stem := stem_of(name)) in settled:
            continue
        settled.add(stem)
        stack = [other for other in pending if is_under(other, stem)] if stem else [name]
        scores = {move: score(move, stack) for move in possible_moves(name, stems)}
        if not any(best := max(scores.values(), default=(0, 0))):
            continue
        move, *rivals = (move for move, own in scores.items() if own == best)
        if rivals and best[0] == len(stack):  # A tie between moves that fail anyway is not worth reporting.
            cause = "fits as " + " and as ".join(map(str, (move, *rivals)))
            found.faults.append(Fault(Code.AMBIGUOUS_BINDING, pending[name][0], cause))
        found.moves.append(move)
        for other in list(pending):
            target = move.apply(other)
            if is_under(other, move.old) and is_free(target) and side_of(target) == side_of(other):
                found.names[pending.pop(other)[0]] = target
                taken.add(target)
