"""The families that are built in. Where several give the same result, the first is used."""

from __future__ import annotations

import functools
import importlib
import re
from collections import Counter
from collections.abc import Mapping

from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.text_encoders import CLIP, LANGUAGE_MODEL, T5
from adapterctl.errors import UsageError
from adapterctl.tensors.ref import Shape

_FILES = ("stable_diffusion", "flux", "image", "video")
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


# By the width that tells them apart: that of the text for a UNet, and that of the blocks for the others.
_RELEASES = {
    "sd": {768: "SD 1.5", 1024: "SD 2", 1280: "SDXL Refiner", 2048: "SDXL"},
    "sd3": {1536: "SD3 Medium", 2432: "SD3.5 Large"},
    "wan": {1536: "Wan 1.3B", 3072: "Wan 5B", 5120: "Wan 14B"},
    "flux2": {3072: "Flux.2 Klein 4B", 4096: "Flux.2 Klein 9B", 6144: "Flux.2 Dev"},
    "ltx": {2048: "LTX-Video 2B", 4096: "LTX-Video 13B"},
    "cog": {1920: "CogVideoX 2B", 3072: "CogVideoX 5B"},
    "cosmos2": {2048: "Cosmos 2 2B", 5120: "Cosmos 2 14B"},
}


def name_release(family: Denoiser, shapes: Mapping[str, Shape]) -> str:
    """Name the released model that has modules of these shapes, or else its family."""
    ending = r"attn2\.to_[kv]$" if family.component == "unet" else r"(to_q|to_out\.0|to_qkv_mlp_proj)$"
    widths = Counter(shape[1] for module, shape in shapes.items() if re.search(ending, module))
    return _RELEASES.get(family.name, {}).get(widths.most_common(1)[0][0] if widths else 0, family.title)
