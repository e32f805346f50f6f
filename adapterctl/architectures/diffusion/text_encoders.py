"""The text encoders of pipelines: CLIP, T5, and language models."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from adapterctl.architectures.diffusion.family import TextEncoder
from adapterctl.architectures.diffusion.rules import fuse, nest, rename
from adapterctl.tensors.ref import Shape

_CLIP_H_WIDTH = 1024
_CLIP_LAYER = (
    fuse("attn", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    rename("attn.out_proj", "self_attn.out_proj"),
    rename("mlp.c_fc", "mlp.fc1"),
    rename("mlp.c_proj", "mlp.fc2"),
    rename("ln_1", "layer_norm1"),
    rename("ln_2", "layer_norm2"),
)
_CLIP_RULES = (
    *nest("transformer.resblocks.*", "text_model.encoder.layers.*", _CLIP_LAYER),
    rename("token_embedding", "text_model.embeddings.token_embedding"),
    rename("ln_final", "text_model.final_layer_norm"),
)


class Clip(TextEncoder):
    """CLIP, whose native names are OpenCLIP's."""

    is_loaded_by_diffusers = True
    component = "text_encoder"
    roots: ClassVar[Mapping[str, str]] = {
        "cond_stage_model.transformer.": "text_encoder",
        "cond_stage_model.model.": "text_encoder",
        "conditioner.embedders.0.transformer.": "text_encoder",
        "conditioner.embedders.0.model.": "text_encoder_2",
        "conditioner.embedders.1.model.": "text_encoder_2",
        "text_encoders.clip_l.transformer.": "text_encoder",
        "text_encoders.clip_g.transformer.": "text_encoder_2",
    }
    comfy_names: ClassVar[Mapping[str, str]] = {
        "clip_l": "text_encoder",
        "clip_h": "text_encoder",
        "clip_g": "text_encoder_2",
    }

    def find_module(self, path: str) -> str | None:
        """Find the name with its `text_model` level, which transformers drops from some classes."""
        joint = "." if "." in path else "_"
        return super().find_module(path) or super().find_module(f"text_model{joint}{path}")

    def choose_component(self, class_name: str, is_native: bool) -> str:
        return "text_encoder_2" if is_native or "WithProjection" in class_name else "text_encoder"

    def choose_comfy_name(self, component: str, shapes: Sequence[Shape]) -> str | None:
        first = "clip_h" if any(_CLIP_H_WIDTH in shape for shape in shapes) else "clip_l"
        return {"text_encoder": first, "text_encoder_2": "clip_g"}.get(component)

    def is_read_by_comfy(self, stem: str, comfy_name: str | None) -> bool:
        return "text_model" in stem or stem.startswith("lora_te")

    def find_missing_partner(self, modules: Collection[str]) -> tuple[str, str] | None:
        attention = [module for module in modules if "self_attn" in module]
        if not attention or any(module.endswith("out_proj") for module in attention):
            return None
        return attention[0], f"{attention[0].rpartition('.')[0]}.out_proj"


CLIP = Clip("CLIP", _CLIP_RULES, ("text_model.embeddings.position_embedding", "text_projection"))


_T5_MODULES = (
    *(f"encoder.block.*.layer.*.SelfAttention.{name}" for name in (*"qkvo", "relative_attention_bias")),
    *(f"encoder.block.*.layer.*.DenseReluDense.{name}" for name in ("wi", "wi_*", "wo")),
    "encoder.block.*.layer.*.layer_norm",
    "encoder.final_layer_norm",
)


class T5Encoder(TextEncoder):
    """T5 and UMT5, which have the same names everywhere."""

    component = "text_encoder_2"
    roots: ClassVar[Mapping[str, str]] = {
        "text_encoders.t5xxl.transformer.": component,
        "text_encoders.pile_t5xl.transformer.": "text_encoder",
        "text_encoders.umt5xxl.transformer.": "text_encoder",
    }
    comfy_names: ClassVar[Mapping[str, str]] = {
        "t5xxl": component,
        "umt5xxl": "text_encoder",
        "pile_t5xl": "text_encoder",
    }

    def choose_place(self, has_second_clip: bool) -> str:
        return "text_encoder_3" if has_second_clip else self.component

    def is_read_by_comfy(self, stem: str, comfy_name: str | None) -> bool:
        return comfy_name == "t5xxl" and stem.startswith("lora_te")

    def choose_kohya_prefix(self, is_alone: bool) -> str:
        return "lora_te1_" if is_alone else "lora_te3_"


T5 = T5Encoder("T5", (), _T5_MODULES)


_LANGUAGE_MODULES = (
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
    """Qwen, Llama, Gemma and Mistral, whose layers have the same names."""

    component = "text_encoder"
    comfy_names: ClassVar[Mapping[str, str]] = {"llm": component}

    def find_module(self, path: str) -> str | None:
        core = self.find_core(path)
        return core and re.sub(r"model_", "model.", path[: -len(core)]) + core

    def find_core(self, module: str) -> str | None:
        return super().find_module(_LEVELS.sub("", module, count=1))

    def spell_for_comfy(self, name: str, module: str) -> str:
        """Spell the path without the model's name, of which ComfyUI has one for each size."""
        return f"text_encoders.transformer.model.{self.find_core(module)}"

    def is_read_by_comfy(self, stem: str, comfy_name: str | None) -> bool:
        return stem.startswith("lora_te_layers_")

    def choose_kohya_prefix(self, is_alone: bool) -> str | None:
        return "lora_te_" if is_alone else None


LANGUAGE_MODEL = LanguageModel("the language model", (), _LANGUAGE_MODULES)
