"""Several updates of one weight made into one, tile by tile: their weighted sum, TIES and DARE."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adapterctl.adapters.update import Update
from adapterctl.compute.lowrank import Tiles
from adapterctl.compute.statistics import compute_dense_tiles
from adapterctl.tensors.arrays import Array, np


@dataclass(frozen=True)
class Method:
    name: str = "sum"
    density: float = 1.0
    """The share of each update's entries that `ties` and `dare` keep."""
    seed: int = 0


def mix_tiles(terms: Sequence[tuple[Update, float]], method: Method, name: str) -> Tiles:
    """`terms` are the updates with their weights. `name` seeds the draws, together with the method's seed."""
    weights = np.array([weight for _, weight in terms], np.float32).reshape(-1, 1, 1)
    floors = [_find_floor(update, method.density) for update, _ in terms] if method.name == "ties" else []

    def tiles() -> Iterator[Array]:
        draws = np.random.default_rng([method.seed, zlib.crc32(name.encode(errors="replace"))])
        for parts in zip(*(compute_dense_tiles(update) for update, _ in terms), strict=True):
            stack = np.stack(parts)
            if method.name == "ties":
                yield _elect_signs(stack, weights, floors)
                continue
            if method.name == "dare":
                stack *= (draws.random(stack.shape, np.float32) < method.density) / np.float32(method.density)
            yield (stack * weights).sum(0)

    return tiles


def _elect_signs(stack: Array, weights: Array, floors: Sequence[float]) -> Array:
    """Trim each update, elect each entry's sign, and average those that agree with it."""
    stack *= np.abs(stack) >= np.array(floors, np.float32).reshape(-1, 1, 1)
    stack *= np.sign(weights)  # A subtracted update votes for the opposite sign.
    agreeing = np.where(stack.sum(0) >= 0, stack > 0, stack < 0)
    mean: Array = (stack * agreeing * np.abs(weights)).sum(0) / np.maximum(agreeing.sum(0, np.float32), 1)
    return mean


def _find_floor(update: Update, density: float) -> float:
    """The least magnitude among the largest `density` of the entries.

    Magnitudes sort as their bits do, so two histograms find it, half the bits each, with one tile in memory.
    """
    wanted = max(1, int(density * math.prod(update.shape)))
    bits = 0
    for shift in (16, 0):
        counts = np.zeros(1 << 16, np.int64)
        for tile in compute_dense_tiles(update):
            values = np.abs(tile).view(np.uint32).reshape(-1)
            digits = values >> 16 if shift else values[values >> 16 == bits >> 16] & 0xFFFF
            counts += np.bincount(digits, minlength=1 << 16)
        from_top = np.cumsum(counts[::-1])
        position = int(np.searchsorted(from_top, wanted))
        wanted -= int(from_top[position - 1]) if position else 0
        bits |= (0xFFFF - position) << shift
    return float(np.uint32(bits).view(np.float32))
