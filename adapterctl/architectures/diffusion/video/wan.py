"""Wan 2.1 and 2.2 and the models that are built on them, whose native names are Alibaba's."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import ANY_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import keep, nest, parameter, rename

_ATTENTION = (
    *(rename(part, f"to_{part}") for part in "qkv"),
    rename("o", "to_out.0"),
    *keep("norm_q", "norm_k"),
)
_IMAGE_ATTENTION = (
    rename("k_img", "add_k_proj"),
    rename("v_img", "add_v_proj"),
    rename("norm_k_img", "norm_added_k"),
)
_BLOCK = (
    *nest("self_attn", "attn1", _ATTENTION),
    *nest("cross_attn", "attn2", (*_ATTENTION, *_IMAGE_ATTENTION)),
    rename("ffn.0", "ffn.net.0.proj"),
    rename("ffn.2", "ffn.net.2"),
    rename("norm3", "norm2"),
    parameter("modulation", "scale_shift_table"),
)
_EMBEDDER = (rename("0", "linear_1"), rename("2", "linear_2"))
_IMAGE_EMBEDDER = (
    rename("proj.0", "norm1"),
    rename("proj.1", "ff.net.0.proj"),
    rename("proj.3", "ff.net.2"),
    rename("proj.4", "norm2"),
    parameter("emb_pos", "pos_embed"),
)
_SHARED = (
    *nest("blocks.*", "blocks.*", _BLOCK),
    *nest("time_embedding", "condition_embedder.time_embedder", _EMBEDDER),
    *nest("text_embedding", "condition_embedder.text_embedder", _EMBEDDER),
    rename("time_projection.1", "condition_embedder.time_proj"),
    *keep("patch_embedding"),
    rename("head.head", "proj_out"),
)
_VACE_BLOCK = (*_BLOCK, rename("before_proj", "proj_in"), rename("after_proj", "proj_out"))
_IN_DIFFUSERS = (
    Reads(r"diffusion_model\.blocks\.\d+\.(?!attn|ffn\.net)", ANY_ENDING),
    Reads(r"diffusion_model\.(time_|text_embedding|head\.head|img_emb)", ["lora_A", "lora_down"]),
    Reads(r"lora_unet_blocks_\d+_(self_|cross_|ffn_\d)", ["lora_down+alpha"], per_block=10),
)

WAN = Denoiser(
    "Wan",
    (
        *_SHARED,
        *nest("img_emb", "condition_embedder.image_embedder", _IMAGE_EMBEDDER),
        *nest("vace_blocks.*", "vace_blocks.*", _VACE_BLOCK),
        *keep("vace_patch_embedding", "fps_embedding"),
        parameter("head.modulation", "scale_shift_table"),
    ),
    name="wan",
    classes="(Wan|WanVACE|WanAnimate|SkyReelsV2|ChronoEdit)Transformer",
    in_header="^wan|skyreelsv2",
    stacks=("blocks",),
    encoders={"text_encoder": "umt5xxl"},
    not_linear="fps_embedding",
    diffusers_reads=_IN_DIFFUSERS,
)
HELIOS = Denoiser(
    "Helios",
    (
        *_SHARED,
        *keep("patch_short", "patch_mid", "patch_long"),
        parameter("head.modulation", "norm_out.scale_shift_table"),
    ),
    name="helios",
    classes="HeliosTransformer",
    stacks=("blocks",),
    encoders={"text_encoder": "umt5xxl"},
    comfy_reads=None,
    diffusers_reads=_IN_DIFFUSERS,
)
