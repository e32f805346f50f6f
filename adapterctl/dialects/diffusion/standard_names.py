"""A diffusion adapter's names: `<component>.<path in diffusers>`, whatever its file calls them.

Names that no family explains, or that two explain differently, stay as they are, flattened or behind
`diffusion_model.`, until a base or `--family` says what they mean.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.components import (
    NATIVE,
    get_component,
    guess_from_class,
    guess_from_modules,
    is_transformer,
)
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import find_text_encoder, is_denoiser_module, list_denoisers
from adapterctl.dialects.diffusion.components import get_base_class, list_modules, rename_modules
from adapterctl.dialects.diffusion.families import Meaning, find_readings
from adapterctl.dialects.diffusion.keys import split_prefix
from adapterctl.dialects.diffusion.text_names import is_text_name, read_text_names


def names_a_denoiser(adapter: Adapter) -> bool:
    """Whether an adapter of any dialect is for a denoiser, by the user's word or by its own names."""
    paths = (split_prefix(module)[1] for module in adapter.updates)
    return bool(adapter.family or adapter.component) or any(map(is_denoiser_module, paths))


def standardise_names(adapter: Adapter, denoisers: Sequence[Denoiser] = (), by_base: bool = False) -> Adapter:
    """`adapter` with the names that its family knows in their standard form, and fused updates split.

    `by_base`: its families are those of its base, so they need not explain every name.
    """
    adapter = _name_lone_component(adapter)
    modules = list_modules(adapter)
    paths = {module: split_prefix(module) for module in modules if not is_text_name(module)}
    readings = find_readings(adapter, paths, denoisers or list_denoisers(), by_base)
    reading = next(iter(readings.values()), {})
    if not all(_agree(reading, other) for other in readings.values()):
        reading = {}
    new = read_text_names(modules, next(iter(readings), None))
    new |= {module: meaning.names[0] for module, meaning in reading.items()}
    for module, (prefix, path) in paths.items():
        if module not in new and prefix.endswith(f"{NATIVE}."):
            new[module] = f"{NATIVE}.{path}"
    bare = [module for module in modules if not get_component(new.get(module, module))]
    if any("." in module for module in bare) and (reading or not readings):
        new |= _guess_names(adapter, bare)
    parts = {
        module: {meaning.place(name): part for name, part in meaning.rule.to_diffusers(update).items()}
        for module, update in adapter.updates.items()
        if (meaning := reading.get(module)) and meaning.rule
    }
    result = rename_modules(adapter, lambda module: new.get(module, module), parts)
    result.families = tuple(family.name for family in readings) or (() if by_base else adapter.families)
    return _keep_chosen_denoiser(result)


def join_components(parts: Mapping[str, Adapter]) -> Adapter:
    """One adapter from one for each component."""
    whole = replace(next(iter(parts.values())), updates={}, saved={}, skipped={}, faults=[])
    for component, part in parts.items():
        whole.updates |= {f"{component}.{name}": update for name, update in part.updates.items()}
        whole.saved |= {f"{component}.{name}": saved for name, saved in part.saved.items()}
        whole.skipped |= part.skipped
        whole.faults += part.faults
    return standardise_names(whole)


def _agree(first: Mapping[str, Meaning], second: Mapping[str, Meaning]) -> bool:
    return first.keys() == second.keys() and all(first[module].equals(second[module]) for module in first)


def _name_lone_component(adapter: Adapter) -> Adapter:
    """A PEFT adapter's names carry no component. Those of a denoiser are left to its family."""
    component = adapter.component or guess_from_class(get_base_class(adapter))
    if component in ("", "unet") or is_transformer(component):
        return adapter
    if any(
        split_prefix(module)[0] or get_component(module) or is_text_name(module) for module in adapter.updates
    ):
        return adapter
    return rename_modules(adapter, lambda module: f"{component}.{module}")


def _guess_names(adapter: Adapter, modules: list[str]) -> dict[str, str]:
    """For names that carry no component, and that no family of denoisers explains."""
    class_name, encoder = get_base_class(adapter), find_text_encoder(modules[0])
    if encoder and encoder.is_loaded_by_diffusers and all(map(encoder.find_module, modules)):
        component = encoder.choose_component(class_name, is_native=False)
        return {module: f"{component}.{encoder.find_module(module)}" for module in modules}
    mapped = adapter.config.get("auto_mapping")
    is_from_diffusers = isinstance(mapped, dict) and str(mapped.get("parent_library")).startswith("diffusers")
    component = guess_from_class(class_name) if is_from_diffusers else guess_from_modules(modules)
    if adapter.component and not adapter.dialect.for_diffusion:
        component = adapter.component
    return {module: f"{component}.{module}" for module in modules} if component else {}


def _keep_chosen_denoiser(adapter: Adapter) -> Adapter:
    """Of several denoisers' parts, only that of `--component`. Loaders take it as `transformer`."""
    chosen, present = adapter.component or "", set(map(get_component, list_modules(adapter)))
    if not is_transformer(chosen) or chosen not in present:
        return adapter
    others = set(filter(is_transformer, present)) - {chosen}
    keys = [key for name, u in adapter.updates.items() if get_component(name) in others for key in u.sources]
    keys += [saved.source for name, saved in adapter.saved.items() if get_component(name) in others]

    def rename(module: str) -> str | None:
        component = get_component(module)
        if component in others:
            return None
        return f"transformer{module[len(chosen) :]}" if component == chosen else module

    skipped = adapter.skipped | dict.fromkeys(keys, f"not for {chosen}")
    return replace(rename_modules(adapter, rename), skipped=skipped)
