"""ComfyUI's dialect: the dotted names of a model's original code, and an alpha tensor for each module."""

from __future__ import annotations

import re

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.diffusion.names import CLIP, FLUX, SGM, T5
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import reading as diffusion_reading
from adapterctl.dialects.diffusion.components import NATIVE, component_of, is_component, modules_of
from adapterctl.dialects.diffusion.keys import saved_by_peft, telling_keys
from adapterctl.dialects.diffusion.native import UnetLayout, in_sgm
from adapterctl.dialects.diffusion.original_names import add_updates, prepared
from adapterctl.dialects.diffusion.updates import inexpressible

WEIGHTS_NAME = "lora.safetensors"

_ROOTS = (f"{NATIVE}.", f"model.{NATIVE}.", "text_encoders.")
_CLIP_H_WIDTH = 1024
# DiffSynth keeps the adapter's name in its keys, and has no prefix. No language model has these modules.
_DIFFSYNTH = re.compile(r"(\w*blocks|layers|\w+_refiner)\.\d+\.((self|cross)_attn\.[qkvo]$|.*(\b|_)to_[qkv])")


def recognises(checkpoint: Checkpoint) -> bool:
    """BFL's own files, which have no prefix at all, count too."""
    by_peft = saved_by_peft(checkpoint)
    return any(
        (key.spelling in ("lora_down", "lora_up") and not is_component(component_of(key.stem)))
        or (not by_peft and (key.stem.startswith(_ROOTS) or _is_native_block(key.stem)))
        or (not by_peft and key.adapter and _DIFFSYNTH.match(key.stem) and not _is_wrapped(checkpoint))
        for key in telling_keys(checkpoint)
    )


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    return diffusion_reading.read(checkpoint, options, DIALECT)


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    parts, layout, notes = prepared(adapter, options, "comfy")
    spelled = Spelled(WEIGHTS_NAME, notes=notes)
    for component, part in parts.items():
        if component == "unet" and layout:
            part = _in_sgm(part, layout, notes)
        prefix = _prefix(component, part)
        add_updates(spelled.tensors, part, prefix.__add__, "comfy")
        # Flux's query and key norms have a `scale` in place of a weight.
        if others := [s.source for n, s in part.saved.items() if not n.endswith(".weight") or "_norm." in n]:
            raise inexpressible(
                part, "comfy", "set_weight replaces weights, not biases or norm scales", others
            )
        for name, saved in part.saved.items():
            spelled.tensors[f"{prefix}{name.removesuffix('.weight')}.set_weight"] = saved.tensor
    return spelled


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    return any(key != unwrapped(key) for key in checkpoint.tensors)


def _is_native_block(stem: str) -> bool:
    return "block" in stem and (stem in FLUX.natives or stem in SGM)


def _in_sgm(part: Adapter, layout: UnetLayout, notes: list[str]) -> Adapter:
    if unknown := [module for module in modules_of(part) if layout.native(module) is None]:
        reason = "the names of some UNet modules in ComfyUI are not known"
        raise inexpressible(part, "comfy", reason, unknown, "Pass the model with --base, or use --to kohya.")
    if not layout.is_certain:
        notes.append(
            "the UNet is taken to have two layers per block, as Stable Diffusion has; --base settles it"
        )
    return in_sgm(part, layout)


def _prefix(component: str, part: Adapter) -> str:
    modules = modules_of(part)
    if component in ("unet", NATIVE):
        return f"{NATIVE}."
    if component in ("", "transformer"):  # ComfyUI also takes flattened names.
        return component and f"{component}."
    if all(module in T5 for module in modules):
        return "text_encoders.t5xxl.transformer."
    if component not in ("text_encoder", "text_encoder_2") or not all(module in CLIP for module in modules):
        raise inexpressible(part, "comfy", f"ComfyUI's name for this {component} is not known", modules)
    is_h = any(_CLIP_H_WIDTH in update.shape for update in part.updates.values())
    return f"text_encoders.clip_{'g' if component == 'text_encoder_2' else 'h' if is_h else 'l'}.transformer."


DIALECT = Dialect("comfy", recognises=recognises, reader=read, writer=write, for_diffusion=True)
