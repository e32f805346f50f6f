"""The families of Black Forest Labs: Flux.1, Flux.2 and Flux.3."""

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.architectures.diffusion.family import KOHYA_ENDINGS, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import (
    QKV,
    Rule,
    alias,
    attention,
    fuse,
    keep,
    linears,
    nest,
    rename,
    rename_each,
    swap,
    within,
)

# Flux.1, whose native names are those of Black Forest Labs, and Chroma, which lacks its modulation.
_MLP_RATIO = 4  # Flux.2 has the same names, with a gated MLP that is three times as wide as the model.
EMBEDDER = linears("in_layer", "out_layer")

ADDED_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")


def _norms(native: str, query: str, key: str) -> list[Rule]:
    """Make the rules for two norms. Files have a `scale`, which ComfyUI calls a weight once loaded."""
    rules = [rename(f"{native}.query_norm", query), rename(f"{native}.key_norm", key)]
    return [*rules, *alias(rename(f"{rule.native}.scale", *rule.modules) for rule in rules)]


def _double_block(mlp: Sequence[Rule]) -> list[Rule]:
    return [
        *nest("img_attn", "attn", attention("qkv", "proj")),
        *nest("txt_attn", "attn", attention("qkv", "proj", is_text=True)),
        *_norms("img_attn.norm", "attn.norm_q", "attn.norm_k"),
        *_norms("txt_attn.norm", "attn.norm_added_q", "attn.norm_added_k"),
        *nest("img_mlp", "ff", mlp),
        *nest("txt_mlp", "ff_context", mlp),
    ]


DOUBLE = ("double_blocks.*", "transformer_blocks.*")
SINGLE = ("single_blocks.*", "single_transformer_blocks.*")
SINGLE_NORMS = _norms("norm", "attn.norm_q", "attn.norm_k")
_FLUX_MLP = (
    rename("0", "net.0.proj", fits=lambda rows, columns: rows == _MLP_RATIO * columns),
    rename("2", "net.2", fits=lambda rows, columns: columns != 3 * rows),
)
DOUBLE_BLOCK = _double_block(_FLUX_MLP)
SINGLE_BLOCK = (
    fuse("linear1", *QKV, "proj_mlp", shares=(1, 1, 1, _MLP_RATIO)),
    rename("linear2", "proj_out", fits=lambda rows, columns: columns != 4 * rows),
    *SINGLE_NORMS,
)
DOUBLE_MODULATION = (rename("img_mod.lin", "norm1.linear"), rename("txt_mod.lin", "norm1_context.linear"))
SINGLE_MODULATION = rename("modulation.lin", "norm.linear")
ENDS = rename_each({"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer.linear": "proj_out"})
# The native layer gives the shift before the scale, and diffusers' gives it after.
LAST_MODULATION = swap("final_layer.adaLN_modulation.1", "norm_out.linear")
STACKS = ("transformer_blocks", "single_transformer_blocks")
COMFY_PREFIXES = ("transformer.", "lycoris_", "lora_transformer_", "")

_SHARED = (
    *nest(*DOUBLE, DOUBLE_BLOCK),
    *nest(*SINGLE, SINGLE_BLOCK),
    *ENDS,
    *alias(nest(*SINGLE, [fuse("linear1_qkv", *QKV)]), "dotted"),
)
_XLABS_DOUBLE = (*attention("qkv_lora1", "proj_lora1"), *attention("qkv_lora2", "proj_lora2", is_text=True))
_XLABS_SINGLE = (fuse("processor.qkv_lora", *QKV), rename("processor.proj_lora", "proj_out"))
_DIFFSYNTH_DOUBLE = (
    *within("attn", (*attention("a_to_qkv", "a_to_out"), *attention("b_to_qkv", "b_to_out", is_text=True))),
    *nest("ff_a", "ff", _FLUX_MLP),
    *nest("ff_b", "ff_context", _FLUX_MLP),
    *rename_each({"norm1_a.linear": "norm1.linear", "norm1_b.linear": "norm1_context.linear"}),
)
_DIFFSYNTH_SINGLE = (replace(SINGLE_BLOCK[0], native="to_qkv_mlp"), *keep("proj_out", "norm.linear"))

