"""Prefix changes that take an adapter's names to a base's, where no known rename does."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from adapterctl.adapters.names import is_number, is_under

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


def best_moves(
    name: str,
    pending: Mapping[str, Callable[[str], bool]],
    base_stems: Collection[str],
    is_free: Callable[[str], bool],
) -> list[Move]:
    """The moves for `name` that fit most of the pending names in its stack of layers. Several are a tie.

    `pending` gives each name's test of a base tensor's shape.
    """
    stem = stem_of(name)
    stack = [other for other in pending if is_under(other, stem)] if stem else [name]
    scores: dict[Move, tuple[int, int]] = {}
    for move in possible_moves(name, base_stems):
        found = [(other, target) for other in stack if is_free(target := move.apply(other))]
        if found:
            scores[move] = (sum(pending[other](target) for other, target in found), len(found))
    best = max(scores.values(), default=None)
    winners = [move for move, score in scores.items() if score == best]
    # A tie between moves that fail anyway is not worth reporting.
    return winners if best and best[0] == len(stack) else winners[:1]
