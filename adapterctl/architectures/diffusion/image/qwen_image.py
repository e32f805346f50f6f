"""Qwen-Image, whose makers use diffusers' names. Single files of version 2.1 fuse the MLP's inputs."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import ANY_ENDING, KOHYA_ENDINGS, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import fuse, keep, nest

_ATTENTION = keep("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "attn.norm_q", "attn.norm_k")
_ENDS = keep(
    "img_in", "norm_out.linear", "proj_out", *(f"time_text_embed.timestep_embedder.linear_{n}" for n in "12")
)
_BLOCK = (
    *_ATTENTION,
    *keep("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"),
    *keep("attn.norm_added_q", "attn.norm_added_k"),
    *keep(
        *(f"{side}_{name}" for side in ("img", "txt") for name in ("mod.1", "mlp.net.0.proj", "mlp.net.2"))
    ),
)
_BLOCK_21 = (
    *_ATTENTION,
    fuse("img_mlp.gate_up", "img_mlp.gate_layer", "img_mlp.proj", inputs=None),
    *keep("img_mlp.out"),
)

QWEN_IMAGE = Denoiser(
    "Qwen-Image",
    (
        *nest("transformer_blocks.*", "transformer_blocks.*", _BLOCK),
        *_ENDS,
        *keep("txt_in", "txt_norm", "time_text_embed.addition_t_embedding"),
    ),
    name="qwen-image",
    classes="QwenImageTransformer",
    in_header=r"qwenimage(?!21)",
    releases={3072: (60,)},
    encoders={"text_encoder": "llm"},
    not_linear="addition_t_embedding",
    comfy_reads=("transformer.", "lycoris_", ""),
    diffusers_reads=(
        Reads("lora_unet_", KOHYA_ENDINGS),
        Reads(r"diffusion_model\.", ANY_ENDING),
        Reads(
            r"(?!transformer\.|lora_|lycoris_|base_model)",
            ["lora_A.default", "lora_A+alpha", "lora_down+alpha"],
        ),
    ),
)
QWEN_IMAGE_21 = Denoiser(
    "Qwen-Image 2.1",
    (
        *nest("transformer_blocks.*", "transformer_blocks.*", _BLOCK_21),
        *_ENDS,
        *keep("txt_in.text_norm", "txt_in.in_layer", "txt_in.out_layer", "modulation.1"),
    ),
    name="qwen-image-21",
    classes="QwenImage21Transformer",
    releases={4096: (32,)},
    encoders={"text_encoder": "llm"},
    is_trained_under_diffusers_names=True,
    comfy_reads=None,
    diffusers_reads=(
        Reads(r"diffusion_model\.(?!.*gate_up)", ANY_ENDING),
        Reads(r"(?!transformer\.|base_model|.*gate_up)", ["lora_A.default"]),
    ),
)
