"""ComfyUI's dialect: the dotted names of a model's original code, and an alpha tensor for each module."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.diffusion.components import NATIVE, get_component, is_component
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import find_text_encoder, is_denoiser_module
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import reader as diffusion_reader
from adapterctl.dialects.diffusion.components import list_modules
from adapterctl.dialects.diffusion.keys import find_telling_keys, is_saved_by_peft, split_prefix
from adapterctl.dialects.diffusion.writer import add_updates, make_refusal, prepare_parts
from adapterctl.errors import Code
from adapterctl.errors.findings import doubt

WEIGHTS_NAME = "lora.safetensors"
OTHER_FORMULA = "ComfyUI rescales the rows of these modules otherwise than training did"
MERGE_INSTEAD = "`adapterctl merge` gives a model that computes what was trained."

_NUMBERED_BY_LAYOUT = re.compile(r"(down|up)_blocks[._](?!0[._](attentions|resnets))")
_ROOTS = (f"{NATIVE}.", f"model.{NATIVE}.", "text_encoders.", "pipe.dit.", "conditional_transformer.")


def recognises(checkpoint: Checkpoint) -> bool:
    """Whether a file is ComfyUI's: by its prefix, its native names, or DiffSynth's adapter name."""
    by_peft = is_saved_by_peft(checkpoint)
    return any(
        (key.spelling in ("lora_down", "lora_up") and not is_component(get_component(key.stem)))
        or (not by_peft and (key.stem.startswith(_ROOTS) or _is_native_block(key.stem)))
        or (not by_peft and key.adapter and is_denoiser_module(key.stem) and not _is_wrapped(checkpoint))
        for key in find_telling_keys(checkpoint)
    )


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    return diffusion_reader.read(checkpoint, options, DIALECT)


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    parts, family = prepare_parts(adapter, options, "comfy", flattens=False)
    if adapter.dialect is not DIALECT:
        _doubt_names(parts, family, options)
    if modules := [
        name
        for name in list_computed_otherwise(adapter)
        if adapter.dialect is not DIALECT or not any("scale" in key for key in adapter.updates[name].sources)
    ]:
        doubt(Code.LOADERS_DIFFER, f"{adapter.label}: {OTHER_FORMULA}", MERGE_INSTEAD, modules)
    spelled = Spelled(WEIGHTS_NAME)
    for component, part in parts.items():
        stem = _choose_spelling(component, part, family)
        add_updates(spelled.tensors, part, stem, "comfy")
        # Flux's query and key norms have a `scale` in place of a weight.
        if others := [s.source for n, s in part.saved.items() if not n.endswith(".weight") or "_norm." in n]:
            raise make_refusal(
                part, "comfy", "ComfyUI can replace a weight, but not a bias or a norm's scale", others
            )
        for name, saved in part.saved.items():
            spelled.tensors[f"{stem(name.removesuffix('.weight'))}.set_weight"] = saved.tensor
    return spelled


def list_computed_otherwise(adapter: Adapter) -> list[str]:
    """List the modules for which ComfyUI has another formula: DoRA on outputs, and a rescaled OFT."""
    return [
        name for name, update in adapter.updates.items() if update.label.endswith(("dora", "rescaled oft"))
    ]


def _doubt_names(parts: dict[str, Adapter], family: Denoiser | None, options: WriteOptions) -> None:
    if family and family.assumption and "unet" in parts:
        keys = [key for update in parts["unet"].updates.values() for key in update.sources]
        if any(map(_NUMBERED_BY_LAYOUT.search, keys)):
            doubt(
                Code.FAMILY_ASSUMED, f"{family.assumption}, but not its widths", "Pass the model with --base."
            )
    natives = set(list_modules(parts[NATIVE])) if NATIVE in parts else set()
    if family and family.comfy_reads is None and not natives <= (options.base_modules or set()):
        doubt(
            Code.UNKNOWN_FAMILY,
            f"it is not known which names ComfyUI has for {family.title}",
            "Pass the single file that ComfyUI loads with --base.",
        )


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    return any(key != unwrapped(key) for key in checkpoint.tensors)


def _is_native_block(stem: str) -> bool:
    prefix, path = split_prefix(stem)
    return prefix in ("", "net.") and is_denoiser_module(path, only_native=True)


def _choose_spelling(component: str, part: Adapter, family: Denoiser | None) -> Callable[[str], str]:
    """What gives a module's stem."""
    modules = list_modules(part)
    if component in ("unet", NATIVE):
        return f"{NATIVE}.".__add__
    if component in ("", "transformer"):  # ComfyUI also takes flattened names.
        return (component and f"{component}.").__add__
    encoder = find_text_encoder(modules[0])
    if encoder and all(encoder.find_module(module) == module for module in modules):
        name = family.encoders.get(component) if family else None
        if name not in encoder.comfy_names:
            name = encoder.choose_comfy_name(component, [update.shape for update in part.updates.values()])
        if name:
            return functools.partial(encoder.spell_for_comfy, name)
    raise make_refusal(part, "comfy", f"ComfyUI's name for this {component} is not known", modules)


DIALECT = Dialect(
    "comfy",
    recognises=recognises,
    reader=read,
    writer=write,
    for_diffusion=True,
    has_native_names=True,
    holds_any_difference=True,
)
