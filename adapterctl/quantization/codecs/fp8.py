"""FP8: with scales by block or by output channel, as transformers loads it, and in diffusion's single files.

The kernels multiply the exact codes and scale the sums, so these weights are decoded without rounding.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from adapterctl.architectures.diffusion.registry import is_denoiser_module
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Slot
from adapterctl.quantization.codec import (
    FLOATS,
    Codec,
    Decoding,
    Encoded,
    Encoder,
    Settings,
    invert_safely,
    make_constant,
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
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F8_E4M3, F8_E5M2, F8_E8M0, F32, I8, U8, DType
from adapterctl.tensors.floats import Draws, pick_levels
from adapterctl.tensors.ref import Shape, TensorRef

FP8 = (F8_E4M3, F8_E5M2)
LARGEST_VALUE = 448
_BLOCKS = (128, 64, 32)


def _decode_by_block(decoding: Decoding) -> None:
    stated = parse_block(decoding.settings.get("weight_block_size")) or [(128, 128)]
    # DeepSeek packs its experts as pairs of 4-bit floats in int8.
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in (*FP8, I8)]:
        module = name.removesuffix(".weight")
        spellings = (f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
        if scale_name := next((s for s in spellings if s in decoding.unclaimed), None):
            _decode(decoding, name, scale_name, stated)
    decoding.drop_activation_scales()


def _decode_by_channel(decoding: Decoding) -> None:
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

    def decode(part: TensorRef, grid: TensorRef) -> Grid:
        return (
            Grid(UnpackedAcross(part, 4, width), grid, block, table=E2M1)
            if is_fp4
            else Grid(part, grid, block)
        )

    decoding.put(name, name, "fp8", map_matrices(decode, codes, scales))


class _BlockEncoder(Encoder):
    takes_experts = True
    takes_conv1d = False
    claimed_endings = (".scale",)

    def adapt_to(self, shapes: Sequence[Shape]) -> Encoder:
        """Blocks of 128, which all kernels take, unless most of the weights do not divide by that."""
        for encoder in (replace(self, block=block) for block in _BLOCKS):
            if 2 * sum(map(math.prod, filter(encoder.fits, shapes))) > sum(map(math.prod, shapes)):
                return encoder
        return self

    def fits(self, shape: Shape) -> bool:
        """Whether no block is partial, or it is the only one. transformers' decoder and kernels disagree."""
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


_ENCODER = _BlockEncoder("fp8", _BLOCKS[0], is_for_training=False)
BY_BLOCK = Codec("fp8", _decode_by_block, (_ENCODER,), own_tensors=r"((^|\.)weight|_proj)_scale_inv")
BY_CHANNEL = Codec("fbgemm_fp8", _decode_by_channel)


MARKER = "scaled_fp8"
HEADER_FORMATS = "_quantization_metadata"
WEIGHT_SCALES = (".scale_weight", ".weight_scale")

FILE_SCALES = (*WEIGHT_SCALES, ".scale_input", ".input_scale", ".comfy_quant")
"""The endings of all that ComfyUI stores beside a weight."""
_ROOTS = ("model.diffusion_model.", "diffusion_model.", "net.", "model.model.")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def _find_settings(base: Part) -> Settings | None:
    names = [name for name, tensor in base.tensors.items() if tensor.dtype in FP8]
    if base.model_type or not names:
        return None
    paths = (find_owner(name).removeprefix(root) for name in names for root in _ROOTS)
    is_diffusion = any(name.endswith(MARKER) or name.startswith(_ROOTS[:2]) for name in base.tensors)
    return {"format": "fp8"} if is_diffusion or any(map(is_denoiser_module, paths)) else None


def _decode_file(decoding: Decoding) -> None:
    """Decode a single file. ComfyUI has called a weight's scale `scale_weight`, and later `weight_scale`."""
    _drop_descriptions(decoding)
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in FP8]:
        codes, module = decoding.take(name, FP8), name.removesuffix(".weight")
        scale_name = next(
            (module + leaf for leaf in WEIGHT_SCALES if module + leaf in decoding.unclaimed), None
        )
        if scale_name is None:
            decoding.put(name, name, "fp8", views.cast(codes, F32))
            continue
        scales, matrix = decoding.take(scale_name, FLOATS), views.as_matrix(codes)
        if scales.numel != 1 and (scales.numel != scales.rows or scales.rows != codes.rows):
            raise decoding.damaged(
                scale_name, f"has the shape {list(scales.shape)} for codes of {list(codes.shape)}"
            )
        block = (matrix.rows // scales.numel, matrix.columns)
        grid = Grid(matrix, views.reshape(scales, (scales.numel, 1)), block)
        decoding.put(name, name, "fp8", views.reshape(grid, codes.shape))
    # ComfyUI multiplies by such a scale whatever the weight's type, so only 1 means nothing.
    for name in decoding.stems(".scale_weight"):
        if (
            floats.read_floats(views.reshape(decoding.take(f"{name}.scale_weight", FLOATS, (1,)), (1,))) != 1
        ).any():
            raise decoding.damaged(f"{name}.scale_weight", "is not 1, and its weight is not FP8")
    decoding.drop_activation_scales()


def _drop_descriptions(decoding: Decoding) -> None:
    """Drop ComfyUI's descriptions of formats, and refuse those with other scales, such as NVFP4."""
    formats = {}
    try:
        for module in decoding.stems(".comfy_quant"):
            formats[module] = json.loads(bytes(decoding.unclaimed.pop(f"{module}.comfy_quant").read()))[
                "format"
            ]
        header = json.loads(decoding.base.checkpoint.metadata.get(HEADER_FORMATS, '{"layers": {}}'))
        formats |= {module: layer["format"] for module, layer in header["layers"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise decoding.damaged("the description of a layer's format", "is not readable") from None
    if others := [f"{module} ({format})" for module, format in formats.items() if format not in _FORMATS]:
        raise decoding.unsupported("has weights in a format that adapterctl does not decode", others)
    for name in [name for name in decoding.unclaimed if name.rpartition(".")[2] == MARKER]:
        del decoding.unclaimed[name]


@dataclass(frozen=True)
class WholeEncoder(Encoder):
    """E4M3 with one scale for a whole weight, or with none."""

    largest: float | None = None
    """The weight's largest magnitude, which decides its scale."""

    @property
    def scale(self) -> float:
        return float(np.float32(max(self.largest / LARGEST_VALUE, 1e-30))) if self.largest else 1.0

    def encode(self, values: Array, draws: Draws | None = None) -> Encoded:
        scale = np.float32(self.scale)
        codes = round_to_e4m3(np.clip(values / scale, -LARGEST_VALUE, LARGEST_VALUE), draws)
        return Encoded(codes, np.empty(0, np.float32), lambda: floats.widen(codes, F8_E4M3) * scale)

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        slots = [Slot(name, F8_E4M3, shape)]
        if self.largest is not None:
            scale_name = name.removesuffix(".weight") + WEIGHT_SCALES[0]
            slots.append(make_constant(scale_name, F32, (), struct.pack("<f", self.scale)))
        return slots


IN_FILE = Codec("fp8_file", _decode_file, find_settings=_find_settings)
