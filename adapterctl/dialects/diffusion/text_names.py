"""The names of an adapter's modules in text encoders."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.registry import find_text_encoder

KOHYA_ENCODERS = {
    "lora_te_": "text_encoder",
    **{f"lora_te{number}_": f"text_encoder_{number}".removesuffix("_1") for number in range(1, 5)},
}

_TEXT = re.compile(
    r"(?:(?P<kohya>lora_te[1-4]?_)|(?P<component>text_encoder(?:_[2-9])?)\."
    r"|text_encoders\.(?:(?P<comfy>\w+)\.)?transformer\.)(?P<path>.+)"
)
# Trainers use these for one kind of encoder, whichever component it is.
_LOOSE_PREFIXES = ("lora_te_", "lora_te3_")


class _TextName(NamedTuple):
    module: str
    encoder: TextEncoder
    path: str
    component: str | None
    """None where the prefix does not settle it."""
    label: str
    """kohya's prefix, or ComfyUI's name for the encoder."""


def is_text_name(module: str) -> bool:
    return _TEXT.fullmatch(module) is not None


def has_encoders(family: Denoiser, modules: Iterable[str]) -> bool:
    """Whether the family's pipeline has the text encoders that `modules` are for."""
    return all(_find_component(family, name) for name in _parse_names(modules))


def read_text_names(modules: Iterable[str], family: Denoiser | None) -> dict[str, str]:
    """The standard name of each module that is a known text encoder's."""
    names = list(_parse_names(modules))
    has_second_clip = any(
        name.encoder.is_loaded_by_diffusers and _guess_component(name, False) == "text_encoder_2"
        for name in names
    )
    new = {}
    for name in names:
        component = (family and _find_component(family, name)) or _guess_component(name, has_second_clip)
        new[name.module] = f"{component}.{name.path}"
    return new


def _parse_names(modules: Iterable[str]) -> Iterator[_TextName]:
    for found in filter(None, map(_TEXT.fullmatch, modules)):
        encoder = find_text_encoder(found["path"])
        if encoder and (path := encoder.find_module(found["path"])):
            label = found["kohya"] or found["comfy"] or ""
            component = found["component"] or (
                None if label in _LOOSE_PREFIXES else KOHYA_ENCODERS.get(label)
            )
            yield _TextName(found.string, encoder, path, component, label)


def _find_component(family: Denoiser, name: _TextName) -> str | None:
    places = [component for component, own in family.encoders.items() if own in name.encoder.comfy_names]
    if name.component:
        return name.component if name.component in places else None
    return next((place for place in places if family.encoders[place] == name.label), next(iter(places), None))


def _guess_component(name: _TextName, has_second_clip: bool) -> str:
    if name.component or name.label == "lora_te_":
        return name.component or KOHYA_ENCODERS[name.label]
    usual = name.encoder.comfy_names.get(name.label, name.encoder.component)
    return name.encoder.choose_place(has_second_clip) if usual == name.encoder.component else usual
