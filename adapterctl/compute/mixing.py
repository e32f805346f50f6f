"""Several updates or tensors made into one, tile by tile: their sum, TIES, DARE, mean or difference."""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adapterctl.adapters.update import Update
from adapterctl.compute.statistics import compute_dense_tiles, compute_parts
from adapterctl.errors import Code, InputError
from adapterctl.tensors import F32, Array, DType, TensorRef, kernel, np, split_rows, views
from adapterctl.tensors.floats import read_floats


@dataclass(frozen=True)
class Method:
    name: str = "sum"
    density: float = 1.0
    """The share of each update's entries that `ties` and `dare` keep."""
    seed: int = 0


def mix_tiles(terms: Sequence[tuple[Update, float]], method: Method, name: str) -> Iterator[Array]:
    """Make one update of several weighted ones. `name` seeds the draws, together with the method's seed."""
    weights = np.array([weight for _, weight in terms], np.float32)
    floors = np.array([_find_floor(u, method.density) for u, _ in terms if method.name == "ties"], np.float32)
    draws = np.random.default_rng([method.seed, zlib.crc32(name.encode(errors="replace"))])
    for parts in compute_parts([update for update, _ in terms]):
        if method.name == "ties":
            yield _elect_signs(parts, weights, floors)
            continue
        if method.name == "dare":
            parts *= (draws.random(parts.shape, np.float32) < method.density) / np.float32(method.density)
        yield functools.reduce(np.add, map(np.multiply, parts, weights))


def _elect_signs(parts: Array, weights: Array, floors: Array) -> Array:
    """Trim each update, elect each entry's sign, and average those that agree with it."""
    if kernel.handles() and weights.all():
        elected = np.empty(parts.shape[1:], np.float32)
        kernel.compiled.elect_signs(parts, floors, weights, elected)
        return elected
    votes, above, below, count_above, count_below = np.zeros((5, *parts.shape[1:]), np.float32)
    for part, weight, floor in zip(parts, weights, floors, strict=True):
        part *= np.abs(part) >= floor
        part *= np.sign(weight)  # A subtracted update votes for the opposite sign.
        votes += part
        count_above += part > 0
        count_below += part < 0
        part *= np.abs(weight)
        above += np.maximum(part, 0)
        below += np.minimum(part, 0)
    is_above = votes >= 0
    return np.asarray(np.where(is_above, above, below) / np.where(is_above, count_above, count_below).clip(1))


def _find_floor(update: Update, density: float) -> float:
    """The least magnitude among the largest `density` of the entries.

    Magnitudes sort as their bits do, so two histograms find it, half the bits each, with one tile in memory.
    """
    wanted = max(1, int(density * math.prod(update.shape)))
    bits = 0
    for shift in (16, 0):
        counts = np.zeros(1 << 16, np.int64)
        for tile in compute_dense_tiles(update):
            if kernel.handles():
                kernel.compiled.count_magnitudes(tile, -1 if shift else bits >> 16, counts)
                continue
            values = np.abs(tile).view(np.uint32).reshape(-1)
            digits = values >> 16 if shift else values[values >> 16 == bits >> 16] & 0xFFFF
            counts += np.bincount(digits, minlength=1 << 16)
        from_top = np.cumsum(counts[::-1])
        position = int(np.searchsorted(from_top, wanted))
        wanted -= int(from_top[position - 1]) if position else 0
        bits |= (0xFFFF - position) << shift
    return float(np.uint32(bits).view(np.float32))


def average_tensors(
    name: str, tensors: Sequence[TensorRef], shares: Sequence[float], dtype: DType | None
) -> TensorRef:
    """The mean by `shares`, computed as it is read. It is rounded once, to `dtype` or to their own type."""
    flats = list(map(views.flatten, tensors))

    def read_mean(first: int, last: int) -> Array:
        mean = np.zeros(last - first, np.float32)
        for start, stop in split_rows(last - first, 1):
            for flat, share in zip(flats, shares, strict=True):
                with np.errstate(all="ignore"):
                    mean[start:stop] += read_floats(flat, first + start, first + stop) * np.float32(share)
        if not np.isfinite(mean).all():
            raise InputError(
                f"the mean of {name} has NaN or infinite values",
                code=Code.NOT_FINITE,
                hint="`adapterctl check` finds the input that holds them.",
            )
        return mean

    own = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else F32
    mean = views.RowsOf(read_mean, F32, flats[0].shape, *flats)
    return views.reshape(views.cast(mean, dtype or own), tensors[0].shape)
