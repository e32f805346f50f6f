"""Ideogram 4 and 4.6, whose native names differ from diffusers' only in the attention."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import ANY_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import fuse, keep, nest, rename

_BLOCK = (
    fuse("attention.qkv", "attention.to_q", "attention.to_k", "attention.to_v"),
    rename("attention.o", "attention.to_out.0"),
    *keep("attention.norm_q", "attention.norm_k", "adaln_modulation", *(f"feed_forward.w{n}" for n in "123")),
    *keep("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
)

IDEOGRAM4 = Denoiser(
    "Ideogram 4",
    (
        *nest("layers.*", "layers.*", _BLOCK),
        *keep("input_proj", "llm_cond_norm", "llm_cond_proj", "t_embedding.mlp_in", "t_embedding.mlp_out"),
        *keep("adaln_proj", "embed_image_indicator", "final_layer.linear", "final_layer.adaln_modulation"),
        *keep("ref_latent_proj", "reference_latent_indicator"),
    ),
    name="ideogram4",
    classes="Ideogram46?Transformer",
    stacks=("layers",),
    releases={4608: (34,)},
    encoders={"text_encoder": "llm"},
    not_linear="embed_image_indicator|reference_latent_indicator",
    diffusers_reads=(Reads(r"(diffusion_model|conditional_transformer)\.layers\.(?!.*to_)", ANY_ENDING),),
)
