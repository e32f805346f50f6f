"""One part of a model: a set of weights, and what its config says of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from adapterctl.architectures.configs import nested_configs
from adapterctl.architectures.language import gguf, mistral
from adapterctl.architectures.language.architecture import Architecture, find_architecture
from adapterctl.architectures.language.family import CodeSource, Family
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.tensors import ggml
from adapterctl.tensors.ref import TensorRef


@dataclass
class Part:
    checkpoint: Checkpoint
    config: dict[str, Any]
    """Empty where there is none."""
    tensors: dict[str, TensorRef]
    """By their names in the files. A quantized weight is one floating-point view here."""
    trusts_code: bool = False
    """Whether the model's own code may run to describe it."""
    folder: str = ""
    """Its place in its model: empty, or a pipeline's component and `/`."""
    origins: dict[str, gguf.Origin] = field(default_factory=dict)
    """For a llama.cpp model, whose `tensors` have transformers' names and layout: where each one lies."""
    has_values: bool = True
    """False where only the shapes of its quantized weights are known."""

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "").lower()

    @functools.cached_property
    def model_types(self) -> frozenset[str]:
        """Its own model type, and those of the models inside it."""
        return frozenset(
            str(config.get("model_type") or "").lower() for config in nested_configs(self.config)
        )

    @functools.cached_property
    def architecture(self) -> Architecture:
        folder, shapes = self.checkpoint.folder, {name: tensor.shape for name, tensor in self.tensors.items()}
        if mistral.is_native(shapes) and (params := self.checkpoint.read_side_json(mistral.PARAMS)):
            return Architecture(Family({}), *mistral.describe_native(params), shapes)
        code = (
            CodeSource(str(folder.path or folder.label), folder.commit)
            if folder and self.trusts_code
            else None
        )
        return find_architecture(Family(self.config or _guess_config(shapes), code), self.config, shapes)

    def estimate_block_noise(self, name: str) -> float:
        """The relative error that a GGUF weight's quantization explains. It halves with each bit."""
        if self.checkpoint.header is None or name not in self.origins:
            return 0.0
        dtype = self.checkpoint.header.stored[self.origins[name].name].dtype
        values = ggml.count_block_values(dtype)
        return 4 * 0.5 ** (dtype.bits / values) if values > 1 else 0.0

    def is_conv1d(self, module: str) -> bool:
        """Whether the architecture stores this layer's weight as [in, out]."""
        return self.architecture.find_layer(self.architecture.memory_name(f"{module}.weight")) == "conv1d"


def _guess_config(names: Iterable[str]) -> dict[str, Any]:
    """Guess the config of a lone file, for the two layouts that need their family's renamings."""
    roots = {name.removeprefix("model.").partition(".")[0] for name in names}
    return {"model_type": "qwen2_vl" if "visual" in roots else "llava" if "vision_tower" in roots else None}
