"""FP8 with scales by block or by output channel, and the 4-bit floats whose scales are FP8.

This covers transformers' formats, NVIDIA's ModelOpt and gpt-oss's MXFP4.
Their kernels multiply the exact codes and scale the sums, so these weights are decoded without rounding.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Slot
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Encoded, Encoder, Settings, parse_block
from adapterctl.quantization.views import E2M1, Flipped, Grid, UnpackedAcross, UnpackedDown, map_matrices
from adapterctl.tensors import F8_E4M3, F8_E5M2, F8_E8M0, F32, I8, U8, Array, DType, Shape, TensorRef, np
from adapterctl.tensors.floats import Draws, find_largest, invert_safely, narrow, round_to_e4m3, widen
from adapterctl.tensors.views import as_matrix, reshape

FP8 = (F8_E4M3, F8_E5M2)
LARGEST_VALUE = 448


def _decode_by_block(decoding: Decoding) -> None:
    stated = parse_block(decoding.settings.get("weight_block_size")) or [(128, 128)]
    semantics = decoding.setting("weight_scale_semantics", default="multiplier")
    if semantics not in ("multiplier", "inverse"):
        raise decoding.undecoded(f"stored with the weight_scale_semantics {semantics}")
    # DeepSeek packs its experts as pairs of 4-bit floats in int8.
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in (*FP8, I8)]:
        module = name.removesuffix(".weight")
        spellings = (f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
        if scale_name := next((s for s in spellings if s in decoding.unclaimed), None):
            _decode(decoding, name, scale_name, stated, divides=semantics == "inverse")
    decoding.drop_activation_scales()


def _decode_by_channel(decoding: Decoding) -> None:
    for name in [name for name, tensor in decoding.unclaimed.items() if tensor.dtype in FP8]:
        _decode(decoding, name, f"{name}_scale", [], divides=False)
    decoding.drop_activation_scales()


def _decode(decoding: Decoding, name: str, scale_name: str, stated: list[Shape], divides: bool) -> None:
    codes = decoding.take(name, (*FP8, I8), axes=(2, 3))
    scales = decoding.take_scales(scale_name, (*FLOATS, F8_E8M0, U8))
    leading, (height, width) = codes.shape[:-2], codes.shape[-2:]
    is_fp4 = codes.dtype == I8
    if is_fp4:
        width, stated = 2 * width, [(1, 32)]
    if scales.shape in (leading, (*leading, 1)):
        scales = reshape(scales, (*leading, 1, 1))
    elif scales.shape == (*leading, height):
        scales = reshape(scales, (*leading, height, 1))
    if len(scales.shape) != len(codes.shape) or scales.shape[:-2] != leading:
        raise decoding.misfit(scale_name, codes.shape)
    block = decoding.find_block(scale_name, (height, width), scales.shape[-2:], stated)
    if is_fp4 and block != (1, 32):
        raise decoding.misfit(scale_name, (*leading, height, width))

    def decode(part: TensorRef, grid: TensorRef) -> Grid:
        if is_fp4:
            return Grid(UnpackedAcross(part, 4, width), grid, block, table=E2M1)
        return Grid(part, grid, block, divides=divides)

    decoding.put(name, "fp8", map_matrices(decode, codes, scales))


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
        factors = invert_safely(largest) * np.float32(LARGEST_VALUE)
        factors = np.where(largest > 1e-30, factors, np.float32(1))
        scales, by_run = 1 / factors, factors.repeat(height, 0).reshape(-1, 1)
        codes = round_to_e4m3(runs, draws, by_run)
        inverse = 1 / by_run
        return Encoded(codes, scales, lambda: (widen(codes, F8_E4M3) * inverse).reshape(values.shape))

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
        stored = narrow(np.maximum(largest / LARGEST_VALUE, np.float32(2**-17)), self.weight_type)
        scales = widen(stored, self.weight_type)
        codes = round_to_e4m3(values / scales, draws)
        return Encoded(codes, stored, lambda: widen(codes, F8_E4M3) * scales)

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


_MODELOPT_FILE = "hf_quant_config.json"
_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4"}
_MODELOPT_FIELDS = """
    quantization producer quant_algo group_size config_groups quantized_layers kv_cache_scheme
    kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
"""


def _decode_modelopt(decoding: Decoding) -> None:
    """Decode NVIDIA's ModelOpt: FP8 by tensor, channel or block, MXFP8 and NVFP4."""
    inner = decoding.settings.get("quantization")
    settings = inner if isinstance(inner, dict) else decoding.settings
    decoding.doubt_fields(settings, _MODELOPT_FIELDS)
    mixed = settings.get("quantized_layers")
    for layer in mixed.values() if isinstance(mixed, dict) and mixed else [settings]:
        algorithm = str(layer.get("quant_algo") if isinstance(layer, dict) else layer)
        if algorithm.upper() not in _ALGORITHMS:
            raise decoding.undecoded(f"quantized with ModelOpt's {algorithm}")
    for module in decoding.stems(".weight_scale"):
        _decode_modelopt_weight(decoding, f"{module}.weight")
    decoding.drop_activation_scales()


def _decode_modelopt_weight(decoding: Decoding, name: str) -> None:
    codes, table, overall = decoding.take(name, (F8_E4M3, U8), axes=[2]), None, None
    if codes.dtype == U8:
        codes, table = UnpackedAcross(codes, 4, 2 * codes.columns), E2M1
        overall = decoding.take(f"{name}_scale_2", FLOATS, (1,))
    stored = decoding.take_scales(f"{name}_scale", [F8_E4M3] if table else (*FLOATS, U8))
    scales, stated = as_matrix(stored), [(128, 128)] if len(stored.shape) == 4 else []
    block = decoding.find_block(f"{name}_scale", codes.shape, scales.shape, stated)
    grid = Grid(codes, scales, block, table=table, multiplier=overall)
    decoding.put(name, "nvfp4" if table else "fp8", grid)


def _find_modelopt_settings(base: Part) -> Settings | None:
    has_scales = any(name.endswith(".weight_scale") for name in base.tensors)
    return base.checkpoint.read_side_json(_MODELOPT_FILE) if has_scales else None


MODELOPT = Codec(
    "modelopt",
    _decode_modelopt,
    marker_keys=("quant_algo", "producer"),
    find_settings=_find_modelopt_settings,
    settings_file=_MODELOPT_FILE,
    fields=_MODELOPT_FIELDS,
)


def _decode_mxfp4(decoding: Decoding) -> None:
    """Decode gpt-oss's MXFP4: [experts, out, in/32, 16] bytes for a weight of [experts, in, out]."""

    def decode_expert(packed: TensorRef, scales: TensorRef) -> Grid:
        codes = UnpackedDown(Flipped(packed), 4, 2 * packed.columns)
        return Grid(codes, Flipped(scales), (32, 1), table=E2M1)

    for name in decoding.stems("_blocks"):
        packed = decoding.take(f"{name}_blocks", [U8], axes=[4])
        experts, outputs, blocks, block_bytes = packed.shape
        if block_bytes != 16:
            raise decoding.damaged(f"{name}_blocks", f"has blocks of {block_bytes} bytes")
        scales = decoding.take_scales(f"{name}_scales", (U8, F8_E8M0), packed.shape[:-1])
        packed = reshape(packed, (experts, outputs, blocks * block_bytes))
        decoding.put(name, "mxfp4", map_matrices(decode_expert, packed, scales), packed=f"{name}_blocks")


MXFP4 = Codec("mxfp4", _decode_mxfp4, fields="dequantize")
