"""The fields of a PEFT config that name modules, made to name exactly the ones in a file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from adapterctl.adapters.names import parents, tails
from adapterctl.dialects.patterns import PatternMap
from adapterctl.dialects.peft.config import TARGETING, PeftConfig
from adapterctl.dialects.peft.keys import VERBATIM_METHODS, MethodKey, split_key

Value = TypeVar("Value")

_TIED = ("embed_tokens", "lm_head")


def retargeted(
    stated: PeftConfig, modules: Collection[str], configured: Collection[str], base: Collection[str] | None
) -> dict[str, Any]:
    """`stated`'s values, with targets that select `modules`. Targets that do so already are kept.

    `configured` are the modules that the targets were written for, and `base` all of the base's, if known.
    """
    wanted = set(modules)
    # MultiheadAttention brings its own out_proj.
    outermost = [name for name in modules if wanted.isdisjoint(parents(name))]
    unwanted = [
        name
        for name in (configured if base is None else base)
        if name not in wanted and wanted.isdisjoint(parents(name))
    ]
    is_checkable = base is not None or wanted <= set(configured)
    if base is not None and isinstance(stated.values.get("target_modules"), str):
        is_checkable = False  # SGLang takes no regular expression, and the base allows a list.
    for config in _list_narrowings(stated, wanted) if is_checkable else ():
        tied = _TIED if config.values.get("ensure_weight_tying") else ()
        missed = (name for name in outermost if not config.targets(name) and not name.endswith(tied))
        if not any(missed) and not any(map(config.targets, unwanted)):
            return dict(config.values)
    values = {field: value for field, value in stated.values.items() if field not in TARGETING}
    return values | {"target_modules": select_exactly(outermost, base)}


def _list_narrowings(stated: PeftConfig, modules: Collection[str]) -> Iterator[PeftConfig]:
    """The stated targets if they are explicit, and then those of their entries that select a module."""
    listed = stated.values.get("target_modules")
    if listed and listed != "all-linear":
        yield stated
    used = {tail for name in modules for tail in tails(name)}
    if isinstance(listed, list) and (narrowed := [entry for entry in listed if entry in used]):
        yield PeftConfig(stated.values | {"target_modules": narrowed}, stated.label)


def select_exactly(modules: Collection[str], universe: Collection[str] | None) -> list[str] | str:
    """A `target_modules` value for `modules`: last names if those select nothing else, or whole ones."""
    wanted = set(modules)
    if universe is None:
        return list(modules)
    others = {tail for name in universe if name not in wanted for tail in tails(name)}
    short = sorted({name.rpartition(".")[2] for name in modules})
    if others.isdisjoint(short) and not any(name.isdigit() for name in short):
        return short
    return list(modules) if others.isdisjoint(wanted) else "|".join(map(re.escape, modules))


def exact_patterns(values: Mapping[str, Value], modules: Collection[str]) -> dict[str, Value]:
    """A `rank_pattern` or `alpha_pattern` whose keys each match one of `modules`."""
    # A key also matches every name that ends in it. vLLM and older peft read plain names only, so
    # anchors and escapes are used only where they are needed.
    inner = {tail for name in modules for tail in list(tails(name))[1:]}
    return {
        ("^" if name in inner else "") + (name if re.fullmatch(r"[\w.]+", name) else re.escape(name)): value
        for name, value in values.items()
    }


def modules_to_save(stated: PeftConfig, copies: Collection[str], base: Collection[str] | None) -> list[str]:
    """The stated entries that hold one of the tensors `copies`, and whole names for what they miss.

    peft fails on an entry that also matches a module with no saved tensors, so those become whole names too.
    """
    held = {name: stated.saved_module(name) for name in copies}
    modules = {module for module in held.values() if module}
    others = [name for name in base or () if name not in modules and modules.isdisjoint(parents(name))]
    listed = [
        entry
        for entry in stated.names("modules_to_save")
        if any(name.endswith(entry) for name in modules) and not any(name.endswith(entry) for name in others)
    ]
    missed = [
        module or name.rpartition(".")[0] or name
        for name, module in held.items()
        if not (module and module.endswith(tuple(listed)))
    ]
    outermost = set(missed)
    return list(dict.fromkeys([*listed, *(name for name in missed if outermost.isdisjoint(parents(name)))]))


def renamed_config(
    stated: PeftConfig, keys: Mapping[str, str], dropped: Iterable[str], base: Collection[str] | None = None
) -> dict[str, Any]:
    """`stated`'s values for a file whose keys changed. `keys` leads from each old key to its new one."""
    if stated.method in VERBATIM_METHODS:
        return dict(stated.values)
    pairs = [(split_key(old, stated.method), split_key(new, stated.method)) for old, new in keys.items()]
    gone = [split_key(key, stated.method) for key in dropped]
    origin = {new.owner: old.owner if old.adapts else new.owner for old, new in pairs if new.adapts}
    configured = {*origin.values(), *(key.owner for key in gone if key.adapts)}
    tokens = {new.owner for _, new in pairs if ".token_adapter." in new.standard}
    values = _follow_updates(stated, origin, configured, tokens, base)
    return values | _follow_saved(stated, pairs, gone, base) if "modules_to_save" in values else values


