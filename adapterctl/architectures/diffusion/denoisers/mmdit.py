"""The image families that follow MMDiT, with separate weights for text and image in a block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from adapterctl.adapters.kinds.rows import swap_halves
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.family import ANY_ENDING, KOHYA_ENDINGS, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import (
    FC_MLP,
    TIMESTEP_MLP,
    Rule,
    fuse,
    keep,
    nest,
    parameter,
    rename,
    swap,
)
from adapterctl.errors import Code, UnsupportedError


# Stable Diffusion 3 and 3.5, whose native names are those of Stability's MMDiT.
@dataclass(frozen=True)
class _TextModulation(Rule):
    """The text's modulation. In the last block it is only a shift and a scale, which diffusers swaps."""

    moves_rows = True

    def accepts(self, update: Update) -> bool:
        return len(update.shape) == 2

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        return {self.modules[0]: self.to_native({self.modules[0]: update})}

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        update = updates[self.modules[0]]
        if not self.accepts(update):
            raise UnsupportedError(
                f"{self.modules[0]} changes only a bias, whose order differs in the last block",
                code=Code.LOSSY_CONVERSION,
                hint="Leave it out with --exclude.",
            )
        return swap_halves(update) if update.shape[0] == 2 * update.shape[1] else update


_SD3_ATTENTION = (
    fuse("qkv", "to_q", "to_k", "to_v"),
    rename("proj", "to_out.0"),
    rename("ln_q", "norm_q"),
    rename("ln_k", "norm_k"),
)
_TEXT_ATTENTION = (
    fuse("qkv", "add_q_proj", "add_k_proj", "add_v_proj"),
    rename("proj", "to_add_out"),
    rename("ln_q", "norm_added_q"),
    rename("ln_k", "norm_added_k"),
)
_SD3_BLOCK = (
    *nest("x_block.attn", "attn", _SD3_ATTENTION),
    *nest("x_block.attn2", "attn2", _SD3_ATTENTION),
    *nest("context_block.attn", "attn", _TEXT_ATTENTION),
    *nest("x_block.mlp", "ff", FC_MLP),
    *nest("context_block.mlp", "ff_context", FC_MLP),
    rename("x_block.adaLN_modulation.1", "norm1.linear"),
    _TextModulation("context_block.adaLN_modulation.1", ("norm1_context.linear",)),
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
_IMAGE = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_TEXT = {"q": "add_q_proj", "k": "add_k_proj", "v": "add_v_proj", "o": "to_add_out"}
_DOUBLE_BLOCK = (
    *(rename(f"attn.w2{part}", f"attn.{name}") for part, name in _IMAGE.items()),
    *(rename(f"attn.w1{part}", f"attn.{name}") for part, name in _TEXT.items()),
    *nest("mlpX", "ff", _AURA_MLP),
    *nest("mlpC", "ff_context", _AURA_MLP),
    rename("modX.1", "norm1.linear"),
    rename("modC.1", "norm1_context.linear"),
)
_SINGLE_BLOCK = (
    *(rename(f"attn.w1{part}", f"attn.{name}") for part, name in _IMAGE.items()),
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
_QWEN_ATTENTION = keep("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "attn.norm_q", "attn.norm_k")
_ENDS = keep(
    "img_in", "norm_out.linear", "proj_out", *(f"time_text_embed.timestep_embedder.linear_{n}" for n in "12")
)
_QWEN_BLOCK = (
    *_QWEN_ATTENTION,
    *keep("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"),
    *keep("attn.norm_added_q", "attn.norm_added_k"),
    *keep(
        *(f"{side}_{name}" for side in ("img", "txt") for name in ("mod.1", "mlp.net.0.proj", "mlp.net.2"))
    ),
)
_BLOCK_21 = (
    *_QWEN_ATTENTION,
    fuse("img_mlp.gate_up", "img_mlp.gate_layer", "img_mlp.proj", inputs=None),
    *keep("img_mlp.out"),
)

QWEN_IMAGE = Denoiser(
    "Qwen-Image",
    (
        *nest("transformer_blocks.*", "transformer_blocks.*", _QWEN_BLOCK),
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
