"""Stochastic rounding: a value goes to one of its two neighbours, so that on average it stays as it is.

Each draw is a hash of the seed, the tensor's name and the element's position. It is therefore the same
however the work is divided, and the same here as in the kernel.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from typing import NamedTuple

from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import BF16, DType

_FLOAT16_LEAST_NORMAL = 2.0**-14


class Draws(NamedTuple):
    counter: int
    key: int

    def skip(self, elements: int) -> Draws:
        return Draws((self.counter + elements) % 2**32, self.key)


def seed_draws(seed: str, name: str) -> Draws:
    digest = hashlib.sha256(f"{seed}:{name}".encode(errors="replace")).digest()
    return Draws(*struct.unpack_from("<II", digest))


def pick_neighbours(values: Array, dtype: DType, draws: Draws) -> Array:
    """Finite float32 `values`, each moved to a value that the 16-bit `dtype` holds exactly."""
    dropped, largest = (16, float.fromhex("0x1.FEp127")) if dtype == BF16 else (13, 65504.0)
    magnitudes = np.minimum(np.abs(values), np.float32(largest))
    lift: Array | int = 0
    if dtype != BF16:  # float16's subnormals are as far apart as its least normal numbers.
        lift = (magnitudes < _FLOAT16_LEAST_NORMAL) * np.float32(_FLOAT16_LEAST_NORMAL)
        magnitudes += lift
    bits = magnitudes.view(np.uint32)
    bits += _draw_bits(draws, values.size).reshape(values.shape) >> (32 - dropped)
    bits &= np.uint32(2**32 - 2**dropped)
    return np.asarray(np.copysign(magnitudes - lift, values))


def pick_levels(values: Array, levels: tuple[float, ...], draws: Draws) -> Array:
    """Finite float32 `values`, each moved to one of the two `levels` around it, or to the outermost."""
    below, above, places = _tabulate_levels(levels)
    index = places.take(values.view(np.uint32) >> 16)
    index += values >= above.take(index)
    low, high = below.take(index), above.take(index)
    chances = (_draw_bits(draws, values.size) >> 8).astype(np.float32).reshape(values.shape)
    chances *= np.float32(2.0**-24)
    return np.where(values - low > chances * (high - low), high, low)


@functools.cache
def _tabulate_levels(levels: tuple[float, ...]) -> tuple[Array, Array, Array]:
    """The levels in order, the next one for each, and the last level that is not above each bfloat16's range.

    The look-up is far faster than a search. It needs levels that are no closer together than bfloat16's.
    """
    ordered = np.unique(np.array(levels, np.float32))
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    least = np.where(bits >> 31, bits | 0xFFFF, bits).view(np.float32)
    places = np.maximum(np.searchsorted(ordered, least, "right") - 1, 0)
    # The top level is there twice, so that a value beyond it has a place to step to.
    return np.append(ordered, ordered[-1]), np.append(ordered[1:], ordered[[-1, -1]]), places


def measure_spacing(values: Array, dtype: DType) -> Array:
    """The distance between the two values of `dtype` that lie around each of these."""
    powers = (values.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)
    if dtype.bits == 16 and dtype != BF16:
        return np.asarray(np.maximum(powers, np.float32(_FLOAT16_LEAST_NORMAL)) * np.float32(2.0**-10))
    return powers * np.float32(2.0**-7 if dtype == BF16 else 2.0**-23)


def _draw_bits(draws: Draws, count: int) -> Array:
    bits = np.arange(count, dtype=np.uint32)
    bits += np.uint32(draws.counter)
    bits *= np.uint32(0x9E3779B1)
    bits ^= bits >> 16
    bits ^= np.uint32(draws.key)
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    return bits
