"""Krea 2, whose native names are those of Krea's own code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from adapterctl.adapters.update import Difference, Update
from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import Rule, keep, nest, parameter, rename
from adapterctl.tensors import views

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


_BLOCK = (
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
            "blocks.*", "transformer_blocks.*", (*_BLOCK, _Table("mod.lin", ("scale_shift_table",), "dotted"))
        ),
        *nest("txtfusion.layerwise_blocks.*", "text_fusion.layerwise_blocks.*", _BLOCK),
        *nest("txtfusion.refiner_blocks.*", "text_fusion.refiner_blocks.*", _BLOCK),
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
