"""Stored values to float32 and back, rounded to nearest or stochastically.

numpy has no bfloat16 and converts float16 one element at a time, so without the kernel both are done
here with whole-array integer operations. Ties go to even, as in torch.

Each stochastic draw is a hash of the seed, the tensor's name and the element's position. It is therefore the
same however the work is divided, and the same here as in the kernel.
"""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from typing import Any, NamedTuple

from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.tensors import BF16, F8_E4M3, F16, F32, Array, DType, MemoryTensor, TensorRef, kernel, np

# Magnitudes from these on round to infinity.
_OVERFLOW = {F16: 65520.0, BF16: float.fromhex("0x1.FFp127")}
# Exponent bits and bias.
_FP8 = {"F8_E4M3": (4, 7), "F8_E5M2": (5, 15), "F8_E4M3FNUZ": (4, 8), "F8_E5M2FNUZ": (5, 16)}


def raw_type(dtype: DType) -> np.dtype[Any]:
    """The numpy type that carries `dtype`: itself, or an unsigned integer of its width."""
    if dtype.bits < 8:
        raise UnsupportedError(
            f"adapterctl can copy {dtype.name} values, but cannot compute with them",
            code=Code.UNSUPPORTED_DTYPE,
        )
    return np.dtype(dtype.numpy or f"<u{dtype.size}")


def as_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read_raw(tensor: TensorRef, start: int = 0, stop: int | None = None) -> Array:
    """Rows `start` to `stop` as they are stored."""
    stop = tensor.rows if stop is None else stop
    raw = np.empty((stop - start, *tensor.shape[1:]) if tensor.shape else (), raw_type(tensor.dtype))
    if raw.size:
        tensor.read_into(raw.reshape(-1).view(np.uint8).data, start * tensor.columns * tensor.dtype.size)
    return raw


def read_floats(tensor: TensorRef, start: int = 0, stop: int | None = None) -> Array:
    """Rows `start` to `stop` in float32."""
    return widen(read_raw(tensor, start, stop), tensor.dtype)


def from_floats(values: Array) -> TensorRef:
    return MemoryTensor(F32, values.shape, narrow(values.astype(np.float32), F32).tobytes())


def fits(values: Array, dtype: DType) -> bool:
    """Whether every value is finite, and still is once rounded to `dtype`."""
    limit = _OVERFLOW.get(dtype, float("inf"))
    # One pass settles the usual case: no value exceeds the root of the sum of squares.
    if values.flags.c_contiguous and float(np.vdot(values, values)) < limit * limit / 2:
        return True
    return not values.size or (float(values.max()) < limit and float(values.min()) > -limit)


def explain_overflow(values: Array, dtype: DType, start: str = "") -> InputError:
    message = f"{start}a value of {np.abs(values).max():.3g} is too large for {dtype.name}"
    return InputError(message, code=Code.OVERFLOW, hint="Use --dtype bfloat16 or float32.")


def widen(raw: Array, dtype: DType, out: Array | None = None) -> Array:
    if out is None:
        if dtype == F32:
            return raw
        out = np.empty(raw.shape, np.float32)
    if _suits_kernel(dtype, raw, out):
        kernel.compiled.convert(raw, dtype.code, out, F32.code, None)
    elif dtype == BF16:
        np.left_shift(raw, 16, out=out.view(np.uint32), dtype=np.uint32)
    elif dtype == F16 and raw.size > 1024:
        bits = out.view(np.int32)
        np.copyto(bits, raw.view(np.int16))
        np.left_shift(bits, 13, out=bits)
        np.bitwise_and(bits, np.int32(-0x70000001), out=bits)
        np.multiply(out, np.float32(2.0**112), out=out)
        if not fits(out, F16):  # Infinities and NaNs come out as large numbers above.
            np.copyto(out, raw)
    elif dtype.code.startswith("F8_") and _suits_kernel(F32, raw, out):
        table, scale = None if dtype == F8_E4M3 else _tabulate_fp8(dtype.code), np.ones(1, np.float32)
        kernel.compiled.decode(raw, table, scale, raw.size, out, F32.code)
    elif dtype.code.startswith("F8_"):
        np.take(_tabulate_fp8(dtype.code), raw, out=out, mode="wrap")
    else:
        with np.errstate(all="ignore"):
            np.copyto(out, raw.real, casting="unsafe")
    return out


