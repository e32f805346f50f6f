"""compressed-tensors (llm-compressor): integers and FP8, plain or packed, and NVFP4, MXFP4 and MXFP8.

Its config picks schemes by module class, which files do not record. So the tensors say which kind a weight
is, and the config only settles what their shapes leave open.
"""

import math
import struct
from dataclasses import replace
from typing import Any, Literal

from adapterctl.quantization.codec import FLOATS, Codec, Decoding, parse_block
from adapterctl.quantization.codecs.fp8 import FP8
from adapterctl.quantization.views import E2M1, Grid, Reversible, UnpackedAcross, UnpackedDown, Waiting
from adapterctl.storage.text import as_flag, as_number, as_section
from adapterctl.tensors import BF16, F8_E4M3, F32, I8, I32, I64, U8, Array, Shape, TensorRef, np, views
from adapterctl.tensors.floats import list_e4m3_levels, narrow, read_floats, round_to

_LAYOUTS = {
    "dense",
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
}


_FIELDS = """
    config_groups format quantization_status kv_cache_scheme global_compression_ratio version sparsity_config
    quantization_config run_compressed dequantize use_optimized_inference
"""
_SIDES: tuple[Literal["left"], Literal["right"]] = ("left", "right")
_SCHEME_FIELDS = """
    num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs
"""


def decode(decoding: Decoding) -> None:
    if isinstance(inner := decoding.settings.get("quantization_config"), dict):  # As early releases wrote it.
        decoding.doubt_fields(inner, _FIELDS)
        decoding.settings = decoding.settings | inner
    settings = decoding.settings
    groups = _list_objects(settings.get("config_groups"))
    for part in (settings, *groups, as_section(settings.get("sparsity_config"))):
        if (layout := str(part.get("format") or "dense").lower()) not in _LAYOUTS:
            raise decoding.undecoded(f"compressed as {layout}")
    for field in ("transform_config", "moe_sparsity_config"):
        if settings.get(field):
            raise decoding.unsupported(f"is compressed with a {field}, which adapterctl does not undo")
    schemes = [group["weights"] for group in groups if isinstance(group.get("weights"), dict)]
    for group in groups:
        decoding.doubt_fields(group, "targets weights input_activations output_activations format")
    for scheme in schemes:
        decoding.doubt_fields(scheme, _SCHEME_FIELDS, "weights.")
    stated = [(scheme.get("block_structure"), [1, scheme.get("group_size")]) for scheme in schemes]
    blocks = [block for pair in stated for one in pair for block in parse_block(one)]
    for module in decoding.stems(".weight_scale"):
        _decode(decoding, module, schemes, blocks)
    decoding.drop_activation_scales()


def _list_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in as_section(value).values() if isinstance(item, dict)]


def _decode(decoding: Decoding, module: str, schemes: list[dict[str, Any]], blocks: list[Shape]) -> None:
    name = f"{module}.weight"
    stored = f"{name}_packed" if f"{name}_packed" in decoding.unclaimed else name
    dtypes = (I8, *FP8, *(FLOATS if schemes else ())) if stored == name else (I32, U8)
    codes = decoding.take(stored, dtypes, axes=[2])
    bits, table = None, None
    if codes.dtype == U8:
        codes, table = UnpackedAcross(codes, 4, 2 * codes.columns), E2M1
    elif codes.dtype == I32:
        codes = _unpack_codes(decoding, name, codes, schemes)
        bits = codes.bits

    stored_scales = decoding.take_scales(f"{name}_scale", (*FLOATS, F8_E4M3, U8))
    if len(stored_scales.shape) > 2:
        raise decoding.misfit(f"{name}_scale", codes.shape)
    scales = views.as_matrix(stored_scales)
    block = decoding.find_block(f"{name}_scale", codes.shape, scales.shape, blocks)
    zeros, offset = _take_zero_points(decoding, f"{name}_zero_point", scales, bits)
    if zeros is None and all(as_flag(s.get("symmetric")) is False for s in schemes or [{}]):
        raise decoding.damaged(f"{name}_zero_point", "is missing")
    divisor = decoding.take_any(f"{name}_global_scale", FLOATS, (1,))
    if divisor is None and scales.dtype == F8_E4M3:
        raise decoding.damaged(f"{name}_global_scale", "is missing")
    decoding.take_any(f"{name}_shape", (I32, I64))
    groups = decoding.take_any(f"{name}_g_idx", (I32, I64), (codes.columns,))
    widths = tuple(bits for bits in range(2, 9) if any(scheme.get("num_bits") == bits for scheme in schemes))
    grid = Grid(codes, scales, block, zeros, offset, table, groups, divisor, widths=widths)
    if codes.dtype in FLOATS:
        if decoding.setting("quantization_status", default="") == "compressed":  # Then no scale is applied.
            decoding.unclaimed[name] = codes
            return
        dense = _Dense(grid, _list_dense_levels(decoding, module))
        grid = replace(grid, codes=dense, table=dense.levels, has_fixed_scales=True)
    values = views.cast(grid, scales.dtype if scales.dtype.is_float else BF16)
    decoding.put(name, "compressed-tensors", values, packed=stored)


