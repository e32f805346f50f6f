"""ERNIE-Image, whose makers use diffusers' names."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import keep, nest

_BLOCK = keep(
    *(f"self_attention.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.linear_fc2", "adaLN_sa_ln", "adaLN_mlp_ln"),
)

ERNIE_IMAGE = Denoiser(
    "ERNIE-Image",
    (
        *nest("layers.*", "layers.*", _BLOCK),
        *keep("x_embedder.proj", "text_proj", "time_embedding.linear_1", "time_embedding.linear_2"),
        *keep("adaLN_modulation.1", "final_norm.linear", "final_linear"),
    ),
    name="ernie-image",
    classes="ErnieImageTransformer",
    encoders={"text_encoder": "llm"},
    comfy_reads=("transformer.",),
    diffusers_reads=(Reads(r"diffusion_model\.|base_model\.model\.(?!diffusion_model)", PEFT_ENDING),),
)
