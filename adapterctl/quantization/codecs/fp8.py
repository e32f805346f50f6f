"""FP8: with scales by block or by output channel, as transformers loads it, and in diffusion's single files.

The kernels multiply the exact codes and scale the sums, so these weights are decoded without rounding.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from adapterctl.containers.checkpoint import Slot
from adapterctl.quantization.codec import (
    FLOATS,
    Codec,
    Decoding,
    Encoded,
    Encoder,
    find_largest,
    invert_safely,
)
from adapterctl.quantization.views import (
    E2M1,
    Block,
    Grid,
    UnpackedAcross,
    as_exponents,
    find_block,
    map_matrices,
    parse_block,
)
from adapterctl.tensors import floats, kernel, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F8_E4M3, F8_E5M2, F8_E8M0, F32, I8, U8, DType
from adapterctl.tensors.floats import Draws, pick_levels
from adapterctl.tensors.ref import Shape, TensorRef

FP8 = (F8_E4M3, F8_E5M2)
LARGEST_VALUE = 448


def _decode_by_block(decoding: Decoding) -> None:
    stated = parse_block(decoding.settings.get("weight_block_size")) or [(128, 128)]
    semantics = decoding.setting("weight_scale_semantics", default="multiplier")
    if semantics not in ("multiplier", "inverse"):
        raise decoding.unsupported(
            f"has the weight_scale_semantics {semantics}, which adapterctl does not know"
        )
    # DeepSeek packs its experts as pairs of 4-bit floats in int8.
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in (*FP8, I8)]:
        module = name.removesuffix(".weight")
        spellings = (f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
        if scale_name := next((s for s in spellings if s in decoding.unclaimed), None):
            _decode(decoding, name, scale_name, stated, divides=semantics == "inverse")
    decoding.drop_activation_scales()


def _decode_by_channel(decoding: Decoding) -> None:
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in FP8]:
        _decode(decoding, name, f"{name}_scale", [])
    decoding.drop_activation_scales()


def _decode(
    decoding: Decoding, name: str, scale_name: str, stated: list[Block], divides: bool = False
) -> None:
    codes = decoding.take(name, (*FP8, I8), axes=(2, 3))
    scales = as_exponents(decoding.take(scale_name, (*FLOATS, F8_E8M0, U8)))
    leading, (height, width) = codes.shape[:-2], codes.shape[-2:]
    is_fp4 = codes.dtype == I8
    if is_fp4:
        width, stated = 2 * width, [(1, 32)]
    if scales.shape in (leading, (*leading, 1)):
        scales = views.reshape(scales, (*leading, 1, 1))
    elif scales.shape == (*leading, height):
        scales = views.reshape(scales, (*leading, height, 1))
    fits = len(scales.shape) == len(codes.shape) and scales.shape[:-2] == leading
    block = find_block((height, width), scales.shape[-2:], stated) if fits else None
    if block is None or (is_fp4 and block != (1, 32)):
        raise decoding.damaged(
            scale_name,
            f"has the shape {list(scales.shape)} for {codes.dtype.name} codes of {list(codes.shape)}",
        )

    def decode(part: TensorRef, grid: TensorRef) -> Grid:
        return (
            Grid(UnpackedAcross(part, 4, width), grid, block, table=E2M1)
            if is_fp4
            else Grid(part, grid, block, divides=divides)
        )

    decoding.put(name, name, "fp8", map_matrices(decode, codes, scales))


class _BlockEncoder(Encoder):
    takes_experts = True
    takes_conv1d = False
    is_for_servers = True
    claimed_endings = (".scale",)

    def adapt_to(self, shapes: Sequence[Shape]) -> Encoder:
        """The first form that most of the weights fit, or else the best. vLLM takes no block but 128."""
        forms = (self, _NarrowEncoder(self.name, self.block), _RowEncoder(self.name))
        most = sum(map(math.prod, shapes)) // 2 + 1
        return max(forms, key=lambda form: min(most, sum(map(math.prod, filter(form.fits, shapes)))))

    def fits(self, shape: Shape) -> bool:
        return all(size % self.block == 0 for size in shape)

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        rows, columns = values.shape
        height, width = min(self.block, rows), min(self.block, columns)
        runs = values.reshape(-1, width)
        largest = find_largest(runs).reshape(-1, height, columns // width).max(1)
        factors = np.where(largest > 1e-30, invert_safely(largest) * np.float32(LARGEST_VALUE), np.float32(1))
        scales, by_run = 1 / factors, factors.repeat(height, 0).reshape(-1, 1)
        codes = round_to_e4m3(runs, draws, by_run)
        return Encoded(
            codes, scales, lambda: (floats.widen(codes, F8_E4M3) * (1 / by_run)).reshape(rows, columns)
        )

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        grid = tuple(math.ceil(size / self.block) for size in shape)
        return [Slot(name, F8_E4M3, shape), Slot(f"{name}_scale_inv", F32, grid)]

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [self.block, self.block],
            "modules_to_not_convert": skipped,
        }


class _NarrowEncoder(_BlockEncoder):
    """For a model that is narrower than one block, which only transformers loads."""

    is_for_servers = False

    def fits(self, shape: Shape) -> bool:
        """Whether no block is partial, or it is the only one. transformers' decoder and kernels disagree."""
        return all(size < self.block or size % self.block == 0 for size in shape)


class _RowEncoder(Encoder):
    """A scale for each row, in compressed-tensors' format, for a model that does not divide into blocks."""

    is_for_servers = True

    def fits(self, shape: Shape) -> bool:
        return all(size >= 128 and size % 16 == 0 for size in shape)

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        # Loaders keep the scales in the model's type. The margin is for that rounding.
        largest = find_largest(values) * np.float32(1 + 2**-7)
        stored = floats.narrow(np.maximum(largest / LARGEST_VALUE, np.float32(2**-17)), self.weight_type)
        scales = floats.widen(stored, self.weight_type)
        codes = round_to_e4m3(values / scales, draws)
        return Encoded(codes, stored, lambda: floats.widen(codes, F8_E4M3) * scales)

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        return [Slot(name, F8_E4M3, shape), Slot(f"{name}_scale", dtype, (shape[0], 1))]

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        kind = {"num_bits": 8, "type": "float", "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": kind | {"strategy": "channel", "dynamic": False},
            "input_activations": kind | {"strategy": "token", "dynamic": True},
        }
        experts = [f"re:{re.escape(module)}\\..*" for module in skipped if module.endswith(".experts")]
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": [*skipped, *experts],
        }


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
    values = floats.widen(np.arange(256, dtype=np.uint8), F8_E4M3)
    return tuple(values[np.isfinite(values)].tolist())


_FIELDS = """
    activation_scheme weight_block_size fmt scale_fmt expert_dtype dequantize modules_to_convert
    weight_per_tensor act_per_tensor kv_cache_scheme weight_scale_semantics weight_scale_method
    bits group_size sym lm_head method format checkpoint_format pack_dtype meta is_checkpoint_fp8_serialized
"""
_ENCODER = _BlockEncoder("fp8", 128, is_for_training=False)
BY_BLOCK = Codec(
    "fp8", _decode_by_block, (_ENCODER,), own_tensors=r"((^|\.)weight|_proj)_scale_inv", fields=_FIELDS
)
BY_CHANNEL = Codec("fbgemm_fp8", _decode_by_channel, fields="activation_scale_ub")
