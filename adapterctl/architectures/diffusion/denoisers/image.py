"""The other families of image models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from adapterctl.adapters.update import Difference, Update
from adapterctl.architectures.diffusion.family import ANY_ENDING, KOHYA_ENDINGS, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import (
    TIMESTEP_MLP,
    Fusion,
    Rule,
    fuse,
    keep,
    nest,
    parameter,
    rename,
)
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape

# Lumina 2, and Z-Image, whose single files have the same native names.
_LUMINA_ATTENTION = (rename("out", "to_out.0"), rename("q_norm", "norm_q"), rename("k_norm", "norm_k"))
_STACKS = ("layers", "noise_refiner", "context_refiner")


@dataclass(frozen=True)
class _Grouped(Fusion):
    """A fusion whose queries are as wide as the model, and whose keys and values are narrower."""

    def accepts(self, update: Update) -> bool:
        return Fusion.accepts(self._fit(update.shape), update)

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        return Fusion.to_diffusers(self._fit(update.shape), update)

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        key = next((updates[module].shape for module in self.modules[1:] if module in updates), ())
        return Fusion.to_native(self._fit((key[1] + 2 * key[0], key[1]) if len(key) == 2 else ()), updates)

    def _fit(self, shape: Shape) -> Fusion:
        """Take the shares from a fused weight's shape. Equal shares are left to Z-Image."""
        if len(shape) != 2 or not shape[1] < shape[0] < 3 * shape[1] or (shape[0] - shape[1]) % 2:
            return self
        height = (shape[0] - shape[1]) // 2
        return replace(self, shares=(shape[1], height, height), inputs=shape[1])