FLUX = Denoiser(
    "Flux.1",
    (
        *_SHARED,
        *nest(*DOUBLE, DOUBLE_MODULATION),
        *nest(*SINGLE, [SINGLE_MODULATION]),
        *nest("time_in", "time_text_embed.timestep_embedder", EMBEDDER),
        *nest("vector_in", "time_text_embed.text_embedder", EMBEDDER),
        *nest("guidance_in", "time_text_embed.guidance_embedder", EMBEDDER),
        LAST_MODULATION,
        *alias(nest(*DOUBLE, nest("processor", "attn", _XLABS_DOUBLE))),
        *alias(nest("blocks.*", "transformer_blocks.*", _DIFFSYNTH_DOUBLE)),
        *alias(nest(*SINGLE, (*_XLABS_SINGLE, *_DIFFSYNTH_SINGLE))),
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
        *within("distilled_guidance_layer.layers.*", EMBEDDER),
        *within("distilled_guidance_layer.norms", (*keep("*"), *alias([rename("*.scale", "*")]))),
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
_SINGLE_BLOCK = (
    rename("linear1", "attn.to_qkv_mlp_proj", fits=lambda rows, columns: rows == 9 * columns),
    rename("linear2", "attn.to_out", fits=lambda rows, columns: columns == 4 * rows),
    *SINGLE_NORMS,
)
# diffusers fuses these itself for a LoKr, which cannot be split.
_FUSED_IN_DIFFUSERS = (fuse("attn.to_qkv", *QKV), fuse("attn.to_added_qkv", *ADDED_QKV))
_FLUX2_MODULATIONS = "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation"

FLUX2 = Denoiser(
    "Flux.2",
    (
        *nest(*DOUBLE, _double_block(_FLUX2_MLP)),
        *nest(*SINGLE, _SINGLE_BLOCK),
        *nest("time_in", "time_guidance_embed.timestep_embedder", EMBEDDER),
        *nest("guidance_in", "time_guidance_embed.guidance_embedder", EMBEDDER),
        *within(_FLUX2_MODULATIONS, [rename("lin", "linear")]),
        *ENDS,
        LAST_MODULATION,
        *alias(within("transformer_blocks.*", _FUSED_IN_DIFFUSERS)),
    ),
    name="flux2",
    classes="Flux2Transformer",
    stacks=STACKS,
    releases={3072: (5, 20), 4096: (8, 24), 6144: (8, 48)},
    comfy_reads=COMFY_PREFIXES,
    diffusers_loads_lokr=True,
    diffusers_reads=(
        Reads(r"lora_unet_(double|single)_blocks", KOHYA_ENDINGS),
        Reads(r"(diffusion_model|base_model\.model)\.\w+_blocks\.", PEFT_ENDING),
    ),
)


# Flux.3, whose native names are those of Black Forest Labs.
_BLOCK = (
    *nest("", "attn", attention("{}_proj", "attn_out")),
    *rename_each({"mlp_in": "ff.linear_in", "mlp_out": "ff.linear_out"}),
    *SINGLE_NORMS,
)

_MODULATIONS = within("image image_cond txt", [rename("lin", "linear")])

FLUX3 = Denoiser(
    "Flux.3",
    (
        *nest("content_mode_blocks", "mode_blocks", within("image.* image_cond.*", _BLOCK)),
        *within("txt_mode_blocks.*", _BLOCK),
        *nest(*SINGLE, _BLOCK),
        *nest("time_in", "timestep_embedder", EMBEDDER),
        *nest("ref_time_in", "target_timestep_embedder", EMBEDDER),
        *within("early_stream_modulations single_stream_modulations", _MODULATIONS),
        *nest("emb_in", "x_embedders", keep("image", "image_cond")),
        *rename_each({"txt_in": "context_embedder", "final_layer.image.linear": "proj_out"}),
        swap("final_layer.image.adaLN_modulation.1", "norm_out.linear"),
    ),
    name="flux3",
    classes="Flux3Transformer",
    stacks=("single_transformer_blocks",),
    releases={3072: (28,)},
    comfy_reads=None,
    diffusers_reads=(Reads(r"diffusion_model\.\w+_blocks\.", PEFT_ENDING),),
)
