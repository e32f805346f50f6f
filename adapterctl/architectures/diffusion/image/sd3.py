"""Stable Diffusion 3 and 3.5, whose native names are those of Stability's MMDiT."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from adapterctl.adapters.kinds.rows import swap_halves
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.rules import (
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


@dataclass(frozen=True)
class _TextModulation(Rule):
    """The last block has only a shift and a scale for the text, which diffusers swaps."""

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


_ATTENTION = (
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
_MLP = (rename("fc1", "net.0.proj"), rename("fc2", "net.2"))
_BLOCK = (
    *nest("x_block.attn", "attn", _ATTENTION),
    *nest("x_block.attn2", "attn2", _ATTENTION),
    *nest("context_block.attn", "attn", _TEXT_ATTENTION),
    *nest("x_block.mlp", "ff", _MLP),
    *nest("context_block.mlp", "ff_context", _MLP),
    rename("x_block.adaLN_modulation.1", "norm1.linear"),
    _TextModulation("context_block.adaLN_modulation.1", ("norm1_context.linear",)),
)

SD3 = Denoiser(
    "Stable Diffusion 3",
    (
        *nest("joint_blocks.*", "transformer_blocks.*", _BLOCK),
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
