"""Quantized bases: each format's tensors, seen as the floating-point weights that they stand for."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from adapterctl.architectures.base import Base, nested_configs
from adapterctl.errors import counted
from adapterctl.quantization.codecs import awq, bitsandbytes, chatglm, compressed_tensors, fp8, gptq, mxfp4
from adapterctl.quantization.decoding import Decoding, QuantizedWeight
from adapterctl.storage.text import as_number
from adapterctl.tensors.ref import TensorRef

_FORMATS: dict[str, Callable[[Decoding], None]] = {
    "awq": awq.decode,
    "bitsandbytes": bitsandbytes.decode,
    "chatglm": chatglm.decode,
    "compressed-tensors": compressed_tensors.decode,
    "fbgemm_fp8": fp8.decode_per_channel,
    "fp8": fp8.decode_blocks,
    "gptq": gptq.decode,
    "mxfp4": mxfp4.decode,
}

QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where older releases kept the settings. Servers still look there, so a decoded model must not have them."""

_ENTRIES = ("quantization_config", "compression_config")
_SCALE_NAME = re.compile(
    r"(^|\.)(weight_(scale(_inv|_2)?|global_scale|zero_point|packed)|SCB|qweight|qzeros|g_idx|W_q"
    r"|weight\.(\w*absmax|\w*quant_map|quant_state\.\w+))$|_proj_scale_inv$"
)


def decoded(base: Base) -> Base:
    """`base` with each quantized weight as a floating-point view, and its scales and config entry gone."""
    method, settings = _stated(base)
    # bitsandbytes' tensors describe themselves, so they need no config.
    decoding = Decoding(base, method or "bitsandbytes", settings)
    if decoding.method not in _FORMATS:
        raise decoding.unsupported(f"is quantized with {method}, which adapterctl does not decode")
    _FORMATS[decoding.method](decoding)
    tensors = decoding.result()
    if left := [f"{name} ({t.dtype.name})" for name, t in tensors.items() if _is_quantized(name, t)]:
        cause = f"that do not belong to its {method} weights" if method else "and no config that says how"
        raise decoding.unsupported(f"has {counted(len(left), 'quantized tensor')} {cause}", left)
    if not method and not decoding.weights:
        return base
    if not decoding.weights:
        decoding.notes.append(f"the base's config names {method}, but no weight is quantized; it is dropped")
    return replace(base, config=_plain(base.config), tensors=tensors, notes=base.notes + decoding.notes)


def as_computed(tensor: TensorRef) -> TensorRef:
    """`tensor`, in the precision that its library computes with if it is a decoded weight."""
    return tensor.computed if isinstance(tensor, QuantizedWeight) else tensor


def _stated(base: Base) -> tuple[str | None, dict[str, Any]]:
    for config in nested_configs(base.config):
        for settings in filter(None, map(config.get, _ENTRIES)):
            if not isinstance(settings, dict):
                return "an unnamed method", {}
            early = "load_in_4bit" in settings or "load_in_8bit" in settings
            method = settings.get("quant_method") or ("bitsandbytes" if early else "an unnamed method")
            return str(method).strip().lower(), settings
    if base.model_type == "chatglm" and as_number(base.config.get("quantization_bit")):
        return "chatglm", base.config
    if any(name.endswith(".qweight") for name in base.tensors):
        for file_name, method in QUANTIZATION_FILES.items():
            if settings := base.checkpoint.side_json(file_name):
                return str(settings.get("quant_method") or method).lower(), settings
    return None, {}


def _is_quantized(name: str, tensor: TensorRef) -> bool:
    dtype, last = tensor.dtype, name.rpartition(".")[2]
    if _SCALE_NAME.search(name) or (dtype.name.startswith("float") and not dtype.is_float):
        return True
    # Position ids and attention masks are integers too.
    narrow = dtype.code in ("I8", "U8") and len(tensor.shape) > 1 and not re.search("bias|mask", last)
    return narrow or (last == "weight" and "int" in dtype.name)


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in nested_configs(config):
        for key in (*_ENTRIES, "_pre_quantization_dtype"):
            part.pop(key, None)
        if "quantization_bit" in part:
            part["quantization_bit"] = 0
    return config
