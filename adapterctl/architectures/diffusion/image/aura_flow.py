"""AuraFlow, whose native names are fal's."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.rules import TIMESTEP_MLP, nest, parameter, rename, swap

_MLP = (rename("c_fc1", "linear_1"), rename("c_fc2", "linear_2"), rename("c_proj", "out_projection"))
_IMAGE = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_TEXT = {"q": "add_q_proj", "k": "add_k_proj", "v": "add_v_proj", "o": "to_add_out"}
_DOUBLE_BLOCK = (
    *(rename(f"attn.w2{part}", f"attn.{name}") for part, name in _IMAGE.items()),
    *(rename(f"attn.w1{part}", f"attn.{name}") for part, name in _TEXT.items()),
    *nest("mlpX", "ff", _MLP),
    *nest("mlpC", "ff_context", _MLP),
    rename("modX.1", "norm1.linear"),
    rename("modC.1", "norm1_context.linear"),
)
_SINGLE_BLOCK = (
    *(rename(f"attn.w1{part}", f"attn.{name}") for part, name in _IMAGE.items()),
    *nest("mlp", "ff", _MLP),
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
