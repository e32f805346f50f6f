"""The families of image models, other than Stable Diffusion's UNet and Flux."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from adapterctl.adapters.kinds.wrappers import swap_halves
from adapterctl.adapters.update import Difference, Update
from adapterctl.architectures.diffusion.family import ANY_ENDING, KOHYA_ENDINGS, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import (
    FC_MLP,
    QKV,
    SAME_ATTENTION,
    SAME_LINEARS,
    TIMESTEP_MLP,
    TWO_LINEARS,
    Fusion,
    Rule,
    attention,
    fuse,
    keep,
    linears,
    nest,
    parameter,
    rename,
    rename_each,
    swap,
    within,
)
from adapterctl.errors import Code, UnsupportedError
from adapterctl.tensors import Shape, views


# Stable Diffusion 3 and 3.5, whose native names are those of Stability's MMDiT.
def _turn_text_modulation(update: Update) -> Update:
    """In the last block, the text's modulation is only a shift and a scale, which diffusers swaps."""
    if len(update.shape) != 2:
        message = f"{''.join(update.sources[:1])} changes only a bias, whose order differs in the last block"
        raise UnsupportedError(message, code=Code.LOSSY_CONVERSION, hint="Leave it out with --exclude.")
    return swap_halves(update) if update.shape[0] == 2 * update.shape[1] else update


_TEXT_MODULATION = rename("context_block.adaLN_modulation.1", "norm1_context.linear")
_SD3_BLOCK = (
    *nest("x_block.attn", "attn", attention("qkv", "proj", "ln_{}")),
    *nest("x_block.attn2", "attn2", attention("qkv", "proj", "ln_{}")),
    *nest("context_block.attn", "attn", attention("qkv", "proj", "ln_{}", is_text=True)),
    *nest("x_block.mlp", "ff", FC_MLP),
    *nest("context_block.mlp", "ff_context", FC_MLP),
    rename("x_block.adaLN_modulation.1", "norm1.linear"),
    replace(_TEXT_MODULATION, test=lambda update: len(update.shape) == 2, turn=_turn_text_modulation),
)

SD3 = Denoiser(
    "Stable Diffusion 3",
    (
        *nest("joint_blocks.*", "transformer_blocks.*", _SD3_BLOCK),
        *nest("t_embedder", "time_text_embed.timestep_embedder", TIMESTEP_MLP),
        *nest("y_embedder", "time_text_embed.text_embedder", TIMESTEP_MLP),
        rename("x_embedder.proj", "pos_embed.proj"),
        parameter("pos_embed", "pos_embed.pos_embed"),
        *keep("context_embedder"),
        rename("final_layer.linear", "proj_out"),
        swap("final_layer.adaLN_modulation.1", "norm_out.linear"),
    ),
    name="sd3",
    classes="SD3Transformer",
    in_header=r"sd3|stablediffusionv?3",
    releases={1536: (24,), 2432: (38,)},
    encoders={"text_encoder": "clip_l", "text_encoder_2": "clip_g", "text_encoder_3": "t5xxl"},
    comfy_reads=("transformer.", "base_model.model.", "lora_transformer_", "lycoris_"),
)


# AuraFlow, whose native names are fal's.
_AURA_MLP = (rename("c_fc1", "linear_1"), rename("c_fc2", "linear_2"), rename("c_proj", "out_projection"))
_DOUBLE_BLOCK = (
    *within("attn", (*attention("w2{}", "w2o"), *attention("w1{}", "w1o", is_text=True))),
    *nest("mlpX", "ff", _AURA_MLP),
    *nest("mlpC", "ff_context", _AURA_MLP),
    *rename_each({"modX.1": "norm1.linear", "modC.1": "norm1_context.linear"}),
)
_SINGLE_BLOCK = (
    *within("attn", attention("w1{}", "w1o")),
    *nest("mlp", "ff", _AURA_MLP),
    rename("modCX.1", "norm1.linear"),
)

AURA_FLOW = Denoiser(
    "AuraFlow",
    (
        *nest("double_layers.*", "joint_transformer_blocks.*", _DOUBLE_BLOCK),
        *nest("single_layers.*", "single_transformer_blocks.*", _SINGLE_BLOCK),
        *nest("t_embedder", "time_step_proj", TIMESTEP_MLP),
        rename("cond_seq_linear", "context_embedder"),
        rename("init_x_linear", "pos_embed.proj"),
        parameter("positional_encoding", "pos_embed.pos_embed"),
        parameter("register_tokens"),
        rename("final_linear", "proj_out"),
        swap("modF.1", "norm_out.linear"),
    ),
    name="auraflow",
    classes="AuraFlowTransformer",
    stacks=("joint_transformer_blocks", "single_transformer_blocks"),
    releases={3072: (4, 32)},
    encoders={"text_encoder": "pile_t5xl"},
    comfy_reads=("transformer.",),
)


