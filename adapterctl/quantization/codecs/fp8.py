"""FP8 as transformers loads it: scales by block (`fp8`) or by output channel (`fbgemm_fp8`).

The kernels multiply the exact codes and scale the sums, so these weights are decoded without rounding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from adapterctl.containers.container import Slot
from adapterctl.quantization.codec import Codec
from adapterctl.quantization.decoding import FLOATS, Decoding
from adapterctl.quantization.encoding import Encoded, Encoder, invert_safely
from adapterctl.quantization.grid import (
    E2M1,
    Block,
    Grid,
    as_exponents,
    find_block,
    parse_block,
    split_matrices,
    stack_matrices,
)
from adapterctl.quantization.packing import UnpackedAcross
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F8_E4M3, F8_E5M2, F8_E8M0, F32, I8, U8, DType
from adapterctl.tensors.ref import Shape, TensorRef
from adapterctl.tensors.stochastic import Draws, pick_levels

FP8 = (F8_E4M3, F8_E5M2)
LARGEST_VALUE = 448
_BLOCKS = (128, 64, 32)


def decode_blocks(decoding: Decoding) -> None:
    stated = parse_block(decoding.settings.get("weight_block_size")) or [(128, 128)]
    # DeepSeek packs its experts as pairs of 4-bit floats in int8.
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in (*FP8, I8)]:
        module = name.removesuffix(".weight")
        spellings = (f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
        if scale_name := next((s for s in spellings if s in decoding.unclaimed), None):
            _decode(decoding, name, scale_name, stated)
    decoding.drop_activation_scales()


def decode_per_channel(decoding: Decoding) -> None:
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in FP8]:
        _decode(decoding, name, f"{name}_scale", [])
    decoding.drop_activation_scales()


def _decode(decoding: Decoding, name: str, scale_name: str, stated: list[Block]) -> None:
    codes = decoding.take(name, (*FP8, I8), axes=(2, 3))
    scales = as_exponents(decoding.take(scale_name, (*FLOATS, F8_E8M0, U8)))
    leading, (height, width) = codes.shape[:-2], codes.shape[-2:]
    is_fp4 = codes.dtype == I8
    if is_fp4:
        width, stated = 2 * width, [(1, 32)]
    if scales.shape in (leading, (*leading, 1)):
        scales = views.reshape(scales, (*leading, 1, 1))
    fits = len(scales.shape) == len(codes.shape) and scales.shape[:-2] == leading
    block = find_block((height, width), scales.shape[-2:], stated) if fits else None
    if block is None or (is_fp4 and block != (1, 32)):
        raise decoding.damaged(
            scale_name,
            f"has the shape {list(scales.shape)} for {codes.dtype.name} codes of {list(codes.shape)}",
        )
    parts: list[TensorRef] = [
        Grid(UnpackedAcross(part, 4, width), grid, block, table=E2M1) if is_fp4 else Grid(part, grid, block)
        for part, grid in zip(split_matrices(codes), split_matrices(scales), strict=True)
    ]
    decoding.put(name, name, "fp8", stack_matrices(parts, leading))


class _BlockEncoder(Encoder):
    takes_experts = True
    takes_conv1d = False

    def adapt_to(self, shapes: Sequence[Shape]) -> Encoder:
        """Blocks of 128, which all kernels take, unless most of the weights do not divide by that."""
        for encoder in (replace(self, block=block) for block in _BLOCKS):
            if 2 * sum(map(math.prod, filter(encoder.fits, shapes))) > sum(map(math.prod, shapes)):
                return encoder
        return self

    def fits(self, shape: Shape) -> bool:
        """transformers' decoder and kernels disagree on a partial block, unless it is the only one."""
        return all(size < self.block or size % self.block == 0 for size in shape)

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        rows, columns = values.shape
        height, width = min(self.block, rows), min(self.block, columns)
        bands = values.reshape(-1, height, columns)
        largest = np.abs(bands).max(1).reshape(len(bands), -1, width).max(2)
        factors = np.where(largest > 1e-30, invert_safely(largest) * np.float32(LARGEST_VALUE), np.float32(1))
        scales = 1 / factors
        codes = round_to_e4m3(bands * factors.repeat(width, 1)[:, None], draws)
        return Encoded(
            codes,
            scales,
            lambda: (floats.widen(codes, F8_E4M3) * scales.repeat(width, 1)[:, None]).reshape(rows, columns),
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


def round_to_e4m3(values: Array, draws: Draws | None = None) -> Array:
    """Round to nearest, ties to even, unless there are `draws`. No magnitude may be over 448."""
    if draws:
        values = pick_levels(values, _list_levels(), draws)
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
def _list_levels() -> tuple[float, ...]:
    values = floats.widen(np.arange(256, dtype=np.uint8), F8_E4M3)
    return tuple(values[np.isfinite(values)].tolist())


BY_BLOCK = Codec("fp8", decode_blocks, (_BlockEncoder("fp8", _BLOCKS[0], is_for_training=False),))
BY_CHANNEL = Codec("fbgemm_fp8", decode_per_channel)
