"""FP8 as transformers loads it: scales by block (`fp8`) or by output channel (`fbgemm_fp8`).

The kernels multiply the exact codes and scale the sums, so these weights are decoded without rounding.
"""

from __future__ import annotations

from adapterctl.quantization.decoding import FLOATS, Decoding
from adapterctl.quantization.grid import (
    E2M1,
    Block,
    Grid,
    as_exponents,
    block_of,
    matrices,
    stacked,
    stated_block,
)
from adapterctl.quantization.packing import UnpackedAcross
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F8_E4M3, F8_E5M2, F8_E8M0, I8, U8
from adapterctl.tensors.ref import TensorRef

FP8 = (F8_E4M3, F8_E5M2)


def decode_blocks(decoding: Decoding) -> None:
    stated = stated_block(decoding.settings.get("weight_block_size")) or [(128, 128)]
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
    block = block_of((height, width), scales.shape[-2:], stated) if fits else None
    if block is None or (is_fp4 and block != (1, 32)):
        raise decoding.damaged(
            scale_name, f"is {list(scales.shape)} for {codes.dtype.name} codes of {list(codes.shape)}"
        )
    parts: list[TensorRef] = [
        Grid(UnpackedAcross(part, 4, width), grid, block, table=E2M1) if is_fp4 else Grid(part, grid, block)
        for part, grid in zip(matrices(codes), matrices(scales), strict=True)
    ]
    decoding.put(name, name, "fp8", stacked(parts, leading))
