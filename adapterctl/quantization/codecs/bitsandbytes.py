"""bitsandbytes' formats: NF4 and FP4 in blocks, with plain or nested scales, and LLM.int8() by rows."""

import functools
import json
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

from adapterctl.containers.checkpoint import Slot
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Encoded, Encoder, parse_float_type
from adapterctl.quantization.views import Grid, HighFirst, NestedScales
from adapterctl.storage import limits
from adapterctl.tensors import BF16, F16, F32, I8, I32, I64, U8, Array, DType, Shape, TensorRef, floats, np
from adapterctl.tensors.floats import Draws
from adapterctl.tensors.kernel import compiled, handles
from adapterctl.tensors.views import RowsOf, cast, reinterpret, reshape, zeros

STATE = ".quant_state.bitsandbytes__"
IN_MODEL_NAME = re.compile(r"bnb-[48]bit|[-_]nf4\b", re.IGNORECASE)
"""How the name of a model on the Hub says that it is in one of these formats."""
BLOCK_SCALES, ROW_SCALES = ".absmax", ".SCB"
"""What follows a 4-bit weight's name, and an 8-bit module's, in the name of its scales."""
_STATE_BYTES = 4096
_BLOCK_SIZES = [1 << power for power in range(5, 13)]

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
LEVELS: dict[str, tuple[float, ...]] = {"nf4": _NF4, "fp4": _FP4}
"""What each code stands for, as a share of its block's largest magnitude."""


def decode(decoding: Decoding) -> None:
    for format in LEVELS:
        for name in decoding.stems(STATE + format):
            _decode_4bit(decoding, name, format)
    for module in decoding.stems(ROW_SCALES):
        _decode_int8(decoding, module)


