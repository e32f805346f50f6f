"""A quantized format: how it is recognised, decoded and encoded, and what it puts in a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from adapterctl.architectures.part import Part
from adapterctl.quantization.decoding import Decoding
from adapterctl.quantization.encoding import Encoder

Settings = dict[str, Any]


@dataclass(frozen=True)
class Codec:
    method: str
    """The `quant_method` in a config. If several codecs share one, each decodes the tensors that it knows."""
    decode: Callable[[Decoding], None]
    encoders: tuple[Encoder, ...] = ()
    marker_key: str | None = None
    """A setting that gives the format away where the config names no method."""
    find_settings: Callable[[Part], Settings | None] = lambda base: None
    """For a model whose config has no `quantization_config`."""
    settings_file: str | None = None
    """Where older releases kept the settings. Servers still look there, so a decoded model must lack it."""
    describes_itself: bool = False
    """Whether its tensors can be decoded with no config at all."""
    plain_values: Mapping[str, Any] = field(default_factory=dict)
    """Config fields of its own, with the values that they have in a floating-point model."""