class _Dense(Reversible):
    """The codes of a weight that is stored in floating point, which the library rounds each time it runs."""

    def __init__(self, grid: Grid, levels: tuple[float, ...]) -> None:
        super().__init__(U8, grid.shape, grid.codes)
        self.grid, self.levels = grid, levels

    def read_rows(self, start: int, stop: int) -> Array:
        weight, levels = self.grid.codes, np.array(self.levels, np.float32)
        zeros, scales, _ = self.grid.spread_terms(start, stop)
        dtype = weight.dtype if self.grid.divisor is None else F32
        quotients = round_to(read_floats(weight, start, stop) / scales, dtype)
        steps = round_to(quotients + zeros, dtype)
        below, above = (np.searchsorted((levels[:-1] + levels[1:]) / 2, steps, side) for side in _SIDES)
        return np.where((below - self.levels.index(0)) % 2, above, below).astype(np.uint8)  # Ties go to even.

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array]:
        zeros, scales, _ = self.grid.spread_terms(start, start + len(rows))
        values = (np.array(self.levels, np.float32)[rows] - zeros) * scales
        return start, narrow(values, self.grid.codes.dtype)


def _list_dense_levels(decoding: Decoding, module: str) -> tuple[float, ...]:
    groups = _list_objects(decoding.settings["config_groups"])
    groups = [one for one in groups if isinstance(one.get("weights"), dict)]
    named = [one for one in groups if isinstance(one.get("targets"), list) and module in one["targets"]]
    schemes = [one["weights"] for one in named or groups]
    kinds = {(str(scheme.get("type", "int")), as_number(scheme.get("num_bits", 8))) for scheme in schemes}
    kind, bits = kinds.pop()
    if kinds or not bits or bits not in (range(2, 9) if kind == "int" else (4, 8)):
        raise decoding.unsupported(f"holds {module} unpacked, and its config does not settle the scheme")
    if kind == "int":
        return tuple(range(-(2 ** int(bits - 1)), 2 ** int(bits - 1)))
    return tuple(sorted(set(E2M1 if bits == 4 else list_e4m3_levels())))


def _unpack_codes(
    decoding: Decoding, name: str, words: TensorRef, schemes: list[dict[str, Any]]
) -> UnpackedAcross:
    stated = decoding.take(f"{name}_shape", (I32, I64), (2,))
    rows, columns = struct.unpack("<2q" if stated.dtype == I64 else "<2i", stated.read())
    widths = {as_number(scheme.get("num_bits")) for scheme in schemes}
    fitting = [bits for bits in range(1, 9) if bits in widths and -(-columns * bits // 32) == words.columns]
    if rows != words.rows or len(fitting) != 1:
        raise decoding.damaged(
            f"{name}_packed",
            f"has the shape {list(words.shape)}, and the config does not settle how a weight of "
            f"{[rows, columns]} was packed into it",
        )
    return UnpackedAcross(words, fitting[0], columns)


def _take_zero_points(
    decoding: Decoding, name: str, scales: TensorRef, bits: int | None
) -> tuple[TensorRef | None, int]:
    """Claim the zero points, and give what the codes were raised by. If both are packed, that cancels."""
    stored = decoding.unclaimed.get(name)
    if bits and stored is not None and stored.dtype == I32:
        words = decoding.take(name, [I32], (math.ceil(scales.rows * bits / 32), scales.columns))
        return UnpackedDown(words, bits, scales.rows), 0
    return decoding.take_any(name, (I8, *FP8), scales.shape), 1 << (bits - 1) if bits else 0


_OWN_TENSORS = r"(^|\.)weight_(scale(_2)?|global_scale|zero_point|packed)"
CODEC = Codec("compressed-tensors", decode, own_tensors=_OWN_TENSORS, fields=_FIELDS)
