"""Quantized bases: each format's tensors, seen as the floating-point weights that they stand for."""

import copy
import functools
import re
from dataclasses import replace
from typing import Any, NoReturn

from adapterctl.adapters.names import parents, pattern_of
from adapterctl.architectures.configs import nested_configs
from adapterctl.architectures.language.gguf import require_known
from adapterctl.architectures.part import Part
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import as_error, is_allowed, keep_log, note
from adapterctl.quantization.codec import SKIP_LISTS, Codec, Decoding, Encoder, QuantizedWeight
from adapterctl.quantization.codecs import bitsandbytes, comfy, compressed_tensors, fp8, gguf, integers, mlx
from adapterctl.tensors import BF16, Shape, TensorRef
from adapterctl.tensors.views import RowsOf
from adapterctl.text import counted

CODECS = [
    bitsandbytes.CODEC,
    integers.CHATGLM,
    integers.GPTQ,
    integers.AWQ,
    compressed_tensors.CODEC,
    fp8.BY_BLOCK,
    fp8.BY_CHANNEL,
    comfy.CODEC,
    mlx.CODEC,
    fp8.MODELOPT,
    fp8.MXFP4,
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
        raise decoding.undecoded(f"quantized with {method}")
    for codec in codecs:
        codec.decode(decoding)
    tensors = decoding.result()
    if left := [f"{name} ({t.dtype.name})" for name, t in tensors.items() if _is_quantized(name, t)]:
        cause = f"that do not belong to its {method} weights" if method else "and no config that says how"
        raise decoding.unsupported(f"has {counted(len(left), 'quantized tensor')} {cause}", left)
    for codec in codecs:
        if codec.fields is not None:
            decoding.doubt_fields(settings, codec.fields)
    if not base.checkpoint.header:
        decoding.doubt_companions()
    if not method and not decoding.weights:
        return base
    if not decoding.weights:
        message = f"the base's config names {method}, but no weight is quantized, so that entry is removed"
        note(Code.DECODED, message)
    return replace(base, config=_remove_settings(base.config, codecs[0]), tensors=tensors)


def outline_base(base: Part) -> Part:
    """Decode `base` for a job that needs its shapes. A weight in an unknown format fails only when read."""
    with keep_log() as findings:
        try:
            decoded = decode_base(base)
        except UnsupportedError as error:
            if error.code != Code.QUANTIZED_BASE:
                raise
            return replace(base, tensors=_outline_weights(base, error), has_values=False)
    if not (doubts := [one for one in findings if one.severity == "error" and not is_allowed(one.code)]):
        return decoded
    refusal = as_error([one.with_severity("warning") for one in doubts])
    tensors = {
        name: _make_unreadable(one.shape, refusal) if isinstance(one, QuantizedWeight) else one
        for name, one in decoded.tensors.items()
    }
    return replace(decoded, tensors=tensors, has_values=False)


def _outline_weights(base: Part, error: UnsupportedError) -> dict[str, TensorRef]:
    """Take each packed weight's shape from the model that transformers builds, or else from its codes."""
    architecture, shapes = base.architecture, {}
    built = architecture.family.list_shapes(architecture.outline.name) if architecture.outline else {}
    for name, tensor in base.tensors.items():
        if tensor.dtype.is_float and not is_codec_tensor(name):
            continue
        for module in parents(name):
            weight = f"{module}.weight"
            shape = built.get(architecture.add_prefix(architecture.memory_name(weight)))
            if shape or (name == weight and tensor.dtype.bits == 8):
                shapes[module] = shape or tensor.shape
    tensors = {
        n: t for n, t in base.tensors.items() if n.endswith(".bias") or shapes.keys().isdisjoint(parents(n))
    }
    return tensors | {f"{module}.weight": _make_unreadable(shape, error) for module, shape in shapes.items()}


def _make_unreadable(shape: Shape, error: Exception) -> TensorRef:
    def refuse(start: int, stop: int) -> NoReturn:
        raise error

    return RowsOf(refuse, BF16, shape)


def is_codec_tensor(name: str) -> bool:
    """Whether the name is that of a quantized format's scales or packed weights, and so of no parameter."""
    return _is_codec_pattern(pattern_of(name))


@functools.lru_cache(1024)
def _is_codec_pattern(pattern: str) -> bool:
    endings = filter(None, (_HQQ_TENSOR, *(codec.own_tensors for codec in CODECS)))
    return re.search(f"(?:{'|'.join(endings)})$", pattern) is not None


def as_computed(tensor: TensorRef) -> TensorRef:
    """`tensor`, in the precision that its library computes with if it is a decoded weight."""
    return tensor.computed if isinstance(tensor, QuantizedWeight) else tensor


def list_formats(base: Part) -> list[str]:
    """The formats that the weights of a decoded base were in."""
    return sorted({tensor.format for tensor in base.tensors.values() if isinstance(tensor, QuantizedWeight)})


def _read_settings(base: Part) -> tuple[str | None, dict[str, Any]]:
    if stated := mlx.CODEC.find_settings(base):  # The entry of the model that it was made from may remain.
        return mlx.CODEC.method, stated
    for config in nested_configs(base.config):
        for settings in filter(None, map(config.get, _ENTRIES)):
            if not isinstance(settings, dict):
                return "an unnamed method", {}
            marked = (codec.method for codec in CODECS if settings.keys() & codec.marker_keys)
            method = settings.get("quant_method") or next(marked, "an unnamed method")
            return re.sub("^modelopt_.*", "modelopt", str(method).strip().lower()), settings
    for codec in CODECS:
        if settings := codec.find_settings(base):
            return codec.method, settings
    if any(name.endswith(".qweight") for name in base.tensors):
        for file_name, method in list_settings_files().items():
            if settings := base.checkpoint.read_side_json(file_name):
                return str(settings.get("quant_method") or method).lower(), settings
    return None, {}


def keep_floats(config: dict[str, Any], modules: list[str]) -> None:
    """Add to a quantized model's lists of the modules that a loader must leave in floating point."""
    for settings in filter(None, (part.get(key) for part in nested_configs(config) for key in _ENTRIES)):
        for key in SKIP_LISTS:
            # Without a list, transformers spares the heads. compressed-tensors' `ignore` has no default.
            if isinstance(listed := settings.get(key), list) and (listed or key == "ignore"):
                listed += [module for module in modules if module not in listed]


def restore_settings(config: dict[str, Any], stored: Part) -> None:
    """Give a config that comes from `stored`'s the quantization settings that decoding took out."""
    keys = {*_ENTRIES, "_pre_quantization_dtype"}
    keys.update(key for codec in CODECS for key in (*codec.config_keys, *codec.plain_values))

    def restore(new: dict[str, Any], old: dict[str, Any]) -> None:
        for key, value in old.items():
            if key in keys:
                new[key] = copy.deepcopy(value)
            elif isinstance(value, dict) and isinstance(new.get(key), dict):
                restore(new[key], value)

    restore(config, stored.config)


def _is_quantized(name: str, tensor: TensorRef) -> bool:
    dtype, last = tensor.dtype, name.rpartition(".")[2]
    if is_codec_tensor(name) or (dtype.name.startswith("float") and not dtype.is_float):
        return True
    # Position ids and attention masks are integers too.
    narrow = dtype.code in ("I8", "U8") and len(tensor.shape) > 1 and not re.search("bias|mask", last)
    return narrow or (last == "weight" and "int" in dtype.name)


def _remove_settings(config: dict[str, Any], own: Codec) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in nested_configs(config):
        for key in (*_ENTRIES, *own.config_keys, "_pre_quantization_dtype"):
            part.pop(key, None)
        for codec in CODECS:
            part.update({key: value for key, value in codec.plain_values.items() if key in part})
    return config
