"""A diffusion adapter's names: `<component>.<path in diffusers>`, whatever its file calls them.

Names of a family that the tables lack stay as they are, flattened or behind `diffusion_model.`, until a
base says what they mean.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion import names
from adapterctl.dialects.diffusion.fused import split
from adapterctl.errors import Code

NATIVE = "diffusion_model"
"""In the place of a component: a denoiser under the names of its original code."""

_COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_[2-9])?")
_KOHYA_DENOISER = re.compile(r"(lora_unet|lora_transformer|lycoris)_([^.]+)")
_DOTTED_DENOISER = re.compile(rf"(?:(unet|transformer|(?:model\.)?{NATIVE})\.)?(.+)", re.S)
_TEXT = re.compile(
    r"(?:lora_te([1-3]?)_|(text_encoder(?:_[2-9])?)\.|text_encoders\.(\w+)\.transformer\.)(.+)"
)
_TEXT_COMPONENTS = {
    **dict.fromkeys(("", "1", "clip_l", "clip_h"), "text_encoder"),
    **dict.fromkeys(("2", "clip_g"), "text_encoder_2"),
}
_FLUX_RATIOS = {"img_mlp.0": 4, "txt_mlp.0": 4}
_CLASSES = {"UNet": "unet", "Transformer": "transformer"}


def is_component(name: str) -> bool:
    return _COMPONENT.fullmatch(name) is not None


def component_of(name: str) -> str:
    """Empty for a name that has none."""
    first, dot, _ = name.partition(".")
    return first if dot and (first == NATIVE or is_component(first)) else ""


def modules_of(adapter: Adapter) -> list[str]:
    return list(dict.fromkeys([*adapter.updates, *(name.rpartition(".")[0] for name in adapter.saved)]))


def modules_without_component(adapter: Adapter) -> list[str]:
    return [module for module in modules_of(adapter) if not is_component(component_of(module))]


def base_class(adapter: Adapter) -> str:
    mapped = adapter.config.get("auto_mapping")
    return str(mapped.get("base_model_class", "")) if isinstance(mapped, dict) else ""


def names_a_denoiser(adapter: Adapter) -> bool:
    """Whether an adapter of any dialect has modules in the blocks of a UNet or of Flux."""
    paths = [_denoiser_path(module)[1] for module in adapter.updates if "block" in module]
    families = (names.UNET, names.SGM, names.FLUX.modules, names.FLUX.natives)
    return any(family.dotted(path) for family in families for path in paths)


def standardised(adapter: Adapter, depth: int = names.USUAL_DEPTH) -> Adapter:
    """`adapter` with the names that the tables know in their standard form, and fused updates split."""
    modules = modules_of(adapter)
    new = _text_names(modules)
    paths = {module: _denoiser_path(module) for module in modules if not _TEXT.fullmatch(module)}
    parts: dict[str, dict[str, Update]] = {}
    if unet := _unet_names(paths, depth):
        new |= unet
    elif (flux := _flux_parts(adapter, paths)) is not None:
        parts = {module: {f"transformer.{n}": u for n, u in own.items()} for module, (_, own) in flux.items()}
        new |= {module: f"transformer.{name}" for module, (name, _) in flux.items()}
    for module, (prefix, path) in paths.items():
        if module not in new and prefix.endswith(NATIVE):
            new[module] = f"{NATIVE}.{path}"
    bare = [module for module in modules if not component_of(new.get(module, module))]
    if any("." in module for module in bare) and (component := _guessed_component(adapter, bare)):
        new |= {module: f"{component}.{clip_path(module) or module}" for module in bare}
    return renamed(adapter, lambda module: new.get(module, module), parts)


def renamed(
    adapter: Adapter,
    rename: Callable[[str], str | None],
    parts: Mapping[str, Mapping[str, Update]] | None = None,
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
            is_bfl_norm = leaf == "scale" and module.endswith("_norm") and not new.endswith("_norm")
            result.add_saved(new + dot + ("weight" if is_bfl_norm else leaf), saved)
    return result


def by_component(adapter: Adapter) -> dict[str, Adapter]:
    """Each component's part of a standardised adapter, under the component's own names."""

    def part(component: str) -> Adapter:
        prefix = f"{component}." if component else ""
        return renamed(adapter, lambda name: name[len(prefix) :] if component_of(name) == component else None)

    return {component: part(component) for component in dict.fromkeys(map(component_of, modules_of(adapter)))}


def joined(parts: Mapping[str, Adapter]) -> Adapter:
    """One adapter from one for each component."""
    whole = replace(next(iter(parts.values())), updates={}, saved={}, skipped={}, faults=[], notes=[])
    for component, part in parts.items():
        whole.updates |= {f"{component}.{name}": update for name, update in part.updates.items()}
        whole.saved |= {f"{component}.{name}": saved for name, saved in part.saved.items()}
        whole.skipped |= part.skipped
        whole.faults += part.faults
        whole.notes += part.notes
    return standardised(whole)


def clip_path(path: str) -> str | None:
    """With the `text_model` level, which transformers 5 drops from some classes."""
    joint = "." if "." in path else "_"
    return names.CLIP.dotted(path) or names.CLIP.dotted(f"text_model{joint}{path}")


def _text_names(modules: Collection[str]) -> dict[str, str]:
    found = {module: match for module in modules if (match := _TEXT.fullmatch(module))}
    given = {
        module: match[2] or _TEXT_COMPONENTS.get(match[3] or match[1] or "")
        for module, match in found.items()
    }
    # T5 is Flux's second encoder, and Stable Diffusion 3's third.
    is_third = any("joint_blocks" in module for module in modules) or any(
        given[module] == "text_encoder_2" and clip_path(match[4]) for module, match in found.items()
    )
    new = {}
    for module, match in found.items():
        component = given[module]
        if match[1] == "3" or match[3] == "t5xxl":
            component = "text_encoder_3" if is_third else "text_encoder_2"
        path = clip_path(match[4]) or names.T5.dotted(match[4])
        if component and path:
            new[module] = f"{component}.{path}"
    return new


def _denoiser_path(module: str) -> tuple[str, str]:
    found = _KOHYA_DENOISER.fullmatch(module) or _DOTTED_DENOISER.fullmatch(module)
    return (found[1] or "", found[2]) if found else ("", module)


def _unet_names(paths: Mapping[str, tuple[str, str]], depth: int) -> dict[str, str]:
    new, in_blocks = {}, False
    for module, (prefix, path) in paths.items():
        native = names.SGM.dotted(path)
        name = names.from_sgm(native, depth) if native else names.UNET.dotted(path)
        if name and "transformer" not in prefix:
            new[module] = f"unet.{name}"
            in_blocks |= "block" in name
    # Outside the blocks, other families have the same names.
    return new if in_blocks or len(new) == len(paths) else {}


def _flux_parts(
    adapter: Adapter, paths: Mapping[str, tuple[str, str]]
) -> dict[str, tuple[str, dict[str, Update]]] | None:
    """Each module's new name and parts. None unless all are Flux.1's, as its relatives share many names."""
    flux: dict[str, tuple[str, dict[str, Update]]] = {}
    saved = {name.rpartition(".")[0] for name in adapter.saved}
    for module, (prefix, path) in paths.items():
        layer = names.FLUX.of_native(names.FLUX.natives.dotted(path) or "")
        if layer is None:
            name = names.FLUX.modules.dotted(path)
            if name is None or prefix not in ("", "transformer", "lora_transformer", "lycoris"):
                return None
            flux[module] = name, {}
            continue
        if module in adapter.updates and not _has_flux_proportions(layer.native, adapter.updates[module]):
            return None
        parts = split(layer, adapter.updates[module]) if module in adapter.updates else {}
        if parts is None or (module in saved and (len(layer.modules) > 1 or layer.swapped)):
            return None
        flux[module] = layer.modules[0], parts
    return flux


def _has_flux_proportions(native: str, update: Update) -> bool:
    """Flux.2 has these names too, with a gated MLP of another width."""
    ratio = _FLUX_RATIOS.get(native.split(".", 2)[-1])
    return ratio is None or len(update.shape) != 2 or update.shape[0] == ratio * update.shape[1]


def _guessed_component(adapter: Adapter, modules: list[str]) -> str | None:
    """For names that carry none, as in a PEFT adapter."""
    if all(map(clip_path, modules)):
        return "text_encoder_2" if base_class(adapter).endswith("WithProjection") else "text_encoder"
    mapped = adapter.config.get("auto_mapping")
    if isinstance(mapped, dict) and str(mapped.get("parent_library")).startswith("diffusers"):
        return next((name for mark, name in _CLASSES.items() if mark in base_class(adapter)), None)
    if any(module.startswith(("down_blocks.", "mid_block.", "up_blocks.")) for module in modules):
        return "unet"
    return "transformer" if any(module.startswith("transformer_blocks.") for module in modules) else None
