"""A base model: its tensors as weights, and what its config says of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors.ref import TensorRef

CONV1D_LAYERS = frozenset(("c_attn", "c_proj", "c_fc", "q_attn"))
_CONV1D_FAMILIES = frozenset(("gpt2", "openai-gpt", "imagegpt", "decision_transformer"))


@dataclass
class Base:
    checkpoint: Checkpoint
    config: dict[str, Any]
    """Empty where there is none."""
    tensors: dict[str, TensorRef]
    """By their names in the files. A quantized weight is one floating-point view here."""
    notes: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "").lower()

    @functools.cached_property
    def model_types(self) -> frozenset[str]:
        """Its own, and those of the models inside it."""
        return frozenset(
            str(config.get("model_type") or "").lower() for config in nested_configs(self.config)
        )

    def is_conv1d(self, module: str) -> bool:
        """Whether the architecture stores this layer's weight as [in, out]."""
        return module.rpartition(".")[2] in CONV1D_LAYERS and not _CONV1D_FAMILIES.isdisjoint(
            self.model_types
        )


def stored_base(checkpoint: Checkpoint) -> Base:
    """The base as it is stored, with any quantized weights still packed."""
    return Base(checkpoint, checkpoint.read_side_json(MODEL_CONFIG) or {}, dict(checkpoint.tensors))


def nested_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and (key.endswith("_config") or key in ("encoder", "decoder")):
            yield from nested_configs(value)


def text_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`config`, and the configs inside it that describe the language model."""
    yield config
    for key in ("text_config", "llm_config", "language_config", "thinker_config", "decoder"):
        if isinstance(config.get(key), dict):
            yield from text_configs(config[key])
