"""Which keys diffusers and ComfyUI apply. Both skip the others, with at most a line in a log.

docs/diffusion.md names the versions described.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import layer_of
from adapterctl.architectures.diffusion.components import NATIVE, get_component, is_text_encoder
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import find_text_encoder
from adapterctl.dialects.diffusion.keys import DiffusionKey, parse_diffusion_key, split_prefix

_OLD_WORDS = ("lora.down", "lora_linear_layer.down")
_NOT_IN_COMFY = ("lora_magnitude_vector", "lora_B.bias", "scalar")


class Written(NamedTuple):
    """How a file spells one module."""

    module: str
    prefix: str
    """With any wrappers."""
    path: str
    keys: list[DiffusionKey]
    is_processor: bool
    """Whether it is named as diffusers' attention processors once were."""

    @property
    def ending(self) -> str:
        """Its word for A, or for its kind, with any adapter's name, and `+alpha` if it has that tensor."""
        first = next((key for key in self.keys if key.role == "lora_A"), None)
        word = ".".join(filter(None, (first.spelling, first.adapter))) if first else self.kind
        return f"{word}+alpha" if self.has("alpha") and first else word

    @property
    def kind(self) -> str:
        return min(key.role for key in self.keys if key.role != "alpha").partition("_w")[0]

    def has(self, *roles: str) -> bool:
        return any(key.role in roles for key in self.keys)


def describe_spellings(adapter: Adapter) -> Iterator[Written]:
    """Describe how the file of a standardised adapter spells each module."""
    for module, update in adapter.updates.items():
        keys = {source: key for source in update.sources if (key := parse_diffusion_key(source))}
        if keys:
            source, key = next(iter(keys.items()))
            path = (
                module.partition(".")[2]
                if is_text_encoder(get_component(module))
                else split_prefix(key.stem)[1]
            )
            prefix = source.partition(path)[0] if path in source else split_prefix(source)[0] or source
            yield Written(module, prefix, path, list(keys.values()), key.stem not in source)


def is_read_by_comfy(written: Written, family: Denoiser) -> bool:
    if written.has(*_NOT_IN_COMFY) or any(
        key.adapter not in (None, "default") or key.spelling == "diff_m" for key in written.keys
    ):
        return False
    if is_text_encoder(get_component(written.module)):
        return _is_encoder_read_by_comfy(written, family)
    prefix, path = written.prefix, written.path
    if family.component == "unet" and family.find_module(path) and prefix not in (family.comfy_reads or ()):
        return written.is_processor or (prefix in ("", "unet.") and ".to_" not in path)
    if (module := family.find_module(path)) and prefix in (family.comfy_reads or ()):
        return not module.startswith(family.comfy_skips)
    if prefix not in (f"{NATIVE}.", "lora_unet_", "lora_unet__", *family.comfy_reads_natives):
        return False
    matched = ("always",) if prefix.endswith("_") else ("always", "dotted")
    return any(rule.in_comfy in matched for rule in family.list_rules_for_native(path))


def _is_encoder_read_by_comfy(written: Written, family: Denoiser) -> bool:
    stem, encoder = written.keys[0].stem, find_text_encoder(written.path)
    name = family.encoders.get(get_component(written.module))
    return stem.startswith("text_encoders.") or (encoder is not None and encoder.is_read_by_comfy(stem, name))


def list_skipped_by_diffusers(spellings: list[Written], family: Denoiser | None) -> list[Written]:
    blocks = Counter(layer_of(written.module) for written in spellings if not is_text_encoder(written.module))
    numbers = [number for number in blocks if number is not None]
    fewest = min((blocks[number] for number in range(max(numbers, default=-1) + 1)), default=0)
    return [written for written in spellings if not _is_read_by_diffusers(written, family, fewest)]


def _is_read_by_diffusers(written: Written, family: Denoiser | None, fewest: int) -> bool:
    """Whether diffusers applies a module. Each block from the first on has at least `fewest` modules."""
    component, ending = get_component(written.module), written.ending
    if written.has("dora_scale", "diff_b", "scalar") or any(
        key.spelling == "magnitude" for key in written.keys
    ):
        return False
    is_own = written.prefix in (f"{component}.", f"{component}.text_model.") and written.module.endswith(
        written.path
    )
    if is_text_encoder(component):
        is_own = written.keys[0].stem.startswith(f"{component}.")
    if (is_own and ending in ("lora_A", *_OLD_WORDS)) or (written.is_processor and ending in _OLD_WORDS):
        return True
    if family is None:
        return False
    if ending == "lokr":
        return family.diffusers_loads_lokr and (is_own or written.prefix in (f"{NATIVE}.", "lycoris_"))
    stem = written.keys[0].stem if is_text_encoder(component) else written.prefix + written.path
    return any(
        ending in reads.endings and re.match(reads.stems, stem) and fewest >= reads.per_block
        for reads in family.diffusers_reads
    )