def narrow(values: Array, dtype: DType, out: Array | None = None, scratch: Array | None = None) -> Array:
    """Round float32 `values` once. `scratch`, a uint32 array of their shape, saves an allocation.

    Infinities and the usual NaNs survive; callers that must refuse them use `fits` first.
    """
    if out is None:
        if dtype == F32:
            return values
        out = np.empty(values.shape, raw_type(dtype))
    if values.dtype == np.float32 and _suits_kernel(dtype, values, out):
        kernel.compiled.convert(values, F32.code, out, dtype.code, None)
    elif dtype == BF16:
        bits = values.view(np.uint32)
        work = np.empty(values.shape, np.uint32) if scratch is None else scratch
        np.right_shift(bits, 16, out=work)
        np.bitwise_and(work, 1, out=work)
        np.add(work, bits, out=work)
        np.add(work, 0x7FFF, out=work)
        np.right_shift(work, 16, out=out, casting="unsafe")
    elif dtype == F16 and values.size > 1024 and fits(values, F16):
        work = np.empty(values.shape, np.uint32) if scratch is None else scratch
        _narrow_float16(values, out.view(np.uint16), work)
    elif dtype.numpy:
        with np.errstate(all="ignore"):
            np.copyto(out, values, casting="unsafe")
    else:
        raise UnsupportedError(f"values cannot be rounded to {dtype.name}", code=Code.UNSUPPORTED_DTYPE)
    return out


def round_to(values: Array, dtype: DType) -> Array:
    """What is left of float32 `values` once they are stored as `dtype`."""
    return widen(narrow(values, dtype), dtype)


def _suits_kernel(dtype: DType, source: Array, out: Array) -> bool:
    return kernel.handles(dtype) and source.size > 0 and source.flags.c_contiguous and out.flags.c_contiguous


def _narrow_float16(values: Array, out: Array, work: Array) -> None:
    # Adding a power of two 2^13 times the value's own makes the FPU round to float16's grid, and
    # leaves the 11 significant bits at the bottom of the sum.
    power = work.view(np.float32)
    np.bitwise_and(values.view(np.uint32), 0x7F800000, out=work)
    np.maximum(power, np.float32(2.0**-14), out=power)
    np.multiply(power, np.float32(2.0**13), out=power)
    np.add(power, np.abs(values), out=power)
    np.copyto(out, work, casting="unsafe")
    np.right_shift(work, 13, out=work)
    exponent = work.astype(np.uint16)
    np.subtract(exponent, np.uint16((126 << 10) & 0xFFFF), out=exponent)
    np.add(out, exponent, out=out)
    np.multiply(np.signbit(values), np.uint16(0x8000), out=exponent)
    np.bitwise_or(out, exponent, out=out)


@functools.cache
def _tabulate_fp8(code: str) -> Array:
    byte = np.arange(256)
    if code == "F8_E8M0":
        return np.where(byte == 255, np.nan, 2.0 ** (np.minimum(byte, 254) - 127)).astype(np.float32)
    exponent_bits, bias = _FP8[code]
    steps = 1 << (7 - exponent_bits)
    exponent, fraction = (byte & 127) // steps, byte % steps / steps
    values = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    if code.endswith("FNUZ"):
        values[128] = np.nan
    elif code == "F8_E4M3":
        values[[127, 255]] = np.nan
    else:
        values[exponent == 31] = np.where(fraction[exponent == 31], np.nan, np.inf)
    return np.asarray(np.where(byte < 128, values, -values), np.float32)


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
    below, above, _ = _tabulate_levels(levels)
    index = find_level_below(values, levels)
    low, high = below.take(index), above.take(index)
    return np.where(values - low > draw_chances(draws, values.shape) * (high - low), high, low)


def find_level_below(values: Array, levels: tuple[float, ...]) -> Array:
    """Each float32 value's place among the sorted `levels`. From the highest on, it is one more."""
    _, above, places = _tabulate_levels(levels)
    index = places.take(values.view(np.uint32) >> 16)
    index += values >= above.take(index)
    return np.asarray(index)


def draw_chances(draws: Draws, shape: tuple[int, ...]) -> Array:
    """Numbers that are spread evenly from 0 to just below 1."""
    chances = (_draw_bits(draws, math.prod(shape)) >> 8).astype(np.float32).reshape(shape)
    chances *= np.float32(2.0**-24)
    return chances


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


def find_largest(blocks: Array) -> Array:
    """The largest magnitude in each float32 row, as a column."""
    if not kernel.handles():  # numpy reduces short rows faster as integers, which sort the same way.
        return np.asarray((blocks.view(np.int32) & 0x7FFFFFFF).max(1, keepdims=True).view(np.float32))
    largest = np.empty((len(blocks), 1), np.float32)
    kernel.compiled.find_largest(np.ascontiguousarray(blocks), largest)
    return largest


def invert_safely(largest: Array) -> Array:
    return np.asarray(1 / np.maximum(largest, np.float32(1e-30)))


def round_to_e4m3(values: Array, draws: Draws | None = None, factors: Array | None = None) -> Array:
    """Round rows times their `factors`, to nearest unless there are `draws`. No result may be over 448."""
    one = np.ones(1, np.float32)
    factors = one if factors is None else factors
    if draws:
        values, factors = pick_levels(values * factors, list_e4m3_levels(), draws), one
    if kernel.handles():
        codes = np.empty(values.shape, np.uint8)
        kernel.compiled.encode(np.ascontiguousarray(values), factors, codes)
        return codes
    values = values * factors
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


@functools.cache
def list_e4m3_levels() -> tuple[float, ...]:
    values = widen(np.arange(256, dtype=np.uint8), F8_E4M3)
    return tuple(values[np.isfinite(values)].tolist())
