"""ACE-Step 1.5, a music model. Its denoiser is under `decoder` in single files, but not in LoRAs."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import alias, keep, nest, parameter, rename

_ATTENTION = (
    *(rename(f"{part}_proj", f"to_{part}") for part in "qkv"),
    *(rename(f"{part}_norm", f"norm_{part}") for part in "qk"),
    rename("o_proj", "to_out.0"),
)
_BLOCK = (
    *nest("self_attn", "self_attn", _ATTENTION),
    *nest("cross_attn", "cross_attn", _ATTENTION),
    *keep("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "self_attn_norm", "cross_attn_norm", "mlp_norm"),
    parameter("scale_shift_table"),
)
_DECODER = (
    *nest("layers.*", "layers.*", _BLOCK),
    *keep(*(f"time_embed{r}.{name}" for r in ("", "_r") for name in ("linear_1", "linear_2", "time_proj"))),
    *keep("condition_embedder", "norm_out"),
    rename("proj_in.1", "proj_in_conv"),
    rename("proj_out.1", "proj_out_conv"),
    parameter("scale_shift_table"),
)

ACE_STEP = Denoiser(
    "ACE-Step",
    (*nest("decoder", "", _DECODER), *alias(_DECODER)),
    name="ace-step",
    classes="AceStepTransformer",
    encoders={"text_encoder": "llm"},
    not_linear="proj_out_conv",
    diffusers_reads=(Reads(r"(base_model\.model\.)?layers\.\d+\.\w+_attn\.\w_proj", PEFT_ENDING),),
)
