"""A PEFT adapter's keys and config, changed without regard to its formula, so that every method is served."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from adapterctl.adapters.names import PEFT_PREFIX, WRAPPERS, tails, unwrapped
from adapterctl.dialects.patterns import PatternMap
from adapterctl.dialects.peft import fields
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import PEFT_LAYERS, parse_key
from adapterctl.dialects.peft.targets import exact_patterns, modules_to_save, retargeted

# Every other method's tensors begin with its own name.
_TENSOR_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_", "ADAPTION_PROMPT": "adaption_"}
# What may stand in a saved key where a live one has the adapter's name.
_NOT_NAMES = (
    *("weight", "bias", "U_low", "S_low", "V_low", "module_logits", "vector_a", "vector_b"),
    *("X", "Xd", "Xu", "zeros"),
)
# Their saved keys follow no scheme of layer and tensor, or keep adapter names.
_VERBATIM = (*fields.PROMPT_METHODS, "SHADOW", "XLORA")


class MethodKey(NamedTuple):
    owner: str
    """The module that it adapts, or a whole tensor's plain name. Empty for a tensor that layers share."""
    adapts: bool
    adapter: str | None
    standard: str
    """The key as peft saves it."""


def split_key(key: str, method: str) -> MethodKey:
    if method in _VERBATIM:
        return MethodKey("", False, None, ".".join(s for s in key.split(".") if s not in WRAPPERS))
    segments = unwrapped(key).split(".")
    prefixes = (_TENSOR_PREFIXES.get(method, f"{method.lower()}_"), "trainable_tokens_")
    index = next((i for i, segment in enumerate(segments) if i and segment.startswith(prefixes)), None)
    if index is None:
        parsed = parse_key(key)
        name = parsed.name if parsed.part == "saved" else ".".join(segments)
        return MethodKey(parsed.name, False, parsed.adapter, PEFT_PREFIX + name)
    before, after = segments[: index + 1], segments[index + 1 :]
    is_shared = before[:-1] == ["base_model"]  # VeRA's projections, for one, belong to no layer.
    place = int(is_shared and method == "FROD")  # It names the kind of module first.
    is_named = len(after) > place and after[place] not in _NOT_NAMES and not after[place].isdigit()
    adapter = after.pop(place) if is_named else None
    if before[-1] == "lora_magnitude_vector":
        after = []
    if is_shared:
        return MethodKey("", False, adapter, ".".join(before + after))
    module = ".".join(segment for segment in before[:-1] if segment not in PEFT_LAYERS)
    return MethodKey(module, True, adapter, PEFT_PREFIX + ".".join(before + after))


def renamed_config(
    stated: PeftConfig, keys: Mapping[str, str], dropped: Iterable[str], base: Collection[str] | None = None
) -> dict[str, Any]:
    """`stated`'s values for a file whose keys changed. `keys` leads from each old key to its new one."""
    if stated.method in _VERBATIM:
        return dict(stated.values)
    pairs = [(split_key(old, stated.method), split_key(new, stated.method)) for old, new in keys.items()]
    origin = {new.owner: old.owner if old.adapts else new.owner for old, new in pairs if new.adapts}
    gone = [split_key(key, stated.method) for key in dropped]
    configured = {*origin.values(), *(key.owner for key in gone if key.adapts)}
    tokens = {new.owner for _, new in pairs if ".token_adapter." in new.standard}
    parameters = {
        f"{new}.{name}": f"{old}.{name}"
        for new, old in origin.items()
        for owner, _, name in (target.rpartition(".") for target in stated.names("target_parameters"))
        if owner in tails(old) or (not owner and old.endswith("experts"))
    }
    owners = {name.rpartition(".")[0] for name in parameters}
    modules = [name for name in origin if name not in tokens and name not in owners]

    values = dict(stated.values)
    if modules and "target_modules" in values:
        targets, written_for = stated, configured - tokens - owners
        if endings := _new_endings(stated, {name: origin[name] for name in modules}):
            targets = PeftConfig(values | {"target_modules": endings}, stated.label)
            written_for = written_for.difference(origin.values()).union(modules)
        values = retargeted(targets, modules, written_for, base)
    if origin.keys() != configured or any(new != old for new, old in origin.items()):
        values |= _by_module(stated, {name: origin[name] for name in modules} | parameters)
        if parameters:
            values["target_parameters"] = list(parameters)
        if stated.values.get("trainable_token_indices"):
            indices = {name: list(stated.token_indices(origin[name]) or ()) for name in sorted(tokens)}
            values["trainable_token_indices"] = indices or None
    whole = [(old, new) for old, new in pairs if new.owner and not new.adapts]
    if any(not key.adapts for key in gone) or any(old.owner != new.owner for old, new in whole):
        copies = [new.owner for old, new in whole if stated.saved_module(old.owner)]
        if "modules_to_save" in values:
            values["modules_to_save"] = modules_to_save(stated, copies, base) or None
    return values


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
