"""ComfyUI's dialect: the dotted names of a model's original code, and an alpha tensor for each module."""

from __future__ import annotations

import re

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.diffusion.family import NATIVE
from adapterctl.architectures.diffusion.registry import DENOISERS, TEXT_ENCODERS
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import reading as diffusion_reading
from adapterctl.dialects.diffusion.components import get_component, is_component, list_modules
from adapterctl.dialects.diffusion.keys import find_telling_keys, is_saved_by_peft
from adapterctl.dialects.diffusion.original_names import add_updates, prepare_parts
from adapterctl.dialects.diffusion.writing import make_refusal

WEIGHTS_NAME = "lora.safetensors"

_ROOTS = (f"{NATIVE}.", f"model.{NATIVE}.", "text_encoders.")
# DiffSynth keeps the adapter's name in its keys, and has no prefix. No language model has these modules.
_DIFFSYNTH = re.compile(r"(\w*blocks|layers|\w+_refiner)\.\d+\.((self|cross)_attn\.[qkvo]$|.*(\b|_)to_[qkv])")


def recognises(checkpoint: Checkpoint) -> bool:
    """Files with native names and no prefix at all count too."""
    by_peft = is_saved_by_peft(checkpoint)
    return any(
        (key.spelling in ("lora_down", "lora_up") and not is_component(get_component(key.stem)))
        or (not by_peft and (key.stem.startswith(_ROOTS) or _is_native_block(key.stem)))
        or (not by_peft and key.adapter and _DIFFSYNTH.match(key.stem) and not _is_wrapped(checkpoint))
        for key in find_telling_keys(checkpoint)
    )


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    return diffusion_reading.read(checkpoint, options, DIALECT)


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    parts, families, notes = prepare_parts(adapter, options, "comfy", lambda family, module: True)
    notes += [f"{family.assumption}; pass --base to be sure" for family in families if family.assumption]
    spelled = Spelled(WEIGHTS_NAME, notes=notes)
    for component, part in parts.items():
        prefix = _choose_prefix(component, part)
        add_updates(spelled.tensors, part, prefix.__add__, "comfy")
        # Flux's query and key norms have a `scale` in place of a weight.
        if others := [s.source for n, s in part.saved.items() if not n.endswith(".weight") or "_norm." in n]:
            raise make_refusal(
                part, "comfy", "ComfyUI can replace a weight, but not a bias or a norm's scale", others
            )
        for name, saved in part.saved.items():
            spelled.tensors[f"{prefix}{name.removesuffix('.weight')}.set_weight"] = saved.tensor
    return spelled


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    return any(key != unwrapped(key) for key in checkpoint.tensors)


def _is_native_block(stem: str) -> bool:
    return "block" in stem and any(stem in family.natives for family in DENOISERS)


def _choose_prefix(component: str, part: Adapter) -> str:
    modules = list_modules(part)
    if component in ("unet", NATIVE):
        return f"{NATIVE}."
    if component in ("", "transformer"):  # ComfyUI also takes flattened names.
        return component and f"{component}."
    shapes = [update.shape for update in part.updates.values()]
    for family in TEXT_ENCODERS:
        name = family.choose_comfy_name(component, shapes)
        if name and all(module in family.modules for module in modules):
            return f"text_encoders.{name}.transformer."
    raise make_refusal(part, "comfy", f"ComfyUI's name for this {component} is not known", modules)


DIALECT = Dialect(
    "comfy", recognises=recognises, reader=read, writer=write, for_diffusion=True, has_native_names=True
)
