"""CogVideoX and CogView 4, for which diffusers knows no native names.

They are listed so that their adapters are not taken for those of Mochi, LTX or Cosmos, which look alike.
"""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import Denoiser

_BLOCK = (
    *(f"attn1.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0")),
    *("ff.net.0.proj", "ff.net.2", "norm1.linear", "norm2.linear"),
)

COG = Denoiser(
    "CogVideoX and CogView 4",
    (),
    (*(f"transformer_blocks.*.{name}" for name in _BLOCK), "patch_embed.proj", "norm_out.linear", "proj_out"),
    name="cog",
    classes="(CogVideoX|CogView4)Transformer",
    in_header="cogvi",
    releases={1920: (30,), 3072: (42,), 4096: (30,)},
    encoders={"text_encoder": "t5xxl"},
    comfy_reads=None,
)