# Qwen-Image, whose makers use diffusers' names. Single files of version 2.1 fuse the MLP's inputs.
_QWEN_ENDS = (
    *keep("img_in", "norm_out.linear", "proj_out"),
    *within("time_text_embed.timestep_embedder", SAME_LINEARS),
)
_QWEN_BLOCK = (
    *within(
        "attn", (*SAME_ATTENTION, *attention("add_{}_proj", "to_add_out", "norm_added_{}", is_text=True))
    ),
    *within("img_mlp txt_mlp", keep("net.0.proj", "net.2")),
    *keep("img_mod.1", "txt_mod.1"),
)
_BLOCK_21 = (
    *within("attn", SAME_ATTENTION),
    *within("img_mlp", (fuse("gate_up", "gate_layer", "proj", inputs=None), *keep("out"))),
)
QWEN_IMAGE = Denoiser(
    "Qwen-Image",
    (
        *within("transformer_blocks.*", _QWEN_BLOCK),
        *_QWEN_ENDS,
        *keep("txt_in", "txt_norm", "time_text_embed.addition_t_embedding"),
    ),
    name="qwen-image",
    classes="QwenImageTransformer",
    in_header=r"qwenimage(?!21)",
    releases={3072: (60,)},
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
        *within("transformer_blocks.*", _BLOCK_21),
        *_QWEN_ENDS,
        *keep("txt_in.text_norm", "txt_in.in_layer", "txt_in.out_layer", "modulation.1"),
    ),
    name="qwen-image-21",
    classes="QwenImage21Transformer",
    releases={4096: (32,)},
    is_trained_under_diffusers_names=True,
    comfy_reads=None,
    diffusers_reads=(
        Reads(r"diffusion_model\.(?!.*gate_up)", ANY_ENDING),
        Reads(r"(?!transformer\.|base_model|.*gate_up)", ["lora_A.default"]),
    ),
)


# Lumina 2, and Z-Image, whose single files have the same native names.

_Z_ATTENTION = attention("qkv", "out", "{}_norm")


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
    _Grouped("attention.qkv", QKV, shares=(3, 1, 1), inputs=3),
    *nest("attention", "attn", _Z_ATTENTION[1:]),
    *within("feed_forward", linears("w1", "w2", "w3")),
    rename("attention_norm2", "norm2"),
    *keep("ffn_norm1", "ffn_norm2"),
)
_MODULATED = (
    *_LUMINA_BLOCK,
    rename("adaLN_modulation.1", "norm1.linear"),
    rename("attention_norm1", "norm1.norm"),
)
_GATED_MLP = within("feed_forward", keep("w1", "w2", "w3"))
_FOUR_NORMS = keep("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")
_Z_BLOCK = (*within("attention", _Z_ATTENTION), *_GATED_MLP, *_FOUR_NORMS, *keep("adaLN_modulation.0"))
_Z_OWN = r"(?!.*(qkv|attention.out)$)(layers|noise_refiner|context_refiner|all_|t_embedder|cap_embedder)"

