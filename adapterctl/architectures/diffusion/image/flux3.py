"""Flux.3, whose native names are those of Black Forest Labs."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.image import flux
from adapterctl.architectures.diffusion.rules import nest, rename, swap

_BLOCK = (
    *(rename(f"{part}_proj", f"attn.to_{part}") for part in "qkv"),
    rename("attn_out", "attn.to_out.0"),
    rename("mlp_in", "ff.linear_in"),
    rename("mlp_out", "ff.linear_out"),
    *flux.SINGLE_NORMS,
)
_IMAGES = ("image", "image_cond")
_MODULATIONS = [
    f"{place}_stream_modulations.{mode}" for place in ("early", "single") for mode in (*_IMAGES, "txt")
]

FLUX3 = Denoiser(
    "Flux.3",
    (
        *(
            rule
            for mode in _IMAGES
            for rule in nest(f"content_mode_blocks.{mode}.*", f"mode_blocks.{mode}.*", _BLOCK)
        ),
        *nest("txt_mode_blocks.*", "txt_mode_blocks.*", _BLOCK),
        *nest("single_blocks.*", "single_transformer_blocks.*", _BLOCK),
        *nest("time_in", "timestep_embedder", flux.EMBEDDER),
        *nest("ref_time_in", "target_timestep_embedder", flux.EMBEDDER),
        *(rename(f"{name}.lin", f"{name}.linear") for name in _MODULATIONS),
        *(rename(f"emb_in.{mode}", f"x_embedders.{mode}") for mode in _IMAGES),
        rename("txt_in", "context_embedder"),
        rename("final_layer.image.linear", "proj_out"),
        swap("final_layer.image.adaLN_modulation.1", "norm_out.linear"),
    ),
    name="flux3",
    classes="Flux3Transformer",
    stacks=("single_transformer_blocks",),
    releases={3072: (28,)},
    encoders={"text_encoder": "llm"},
    comfy_reads=None,
    diffusers_reads=(Reads(r"diffusion_model\.\w+_blocks\.", PEFT_ENDING),),
)
