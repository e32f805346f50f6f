"""FP8 in the single files of diffusion models, which have no config: plain, or with a scale for each weight.

ComfyUI has called that scale `scale_weight`, beside a marker `scaled_fp8`, and later `weight_scale`.
"""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass
from typing import Any

from adapterctl.architectures.diffusion.registry import is_denoiser_module
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.part import Part
from adapterctl.containers.container import Slot
from adapterctl.quantization.codec import Codec, Settings
from adapterctl.quantization.codecs.fp8 import FP8, LARGEST_VALUE, round_to_e4m3
from adapterctl.quantization.decoding import FLOATS, Decoding
from adapterctl.quantization.encoding import Encoded, Encoder, make_constant
from adapterctl.quantization.grid import Grid
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F8_E4M3, F32, DType
from adapterctl.tensors.ref import Shape
from adapterctl.tensors.stochastic import Draws

MARKER = "scaled_fp8"
HEADER_FORMATS = "_quantization_metadata"
WEIGHT_SCALES = (".scale_weight", ".weight_scale")

_ROOTS = ("model.diffusion_model.", "diffusion_model.", "net.", "model.model.")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def _find_settings(base: Part) -> Settings | None:
    names = [name for name, tensor in base.tensors.items() if tensor.dtype in FP8]
    if base.model_type or not names:
        return None
    paths = (find_owner(name).removeprefix(root) for name in names for root in _ROOTS)
    is_diffusion = any(name.endswith(MARKER) or name.startswith(_ROOTS[:2]) for name in base.tensors)
    return {"format": "fp8"} if is_diffusion or any(map(is_denoiser_module, paths)) else None


def _decode(decoding: Decoding) -> None:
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
    """Formats such as NVFP4 and MXFP8 are described in the same way, and have other scales."""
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

    def make_config_entry(self, dtype: DType, skipped: list[str]) -> dict[str, Any]:
        return {}


CODEC = Codec("fp8_file", _decode, find_settings=_find_settings)
