"""Quantized bases: each format's tensors, seen as the floating-point weights that they stand for."""

from __future__ import annotations

import copy
import re
from dataclasses import replace
from typing import Any

from adapterctl.architectures.configs import nested_configs
from adapterctl.architectures.language.gguf import require_known
from adapterctl.architectures.part import Part
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.quantization.codec import Codec, Decoding, Encoder, QuantizedWeight
from adapterctl.quantization.codecs import (
    bitsandbytes,
    chatglm,
    compressed_tensors,
    fp8,
    gguf,
    gptq_awq,
    mxfp4,
)
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted

CODECS = [
    bitsandbytes.CODEC,
    chatglm.CODEC,
    gptq_awq.GPTQ,
    gptq_awq.AWQ,
    compressed_tensors.CODEC,
    fp8.BY_BLOCK,
    fp8.BY_CHANNEL,
    fp8.IN_FILE,
    mxfp4.CODEC,
    gguf.CODEC,
]


def register(codec: Codec) -> None:
    CODECS.append(codec)


def list_encoders() -> dict[str, Encoder]:
    return {encoder.name: encoder for codec in CODECS for encoder in codec.encoders}


def list_settings_files() -> dict[str, str]:
    """Each file's name, with the method that it stands for."""
    return {codec.settings_file: codec.method for codec in CODECS if codec.settings_file}


_ENTRIES = ("quantization_config", "compression_config")
_HQQ_TENSOR = r"(^|\.)W_q"  # No codec decodes it.


def decode_base(base: Part) -> Part:
    """`base` with each quantized weight as a floating-point view, and its scales and config entry gone."""
    require_known(base.checkpoint)
    method, settings = _read_settings(base)
    codecs = [codec for codec in CODECS if (codec.method == method if method else codec.describes_itself)]
    decoding = Decoding(base, method or codecs[0].method, settings)
    if not codecs:
        raise decoding.unsupported(f"is quantized with {method}, which adapterctl does not decode")
    for codec in codecs:
        codec.decode(decoding)
    tensors = decoding.result()
    if left := [f"{name} ({t.dtype.name})" for name, t in tensors.items() if _is_quantized(name, t)]:
        cause = f"that do not belong to its {method} weights" if method else "and no config that says how"
        raise decoding.unsupported(f"has {counted(len(left), 'quantized tensor')} {cause}", left)
    if not method and not decoding.weights:
        return base
    if not decoding.weights:
        note(
            Code.DECODED,
            f"the base's config names {method}, but no weight is quantized, so that entry is removed",
        )
    return replace(base, config=_remove_settings(base.config), tensors=tensors)


def is_codec_tensor(name: str) -> bool:
    """Whether the name is that of a quantized format's scales or packed weights, and so of no parameter."""
    patterns = filter(None, (_HQQ_TENSOR, *(codec.own_tensors for codec in CODECS)))
    return re.search(f"(?:{'|'.join(patterns)})$", name) is not None


def as_computed(tensor: TensorRef) -> TensorRef:
    """`tensor`, in the precision that its library computes with if it is a decoded weight."""
    return tensor.computed if isinstance(tensor, QuantizedWeight) else tensor


def list_formats(base: Part) -> list[str]:
    """The formats that the weights of a decoded base were in."""
    return sorted({tensor.format for tensor in base.tensors.values() if isinstance(tensor, QuantizedWeight)})


def find_errors(base: Part) -> dict[TensorRef, TensorRef | None]:
    """The quantization error of each decoded weight, by what `as_computed` gives for it."""
    return {one.computed: one.error for one in base.tensors.values() if isinstance(one, QuantizedWeight)}


def _read_settings(base: Part) -> tuple[str | None, dict[str, Any]]:
    for config in nested_configs(base.config):
        for settings in filter(None, map(config.get, _ENTRIES)):
            if not isinstance(settings, dict):
                return "an unnamed method", {}
            marked = (codec.method for codec in CODECS if settings.keys() & codec.marker_keys)
            method = settings.get("quant_method") or next(marked, "an unnamed method")
            return str(method).strip().lower(), settings
    for codec in CODECS:
        if settings := codec.find_settings(base):
            return codec.method, settings
    if any(name.endswith(".qweight") for name in base.tensors):
        for file_name, method in list_settings_files().items():
            if settings := base.checkpoint.read_side_json(file_name):
                return str(settings.get("quant_method") or method).lower(), settings
    return None, {}


def _is_quantized(name: str, tensor: TensorRef) -> bool:
    dtype, last = tensor.dtype, name.rpartition(".")[2]
    if is_codec_tensor(name) or (dtype.name.startswith("float") and not dtype.is_float):
        return True
    # Position ids and attention masks are integers too.
    narrow = dtype.code in ("I8", "U8") and len(tensor.shape) > 1 and not re.search("bias|mask", last)
    return narrow or (last == "weight" and "int" in dtype.name)


def _remove_settings(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in nested_configs(config):
        for key in (*_ENTRIES, "_pre_quantization_dtype"):
            part.pop(key, None)
        for codec in CODECS:
            part.update({key: value for key, value in codec.plain_values.items() if key in part})
    return config
