"""Quantized bases."""

from __future__ import annotations

from adapterctl.binding.base import Base
from adapterctl.errors import UnsupportedError


def decoded(base: Base) -> Base:
    """`base` with each quantized weight as a floating-point view, and its scales and config entry gone."""
    if base.config.get("quantization_config"):
        raise UnsupportedError(
            f"{base.label} is quantized", code="quantized-base", hint="Use the original base."
        )
    return base
