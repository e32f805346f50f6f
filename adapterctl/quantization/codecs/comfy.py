"""ComfyUI's single files: FP8, int8, NVFP4 and MXFP8, which a description of each layer names."""

import json
import struct
from dataclasses import dataclass
from typing import Any

from adapterctl.architectures.diffusion.registry import is_denoiser_module
from adapterctl.architectures.diffusion.rules import find_owner
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Slot
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Encoded, Encoder, Settings
from adapterctl.quantization.codecs.fp8 import FP8, LARGEST_VALUE
from adapterctl.quantization.views import E2M1, Grid, HighFirst, Reversible, Waiting
from adapterctl.tensors import F8_E4M3, F8_E8M0, F32, I8, U8, Array, DType, MemoryTensor, Shape, TensorRef, np
from adapterctl.tensors.floats import Draws, read_floats, read_raw, round_to_e4m3, widen
from adapterctl.tensors.views import as_matrix, cast, reshape

MARKER = "scaled_fp8"
HEADER_FORMATS = "_quantization_metadata"
WEIGHT_SCALES = (".scale_weight", ".weight_scale")

FILE_SCALES = (*WEIGHT_SCALES, ".scale_input", ".input_scale", ".comfy_quant")
"""The endings of all that ComfyUI stores beside a weight."""
_ROOTS = ("model.diffusion_model.", "diffusion_model.", "net.", "model.model.")
_FORMATS = {
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
    "int8_tensorwise": "int8",
    "nvfp4": "nvfp4",
    "mxfp8": "mxfp8",
}
_FIELDS = (
    "format full_precision_matrix_mult convrot convrot_groupsize per_row group_size orig_dtype orig_shape"
)
_ONE = MemoryTensor(F32, (1, 1), struct.pack("<f", 1))


def _find_settings(base: Part) -> Settings | None:
    is_described = any(name.endswith(".comfy_quant") for name in base.tensors)
    if is_described or HEADER_FORMATS in base.checkpoint.metadata:
        return {"format": "described"}
    names = [name for name, tensor in base.tensors.items() if tensor.dtype in FP8]
    if base.model_type or not names:
        return None
    paths = (find_owner(name).removeprefix(root) for name in names for root in _ROOTS)
    is_diffusion = any(name.endswith(MARKER) or name.startswith(_ROOTS[:2]) for name in base.tensors)
    return {"format": "fp8"} if is_diffusion or any(map(is_denoiser_module, paths)) else None


def decode(decoding: Decoding) -> None:
    for module, layer in _take_descriptions(decoding).items():
        decoding.doubt_fields(layer, _FIELDS)
        name, format = f"{module}.weight", _FORMATS[layer["format"]]
        if format == "int8":
            _decode_scaled(decoding, name, format, _read_rotation(decoding, name, layer))
        elif format != "fp8":
            _decode_blocks(decoding, name, format, layer)
    for name in [name for name in decoding.unclaimed if name.rpartition(".")[2] == MARKER]:
        del decoding.unclaimed[name]
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in FP8]:
        _decode_scaled(decoding, name, "fp8")
    # ComfyUI multiplies by such a scale whatever the weight's type, so only 1 means nothing.
    for name in decoding.stems(".scale_weight"):
        if (read_floats(decoding.take(f"{name}.scale_weight", FLOATS, (1,))) != 1).any():
            raise decoding.damaged(f"{name}.scale_weight", "is not 1, and its weight is not FP8")
    decoding.drop_activation_scales()


def _take_descriptions(decoding: Decoding) -> dict[str, Settings]:
    try:
        layers = {
            module: json.loads(bytes(decoding.unclaimed.pop(f"{module}.comfy_quant").read()))
            for module in decoding.stems(".comfy_quant")
        }
        header = json.loads(decoding.base.checkpoint.metadata.get(HEADER_FORMATS, '{"layers": {}}'))
        for module, layer in header["layers"].items():
            rooted = (root + module for root in _ROOTS if f"{root}{module}.weight" in decoding.unclaimed)
            layers[next(rooted, module)] = {"format": layer} if isinstance(layer, str) else layer
        layers = {module: {**layer.pop("params", {}), **layer} for module, layer in layers.items()}
        others = [f"{key} ({one['format']})" for key, one in layers.items() if one["format"] not in _FORMATS]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise decoding.damaged("the description of a layer's format", "is not readable") from None
    if others:
        raise decoding.unsupported("has weights in a format that adapterctl does not decode", others)
    return layers


