"""Sana, whose native names are NVIDIA's."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.rules import TIMESTEP_MLP, fuse, nest, parameter, rename

_BLOCK = (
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
        *nest("blocks.*", "transformer_blocks.*", _BLOCK),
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
