"""The families that are built in. Where several give the same result, the first is used."""

from __future__ import annotations

import re

from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.image import (
    aura_flow,
    ernie,
    flux,
    flux2,
    flux3,
    hidream,
    ideogram,
    krea,
    lumina,
    qwen_image,
    sana,
    sd3,
    stable_diffusion,
)
from adapterctl.architectures.diffusion.text import clip, language, t5
from adapterctl.architectures.diffusion.video import ace_step, cog, cosmos, hunyuan, ltx, minimax, mochi, wan
from adapterctl.errors import UsageError

DENOISERS: list[Denoiser] = [
    stable_diffusion.UNET,
    *(flux.FLUX, flux.CHROMA, flux2.FLUX2, flux3.FLUX3, sd3.SD3, aura_flow.AURA_FLOW),
    *(qwen_image.QWEN_IMAGE, qwen_image.QWEN_IMAGE_21, lumina.Z_IMAGE, lumina.LUMINA2),
    *(ideogram.IDEOGRAM4, ernie.ERNIE_IMAGE, krea.KREA2, hidream.HIDREAM, sana.SANA),
    *(wan.WAN, wan.HELIOS, hunyuan.HUNYUAN_VIDEO, ltx.LTX, ltx.LTX2, mochi.MOCHI),
    *(cosmos.COSMOS2, cosmos.ANIMA, cosmos.COSMOS1, minimax.MINIMAX_H3, ace_step.ACE_STEP, cog.COG),
]
TEXT_ENCODERS: list[TextEncoder] = [clip.CLIP, t5.T5, language.LANGUAGE_MODEL]

# Vision and language models have `blocks.0.attn.qkv` and `layers.0.self_attn.q_proj` too, but none of these.
_ONLY_IN_DENOISERS = re.compile(
    r"[a-z]_block|(double|single)_layers|_refiner|to_[qkv]|ada(ln|LN)|cross_attn|self_attn.([qkvo]$|output)"
    r"|ffn.[02]$|modulation|qkv_[xy]|txtfusion"
)


def get_denoiser(name: str) -> Denoiser:
    for family in DENOISERS:
        if family.name == name.lower():
            return family
    names = ", ".join(sorted(family.name for family in DENOISERS))
    raise UsageError(f"--family {name} is not known", hint=f"Use one of: {names}.")


def find_text_encoder(path: str) -> TextEncoder | None:
    return next((encoder for encoder in TEXT_ENCODERS if encoder.find_module(path)), None)


def is_denoiser_module(path: str, only_native: bool = False) -> bool:
    """Whether a denoiser has this module, and no other kind of model. `only_native` bars diffusers' names."""
    if not _ONLY_IN_DENOISERS.search(path):
        return False
    if any(family.find_module(path) for family in DENOISERS):
        return not only_native
    return any(family.list_rules_for_native(path) for family in DENOISERS)
