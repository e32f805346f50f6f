"""A diffusion adapter's names: `<component>.<path in diffusers>`, whatever its file calls them.

Names of a family that is not built in stay as they are, flattened or behind `diffusion_model.`, until a
base says what they mean.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.clip import CLIP
from adapterctl.architectures.diffusion.family import NATIVE, Denoiser, Family, TextEncoder
from adapterctl.architectures.diffusion.registry import DENOISERS, TEXT_ENCODERS
from adapterctl.errors import Code

Parts = dict[str, Update]

_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_[2-9])?")
_KOHYA_DENOISER = re.compile(r"(lora_unet|lora_transformer|lycoris)_([^.]+)")
_DOTTED_DENOISER = re.compile(rf"(?:(unet|transformer|(?:model\.)?{NATIVE})\.)?(.+)", re.S)
_TEXT = re.compile(
    r"(?:(lora_te[1-3]?_)|(text_encoder(?:_[2-9])?)\.|text_encoders\.(\w+)\.transformer\.)(.+)"
)
KOHYA_ENCODERS = {
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
}


def is_component(name: str) -> bool:
    return _COMPONENT.fullmatch(name) is not None


def get_component(name: str) -> str:
    """Empty for a name that has none."""
    first, dot, _ = name.partition(".")
    return first if dot and (first == NATIVE or is_component(first)) else ""


def list_modules(adapter: Adapter) -> list[str]:
    return list(dict.fromkeys([*adapter.updates, *(name.rpartition(".")[0] for name in adapter.saved)]))


def list_unplaced_modules(adapter: Adapter) -> list[str]:
    return [module for module in list_modules(adapter) if not is_component(get_component(module))]


def get_base_class(adapter: Adapter) -> str:
    mapped = adapter.config.get("auto_mapping")
    return str(mapped.get("base_model_class", "")) if isinstance(mapped, dict) else ""


def guess_denoiser(class_name: str) -> str:
    """The component that a class of diffusers is, or an empty string."""
    return "unet" if "UNet" in class_name else "transformer" if "Transformer" in class_name else ""


def find_text_encoder(module: str) -> TextEncoder | None:
    return next((family for family in TEXT_ENCODERS if module in family.modules), None)


def names_a_denoiser(adapter: Adapter) -> bool:
    """Whether an adapter of any dialect has modules in the blocks of a known denoiser."""
    paths = [_split_prefix(module)[1] for module in adapter.updates if "block" in module]
    return any(
        family.modules.find(path) or family.natives.find(path) for family in DENOISERS for path in paths
    )


def standardise_names(adapter: Adapter, denoisers: Sequence[Denoiser] = DENOISERS) -> Adapter:
    """`adapter` with the names that a family knows in their standard form, and fused updates split."""
    modules = list_modules(adapter)
    new = _read_text_names(modules)
    paths = {module: _split_prefix(module) for module in modules if not _TEXT.fullmatch(module)}
    readings = (_read_denoiser_names(adapter, paths, family) for family in denoisers)
    reading = next(filter(None, readings), {})
    new |= {module: name for module, (name, _) in reading.items()}
    for module, (prefix, path) in paths.items():
        if module not in new and prefix.endswith(NATIVE):
            new[module] = f"{NATIVE}.{path}"
    bare = [module for module in modules if not get_component(new.get(module, module))]
    if any("." in module for module in bare) and (component := _guess_component(adapter, bare)):
        new |= {module: f"{component}.{CLIP.find_module(module) or module}" for module in bare}
    parts = {module: own for module, (_, own) in reading.items()}
    return rename_modules(adapter, lambda module: new.get(module, module), parts)


def rename_to_native(part: Adapter, family: Family, only: Collection[str] | None = None) -> Adapter:
    """With the updates of each fused weight joined. A module that has no native name keeps its own."""
    rules = {
        module: family.find_rule_for_module(module)
        for module in list_modules(part)
        if only is None or module in only
    }
    leaders = {rule: module for module in reversed(part.updates) if (rule := rules.get(module))}
    fused = {module: {rule.native: rule.to_native(part.updates)} for rule, module in leaders.items()}
    saved = {name.rpartition(".")[0] for name in part.saved}

    def rename(module: str) -> str | None:
        rule = rules.get(module)
        if rule is None or (module in saved and rule.moves_rows):
            return module
        return None if rule.moves_rows else rule.native

    return rename_modules(part, rename, fused)


def rename_modules(
    adapter: Adapter,
    rename: Callable[[str], str | None],
    parts: Mapping[str, Parts] | None = None,
) -> Adapter:
    """A copy without the modules that `rename` gives None for. `parts` replace a module's update."""
    result = replace(adapter, updates={}, saved={}, faults=list(adapter.faults), notes=list(adapter.notes))
    for module, update in adapter.updates.items():
        new = rename(module)
        for name, part in ((parts or {}).get(module) or ({} if new is None else {new: update})).items():
            if name in result.updates:
                first = "".join(result.updates[name].sources[:1])
                result.faults.append(
                    Fault(Code.COLLISION, "".join(part.sources[:1]) or module, f"and {first}")
                )
            result.updates[name] = part
    for name, saved in adapter.saved.items():
        module, dot, leaf = name.rpartition(".")
        if (new := rename(module)) is not None:
            is_native_norm = leaf == "scale" and module.endswith("_norm") and not new.endswith("_norm")
            result.add_saved(new + dot + ("weight" if is_native_norm else leaf), saved)
    return result