Z_IMAGE = Denoiser(
    "Z-Image",
    (
        *within("layers.* noise_refiner.* context_refiner.*", _Z_BLOCK),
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
    is_trained_under_diffusers_names=True,
    comfy_reads=("transformer.", "diffusion_model.", "lycoris_", ""),
    diffusers_loads_lokr=True,
    diffusers_reads=(
        Reads(rf"(lora_unet_|diffusion_model\.){_Z_OWN}", ANY_ENDING),
        Reads(_Z_OWN, ["lora_A.default"]),
        Reads(r"lora_unet_.*attention_(qkv|out)$", KOHYA_ENDINGS),
    ),
)
LUMINA2 = Denoiser(
    "Lumina 2",
    (
        *within("layers.* noise_refiner.*", _MODULATED),
        *within("context_refiner.*", (*_LUMINA_BLOCK, rename("attention_norm1", "norm1"))),
        *nest("t_embedder", "time_caption_embed.timestep_embedder", TIMESTEP_MLP),
        *nest("cap_embedder", "time_caption_embed.caption_embedder", keep("0", "1")),
        *keep("x_embedder"),
        *nest("final_layer", "norm_out", linears("adaLN_modulation.1", "linear")),
    ),
    name="lumina2",
    classes="Lumina2Transformer",
    in_header="lumina",
    stacks=("layers",),
    releases={2304: (26,)},
    diffusers_reads=(Reads(r"diffusion_model\.(layers|\w+_refiner)\.", PEFT_ENDING, per_block=7),),
)


# Ideogram 4 and 4.6, whose native names differ from diffusers' only in the attention.

_IDEOGRAM_BLOCK = (*within("attention", attention("qkv", "o", "norm_{}")), *_GATED_MLP, *_FOUR_NORMS)

IDEOGRAM4 = Denoiser(
    "Ideogram 4",
    (
        *within("layers.*", (*_IDEOGRAM_BLOCK, *keep("adaln_modulation"))),
        *keep("input_proj", "llm_cond_norm", "llm_cond_proj", "t_embedding.mlp_in", "t_embedding.mlp_out"),
        *keep("adaln_proj", "embed_image_indicator", "final_layer.linear", "final_layer.adaln_modulation"),
        *keep("ref_latent_proj", "reference_latent_indicator"),
    ),
    name="ideogram4",
    classes="Ideogram46?Transformer",
    stacks=("layers",),
    releases={4608: (34,)},
    not_linear="embed_image_indicator|reference_latent_indicator",
    diffusers_reads=(Reads(r"(diffusion_model|conditional_transformer)\.layers\.(?!.*to_)", ANY_ENDING),),
)
# ERNIE-Image, whose makers use diffusers' names.
ERNIE_IMAGE = Denoiser(
    "ERNIE-Image",
    (
        *within("layers.*.self_attention", SAME_ATTENTION),
        *within(
            "layers.*", keep("mlp.gate_proj", "mlp.up_proj", "mlp.linear_fc2", "adaLN_sa_ln", "adaLN_mlp_ln")
        ),
        *keep("x_embedder.proj", "text_proj", "time_embedding.linear_1", "time_embedding.linear_2"),
        *keep("adaLN_modulation.1", "final_norm.linear", "final_linear"),
    ),
    name="ernie-image",
    classes="ErnieImageTransformer",
    comfy_reads=("transformer.",),
    diffusers_reads=(Reads(r"diffusion_model\.|base_model\.model\.(?!diffusion_model)", PEFT_ENDING),),
)


# Krea 2, whose native names are those of Krea's own code.
_TABLE_ROWS = 6


@dataclass(frozen=True)
class _Table(Rule):
    """One vector in the native code, and a row for each of its parts in diffusers."""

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
    *within("attn", (*attention("w{}", "wo"), rename("gate", "to_gate"))),
    *(parameter(f"attn.qknorm.{part}norm.scale", f"attn.norm_{part}") for part in "qk"),
    *nest("mlp", "ff", keep("gate", "up", "down")),
    parameter("prenorm.scale", "norm1"),
    parameter("postnorm.scale", "norm2"),
)

KREA2 = Denoiser(
    "Krea 2",
    (
        *nest("blocks.*", "transformer_blocks.*", _KREA_BLOCK),
        _Table("blocks.*.mod.lin", ("transformer_blocks.*.scale_shift_table",), "dotted"),
        *nest("txtfusion", "text_fusion", within("layerwise_blocks.* refiner_blocks.*", _KREA_BLOCK)),
        rename("txtfusion.projector", "text_fusion.projector"),
        *rename_each({"first": "img_in", "tproj.1": "time_mod_proj", "last.linear": "final_layer.linear"}),
        *nest("tmlp", "time_embed", TWO_LINEARS),
        *nest("txtmlp", "txt_in", (parameter("0.scale", "norm"), *linears("1", "3"))),
        parameter("last.norm.scale", "final_layer.norm"),
        parameter("last.modulation.lin", "final_layer.scale_shift_table"),
    ),
    name="krea2",
    classes="Krea2Transformer",
    releases={6144: (28,)},
    comfy_reads=("transformer.", "diffusion_model.", "lycoris_", ""),
    diffusers_reads=(
        Reads(r"(diffusion_model\.|base_model\.model\.)+(blocks|txt[fm]|first|last|tmlp|tproj)", PEFT_ENDING),
    ),
)


# HiDream-I1, whose makers use diffusers' names.
_HIDREAM_ATTENTION = ("to_q", "to_k", "to_v", "to_out", "q_rms_norm", "k_rms_norm")
_HIDREAM_BLOCK = (
    *keep(*(f"attn1.{name}{stream}" for name in _HIDREAM_ATTENTION for stream in ("", "_t"))),
    *within("ff_i ff_i.shared_experts ff_i.experts.* ff_t", keep("w1", "w2", "w3")),
    *keep("ff_i.gate", "adaLN_modulation.1"),
)

HIDREAM = Denoiser(
    "HiDream",
    (
        *within("double_stream_blocks.*.block single_stream_blocks.*.block", _HIDREAM_BLOCK),
        *within("t_embedder.timestep_embedder p_embedder.pooled_embedder", SAME_LINEARS),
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
    *nest("attn", "attn1", attention("qkv", "proj")),
    *nest("cross_attn", "attn2", rename_each({"q_linear": "to_q", "proj": "to_out.0"})),
    fuse("cross_attn.kv_linear", "attn2.to_k", "attn2.to_v", inputs=None),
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
        *nest("y_embedder.y_proj", "caption_projection", linears("fc1", "fc2")),
        rename("attention_y_norm", "caption_norm"),
        rename("final_layer.linear", "proj_out"),
        parameter("final_layer.scale_shift_table", "scale_shift_table"),
    ),
    name="sana",
    classes="SanaTransformer",
    releases={2240: (60,)},
    comfy_reads=None,
)
