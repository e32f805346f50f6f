"""NVIDIA's ModelOpt: FP8 by tensor, channel or block, MXFP8 and NVFP4."""

from __future__ import annotations

from adapterctl.architectures.part import Part
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Settings
from adapterctl.quantization.views import E2M1, Grid, UnpackedAcross, as_exponents, find_block
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F8_E4M3, U8

_SETTINGS_FILE = "hf_quant_config.json"
_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4"}
_FIELDS = """
    quantization producer quant_algo group_size config_groups quantized_layers kv_cache_scheme
    kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
"""


def decode(decoding: Decoding) -> None:
    inner = decoding.settings.get("quantization")
    settings = inner if isinstance(inner, dict) else decoding.settings
    decoding.doubt_fields(settings, _FIELDS)
    mixed = settings.get("quantized_layers")
    for layer in mixed.values() if isinstance(mixed, dict) and mixed else [settings]:
        algorithm = str(layer.get("quant_algo") if isinstance(layer, dict) else layer)
        if algorithm.upper() not in _ALGORITHMS:
            raise decoding.unsupported(
                f"is quantized with ModelOpt's {algorithm}, which adapterctl does not decode"
            )
    for module in decoding.stems(".weight_scale"):
        _decode(decoding, f"{module}.weight")
    decoding.drop_activation_scales()


def _decode(decoding: Decoding, name: str) -> None:
    codes, table, overall = decoding.take(name, (F8_E4M3, U8), axes=[2]), None, None
    if codes.dtype == U8:
        codes, table = UnpackedAcross(codes, 4, 2 * codes.columns), E2M1
        overall = decoding.take(f"{name}_scale_2", FLOATS, (1,))
    stored = decoding.take(f"{name}_scale", [F8_E4M3] if table else (*FLOATS, U8))
    scales = views.as_matrix(as_exponents(stored))
    block = find_block(codes.shape, scales.shape, [(128, 128)] if len(stored.shape) == 4 else [])
    if block is None:
        raise decoding.damaged(
            f"{name}_scale", f"has the shape {list(stored.shape)} for a weight of {list(codes.shape)}"
        )
    decoding.put(
        name, name, "nvfp4" if table else "fp8", Grid(codes, scales, block, table=table, multiplier=overall)
    )


def _find_settings(base: Part) -> Settings | None:
    has_scales = any(name.endswith(".weight_scale") for name in base.tensors)
    return base.checkpoint.read_side_json(_SETTINGS_FILE) if has_scales else None


CODEC = Codec(
    "modelopt",
    decode,
    marker_keys=("quant_algo", "producer"),
    find_settings=_find_settings,
    settings_file=_SETTINGS_FILE,
    fields=_FIELDS,
)
