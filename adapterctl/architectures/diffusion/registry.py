"""The families that are built in. Where several give the same result, the first is used."""

from __future__ import annotations

import functools
import importlib
import re

from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.text import clip, language, t5
from adapterctl.errors import UsageError

_IMAGE = "stable_diffusion flux flux2 flux3 sd3 aura_flow qwen_image lumina ideogram ernie krea hidream sana"
_VIDEO = "wan hunyuan ltx mochi cosmos minimax ace_step cog"
TEXT_ENCODERS: list[TextEncoder] = [clip.CLIP, t5.T5, language.LANGUAGE_MODEL]

# Vision and language models have `blocks.0.attn.qkv` and `layers.0.self_attn.q_proj` too, but none of these.
_ONLY_IN_DENOISERS = re.compile(
    r"[a-z]_block|(double|single)_layers|_refiner|to_[qkv]|ada(ln|LN)|cross_attn|self_attn.([qkvo]$|output)"
    r"|ffn.[02]$|modulation|qkv_[xy]|txtfusion"
)


@functools.cache
def list_denoisers() -> list[Denoiser]:
    """The families of each file, in order. They are built on first use, which language models never need."""
    files = [*(f"image.{name}" for name in _IMAGE.split()), *(f"video.{name}" for name in _VIDEO.split())]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in files]
    return [value for module in modules for value in vars(module).values() if isinstance(value, Denoiser)]


def get_denoiser(name: str) -> Denoiser:
    for family in list_denoisers():
        if family.name == name.lower():
            return family
    names = ", ".join(sorted(family.name for family in list_denoisers()))
    raise UsageError(f"--family {name} is not known", hint=f"Use one of: {names}.")


def find_text_encoder(path: str) -> TextEncoder | None:
    return next((encoder for encoder in TEXT_ENCODERS if encoder.find_module(path)), None)


def is_denoiser_module(path: str, only_native: bool = False) -> bool:
    """Whether a denoiser has this module, and no other kind of model. `only_native` bars diffusers' names."""
    if not _ONLY_IN_DENOISERS.search(path):
        return False
    if any(family.find_module(path) for family in list_denoisers()):
        return not only_native
    return any(family.list_rules_for_native(path) for family in list_denoisers())
