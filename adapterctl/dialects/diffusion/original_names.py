"""What kohya's and ComfyUI's files share: the denoiser under its original names, and alpha as a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.family import NATIVE, Denoiser, Evidence
from adapterctl.architectures.diffusion.registry import DENOISERS
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.components import (
    get_base_class,
    list_modules,
    rename_to_native,
    split_components,
)
from adapterctl.dialects.diffusion.writing import make_collision_error, make_refusal, prepare_for_writing
from adapterctl.tensors.ref import TensorRef


class Prepared(NamedTuple):
    parts: dict[str, Adapter]
    """By component. A transformer that has its native names is under `NATIVE`."""
    families: list[Denoiser]
    notes: list[str]


def prepare_parts(
    adapter: Adapter, options: WriteOptions, dialect: str, is_native: Callable[[Denoiser, str], bool]
) -> Prepared:
    """`is_native` says whether the dialect has a module under its native name."""
    adapter = prepare_for_writing(adapter, dialect)
    if unknown := list_unknown_names(adapter, options):
        reason = "its names do not show which family of models it is for, so their new form is not known"
        hint = "Pass the model with --base. If its family is not built in, pass it as a single file."
        raise make_refusal(adapter, dialect, reason, unknown, hint)
    parts, notes = split_components(adapter), []
    families = _identify_denoisers(parts, options)
    for component, family in families.items():
        wanted = [module for module in list_modules(parts[component]) if is_native(family, module)]
        if unknown := [module for module in wanted if not family.find_rule_for_module(module)]:
            reason = "the names that some modules have in that dialect are not known"
            raise make_refusal(
                adapter, dialect, reason, unknown, "Pass the model with --base, or use --to kohya."
            )
        native = rename_to_native(parts[component], family, set(wanted))
        if component != "transformer":  # A UNet has one prefix for both kinds of names.
            parts[component] = native
        elif all(update.kohya_tensors() for update in native.updates.values()):
            parts[NATIVE] = native
            del parts[component]
            if skipped := ", ".join(name for name in native.updates if not family.is_read_by_diffusers(name)):
                notes.append(f"diffusers skips {skipped} in this dialect; it reads them after --to diffusers")
        else:
            notes.append(
                "updates of this kind cannot be fused, so they keep diffusers' names, which ComfyUI reads"
            )
    if options.fold_scale:
        for part in parts.values():
            part.updates = {module: update.with_alpha(None) for module, update in part.updates.items()}
    if any(update.label.endswith("dora") for update in adapter.updates.values()):
        notes.append(
            "only LyCORIS applies dora_scale as trained: diffusers drops it, and ComfyUI's norm differs"
        )
    return Prepared(parts, list(families.values()), notes)


def add_updates(
    tensors: dict[str, TensorRef], part: Adapter, stem: Callable[[str], str], dialect: str
) -> None:
    spelled = {module: update.kohya_tensors() for module, update in part.updates.items()}
    if lacking := [module for module, own in spelled.items() if own is None]:
        raise make_refusal(part, dialect, "it has no way to store the updates of some modules", lacking)
    taken = {key.removesuffix(".weight").rpartition(".")[0] for key in tensors}
    for module, own in spelled.items():
        if stem(module) in taken:
            raise make_collision_error(part, [f"two modules would be {stem(module)}"])
        taken.add(stem(module))
        tensors |= {f"{stem(module)}.{ending}": tensor for ending, tensor in (own or {}).items()}


def list_unknown_names(adapter: Adapter, options: WriteOptions) -> list[str]:
    """The modules of a standardised adapter whose names in the original code would be a guess."""
    parts = split_components(adapter)
    # Only a base can vouch for names that no table has.
    unknown = [name for name in ("", NATIVE) if name in parts and options.base is None]
    if "transformer" in parts and "transformer" not in _identify_denoisers(parts, options):
        unknown.append("transformer")
    return [module for name in unknown for module in list_modules(parts[name])]


def _identify_denoisers(parts: dict[str, Adapter], options: WriteOptions) -> dict[str, Denoiser]:
    """By component."""
    families: dict[str, Denoiser] = {}
    for family in DENOISERS:
        if (part := parts.get(family.component)) and family.component not in families:
            evidence = Evidence(
                modules=list_modules(part),
                shapes=[update.shape for update in part.updates.values()],
                keys=part.checkpoint.tensors,
                class_name=get_base_class(part),
                components=parts,
                base_modules=options.base_modules or (),
            )
            if identified := family.identify(evidence):
                families[family.component] = identified
    return families
