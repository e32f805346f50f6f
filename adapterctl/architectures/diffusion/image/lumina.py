"""Lumina 2, and Z-Image, whose single files have the same native names."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import ANY_ENDING, KOHYA_ENDINGS, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import TIMESTEP_MLP, fuse, keep, nest, parameter, rename

_ATTENTION = (rename("out", "to_out.0"), rename("q_norm", "norm_q"), rename("k_norm", "norm_k"))
_STACKS = ("layers", "noise_refiner", "context_refiner")

_LUMINA_BLOCK = (
    # Three query heads share each key and value head.
    *nest(
        "attention", "attn", (fuse("qkv", "to_q", "to_k", "to_v", shares=(3, 1, 1), inputs=3), *_ATTENTION)
    ),
    *(rename(f"feed_forward.w{n}", f"feed_forward.linear_{n}") for n in "123"),
    rename("attention_norm2", "norm2"),
    *keep("ffn_norm1", "ffn_norm2"),
)
_MODULATED = (
    *_LUMINA_BLOCK,
    rename("adaLN_modulation.1", "norm1.linear"),
    rename("attention_norm1", "norm1.norm"),
)
_Z_BLOCK = (
    *nest("attention", "attention", (fuse("qkv", "to_q", "to_k", "to_v"), *_ATTENTION)),
    *keep(*(f"feed_forward.w{n}" for n in "123"), "adaLN_modulation.0"),
    *keep("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
)

Z_IMAGE = Denoiser(
    "Z-Image",
    (
        *(rule for stack in _STACKS for rule in nest(f"{stack}.*", f"{stack}.*", _Z_BLOCK)),
        *keep("t_embedder.mlp.0", "t_embedder.mlp.2", "cap_embedder.0", "cap_embedder.1"),
        rename("x_embedder", "all_x_embedder.2-1"),
        *nest("final_layer", "all_final_layer.2-1", keep("linear", "adaLN_modulation.1")),
        parameter("x_pad_token"),
        parameter("cap_pad_token"),
    ),
    name="z-image",
    classes="ZImageTransformer",
    stacks=("layers",),
    releases={3840: (30,)},
    encoders={"text_encoder": "llm"},
    is_trained_under_diffusers_names=True,
    comfy_reads=("transformer.", "diffusion_model.", "lycoris_", ""),
    diffusers_loads_lokr=True,
    diffusers_reads=(
        Reads(
            r"(lora_unet_|diffusion_model\.)(?!.*(qkv|attention.out)$)(layers|noise_refiner|context_refiner|all_|t_embedder|cap_embedder)",
            ANY_ENDING,
        ),
        Reads(
            r"(?!.*(qkv|attention.out)$)(layers|noise_refiner|context_refiner|all_|t_embedder|cap_embedder)",
            ["lora_A.default"],
        ),
        Reads(r"lora_unet_.*attention_(qkv|out)$", KOHYA_ENDINGS),
    ),
)
LUMINA2 = Denoiser(
    "Lumina 2",
    (
        *nest("layers.*", "layers.*", _MODULATED),
        *nest("noise_refiner.*", "noise_refiner.*", _MODULATED),
        *nest("context_refiner.*", "context_refiner.*", (*_LUMINA_BLOCK, rename("attention_norm1", "norm1"))),
        *nest("t_embedder", "time_caption_embed.timestep_embedder", TIMESTEP_MLP),
        *nest("cap_embedder", "time_caption_embed.caption_embedder", keep("0", "1")),
        *keep("x_embedder"),
        rename("final_layer.adaLN_modulation.1", "norm_out.linear_1"),
        rename("final_layer.linear", "norm_out.linear_2"),
    ),
    name="lumina2",
    classes="Lumina2Transformer",
    in_header="lumina",
    stacks=("layers",),
    releases={2304: (26,)},
    encoders={"text_encoder": "llm"},
    diffusers_reads=(Reads(r"diffusion_model\.(layers|\w+_refiner)\.", PEFT_ENDING, per_block=7),),
)
