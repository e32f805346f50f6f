"""The T5 and UMT5 text encoders, which have the same names everywhere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from adapterctl.architectures.diffusion.family import TextEncoder

_MODULES = (
    *(f"encoder.block.*.layer.*.SelfAttention.{name}" for name in (*"qkvo", "relative_attention_bias")),
    *(f"encoder.block.*.layer.*.DenseReluDense.{name}" for name in ("wi", "wi_*", "wo")),
    "encoder.block.*.layer.*.layer_norm",
    "encoder.final_layer_norm",
)


class T5Encoder(TextEncoder):
    component = "text_encoder_2"
    roots: ClassVar[Mapping[str, str]] = {
        "text_encoders.t5xxl.transformer.": component,
        "text_encoders.pile_t5xl.transformer.": "text_encoder",
        "text_encoders.umt5xxl.transformer.": "text_encoder",
    }
    comfy_names: ClassVar[Mapping[str, str]] = {
        "t5xxl": component,
        "umt5xxl": "text_encoder",
        "pile_t5xl": "text_encoder",
    }

    def choose_place(self, has_second_clip: bool) -> str:
        return "text_encoder_3" if has_second_clip else self.component

    def is_read_by_comfy(self, stem: str, comfy_name: str | None) -> bool:
        return comfy_name == "t5xxl" and stem.startswith("lora_te")

    def choose_kohya_prefix(self, is_alone: bool) -> str:
        return "lora_te1_" if is_alone else "lora_te3_"


T5 = T5Encoder("T5", (), _MODULES)