def _follow_updates(
    stated: PeftConfig,
    origin: Mapping[str, str],
    configured: set[str],
    tokens: set[str],
    base: Collection[str] | None,
) -> dict[str, Any]:
    """`stated`'s values for the adapted modules. `origin` leads from each new name to the old one."""
    parameters = _trace_parameters(stated, origin)
    apart = tokens | {name.rpartition(".")[0] for name in parameters}
    modules = {new: old for new, old in origin.items() if new not in apart}
    values = dict(stated.values)
    if modules and "target_modules" in values:
        targets, written_for = stated, configured - apart
        if endings := _new_endings(stated, modules):
            targets = PeftConfig(values | {"target_modules": endings}, stated.label)
            written_for = written_for.difference(origin.values()).union(modules)
        values = retargeted(targets, modules, written_for, base)
    if origin.keys() != configured or any(new != old for new, old in origin.items()):
        values |= _by_module(stated, modules | parameters)
        if parameters:
            values["target_parameters"] = list(parameters)
        if stated.values.get("trainable_token_indices"):
            indices = {name: list(stated.token_indices(origin[name]) or ()) for name in sorted(tokens)}
            values["trainable_token_indices"] = indices or None
    return values


def _trace_parameters(stated: PeftConfig, origin: Mapping[str, str]) -> dict[str, str]:
    return {
        f"{new}.{name}": f"{old}.{name}"
        for new, old in origin.items()
        for owner, _, name in (target.rpartition(".") for target in stated.names("target_parameters"))
        if owner in tails(old) or (not owner and old.endswith("experts"))
    }


def _follow_saved(
    stated: PeftConfig,
    pairs: list[tuple[MethodKey, MethodKey]],
    gone: list[MethodKey],
    base: Collection[str] | None,
) -> dict[str, Any]:
    whole = [(old.owner, new.owner) for old, new in pairs if new.owner and not new.adapts]
    if all(key.adapts for key in gone) and all(old == new for old, new in whole):
        return {}
    copies = [new for old, new in whole if stated.saved_module(old)]
    return {"modules_to_save": modules_to_save(stated, copies, base) or None}


def _new_endings(stated: PeftConfig, origin: Mapping[str, str]) -> list[str]:
    """The list `target_modules` with its entries renamed, if nothing before those endings has changed."""
    listed = stated.values.get("target_modules")
    if not isinstance(listed, list) or all(new == old for new, old in origin.items()):
        return []
    entries, endings = set(listed), []
    for new, old in origin.items():
        entry = next((tail for tail in tails(old) if tail in entries), None)
        if entry is None or not new.startswith(stem := old.removesuffix(entry)):
            return []
        endings.append(new.removeprefix(stem))
    return list(dict.fromkeys(endings))


def _by_module(stated: PeftConfig, origin: Mapping[str, str]) -> dict[str, Any]:
    """The fields that give single modules a setting of their own."""
    values: dict[str, Any] = {}
    for field, entries in stated.values.items():
        if field == "feedforward_modules" and entries:
            values[field] = [new for new, old in origin.items() if stated.matches(field, old)]
        elif field == "rank_pattern" and stated.method == "ADALORA" and isinstance(entries, dict):
            new_name = {old: new for new, old in origin.items()}
            masks = ((split_key(key, stated.method).owner, mask) for key, mask in entries.items())
            values[field] = {f"{new_name[old]}.lora_E": mask for old, mask in masks if old in new_name}
        elif field.endswith("_pattern") and isinstance(entries, dict):
            patterns = PatternMap(entries, f"{stated.label}: {field}")
            found = {
                new: value for new, old in origin.items() if (value := patterns.get(old, None)) is not None
            }
            values[field] = exact_patterns(found, origin)
    return values
