"""The families of Black Forest Labs: Flux.1, Flux.2 and Flux.3."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import KOHYA_ENDINGS, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import QKV, Rule, alias, fuse, keep, nest, rename, swap

# Flux.1, whose native names are those of Black Forest Labs, and Chroma, which lacks its modulation.
_MLP_RATIO = 4  # Flux.2 has the same names, with a gated MLP that is three times as wide as the model.
ADDED_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
EMBEDDER = (rename("in_layer", "linear_1"), rename("out_layer", "linear_2"))


def _norms(native: str, query: str, key: str) -> list[Rule]:
    """Make the rules for two norms. Files have a `scale`, which ComfyUI calls a weight once loaded."""
    rules = [rename(f"{native}.query_norm", query), rename(f"{native}.key_norm", key)]
    return [*rules, *alias(rename(f"{rule.native}.scale", *rule.modules) for rule in rules)]


DOUBLE_ATTENTION = (
    fuse("img_attn.qkv", *QKV),
    fuse("txt_attn.qkv", *ADDED_QKV),
    rename("img_attn.proj", "attn.to_out.0"),
    rename("txt_attn.proj", "attn.to_add_out"),
    *_norms("img_attn.norm", "attn.norm_q", "attn.norm_k"),
    *_norms("txt_attn.norm", "attn.norm_added_q", "attn.norm_added_k"),
)
SINGLE_NORMS = _norms("norm", "attn.norm_q", "attn.norm_k")
_FLUX_MLP = (
    rename("0", "net.0.proj", fits=lambda rows, columns: rows == _MLP_RATIO * columns),
    rename("2", "net.2", fits=lambda rows, columns: columns != 3 * rows),
)
DOUBLE_BLOCK = (
    *DOUBLE_ATTENTION,
    *nest("img_mlp", "ff", _FLUX_MLP),
    *nest("txt_mlp", "ff_context", _FLUX_MLP),
)
SINGLE_BLOCK = (
    fuse("linear1", *QKV, "proj_mlp", shares=(1, 1, 1, _MLP_RATIO)),
    rename("linear2", "proj_out", fits=lambda rows, columns: columns != 4 * rows),
    *SINGLE_NORMS,
)
DOUBLE_MODULATION = (rename("img_mod.lin", "norm1.linear"), rename("txt_mod.lin", "norm1_context.linear"))
SINGLE_MODULATION = rename("modulation.lin", "norm.linear")
ENDS = (
    rename("img_in", "x_embedder"),
    rename("txt_in", "context_embedder"),
    rename("final_layer.linear", "proj_out"),
)
# The native layer gives the shift before the scale, and diffusers' gives it after.
LAST_MODULATION = swap("final_layer.adaLN_modulation.1", "norm_out.linear")
STACKS = ("transformer_blocks", "single_transformer_blocks")
COMFY_PREFIXES = ("transformer.", "lycoris_", "lora_transformer_", "")

_SHARED = (
    *nest("double_blocks.*", "transformer_blocks.*", DOUBLE_BLOCK),
    *nest("single_blocks.*", "single_transformer_blocks.*", SINGLE_BLOCK),
    *ENDS,
    *alias(nest("single_blocks.*", "single_transformer_blocks.*", [fuse("linear1_qkv", *QKV)]), "dotted"),
)
_XLABS_DOUBLE = (
    fuse("processor.qkv_lora1", *QKV),
    fuse("processor.qkv_lora2", *ADDED_QKV),
    rename("processor.proj_lora1", "attn.to_out.0"),
    rename("processor.proj_lora2", "attn.to_add_out"),
)
_XLABS_SINGLE = (fuse("processor.qkv_lora", *QKV), rename("processor.proj_lora", "proj_out"))
_DIFFSYNTH_DOUBLE = (
    fuse("attn.a_to_qkv", *QKV),
    fuse("attn.b_to_qkv", *ADDED_QKV),
    rename("attn.a_to_out", "attn.to_out.0"),
    rename("attn.b_to_out", "attn.to_add_out"),
    *nest("ff_a", "ff", _FLUX_MLP),
    *nest("ff_b", "ff_context", _FLUX_MLP),
    rename("norm1_a.linear", "norm1.linear"),
    rename("norm1_b.linear", "norm1_context.linear"),
)
_DIFFSYNTH_SINGLE = (
    fuse("to_qkv_mlp", *QKV, "proj_mlp", shares=(1, 1, 1, _MLP_RATIO)),
    *keep("proj_out", "norm.linear"),
)

FLUX = Denoiser(
    "Flux.1",
    (
        *_SHARED,
        *nest("double_blocks.*", "transformer_blocks.*", DOUBLE_MODULATION),
        *nest("single_blocks.*", "single_transformer_blocks.*", [SINGLE_MODULATION]),
        *nest("time_in", "time_text_embed.timestep_embedder", EMBEDDER),
        *nest("vector_in", "time_text_embed.text_embedder", EMBEDDER),
        *nest("guidance_in", "time_text_embed.guidance_embedder", EMBEDDER),
        LAST_MODULATION,
        *alias(nest("double_blocks.*", "transformer_blocks.*", _XLABS_DOUBLE)),
        *alias(nest("blocks.*", "transformer_blocks.*", _DIFFSYNTH_DOUBLE)),
        *alias(nest("single_blocks.*", "single_transformer_blocks.*", (*_XLABS_SINGLE, *_DIFFSYNTH_SINGLE))),
    ),
    name="flux",
    classes="FluxTransformer",
    in_header=r"flux(?![2-9]|.*chroma)|^flex[12]",
    stacks=STACKS,
    releases={3072: (19, 38)},
    encoders={"text_encoder": "clip_l", "text_encoder_2": "t5xxl"},
    comfy_reads=COMFY_PREFIXES,
    diffusers_reads=(
        Reads(r"(lora_unet_|diffusion_model\.)(double|single)_blocks|lora_te1?_text_model", KOHYA_ENDINGS),
        Reads(r"lora_transformer_(single_)?transformer_blocks_\d+_attn_", ["lora_down+alpha"]),
        Reads(r"transformer\.", ["lora_A+alpha", "lora_down"]),
        Reads(r"(double|single)_blocks\.\d+\.processor\.", ["down"]),
    ),
)
CHROMA = Denoiser(
    "Chroma",
    (
        *_SHARED,
        *keep("distilled_guidance_layer.in_proj", "distilled_guidance_layer.out_proj"),
        *nest("distilled_guidance_layer.layers.*", "distilled_guidance_layer.layers.*", EMBEDDER),
        *keep("distilled_guidance_layer.norms.*"),
        *alias([rename("distilled_guidance_layer.norms.*.scale", "distilled_guidance_layer.norms.*")]),
    ),
    name="chroma",
    classes="ChromaTransformer",
    comfy_skips=("distilled_guidance_layer.",),
    stacks=STACKS,
    releases={3072: (19, 38)},
    encoders={"text_encoder": "t5xxl"},
    comfy_reads=COMFY_PREFIXES,
    diffusers_reads=(
        Reads(r"(lora_unet_|diffusion_model\.)(double|single)_blocks|lora_te1?_text_model", KOHYA_ENDINGS),
        Reads(r"transformer\.", ["lora_A+alpha", "lora_down"]),
    ),
)


# Flux.2, whose native names are mostly those of Flux.1. Only the shapes of its MLPs tell them apart.
_FLUX2_MLP = (
    rename("0", "linear_in", fits=lambda rows, columns: rows == 6 * columns),
    rename("2", "linear_out", fits=lambda rows, columns: columns == 3 * rows),
)
_DOUBLE_BLOCK = (
    *DOUBLE_ATTENTION,
    *nest("img_mlp", "ff", _FLUX2_MLP),
    *nest("txt_mlp", "ff_context", _FLUX2_MLP),
)
_SINGLE_BLOCK = (
    rename("linear1", "attn.to_qkv_mlp_proj", fits=lambda rows, columns: rows == 9 * columns),
    rename("linear2", "attn.to_out", fits=lambda rows, columns: columns == 4 * rows),
    *SINGLE_NORMS,
)
# diffusers fuses these itself for a LoKr, which cannot be split.
_FUSED_IN_DIFFUSERS = (fuse("attn.to_qkv", *QKV), fuse("attn.to_added_qkv", *ADDED_QKV))
_FLUX2_MODULATIONS = (
    "double_stream_modulation_img",
    "double_stream_modulation_txt",
    "single_stream_modulation",
)

FLUX2 = Denoiser(
    "Flux.2",
    (
        *nest("double_blocks.*", "transformer_blocks.*", _DOUBLE_BLOCK),
        *nest("single_blocks.*", "single_transformer_blocks.*", _SINGLE_BLOCK),
        *nest("time_in", "time_guidance_embed.timestep_embedder", EMBEDDER),
        *nest("guidance_in", "time_guidance_embed.guidance_embedder", EMBEDDER),
        *(rename(f"{name}.lin", f"{name}.linear") for name in _FLUX2_MODULATIONS),
        *ENDS,
        LAST_MODULATION,
        *alias(nest("transformer_blocks.*", "transformer_blocks.*", _FUSED_IN_DIFFUSERS)),
    ),
    name="flux2",
    classes="Flux2Transformer",
    stacks=STACKS,
    releases={3072: (5, 20), 4096: (8, 24), 6144: (8, 48)},
    encoders={"text_encoder": "llm"},
    comfy_reads=COMFY_PREFIXES,
    diffusers_loads_lokr=True,
    diffusers_reads=(
        Reads(r"lora_unet_(double|single)_blocks", KOHYA_ENDINGS),
        Reads(r"(diffusion_model|base_model\.model)\.\w+_blocks\.", PEFT_ENDING),
    ),
)


# Flux.3, whose native names are those of Black Forest Labs.
_BLOCK = (
    *(rename(f"{part}_proj", f"attn.to_{part}") for part in "qkv"),
    rename("attn_out", "attn.to_out.0"),
    rename("mlp_in", "ff.linear_in"),
    rename("mlp_out", "ff.linear_out"),
    *SINGLE_NORMS,
)
_IMAGES = ("image", "image_cond")
_FLUX3_MODULATIONS = [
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
        *nest("time_in", "timestep_embedder", EMBEDDER),
        *nest("ref_time_in", "target_timestep_embedder", EMBEDDER),
        *(rename(f"{name}.lin", f"{name}.linear") for name in _FLUX3_MODULATIONS),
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
