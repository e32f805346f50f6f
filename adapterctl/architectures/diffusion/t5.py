"""The T5 text encoder, which has the same names everywhere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from adapterctl.architectures.diffusion.family import TextEncoder

_MODULES = (
    *(f"encoder.block.*.layer.*.SelfAttention.{name}" for name in (*"qkvo", "relative_attention_bias")),
    *(f"encoder.block.*.layer.*.DenseReluDense.{name}" for name in ("wi", "wi_0", "wo")),
    "encoder.block.*.layer.*.layer_norm",
    "encoder.final_layer_norm",
)


class T5Encoder(TextEncoder):
    title = "T5"
    component = "text_encoder_2"
    roots: ClassVar[Mapping[str, str]] = {"text_encoders.t5xxl.transformer.": component}
    comfy_names: ClassVar[Mapping[str, str]] = {"t5xxl": component}
    kohya_prefix = "lora_te3_"
    is_loaded_by_diffusers = False


T5 = T5Encoder((), _MODULES)