def _read_rotation(decoding: Decoding, name: str, layer: dict[str, Any]) -> int:
    size = layer.get("convrot_groupsize", 256) if layer.get("convrot") else 0
    codes = decoding.unclaimed.get(name)
    if layer.get("convrot") and (size not in (4, 16, 64, 256, 1024) or (codes and codes.columns % size)):
        raise decoding.damaged(name, f"cannot be rotated in runs of {size} columns")
    return int(size)


def _decode_scaled(decoding: Decoding, name: str, format: str, rotation: int = 0) -> None:
    """ComfyUI has called a weight's scale `scale_weight`, and later `weight_scale`."""
    codes, module = decoding.take(name, FP8 if format == "fp8" else [I8]), name.removesuffix(".weight")
    spellings = [module + leaf for leaf in WEIGHT_SCALES if module + leaf in decoding.unclaimed]
    scale_name, matrix = next(iter(spellings), f"{name}_scale"), as_matrix(codes)
    scales = decoding.take(scale_name, FLOATS) if spellings or format != "fp8" else _ONE
    if scales.numel != 1 and (scales.numel != scales.rows or scales.rows != codes.rows):
        raise decoding.misfit(scale_name, codes.shape)
    block, cells = (matrix.rows // scales.numel, matrix.columns), reshape(scales, (scales.numel, 1))
    grid = Grid(matrix, cells, block, rotation=rotation, has_fixed_scales=not spellings)
    values = reshape(grid, codes.shape) if spellings else cast(codes, F32)
    decoding.put(name, format, values, levels=grid)


def _decode_blocks(decoding: Decoding, name: str, format: str, layer: dict[str, Any]) -> None:
    codes, table, overall = decoding.take(name, [U8 if format == "nvfp4" else F8_E4M3], axes=[2]), None, None
    size, dtype = (16, F8_E4M3) if format == "nvfp4" else (32, F8_E8M0)
    if format == "nvfp4":
        codes, table, overall = HighFirst(codes), E2M1, decoding.take(f"{name}_scale_2", FLOATS, (1,))
    bias = decoding.unclaimed.get(name.removesuffix("weight") + "bias")
    if (bias and bias.rows != codes.rows) or layer.get("orig_shape", list(codes.shape)) != list(codes.shape):
        raise decoding.unsupported(f"holds {name} with padding, which adapterctl does not take off")
    count = -(-codes.columns // size)
    padded = codes.rows + -codes.rows % 128, count + -count % 4
    scales = decoding.take_scales(f"{name}_scale", (dtype, U8), padded, dtype)
    grid = Grid(codes, _Tiled(scales, (codes.rows, count)), (1, size), table=table, multiplier=overall)
    decoding.put(name, format, grid)


class _Tiled(Reversible):
    """Scales that are stored in cuBLAS's tiles of 128 by 4, in which rows that are 32 apart lie together."""

    unit = 128

    def __init__(self, tiles: TensorRef, shape: Shape) -> None:
        super().__init__(tiles.dtype, shape, tiles)
        self.tiles = tiles

    def read_rows(self, start: int, stop: int) -> Array:
        first, width = start - start % 128, self.tiles.columns
        tiles = read_raw(self.tiles, first, stop + -stop % 128).reshape(-1, width // 4, 32, 4, 4)
        return tiles.swapaxes(1, 3).reshape(-1, width)[start - first : stop - first, : self.columns]

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array]:
        width = self.tiles.columns
        padded = np.pad(rows, ((0, -len(rows) % 128), (0, width - self.columns)))
        return start, padded.reshape(-1, 4, 32, width // 4, 4).swapaxes(1, 3).reshape(-1, width)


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
        return Encoded(codes, np.empty(0, np.float32), lambda: widen(codes, F8_E4M3) * scale)

    def list_slots(self, name: str, shape: Shape, dtype: DType) -> list[Slot]:
        slots = [Slot(name, F8_E4M3, shape)]
        if self.largest is not None:
            scale_name = name.removesuffix(".weight") + WEIGHT_SCALES[0]
            slots.append(Slot.holding(scale_name, F32, (), struct.pack("<f", self.scale)))
        return slots


CODEC = Codec("ComfyUI", decode, find_settings=_find_settings)
