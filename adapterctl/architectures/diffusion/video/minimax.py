"""MiniMax-H3, whose native names are MiniMax's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.family import ANY_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import Fusion, keep, nest, rename, swap
from adapterctl.tensors import views

_HEAD_WIDTH = 128
_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")


def _is_by_diffsynth(update: Update) -> bool:
    return any(".lora_B.default." in key for key in update.sources)


@dataclass(frozen=True)
class _Interleaved(Fusion):
    """DiffSynth trains on MiniMax's own shards, in which each head has its query, key and value together."""

    def is_spelled_in(self, update: Update) -> bool:
        return _is_by_diffsynth(update) and super().is_spelled_in(update)

    def accepts(self, update: Update) -> bool:
        fits = update.as_lora() is not None and update.is_additive and not update.needs_bias
        return fits and _is_by_diffsynth(update) and not update.shape[0] % (3 * _HEAD_WIDTH)

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        return super().to_diffusers(_regroup(update, update.shape[0] // (3 * _HEAD_WIDTH)))

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        return _regroup(super().to_native(updates), 3)


@dataclass(frozen=True)
class _Stacked(Fusion):
    def is_spelled_in(self, update: Update) -> bool:
        return not _is_by_diffsynth(update) and super().is_spelled_in(update)

    def accepts(self, update: Update) -> bool:
        return not _is_by_diffsynth(update) and super().accepts(update)


def _regroup(update: Update, groups: int) -> Update:
    """The first head of each of B's `groups`, then the second of each, and so on."""
    lora = update.as_lora()
    assert lora is not None
    heads = views.reshape(lora.b, (groups, lora.b.rows // (groups * _HEAD_WIDTH), _HEAD_WIDTH * lora.rank))
    return replace(lora, b=views.reshape(views.permute(heads, (1, 0, 2)), lora.b.shape))


_BLOCK = (
    _Stacked("attn.qkv_proj", _QKV, shares=(1, 1, 1), inputs=None),
    _Interleaved("attn.qkv_proj", _QKV, "none", shares=(1, 1, 1), inputs=None),
    rename("attn.out_proj", "attn.to_out.0"),
    *(rename(f"attn.{part}_norm", f"attn.norm_{part}") for part in "qk"),
    swap("mlp.fc1", "ff.net.0.proj"),
    rename("mlp.fc2", "ff.net.2"),
    *keep("norm1", "norm2", "adaln_proj.linear"),
)

MINIMAX_H3 = Denoiser(
    "MiniMax-H3",
    (
        *nest("blocks.*", "transformer_blocks.*", _BLOCK),
        *nest("token_refiner.blocks.*", "token_refiner.refiner_blocks.*", _BLOCK),
        *keep("token_refiner.final_norm"),
        rename("time_embedder.proj_in", "time_embedder.linear_1"),
        rename("time_embedder.proj_out", "time_embedder.linear_2"),
        rename("video_patch_proj", "proj_in"),
        rename("audio_patch_proj", "audio_proj_in"),
        rename("condition_proj", "context_embedder"),
        rename("final_layer.norm", "norm_out.norm"),
        rename("final_layer.adaln_proj.linear", "norm_out.linear"),
        rename("final_layer.video_out", "proj_out"),
        rename("final_layer.audio_out", "audio_proj_out"),
    ),
    name="minimax-h3",
    classes="MiniMaxH3Transformer",
    releases={5376: (50,)},
    encoders={"text_encoder": "llm"},
    header_alpha="alpha",
    diffusers_reads=(
        Reads(r"(diffusion_model\.|lora_unet_)?(?!transformer|lora_|lycoris_|base_model)", ANY_ENDING),
        Reads(r"(?!transformer\.|base_model)", ["lora_A.default"]),
    ),
)
