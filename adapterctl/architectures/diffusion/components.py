"""The components of a pipeline, by the names of their folders."""

from __future__ import annotations

import re

NATIVE = "diffusion_model"
"""In the place of a component: a denoiser under its native names."""
TRANSFORMERS = r"transformer(?:_[2-9]|_ref)?|unconditional_transformer"
SIDE_MODELS = ("text_conditioner", "connectors")
"""diffusers keeps these apart from the denoiser, and the original code does not."""

_COMPONENT = re.compile("|".join((r"(?:unet|text_encoder)(?:_[2-9])?", TRANSFORMERS, *SIDE_MODELS)))


def is_component(name: str) -> bool:
    return _COMPONENT.fullmatch(name) is not None


def is_transformer(component: str) -> bool:
    return re.fullmatch(TRANSFORMERS, component) is not None


def is_text_encoder(component: str) -> bool:
    return component.startswith("text_encoder")


def get_component(name: str) -> str:
    """The component that a name starts with, or an empty string."""
    first, dot, _ = name.partition(".")
    return first if dot and (first == NATIVE or is_component(first)) else ""


def guess_from_class(class_name: str) -> str:
    """The component that a class of diffusers is, or an empty string."""
    parts = {
        "UNet": "unet",
        "Transformer": "transformer",
        "TextConditioner": "text_conditioner",
        "TextConnectors": "connectors",
    }
    return next((component for part, component in parts.items() if part in class_name), "")


def guess_from_modules(modules: list[str]) -> str:
    """The component of a denoiser that no family explains, or an empty string."""
    if any(module.startswith(("down_blocks.", "mid_block.", "up_blocks.")) for module in modules):
        return "unet"
    return "transformer" if any(module.startswith("transformer_blocks.") for module in modules) else ""
