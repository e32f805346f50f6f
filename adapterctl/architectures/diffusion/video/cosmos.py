"""NVIDIA's Cosmos, whose two generations share a class in diffusers, and Anima, built on the second."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import keep, nest, parameter, rename

_MLP = (rename("layer1", "net.0.proj"), rename("layer2", "net.2"))
_MODULATION = (rename("1", "linear_1"), rename("2", "linear_2"))
_ENDS = (
    *nest("t_embedder.1", "time_embed.t_embedder", keep("linear_1", "linear_2")),
    rename("x_embedder.proj.1", "patch_embed.proj"),
    rename("final_layer.linear", "proj_out"),
)
_ATTENTION_1 = (
    *(rename(f"to_{part}.0", f"to_{part}") for part in "qkv"),
    *(rename(f"to_{part}.1", f"norm_{part}") for part in "qk"),
    *keep("to_out.0"),
)
_BLOCK_1 = (
    *nest("blocks.0.block.attn", "attn1", _ATTENTION_1),
    *nest("blocks.1.block.attn", "attn2", _ATTENTION_1),
    *nest("blocks.2.block", "ff", _MLP),
    *(rule for n in range(3) for rule in nest(f"blocks.{n}.adaLN_modulation", f"norm{n + 1}", _MODULATION)),
)
_ATTENTION_2 = (
    *(rename(f"{part}_proj", f"to_{part}") for part in "qkv"),
    *(rename(f"{part}_norm", f"norm_{part}") for part in "qk"),
    rename("output_proj", "to_out.0"),
)
_BLOCK_2 = (
    *nest("self_attn", "attn1", _ATTENTION_2),
    *nest("cross_attn", "attn2", _ATTENTION_2),
    *nest("mlp", "ff", _MLP),
    *nest("adaln_modulation_self_attn", "norm1", _MODULATION),
    *nest("adaln_modulation_cross_attn", "norm2", _MODULATION),
    *nest("adaln_modulation_mlp", "norm3", _MODULATION),
)
_RULES_2 = (
    *nest("blocks.*", "transformer_blocks.*", _BLOCK_2),
    *nest("final_layer.adaln_modulation", "norm_out", _MODULATION),
    rename("t_embedding_norm", "time_embed.norm"),
    *_ENDS,
)
_TEXT_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")
_TEXT_CONDITIONER = keep(
    *(f"blocks.*.{kind}_attn.{name}" for kind in ("self", "cross") for name in _TEXT_ATTENTION),
    *(f"blocks.*.{name}" for name in ("norm_self_attn", "norm_cross_attn", "norm_mlp", "mlp.0", "mlp.2")),
    *("embed", "in_proj", "out_proj", "norm"),
)

COSMOS2 = Denoiser(
    "Cosmos Predict 2",
    (*_RULES_2, *keep("crossattn_proj.0")),
    name="cosmos2",
    classes="CosmosTransformer",
    in_header="cosmos(predict)?2",
    releases={2048: (28,), 5120: (36,)},
    encoders={"text_encoder": "t5xxl"},
)
ANIMA = Denoiser(
    "Anima",
    (*_RULES_2, *nest("llm_adapter", "text_conditioner", _TEXT_CONDITIONER)),
    name="anima",
    classes="CosmosTransformer|AnimaTextConditioner",
    in_header="^anima(?!te)",
    releases={2048: (28,)},
    encoders={"text_encoder": "llm"},
    not_linear=r"\.embed$",
    diffusers_reads=(Reads(r"diffusion_model\.(?!transformer_blocks)", PEFT_ENDING),),
)
COSMOS1 = Denoiser(
    "Cosmos 1",
    (
        *nest("blocks.block*", "transformer_blocks.*", _BLOCK_1),
        *nest("final_layer.adaLN_modulation", "norm_out", _MODULATION),
        *nest("extra_pos_embedder", "learnable_pos_embed", (parameter(f"pos_emb_{axis}") for axis in "thw")),
        rename("affline_norm", "time_embed.norm"),
        *_ENDS,
    ),
    name="cosmos1",
    classes="CosmosTransformer",
    releases={4096: (28,), 5120: (36,)},
    telling_module="learnable_pos_embed.",
    encoders={"text_encoder": "t5xxl"},
)
