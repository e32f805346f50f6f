"""Flux.1, whose native names are those of Black Forest Labs."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.rules import fuse, nest, rename, swap

_MLP_RATIO = 4  # Flux.2 has the same names, with a gated MLP of another width.
_DOUBLE_BLOCK = (
    fuse("img_attn.qkv", "attn.to_q", "attn.to_k", "attn.to_v"),
    fuse("txt_attn.qkv", "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    rename("img_attn.proj", "attn.to_out.0"),
    rename("txt_attn.proj", "attn.to_add_out"),
    rename("img_attn.norm.query_norm", "attn.norm_q"),
    rename("img_attn.norm.key_norm", "attn.norm_k"),
    rename("txt_attn.norm.query_norm", "attn.norm_added_q"),
    rename("txt_attn.norm.key_norm", "attn.norm_added_k"),
    rename("img_mlp.0", "ff.net.0.proj", widens=_MLP_RATIO),
    rename("img_mlp.2", "ff.net.2"),
    rename("txt_mlp.0", "ff_context.net.0.proj", widens=_MLP_RATIO),
    rename("txt_mlp.2", "ff_context.net.2"),
    rename("img_mod.lin", "norm1.linear"),
    rename("txt_mod.lin", "norm1_context.linear"),
)
_SINGLE_BLOCK = (
    fuse("linear1", "attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", shares=(1, 1, 1, _MLP_RATIO)),
    rename("linear2", "proj_out"),
    rename("modulation.lin", "norm.linear"),
    rename("norm.query_norm", "attn.norm_q"),
    rename("norm.key_norm", "attn.norm_k"),
)
_EMBEDDER = (rename("in_layer", "linear_1"), rename("out_layer", "linear_2"))
_RULES = (
    *nest("double_blocks.*", "transformer_blocks.*", _DOUBLE_BLOCK),
    *nest("single_blocks.*", "single_transformer_blocks.*", _SINGLE_BLOCK),
    *nest("time_in", "time_text_embed.timestep_embedder", _EMBEDDER),
    *nest("vector_in", "time_text_embed.text_embedder", _EMBEDDER),
    *nest("guidance_in", "time_text_embed.guidance_embedder", _EMBEDDER),
    rename("img_in", "x_embedder"),
    rename("txt_in", "context_embedder"),
    rename("final_layer.linear", "proj_out"),
    # The native layer gives the shift before the scale, and diffusers' gives it after.
    swap("final_layer.adaLN_modulation.1", "norm_out.linear"),
)


class Flux(Denoiser):
    class_name = "FluxTransformer"
    marks = ("double_blocks", "single_blocks", "single_transformer_blocks")
    foreign_components = ("text_encoder_3",)

    def is_read_by_diffusers(self, native: str) -> bool:
        return "_blocks." in native


FLUX = Flux(_RULES)
