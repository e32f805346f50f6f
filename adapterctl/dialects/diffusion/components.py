"""An adapter's modules by component, and under other names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.components import SIDE_MODELS, get_component, is_component
from adapterctl.architectures.diffusion.rules import Rule
from adapterctl.errors import Code

Parts = dict[str, Update]


def list_modules(adapter: Adapter) -> list[str]:
    return list(dict.fromkeys([*adapter.updates, *(name.rpartition(".")[0] for name in adapter.saved)]))


def list_unplaced_modules(adapter: Adapter) -> list[str]:
    return [module for module in list_modules(adapter) if not is_component(get_component(module))]


def get_base_class(adapter: Adapter) -> str:
    mapped = adapter.config.get("auto_mapping")
    return str(mapped.get("base_model_class", "")) if isinstance(mapped, dict) else ""


def rename_to_native(part: Adapter, rules: Mapping[str, Rule | None]) -> Adapter:
    """Give `part` native names, and join each fused weight. A module with no rule keeps its name."""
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
    result = replace(adapter, updates={}, saved={}, faults=list(adapter.faults))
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


def split_components(adapter: Adapter, as_native: bool = False) -> dict[str, Adapter]:
    """Each component's part of a standardised adapter, under the component's own names.

    `as_native`: the side models stay in the transformer's part, under their whole names.
    """

    def find_place(name: str) -> str:
        component = get_component(name)
        return "transformer" if as_native and component in SIDE_MODELS else component

    def take_part(component: str) -> Adapter:
        prefix = f"{component}." if component else ""
        return rename_modules(
            adapter, lambda name: name.removeprefix(prefix) if find_place(name) == component else None
        )

    return {
        component: take_part(component) for component in dict.fromkeys(map(find_place, list_modules(adapter)))
    }


def join_parts(first: Adapter, second: Adapter) -> Adapter:
    """Join two parts for one model. A name that both have is a fault."""
    twice = (first.updates.keys() & second.updates.keys()) | (first.saved.keys() & second.saved.keys())
    faults = [
        *first.faults,
        *second.faults,
        *(Fault(Code.COLLISION, name, "is named twice in the adapter") for name in twice),
    ]
    return replace(
        first, updates=first.updates | second.updates, saved=first.saved | second.saved, faults=faults
    )
