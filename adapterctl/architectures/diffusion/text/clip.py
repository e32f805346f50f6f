"""The CLIP text encoders, whose native names are OpenCLIP's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from adapterctl.architectures.diffusion.family import TextEncoder
from adapterctl.architectures.diffusion.rules import fuse, nest, rename
from adapterctl.tensors.ref import Shape

_CLIP_H_WIDTH = 1024
_LAYER = (
    fuse("attn", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    rename("attn.out_proj", "self_attn.out_proj"),
    rename("mlp.c_fc", "mlp.fc1"),
    rename("mlp.c_proj", "mlp.fc2"),
    rename("ln_1", "layer_norm1"),
    rename("ln_2", "layer_norm2"),
)
_RULES = (
    *nest("transformer.resblocks.*", "text_model.encoder.layers.*", _LAYER),
    rename("token_embedding", "text_model.embeddings.token_embedding"),
    rename("ln_final", "text_model.final_layer_norm"),
)


class Clip(TextEncoder):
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
        """With the `text_model` level, which transformers 5 drops from some classes."""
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


CLIP = Clip("CLIP", _RULES, ("text_model.embeddings.position_embedding", "text_projection"))
