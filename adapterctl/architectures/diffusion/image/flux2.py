"""Flux.2, whose native names are mostly those of Flux.1. Only the shapes of its MLPs tell them apart."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import KOHYA_ENDINGS, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.image import flux
from adapterctl.architectures.diffusion.rules import alias, fuse, nest, rename

_MLP = (
    rename("0", "linear_in", fits=lambda rows, columns: rows == 6 * columns),
    rename("2", "linear_out", fits=lambda rows, columns: columns == 3 * rows),
)
_DOUBLE_BLOCK = (*flux.DOUBLE_ATTENTION, *nest("img_mlp", "ff", _MLP), *nest("txt_mlp", "ff_context", _MLP))
_SINGLE_BLOCK = (
    rename("linear1", "attn.to_qkv_mlp_proj", fits=lambda rows, columns: rows == 9 * columns),
    rename("linear2", "attn.to_out", fits=lambda rows, columns: columns == 4 * rows),
    *flux.SINGLE_NORMS,
)
# diffusers fuses these itself for a LoKr, which cannot be split.
_FUSED_IN_DIFFUSERS = (fuse("attn.to_qkv", *flux.QKV), fuse("attn.to_added_qkv", *flux.ADDED_QKV))
_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")

FLUX2 = Denoiser(
    "Flux.2",
    (
        *nest("double_blocks.*", "transformer_blocks.*", _DOUBLE_BLOCK),
        *nest("single_blocks.*", "single_transformer_blocks.*", _SINGLE_BLOCK),
        *nest("time_in", "time_guidance_embed.timestep_embedder", flux.EMBEDDER),
        *nest("guidance_in", "time_guidance_embed.guidance_embedder", flux.EMBEDDER),
        *(rename(f"{name}.lin", f"{name}.linear") for name in _MODULATIONS),
        *flux.ENDS,
        flux.LAST_MODULATION,
        *alias(nest("transformer_blocks.*", "transformer_blocks.*", _FUSED_IN_DIFFUSERS)),
    ),
    name="flux2",
    classes="Flux2Transformer",
    stacks=flux.STACKS,
    releases={3072: (5, 20), 4096: (8, 24), 6144: (8, 48)},
    encoders={"text_encoder": "llm"},
    comfy_reads=flux.COMFY_PREFIXES,
    diffusers_loads_lokr=True,
    diffusers_reads=(
        Reads(r"lora_unet_(double|single)_blocks", KOHYA_ENDINGS),
        Reads(r"(diffusion_model|base_model\.model)\.\w+_blocks\.", PEFT_ENDING),
    ),
)
