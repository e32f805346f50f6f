"""What kohya's and ComfyUI's files share: the denoiser under its original names, and alpha as a tensor."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion import names
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.components import NATIVE, base_class, by_component, modules_of
from adapterctl.dialects.diffusion.native import UnetLayout, in_table
from adapterctl.dialects.diffusion.updates import inexpressible
from adapterctl.dialects.diffusion.writing import collision, for_writing
from adapterctl.tensors.ref import TensorRef

_ONLY_FLUX = re.compile(r"(double|single|single_transformer)_blocks")


class Prepared(NamedTuple):
    parts: dict[str, Adapter]
    """By component. Flux is under `NATIVE`, with BFL's names."""
    layout: UnetLayout | None
    notes: list[str]


def prepared(adapter: Adapter, options: WriteOptions, dialect: str) -> Prepared:
    adapter = for_writing(adapter, dialect)
    if unknown := unknown_names(adapter, options):
        reason = "its names do not show a family whose names in that dialect are known"
        hint = "Pass the model with --base. For Flux.1 that settles it; for others, pass the single file."
        raise inexpressible(adapter, dialect, reason, unknown, hint)
    parts, notes, layout = by_component(adapter), [], None
    if "unet" in parts and options.base_modules:
        layout = UnetLayout.of_model(options.base_modules)
    elif "unet" in parts:
        layout = UnetLayout.of_adapter(parts["unet"], "text_encoder_2" in parts)
    if "transformer" in parts:
        notes += _put_in_bfl(parts)
    if options.fold_scale:
        for part in parts.values():
            part.updates = {module: update.with_alpha(None) for module, update in part.updates.items()}
    if any(update.label.endswith("dora") for update in adapter.updates.values()):
        notes.append(
            "only LyCORIS applies dora_scale as trained: diffusers drops it, and ComfyUI's norm differs"
        )
    return Prepared(parts, layout, notes)


def add_updates(
    tensors: dict[str, TensorRef], part: Adapter, stem: Callable[[str], str], dialect: str
) -> None:
    spelled = {module: update.kohya_tensors() for module, update in part.updates.items()}
    if lacking := [module for module, own in spelled.items() if own is None]:
        raise inexpressible(part, dialect, "it has no way to store the updates of some modules", lacking)
    taken = {key.removesuffix(".weight").rpartition(".")[0] for key in tensors}
    for module, own in spelled.items():
        if stem(module) in taken:
            raise collision(part, [f"two modules would be {stem(module)}"])
        taken.add(stem(module))
        tensors |= {f"{stem(module)}.{ending}": tensor for ending, tensor in (own or {}).items()}


def unknown_names(adapter: Adapter, options: WriteOptions) -> list[str]:
    """The modules of a standardised adapter whose names in the original code would be a guess."""
    parts = by_component(adapter)
    # Only a base can vouch for names that no table has.
    unknown = [name for name in ("", NATIVE) if name in parts and options.base is None]
    if "transformer" in parts and not _is_flux(parts, options):
        unknown.append("transformer")
    return [module for name in unknown for module in modules_of(parts[name])]


def _is_flux(parts: dict[str, Adapter], options: WriteOptions) -> bool:
    part = parts["transformer"]
    modules = modules_of(part)
    evidence = options.base_modules or [*modules, *part.checkpoint.tensors]
    return (
        (any(map(_ONLY_FLUX.search, evidence)) or "FluxTransformer" in base_class(part))
        and parts.keys().isdisjoint(("", NATIVE, "text_encoder_3"))
        and all(map(names.FLUX.of_module, (*modules, *(options.base_modules or ()))))
    )


def _put_in_bfl(parts: dict[str, Adapter]) -> list[str]:
    native = in_table(parts["transformer"], names.FLUX)
    if not all(update.kohya_tensors() for update in native.updates.values()):
        return ["updates of this kind cannot be fused, so Flux keeps diffusers' names, which ComfyUI reads"]
    parts[NATIVE] = native
    del parts["transformer"]
    if outside := [name for name in native.updates if "_blocks." not in name]:
        return [f"diffusers skips {', '.join(outside)} in this dialect; it reads them after --to diffusers"]
    return []
