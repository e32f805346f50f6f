"""ChatGLM's own quantization: int8 codes, and a scale for each row."""

from __future__ import annotations

from adapterctl.architectures.part import Part
from adapterctl.quantization.codec import FLOATS, Codec, Decoding, Settings
from adapterctl.quantization.views import Grid
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import I8


def decode(decoding: Decoding) -> None:
    modules = decoding.stems(".weight_scale")
    bits = as_number(decoding.settings.get("quantization_bit"))
    # The int4 packing exists only as CUDA binaries, so there is nothing to check a decoder against.
    if modules and bits != 8:
        raise decoding.unsupported(f"is quantized with ChatGLM's int{bits}, which adapterctl does not decode")
    for module in modules:
        name = f"{module}.weight"
        codes = decoding.take(name, [I8], axes=[2])
        scales = decoding.take(f"{name}_scale", FLOATS, (codes.rows, 1))
        values = views.cast(Grid(codes, scales, (1, codes.columns)), scales.dtype)
        decoding.put(name, name, "chatglm-int8", values)


def _find_settings(base: Part) -> Settings | None:
    is_quantized = base.model_type == "chatglm" and as_number(base.config.get("quantization_bit"))
    return base.config if is_quantized else None


CODEC = Codec("chatglm", decode, find_settings=_find_settings, plain_values={"quantization_bit": 0})
