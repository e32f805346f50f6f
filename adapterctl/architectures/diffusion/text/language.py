"""Language models as text encoders: Qwen, Llama, Gemma and Mistral, whose layers have the same names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import ClassVar

from adapterctl.architectures.diffusion.family import TextEncoder

_MODULES = (
    *(f"layers.*.self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"layers.*.mlp.{name}_proj" for name in ("gate", "up", "down")),
    *(
        f"layers.*.{name}_layernorm"
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    ),
)
# What stands before the layers depends on the class and on the release of transformers.
_LEVELS = re.compile(r"(?:(?:language_)?model[._]){0,3}")


class LanguageModel(TextEncoder):
    component = "text_encoder"
    comfy_names: ClassVar[Mapping[str, str]] = {"llm": component}

    def find_module(self, path: str) -> str | None:
        core = self.find_core(path)
        return core and re.sub(r"model_", "model.", path[: -len(core)]) + core

    def find_core(self, module: str) -> str | None:
        return super().find_module(_LEVELS.sub("", module, count=1))

    def spell_for_comfy(self, name: str, module: str) -> str:
        """ComfyUI has a name for each size of each model, and also takes the path without one."""
        return f"text_encoders.transformer.model.{self.find_core(module)}"

    def is_read_by_comfy(self, stem: str, comfy_name: str | None) -> bool:
        return stem.startswith("lora_te_layers_")

    def choose_kohya_prefix(self, is_alone: bool) -> str | None:
        return "lora_te_" if is_alone else None


LANGUAGE_MODEL = LanguageModel("the language model", (), _MODULES)
