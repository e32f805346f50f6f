"""float32 rows to quantized codes and scales, by the same operations as bitsandbytes and transformers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from adapterctl.quantization.codecs.bitsandbytes import LEVELS
from adapterctl.tensors import floats
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F8_E4M3

_FP8_MAX = 448


class Encoded(NamedTuple):
    codes: Array
    scales: Array
    restore: Callable[[], Array]
    """The float32 rows that they stand for."""

    def same_as(self, other: Encoded) -> bool:
        return np.array_equal(self.codes, other.codes) and np.array_equal(self.scales, other.scales)


def rows_per_block(format: str, block: int, columns: int) -> int:
    """A band of rows can be encoded alone if it starts at a multiple of this."""
    return {"int8": 1, "fp8": block}.get(format) or block // math.gcd(block, columns)


def encode(values: Array, format: str, block: int) -> Encoded:
    if format == "int8":
        return _int8(values)
    return _fp8(values, block) if format == "fp8" else _4bit(values, format, block)


def _int8(values: Array) -> Encoded:
    largest = np.abs(values).max(1, keepdims=True)
    codes = np.rint(values * (_reciprocal(largest) * np.float32(127))).astype(np.int8)
    return Encoded(codes, largest, lambda: codes * largest * np.float32(1 / 127))


def _4bit(values: Array, format: str, block: int) -> Encoded:
    levels, order, bounds = _levels(format)
    flat = values.reshape(-1)
    blocks = (np.pad(flat, (0, -len(flat) % block)) if len(flat) % block else flat).reshape(-1, block)
    largest = _largest(blocks)[:, None]
    shares = (blocks * _reciprocal(largest)).reshape(-1)
    # Fifteen comparisons of whole arrays are several times faster than a binary search.
    codes, above = np.zeros(len(shares), np.uint8), np.empty(len(shares), bool)
    for bound in bounds:
        codes += np.greater(shares, bound, out=above).view(np.uint8)
    if format != "nf4":
        codes = order.take(codes, mode="wrap")
    pairs = codes.view("<u2")[: (len(flat) + 1) // 2]
    packed = ((pairs << 4) | (pairs >> 8)).astype(np.uint8)

    def restore() -> Array:
        restored = levels.take(codes, mode="wrap").reshape(-1, block) * largest
        return np.asarray(restored.reshape(-1)[: len(flat)].reshape(values.shape))

    return Encoded(packed, largest, restore)


def _fp8(values: Array, block: int) -> Encoded:
    rows, columns = values.shape
    height, width = min(block, rows), min(block, columns)
    bands = values.reshape(-1, height, columns)
    largest = np.abs(bands).max(1).reshape(len(bands), -1, width).max(2)
    factors = np.where(largest > 1e-30, _reciprocal(largest) * np.float32(_FP8_MAX), np.float32(1))
    scales = 1 / factors
    codes = _to_e4m3(bands * factors.repeat(width, 1)[:, None])
    return Encoded(
        codes,
        scales,
        lambda: (floats.widen(codes, F8_E4M3) * scales.repeat(width, 1)[:, None]).reshape(rows, columns),
    )


def _to_e4m3(values: Array) -> Array:
    """Round to nearest, ties to even. No magnitude may be over 448."""
    # Adding 2^20 times a value's own power of two makes the FPU round it to three fraction bits, and leaves
    # its four significant bits at the bottom of the sum.
    power = np.maximum((values.view(np.uint32) & 0x7F800000).view(np.float32), np.float32(2.0**-6))
    power *= np.float32(2.0**20)
    power += np.abs(values)
    bits = power.view(np.uint32)
    codes = bits.astype(np.uint8)
    bits >>= 20
    codes += bits.astype(np.uint8) - np.uint8((127 + 20 - 6) * 8 % 256)
    codes |= np.signbit(values) * np.uint8(128)
    return np.asarray(codes)


def _largest(blocks: Array) -> Array:
    """Each row's largest magnitude. numpy reduces short rows faster as integers, which sort the same way."""
    return np.asarray((blocks.view(np.int32) & 0x7FFFFFFF).max(1).view(np.float32))


def _reciprocal(largest: Array) -> Array:
    return np.asarray(1 / np.maximum(largest, np.float32(1e-30)))


@functools.cache
def _levels(format: str) -> tuple[Array, Array, Array]:
    """The levels by code, the codes from lowest to highest, and the points halfway between those."""
    levels = np.array(LEVELS[format], np.float32)
    order = np.argsort(levels, kind="stable")
    return levels, order.astype(np.uint8), (levels[order[:-1]] + levels[order[1:]]) / 2