_LUMINA_BLOCK = (
    # In the released model, three query heads share each key and value head.
    *nest(
        "attention",
        "attn",
        (_Grouped("qkv", ("to_q", "to_k", "to_v"), shares=(3, 1, 1), inputs=3), *_LUMINA_ATTENTION),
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
    *nest("attention", "attention", (fuse("qkv", "to_q", "to_k", "to_v"), *_LUMINA_ATTENTION)),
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


# Ideogram 4 and 4.6, whose native names differ from diffusers' only in the attention.
_IDEOGRAM_BLOCK = (
    fuse("attention.qkv", "attention.to_q", "attention.to_k", "attention.to_v"),
    rename("attention.o", "attention.to_out.0"),
    *keep("attention.norm_q", "attention.norm_k", "adaln_modulation", *(f"feed_forward.w{n}" for n in "123")),
    *keep("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
)

IDEOGRAM4 = Denoiser(
    "Ideogram 4",
    (
        *nest("layers.*", "layers.*", _IDEOGRAM_BLOCK),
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


# ERNIE-Image, whose makers use diffusers' names.
_ERNIE_BLOCK = keep(
    *(f"self_attention.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.linear_fc2", "adaLN_sa_ln", "adaLN_mlp_ln"),
)

ERNIE_IMAGE = Denoiser(
    "ERNIE-Image",
    (
        *nest("layers.*", "layers.*", _ERNIE_BLOCK),
        *keep("x_embedder.proj", "text_proj", "time_embedding.linear_1", "time_embedding.linear_2"),
        *keep("adaLN_modulation.1", "final_norm.linear", "final_linear"),
    ),
    name="ernie-image",
    classes="ErnieImageTransformer",
    encoders={"text_encoder": "llm"},
    comfy_reads=("transformer.",),
    diffusers_reads=(Reads(r"diffusion_model\.|base_model\.model\.(?!diffusion_model)", PEFT_ENDING),),
)


# Krea 2, whose native names are those of Krea's own code.
_TABLE_ROWS = 6


@dataclass(frozen=True)
class _Table(Rule):
    """One vector in the native code, and a row for each of its parts in diffusers."""

    moves_rows = True

    def accepts(self, update: Update) -> bool:
        return len(update.shape) == 1 and not update.shape[0] % _TABLE_ROWS

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        return {self.modules[0]: _reshape(update, _TABLE_ROWS, update.shape[0] // _TABLE_ROWS)}

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        update = updates[self.modules[0]]
        return _reshape(update, update.shape[0] * update.shape[-1]) if len(update.shape) == 2 else update


def _reshape(update: Update, *shape: int) -> Update:
    dense = update.as_dense()
    return Difference(delta=views.reshape(dense, shape), sources=update.sources) if dense else update


_KREA_BLOCK = (
    *(rename(f"attn.w{part}", f"attn.to_{part}") for part in "qkv"),
    rename("attn.wo", "attn.to_out.0"),
    rename("attn.gate", "attn.to_gate"),
    parameter("attn.qknorm.qnorm.scale", "attn.norm_q"),
    parameter("attn.qknorm.knorm.scale", "attn.norm_k"),
    *nest("mlp", "ff", keep("gate", "up", "down")),
    parameter("prenorm.scale", "norm1"),
    parameter("postnorm.scale", "norm2"),
)

KREA2 = Denoiser(
    "Krea 2",
    (
        *nest(
            "blocks.*",
            "transformer_blocks.*",
            (*_KREA_BLOCK, _Table("mod.lin", ("scale_shift_table",), "dotted")),
        ),
        *nest("txtfusion.layerwise_blocks.*", "text_fusion.layerwise_blocks.*", _KREA_BLOCK),
        *nest("txtfusion.refiner_blocks.*", "text_fusion.refiner_blocks.*", _KREA_BLOCK),
        rename("txtfusion.projector", "text_fusion.projector"),
        rename("first", "img_in"),
        rename("tmlp.0", "time_embed.linear_1"),
        rename("tmlp.2", "time_embed.linear_2"),
        rename("tproj.1", "time_mod_proj"),
        parameter("txtmlp.0.scale", "txt_in.norm"),
        rename("txtmlp.1", "txt_in.linear_1"),
        rename("txtmlp.3", "txt_in.linear_2"),
        rename("last.linear", "final_layer.linear"),
        parameter("last.norm.scale", "final_layer.norm"),
        parameter("last.modulation.lin", "final_layer.scale_shift_table"),
    ),
    name="krea2",
    classes="Krea2Transformer",
    releases={6144: (28,)},
    encoders={"text_encoder": "llm"},
    comfy_reads=("transformer.", "diffusion_model.", "lycoris_", ""),
    diffusers_reads=(
        Reads(r"(diffusion_model\.|base_model\.model\.)+(blocks|txt[fm]|first|last|tmlp|tproj)", PEFT_ENDING),
    ),
)


# HiDream-I1, whose makers use diffusers' names.
_HIDREAM_ATTENTION = ("to_q", "to_k", "to_v", "to_out", "q_rms_norm", "k_rms_norm")
_MLPS = ("ff_i", "ff_i.shared_experts", "ff_i.experts.*", "ff_t")
_HIDREAM_BLOCK = keep(
    *(f"block.attn1.{name}{stream}" for name in _HIDREAM_ATTENTION for stream in ("", "_t")),
    *(f"block.{mlp}.w{n}" for mlp in _MLPS for n in "123"),
    *("block.ff_i.gate", "block.adaLN_modulation.1"),
)
_EMBEDDERS = ("t_embedder.timestep_embedder", "p_embedder.pooled_embedder")

HIDREAM = Denoiser(
    "HiDream",
    (
        *nest("double_stream_blocks.*", "double_stream_blocks.*", _HIDREAM_BLOCK),
        *nest("single_stream_blocks.*", "single_stream_blocks.*", _HIDREAM_BLOCK),
        *keep(*(f"{embedder}.linear_{n}" for embedder in _EMBEDDERS for n in "12")),
        *keep("x_embedder.proj", "caption_projection.*.linear"),
        *keep("final_layer.linear", "final_layer.adaLN_modulation.1"),
    ),
    name="hidream",
    in_header="hidream(?!o1)",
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


# Sana, whose native names are NVIDIA's.
_SANA_BLOCK = (
    fuse("attn.qkv", "attn1.to_q", "attn1.to_k", "attn1.to_v"),
    rename("attn.proj", "attn1.to_out.0"),
    rename("cross_attn.q_linear", "attn2.to_q"),
    fuse("cross_attn.kv_linear", "attn2.to_k", "attn2.to_v", inputs=None),
    rename("cross_attn.proj", "attn2.to_out.0"),
    *(rename(f"mlp.{part}_conv.conv", f"ff.conv_{part}") for part in ("inverted", "depth", "point")),
    parameter("scale_shift_table"),
)

SANA = Denoiser(
    "Sana",
    (
        *nest("blocks.*", "transformer_blocks.*", _SANA_BLOCK),
        *nest("t_embedder", "time_embed.emb.timestep_embedder", TIMESTEP_MLP),
        rename("t_block.1", "time_embed.linear"),
        rename("x_embedder.proj", "patch_embed.proj"),
        *(rename(f"y_embedder.y_proj.fc{n}", f"caption_projection.linear_{n}") for n in "12"),
        rename("attention_y_norm", "caption_norm"),
        rename("final_layer.linear", "proj_out"),
        parameter("final_layer.scale_shift_table", "scale_shift_table"),
    ),
    name="sana",
    classes="SanaTransformer",
    releases={2240: (60,)},
    encoders={"text_encoder": "llm"},
    comfy_reads=None,
)
