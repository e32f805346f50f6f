"""HiDream-I1, whose makers use diffusers' names."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import keep, nest

_ATTENTION = ("to_q", "to_k", "to_v", "to_out", "q_rms_norm", "k_rms_norm")
_MLPS = ("ff_i", "ff_i.shared_experts", "ff_i.experts.*", "ff_t")
_BLOCK = keep(
    *(f"block.attn1.{name}{stream}" for name in _ATTENTION for stream in ("", "_t")),
    *(f"block.{mlp}.w{n}" for mlp in _MLPS for n in "123"),
    *("block.ff_i.gate", "block.adaLN_modulation.1"),
)
_EMBEDDERS = ("t_embedder.timestep_embedder", "p_embedder.pooled_embedder")

HIDREAM = Denoiser(
    "HiDream",
    (
        *nest("double_stream_blocks.*", "double_stream_blocks.*", _BLOCK),
        *nest("single_stream_blocks.*", "single_stream_blocks.*", _BLOCK),
        *keep(*(f"{embedder}.linear_{n}" for embedder in _EMBEDDERS for n in "12")),
        *keep("x_embedder.proj", "caption_projection.*.linear"),
        *keep("final_layer.linear", "final_layer.adaLN_modulation.1"),
    ),
    name="hidream",
    classes="HiDreamImageTransformer",
    encoders={
        "text_encoder": "clip_l",
        "text_encoder_2": "clip_g",
        "text_encoder_3": "t5xxl",
        "text_encoder_4": "llm",
    },
    not_linear=r"\.gate$",
    comfy_reads=("transformer.", "lycoris_"),
    diffusers_reads=(Reads(r"diffusion_model\.", PEFT_ENDING),),
)
