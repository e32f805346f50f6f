"""The families that are built in. Where several give the same result, the first is used."""

from __future__ import annotations

import functools
import importlib
import re

from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.text_encoders import CLIP, LANGUAGE_MODEL, T5
from adapterctl.errors import UsageError

_FILES = ("stable_diffusion", "flux", "mmdit", "image", "video")
TEXT_ENCODERS: list[TextEncoder] = [CLIP, T5, LANGUAGE_MODEL]

# Vision and language models have `blocks.0.attn.qkv` and `layers.0.self_attn.q_proj` too, but none of these.
_ONLY_IN_DENOISERS = re.compile(
    r"[a-z]_block|(double|single)_layers|_refiner|to_[qkv]|ada(ln|LN)|cross_attn|self_attn.([qkvo]$|output)"
    r"|ffn.[02]$|modulation|qkv_[xy]|txtfusion"
)


@functools.cache
def list_denoisers() -> list[Denoiser]:
    """The families of each file, in order. They are built on first use, which language models never need."""
    modules = [importlib.import_module(f"{__package__}.denoisers.{name}") for name in _FILES]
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
