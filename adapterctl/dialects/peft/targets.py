"""The fields of a PEFT config that name modules, made to name exactly the ones in a file."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from adapterctl.adapters.names import parents, tails
from adapterctl.dialects.peft import fields
from adapterctl.dialects.peft.config import PeftConfig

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
    listed = stated.values.get("target_modules")
    explicit = listed and listed != "all-linear"
    candidates = [stated] if explicit and (base is not None or wanted <= set(configured)) else []
    if candidates and isinstance(listed, list):
        used = {tail for name in wanted for tail in tails(name)}
        narrowed = [entry for entry in listed if entry in used]
        candidates += [PeftConfig(stated.values | {"target_modules": narrowed}, stated.label)] * bool(
            narrowed
        )
    for config in candidates:
        tied = _TIED if config.values.get("ensure_weight_tying") else ()
        missed = (name for name in outermost if not config.targets(name) and not name.endswith(tied))
        if not any(missed) and not any(map(config.targets, unwanted)):
            return dict(config.values)
    values = {field: value for field, value in stated.values.items() if field not in fields.TARGETING}
    return values | {"target_modules": select_exactly(outermost, base)}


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
