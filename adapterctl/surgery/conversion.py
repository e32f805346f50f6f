"""Conversion: an adapter under the names, and in the parts, that a dialect's loader expects."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import parents
from adapterctl.architectures.diffusion.text_encoders import CLIP
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.components import (
    list_modules,
    list_unplaced_modules,
    rename_modules,
    split_components,
)
from adapterctl.dialects.diffusion.writer import make_refusal, make_unknown_family_error
from adapterctl.errors import UsageError
from adapterctl.models.networks import Network
from adapterctl.surgery.targets import Spread


class Fitted(NamedTuple):
    """An adapter that is ready for its dialect's writer."""

    folder: str
    """A subfolder for one component of a pipeline: empty, or ending in `/`."""
    adapter: Adapter
    options: WriteOptions
    base_label: str | None = None


def split_for_peft(
    adapter: Adapter, over_base: Spread | None, options: WriteOptions, base: str | None = None
) -> list[Fitted]:
    """Split a diffusion adapter by component, because a PEFT adapter is for one model."""
    parts: list[tuple[str, Adapter, Network | None]]
    if over_base:
        parts = [(model.component, part, model) for model, part in over_base.parts.items()]
    else:
        parts = [(component, part, None) for component, part in _split_by_names(adapter).items()]
    if len(parts) > 1 and options.single_file:
        raise UsageError(
            f"{adapter.label} has parts for {' and '.join(name for name, _, _ in parts)}, "
            "and a PEFT adapter is for one model",
            hint="Name a folder with -o to get a subfolder for each, or keep one part with --include.",
        )
    return [
        Fitted(f"{name}/" if len(parts) > 1 and name else "", *_fit_part(part, name, model, options), base)
        for name, part, model in parts
    ]


def _split_by_names(adapter: Adapter) -> dict[str, Adapter]:
    split = split_components(adapter)
    if adapter.families and (open_names := list_unplaced_modules(adapter)):
        raise make_unknown_family_error(adapter, "peft", open_names)
    if flat := [name for name in list_modules(split[""]) if "." not in name] if "" in split else []:
        reason = "its names have underscores for dots, and are not those of a built-in family"
        raise make_refusal(adapter, "peft", reason, flat, "Pass the model with --base to match its names.")
    return split


def _fit_part(
    part: Adapter, component: str, model: Network | None, options: WriteOptions
) -> tuple[Adapter, WriteOptions]:
    _require_peft_kinds(part)
    keeps_level = "WithProjection" in model.class_name if model else component != "text_encoder"
    part = rename_modules(part, functools.partial(_name_in_memory, keeps_level=keeps_level))
    if model:
        modules = {_name_in_memory(module, keeps_level) for module in model.modules}
        modules |= {parent for module in modules for parent in parents(module)}
        return part, replace(options, base=model.part, base_modules=frozenset(modules))
    if any("." not in module for module in part.updates):
        # In a list, Flux's top-level `proj_out` would also select the one in each block.
        part.config = part.config | {"target_modules": "|".join(map(re.escape, part.updates))}
        part.configured_modules = frozenset(part.updates)
    return part, options


def _name_in_memory(module: str, keeps_level: bool) -> str:
    """Name a module as transformers does, where only the CLIP with a projection has a `text_model` level."""
    path = CLIP.find_module(module) if "." in module else None
    if path is None:
        return module
    return path if keeps_level else path.removeprefix("text_model.")


def _require_peft_kinds(part: Adapter) -> None:
    if others := {n: u for n, u in part.updates.items() if not u.peft_method}:
        kinds = sorted(
            {f"part of a fused {u.label}" if u.core is u and u.rank else u.label for u in others.values()}
        )
        raise make_refusal(
            part, "peft", f"peft has no layer for these kinds of update: {', '.join(kinds)}", list(others)
        )
