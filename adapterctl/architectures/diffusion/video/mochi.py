"""Mochi 1, whose native names are Genmo's."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.rules import TIMESTEP_MLP, fuse, keep, nest, parameter, rename, swap

_BLOCK = (
    fuse("attn.qkv_x", "attn1.to_q", "attn1.to_k", "attn1.to_v"),
    fuse("attn.qkv_y", "attn1.add_q_proj", "attn1.add_k_proj", "attn1.add_v_proj", inputs=None),
    rename("attn.proj_x", "attn1.to_out.0"),
    rename("attn.proj_y", "attn1.to_add_out"),
    *(rename(f"attn.{part}_norm_x", f"attn1.norm_{part}") for part in "qk"),
    *(rename(f"attn.{part}_norm_y", f"attn1.norm_added_{part}") for part in "qk"),
    swap("mlp_x.w1", "ff.net.0.proj"),
    swap("mlp_y.w1", "ff_context.net.0.proj"),
    rename("mlp_x.w2", "ff.net.2"),
    rename("mlp_y.w2", "ff_context.net.2"),
    rename("mod_x", "norm1.linear"),
    # The last block only scales the text, which is narrower than the video.
    rename("mod_y", "norm1_context.linear", fits=lambda rows, columns: rows > columns),
    rename("mod_y", "norm1_context.linear_1", fits=lambda rows, columns: rows <= columns),
)

MOCHI = Denoiser(
    "Mochi 1",
    (
        *nest("blocks.*", "transformer_blocks.*", _BLOCK),
        *nest("t_embedder", "time_embed.timestep_embedder", TIMESTEP_MLP),
        *nest("t5_y_embedder", "time_embed.pooler", keep("to_q", "to_kv", "to_out")),
        rename("t5_yproj", "time_embed.caption_proj"),
        rename("x_embedder.proj", "patch_embed.proj"),
        parameter("pos_frequencies"),
        rename("final_layer.linear", "proj_out"),
        swap("final_layer.mod", "norm_out.linear"),
    ),
    name="mochi",
    classes="MochiTransformer",
    releases={3072: (48,)},
    encoders={"text_encoder": "t5xxl"},
    comfy_reads_natives=("",),
)