def _decode_4bit(decoding: Decoding, name: str, format: str) -> None:
    state = _read_state(decoding, name + STATE + format, format)
    shape, size, dtype = state["shape"], state["blocksize"], state["dtype"]
    count = math.prod(shape)
    # Under FSDP the bytes are stored as floats.
    packed = reinterpret(decoding.take(name, (U8, I8, *FLOATS)), U8)
    if packed.numel != (count + 1) // 2:
        raise decoding.damaged(name, f"has {packed.numel:,} bytes for a weight of {shape}")
    # The library's kernels hold the levels themselves, so a different table was not written by it.
    table = cast(decoding.take(f"{name}.quant_map", FLOATS, (16,)), F32).read()
    if not all(abs(a - b) < 0.005 for a, b in zip(struct.unpack("<16f", table), LEVELS[format], strict=True)):
        raise decoding.damaged(f"{name}.quant_map", f"is not the {format} table")
    blocks = -(-count // size)
    if "nested_offset" in state:
        scales: TensorRef = NestedScales(
            decoding.take(name + BLOCK_SCALES, [U8], (blocks,)),
            decoding.take(f"{name}.nested_quant_map", FLOATS, (256,)),
            decoding.take(f"{name}.nested_absmax", FLOATS, (-(-blocks // state["nested_blocksize"]),)),
            state["nested_blocksize"],
            state["nested_offset"],
        )
    else:
        scales = decoding.take(name + BLOCK_SCALES, FLOATS, (blocks, 1))

    def view_blocks(table: Sequence[float], dtype: DType) -> TensorRef:
        """The weight as one long vector: its blocks run on across the ends of rows."""

        def read_rows(start: int, stop: int) -> Array:
            first, last = start // size, -(-stop // size)
            pairs = floats.read_raw(packed, first * size // 2, min(last * size // 2, packed.rows))
            if missing := -len(pairs) % (size // 2):
                pairs = np.pad(pairs, (0, missing))
            values = _decode_pairs(pairs, table, floats.read_floats(scales, first, last), dtype)
            return values[start - first * size : stop - first * size]

        return RowsOf(read_rows, dtype, (count,), packed, scales)

    restored = cast(view_blocks(LEVELS[format], BF16 if dtype == BF16 else F32), dtype)
    values, error = (
        decoding.as_stored(name.removesuffix(".weight"), reshape(vector, shape))
        for vector in (restored, view_blocks(_estimate_errors(format), F32))
    )
    levels = None
    if count % size == 0:
        codes = HighFirst(reshape(packed, (blocks, size // 2)))
        levels = Grid(codes, scales, (1, size), table=LEVELS[format])
    decoding.put(name, format, values, error=error, levels=levels)


def _read_state(decoding: Decoding, name: str, format: str) -> dict[str, Any]:
    """The JSON that bitsandbytes keeps in a tensor of bytes."""
    tensor = decoding.take(name, [U8])
    try:
        state: dict[str, Any] = json.loads(tensor.read(0, min(tensor.nbytes, _STATE_BYTES)))
        state["dtype"] = parse_float_type(state["dtype"])
        sizes = [*state["shape"], state["blocksize"], state.get("nested_blocksize", 1)]
        sound = (
            state["quant_type"] == format
            and state["dtype"]
            and 0 < len(state["shape"]) <= limits.TENSOR_AXES
            and all(type(size) is int and size > 0 for size in sizes)
            and state["blocksize"] in _BLOCK_SIZES
        )
        if "nested_offset" in state:
            sound = sound and state["nested_blocksize"] in _BLOCK_SIZES and abs(state["nested_offset"]) < 1e38
    except (ValueError, KeyError, TypeError, RecursionError):
        sound = False
    if not sound:
        raise decoding.damaged(name, "does not describe a 4-bit weight")
    return state


@functools.cache
def _estimate_errors(format: str) -> tuple[float, ...]:
    """For each code, the root mean square error of values spread evenly over the range that rounds to it."""
    levels = sorted(set(LEVELS[format]))
    errors = {}
    for index, level in enumerate(levels):
        below = (level - levels[max(index - 1, 0)]) / 2
        above = (levels[min(index + 1, len(levels) - 1)] - level) / 2
        errors[level] = math.sqrt((below**3 + above**3) / (below + above) / 3)
    return tuple(errors[level] for level in LEVELS[format])


def _decode_pairs(packed: Array, levels: Sequence[float], scales: Array, dtype: DType) -> Array:
    """Decode whole blocks, of which each has one of the `scales`."""
    pairs, size = _pair_levels(levels), 2 * len(packed) // len(scales)
    if handles(dtype):
        values = np.empty(2 * len(packed), floats.raw_type(dtype))
        compiled.decode(packed, pairs, scales, size, values, dtype.code)
        return values
    values = pairs.take(packed, mode="wrap").view(np.float32).reshape(-1, size)
    with np.errstate(all="ignore"):  # Rounding would turn some NaN patterns into numbers.
        values *= np.where(np.isnan(scales), np.float32(np.nan), scales).reshape(-1, 1)
    return floats.narrow(values, dtype).reshape(-1)


@functools.cache
def _pair_levels(levels: tuple[float, ...]) -> Array:
    """Both of a byte's values, the high half first, as one 64-bit word: half as many look-ups."""
    values, byte = np.array(levels, np.float32), np.arange(256)
    return np.stack([values[byte >> 4], values[byte & 15]], 1).view(np.uint64).reshape(256)


class _BlockEncoder(Encoder):
    def count_block_rows(self, columns: int) -> int:
        return self.block // math.gcd(self.block, columns)

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        block, levels, dtype = self.block, LEVELS[self.name], self.weight_type
        flat = values.reshape(-1)
        blocks = (np.pad(flat, (0, -len(flat) % block)) if len(flat) % block else flat).reshape(-1, block)
        largest = floats.find_largest(blocks)
        if draws and dtype.bits == 16:
            blocks, largest = _draw_scales(blocks, largest, dtype, draws)
        factors = floats.invert_safely(largest)
        packed = self._pack_nearest(blocks, factors)
        if draws:
            # The decoder rounds each level. A value that lies on the result needs no draw.
            nearest = _decode_pairs(packed, levels, largest, F32).reshape(-1, block)
            shares = blocks * factors - (floats.round_to(nearest, dtype) - nearest) * factors
            packed = self._pack_nearest(floats.pick_levels(shares, levels, draws), np.ones_like(factors))

        def restore() -> Array:
            restored = _decode_pairs(packed, levels, largest, dtype)
            return floats.widen(restored[: len(flat)], dtype).reshape(values.shape)

        return Encoded(packed[: (len(flat) + 1) // 2], largest, restore)

    def _pack_nearest(self, blocks: Array, factors: Array) -> Array:
        """The codes of the levels that are nearest to `blocks * factors`, two to a byte."""
        order, bounds = _sort_levels(self.name)
        if handles():
            packed = np.empty(blocks.size // 2, np.uint8)
            compiled.encode(np.ascontiguousarray(blocks), factors, packed, bounds)
        else:
            # Fifteen comparisons of whole arrays are several times faster than a binary search.
            shares, places = (blocks * factors).reshape(-1), np.zeros(blocks.size, np.uint8)
            for bound in bounds:
                places += (shares > bound).view(np.uint8)
            pairs = places.view("<u2")
            packed = ((pairs << 4) | (pairs >> 8)).astype(np.uint8)
        return packed if self.name == "nf4" else (order[:, None] << 4 | order).take(packed, mode="wrap")

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        state = {"quant_type": self.name, "blocksize": self.block, "dtype": dtype.name, "shape": shape}
        text, count = json.dumps(state).encode(), math.prod(shape)
        return [
            Slot(name, U8, (math.ceil(count / 2), 1)),
            Slot(name + BLOCK_SCALES, F32, (math.ceil(count / self.block),)),
            Slot.holding(f"{name}.quant_map", F32, (16,), struct.pack("<16f", *LEVELS[self.name])),
            Slot.holding(name + STATE + self.name, U8, (len(text),), text),
        ]

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "llm_int8_skip_modules": skipped,
            "bnb_4bit_quant_type": self.name,
            "bnb_4bit_compute_dtype": dtype.name,
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
        }


def _draw_scales(blocks: Array, largest: Array, dtype: DType, draws: Draws) -> tuple[Array, Array]:
    """Scales that `dtype` holds, or the decoder would round away the update of each block's largest value.

    What lies above the lower of a scale's two neighbours is clipped if that one is drawn. It is stretched if
    the other is, and so it is kept on average.
    """
    scales = floats.pick_neighbours(largest, dtype, Draws(draws.counter, draws.key ^ 0xFFFFFFFF))
    lower = scales - floats.measure_spacing(largest, dtype)
    stretch = np.divide(scales - largest, largest - lower, out=np.zeros_like(scales), where=scales > largest)
    return blocks + np.copysign(np.maximum(np.abs(blocks) - lower, 0) * stretch, blocks), scales


@functools.cache
def _sort_levels(format: str) -> tuple[Array, Array]:
    """The codes from lowest to highest, and the points halfway between those."""
    levels = np.array(LEVELS[format], np.float32)
    order = np.argsort(levels, kind="stable")
    return order.astype(np.uint8), (levels[order[:-1]] + levels[order[1:]]) / 2


_INT8_LEVELS = tuple(range(-127, 128))


def _decode_int8(decoding: Decoding, module: str) -> None:
    name = f"{module}.weight"
    codes = decoding.take(name, [I8], axes=[2])
    scales = decoding.take(module + ROW_SCALES, FLOATS, (codes.rows, 1))
    layout = decoding.take_any(f"{module}.weight_format", (U8, I8, I32, I64), ())
    if layout is not None and any(layout.read()):
        raise decoding.unsupported(f"holds {name} in a tiled int8 layout of early bitsandbytes releases")
    block = (1, codes.columns)
    values = Grid(codes, scales, block, factor=1 / 127)
    error = Grid(zeros(I8, codes.shape), scales, block, offset=-1, factor=1 / 127 / math.sqrt(12))
    decoding.put(name, "int8", decoding.as_stored(module, values), error=decoding.as_stored(module, error))


class _RowEncoder(Encoder):
    rounds_first_to = F16
    restores_to = F32

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        largest = floats.find_largest(values)
        steps = values * (floats.invert_safely(largest) * np.float32(127))
        codes = (floats.pick_levels(steps, _INT8_LEVELS, draws) if draws else np.rint(steps)).astype(np.int8)
        return Encoded(codes, largest, lambda: codes * largest * np.float32(1 / 127))

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        module = name.removesuffix(".weight")
        layout = Slot.holding(f"{module}.weight_format", U8, (), b"\0")
        return [Slot(name, I8, shape), Slot(module + ROW_SCALES, F32, shape[:1]), layout]

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": False,
            "load_in_8bit": True,
            "llm_int8_skip_modules": skipped,
            "llm_int8_threshold": 6.0,
            "llm_int8_has_fp16_weight": False,
        }


CODEC = Codec(
    "bitsandbytes",
    decode,
    (_BlockEncoder("nf4", 64), _BlockEncoder("fp4", 64, is_for_output=False), _RowEncoder("int8")),
    own_tensors=r"(^|\.)(SCB|weight\.(\w*absmax|\w*quant_map|quant_state\.\w+))",
    marker_keys=("load_in_4bit", "load_in_8bit"),
    describes_itself=True,
    fields="""
        load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit llm_int8_threshold llm_int8_has_fp16_weight
        llm_int8_enable_fp32_cpu_offload bnb_4bit_compute_dtype bnb_4bit_quant_type bnb_4bit_quant_storage
        bnb_4bit_use_double_quant
    """,
)