def split_components(adapter: Adapter) -> dict[str, Adapter]:
    """Each component's part of a standardised adapter, under the component's own names."""

    def take_part(component: str) -> Adapter:
        prefix = f"{component}." if component else ""
        return rename_modules(
            adapter, lambda name: name[len(prefix) :] if get_component(name) == component else None
        )

    return {
        component: take_part(component)
        for component in dict.fromkeys(map(get_component, list_modules(adapter)))
    }


def join_components(parts: Mapping[str, Adapter]) -> Adapter:
    """One adapter from one for each component."""
    whole = replace(next(iter(parts.values())), updates={}, saved={}, skipped={}, faults=[], notes=[])
    for component, part in parts.items():
        whole.updates |= {f"{component}.{name}": update for name, update in part.updates.items()}
        whole.saved |= {f"{component}.{name}": saved for name, saved in part.saved.items()}
        whole.skipped |= part.skipped
        whole.faults += part.faults
        whole.notes += part.notes
    return standardise_names(whole)


def _read_text_names(modules: Collection[str]) -> dict[str, str]:
    components = KOHYA_ENCODERS | {name: own for f in TEXT_ENCODERS for name, own in f.comfy_names.items()}
    found = [match for match in map(_TEXT.fullmatch, modules) if match]
    given = {match: match[2] or components.get(match[1] or match[3]) for match in found}
    # kohya and ComfyUI have one name for T5. It is the second encoder, unless a CLIP is.
    has_third = any("joint_blocks" in module for module in modules) or any(
        component == "text_encoder_2" and CLIP.find_module(match[4]) for match, component in given.items()
    )
    new = {}
    for match, component in given.items():
        if match[1] == "lora_te3_" or match[3] == "t5xxl":
            component = "text_encoder_3" if has_third else "text_encoder_2"
        path = next(filter(None, (family.find_module(match[4]) for family in TEXT_ENCODERS)), None)
        if component and path:
            new[match.string] = f"{component}.{path}"
    return new


def _split_prefix(module: str) -> tuple[str, str]:
    found = _KOHYA_DENOISER.fullmatch(module) or _DOTTED_DENOISER.fullmatch(module)
    return (found[1] or "", found[2]) if found else ("", module)


def _read_denoiser_names(
    adapter: Adapter, paths: Mapping[str, tuple[str, str]], family: Denoiser
) -> dict[str, tuple[str, Parts]]:
    """Each module's standard name and the parts of its update. Empty unless `family` claims the adapter."""
    reading: dict[str, tuple[str, Parts]] = {}
    saved = {name.rpartition(".")[0] for name in adapter.saved}
    component = family.component
    for module, (prefix, path) in paths.items():
        # The prefixes that began with the UNet stand before the native names of any denoiser.
        is_general = prefix.endswith(("unet", NATIVE))
        fits_prefix = prefix in ("", "lycoris") or component == ("unet" if is_general else "transformer")
        rule = family.find_rule_for_native(family.natives.find(path) or "")
        if rule is None:
            if fits_prefix and (name := family.find_module(path)):
                reading[module] = f"{component}.{name}", {}
        elif (fits_prefix or is_general) and not (module in saved and rule.moves_rows):
            parts = rule.to_diffusers(adapter.updates[module]) if module in adapter.updates else {}
            if parts is not None:
                parts = {f"{component}.{name}": part for name, part in parts.items()}
                reading[module] = f"{component}.{rule.modules[0]}", parts
    return reading if family.claims([name for name, _ in reading.values()], len(paths)) else {}


def _guess_component(adapter: Adapter, modules: list[str]) -> str | None:
    """For names that carry none, as in a PEFT adapter."""
    if all(map(CLIP.find_module, modules)):
        return CLIP.choose_component(get_base_class(adapter), is_native=False)
    mapped = adapter.config.get("auto_mapping")
    if isinstance(mapped, dict) and str(mapped.get("parent_library")).startswith("diffusers"):
        return guess_denoiser(get_base_class(adapter))
    if any(module.startswith(("down_blocks.", "mid_block.", "up_blocks.")) for module in modules):
        return "unet"
    return "transformer" if any(module.startswith("transformer_blocks.") for module in modules) else None
