"""The families that are built in: the denoisers, and the text encoders CLIP, T5 and language models.

Where several give the same result, the first is used.
"""

import functools
import importlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.rules import fuse, nest, rename
from adapterctl.errors import UsageError
from adapterctl.tensors import Shape

_FILES = ("stable_diffusion", "flux", "image", "video")

# Vision and language models have `blocks.0.attn.qkv` and `layers.0.self_attn.q_proj` too, but none of these.
_ONLY_IN_DENOISERS = re.compile(
    r"[a-z]_block|(double|single)_layers|_refiner|to_[qkv]|ada(ln|LN)|cross_attn|self_attn.([qkvo]$|output)"
    r"|ffn.[02]$|modulation|qkv_[xy]|txtfusion"
)


@functools.cache
def list_denoisers() -> list[Denoiser]:
    """The families of each file, in order. They are built on first use, which language models never need."""
    modules = [importlib.import_module(f"{__package__}.denoisers.{name}") for name in _FILES]
    return [value for module in modules for value in vars(module).values() if isinstance(value, Denoiser)]


def get_denoiser(name: str) -> Denoiser:
    for family in list_denoisers():
        if family.name == name.lower():
            return family
    names = ", ".join(sorted(family.name for family in list_denoisers()))
    raise UsageError(f"--family {name} is not known", hint=f"Use one of: {names}.")


def find_text_encoder(path: str) -> TextEncoder | None:
    return next((encoder for encoder in TEXT_ENCODERS if encoder.find_module(path)), None)


def is_denoiser_module(path: str, only_native: bool = False) -> bool:
    """Whether a denoiser has this module, and no other kind of model. `only_native` bars diffusers' names."""
    if not _ONLY_IN_DENOISERS.search(path):
        return False
    if any(family.find_module(path) for family in list_denoisers()):
        return not only_native
    return any(family.list_rules_for_native(path) for family in list_denoisers())


# By the width that tells them apart: that of the text for a UNet, and that of the blocks for the others.
_RELEASES = {
    "sd": {768: "SD 1.5", 1024: "SD 2", 1280: "SDXL Refiner", 2048: "SDXL"},
    "sd3": {1536: "SD3 Medium", 2432: "SD3.5 Large"},
    "wan": {1536: "Wan 1.3B", 3072: "Wan 5B", 5120: "Wan 14B"},
    "flux2": {3072: "Flux.2 Klein 4B", 4096: "Flux.2 Klein 9B", 6144: "Flux.2 Dev"},
    "ltx": {2048: "LTX-Video 2B", 4096: "LTX-Video 13B"},
    "cog": {1920: "CogVideoX 2B", 3072: "CogVideoX 5B"},
    "cosmos2": {2048: "Cosmos 2 2B", 5120: "Cosmos 2 14B"},
}


def name_release(family: Denoiser, shapes: Mapping[str, Shape]) -> str:
    """Name the released model that has modules of these shapes, or else its family."""
    ending = r"attn2\.to_[kv]$" if family.component == "unet" else r"(to_q|to_out\.0|to_qkv_mlp_proj)$"
    widths = Counter(shape[1] for module, shape in shapes.items() if re.search(ending, module))
    return _RELEASES.get(family.name, {}).get(widths.most_common(1)[0][0] if widths else 0, family.title)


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

    def find_module(self, path: str) -> str | None:
        """Find the name with its `text_model` level, which transformers drops from some classes."""
        joint = "." if "." in path else "_"
        return super().find_module(path) or super().find_module(f"text_model{joint}{path}")

    def choose_component(self, class_name: str, is_native: bool) -> str:
        return "text_encoder_2" if is_native or "WithProjection" in class_name else "text_encoder"

    def choose_comfy_name(self, component: str, shapes: Sequence[Shape]) -> str | None:
        first = "clip_h" if any(_CLIP_H_WIDTH in shape for shape in shapes) else "clip_l"
        return {"text_encoder": first, "text_encoder_2": "clip_g"}.get(component)


CLIP = Clip(
    "CLIP",
    _CLIP_RULES,
    ("text_model.embeddings.position_embedding", "text_projection"),
    roots={
        "cond_stage_model.transformer.": "text_encoder",
        "cond_stage_model.model.": "text_encoder",
        "conditioner.embedders.0.transformer.": "text_encoder",
        "conditioner.embedders.0.model.": "text_encoder_2",
        "conditioner.embedders.1.model.": "text_encoder_2",
        "text_encoders.clip_l.transformer.": "text_encoder",
        "text_encoders.clip_g.transformer.": "text_encoder_2",
    },
    comfy_names={"clip_l": "text_encoder", "clip_h": "text_encoder", "clip_g": "text_encoder_2"},
    comfy_reads="lora_te|.*text_model",
    is_loaded_by_diffusers=True,
)


_T5_MODULES = (
    *(f"encoder.block.*.layer.*.SelfAttention.{name}" for name in (*"qkvo", "relative_attention_bias")),
    *(f"encoder.block.*.layer.*.DenseReluDense.{name}" for name in ("wi", "wi_*", "wo")),
    "encoder.block.*.layer.*.layer_norm",
    "encoder.final_layer_norm",
)


# T5 and UMT5 have the same names everywhere.
_T5_NAMES = {"t5xxl": "text_encoder_2", "pile_t5xl": "text_encoder", "umt5xxl": "text_encoder"}
T5 = TextEncoder(
    "T5",
    (),
    _T5_MODULES,
    component="text_encoder_2",
    roots={f"text_encoders.{name}.transformer.": component for name, component in _T5_NAMES.items()},
    comfy_names=_T5_NAMES,
    comfy_reads="lora_te",
    comfy_reads_only_as="t5xxl",
    after_second_clip="text_encoder_3",
    kohya_prefixes={"alone": "lora_te1_", "beside": "lora_te3_"},
)


_LANGUAGE_MODULES = (
    *(f"layers.*.self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"layers.*.mlp.{name}_proj" for name in ("gate", "up", "down")),
    *map("layers.*.{}_layernorm".format, ("input", "post_attention", "pre_feedforward", "post_feedforward")),
)
# What stands before the layers depends on the class and on the release of transformers.
_LEVELS = re.compile(r"(?:(?:language_)?model[._]){0,3}")


class LanguageModel(TextEncoder):
    """Qwen, Llama, Gemma and Mistral, whose layers have the same names."""

    def find_module(self, path: str) -> str | None:
        core = self.find_core(path)
        return core and re.sub(r"model_", "model.", path[: -len(core)]) + core

    def find_core(self, module: str) -> str | None:
        return super().find_module(_LEVELS.sub("", module, count=1))

    def spell_for_comfy(self, name: str, module: str) -> str:
        """Spell the path without the model's name, of which ComfyUI has one for each size."""
        return f"text_encoders.transformer.model.{self.find_core(module)}"


LANGUAGE_MODEL = LanguageModel(
    "the language model",
    (),
    _LANGUAGE_MODULES,
    comfy_names={"llm": "text_encoder"},
    comfy_reads="lora_te_layers_",
    kohya_prefixes={"alone": "lora_te_"},
)


TEXT_ENCODERS: list[TextEncoder] = [CLIP, T5, LANGUAGE_MODEL]
