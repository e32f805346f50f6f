"""`remap-keys` for the adapters of diffusion models, which may have a part for each of several components."""

from __future__ import annotations

import functools
import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import parents
from adapterctl.architectures.diffusion.text.clip import CLIP
from adapterctl.architectures.language.family import installed_transformers
from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.faults import require_sound
from adapterctl.commands.remap_keys.binding import BoundKeys
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.containers.opening import Source
from adapterctl.dialects.dialect import Dialect, WriteOptions
from adapterctl.dialects.diffusion.components import (
    list_modules,
    list_unplaced_modules,
    rename_modules,
    split_components,
)
from adapterctl.dialects.diffusion.standard_names import names_a_denoiser
from adapterctl.dialects.diffusion.writing import make_refusal, make_unknown_family_error
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import Code, UsageError
from adapterctl.models.model import open_base
from adapterctl.models.networks import Network
from adapterctl.quantization import decode_base
from adapterctl.surgery.targets import Spread, spread_adapter


def is_diffusion(adapter: Adapter, to: Dialect) -> bool:
    return to.for_diffusion or adapter.dialect.for_diffusion or names_a_denoiser(adapter)


def fit_to_pipeline(adapter: Adapter, to: Dialect, job: RemapJob) -> list[BoundKeys]:
    choices = [name for name, d in DIALECTS.items() if d.loaded_by_peft or d.for_diffusion]
    if to.name not in choices:
        reason = "it is for a diffusion model, and that dialect is for language models"
        raise make_refusal(adapter, to.name, reason, [], f"Use --to with one of: {', '.join(choices)}.")
    base = job.options.base
    if base is None:
        must_split = to.loaded_by_peft and adapter.dialect.for_diffusion
        return (
            split_for_peft(adapter, None, job.writing)
            if must_split
            else [BoundKeys("", adapter, job.writing)]
        )
    spread = _bind_soundly(adapter, base, job.options.revision)
    if to.loaded_by_peft:
        return split_for_peft(adapter, spread, job.writing, str(base))
    model = next((model for model in spread.parts if model.is_denoiser), next(iter(spread.parts)))
    if (
        to.has_native_names
        and model.is_denoiser
        and model.component != "unet"
        and not (model.families or model.is_native)
    ):
        raise make_unknown_family_error(
            replace(adapter, families=()), to.name, list_modules(spread.parts[model])
        )
    options = replace(job.writing, base=model.part, base_modules=model.modules)
    return [BoundKeys("", spread.whole, options, str(base))]


def _bind_soundly(adapter: Adapter, base: Source, revision: str | None) -> Spread:
    opened = open_base(base, [adapter], revision)
    label, result = opened.label, spread_adapter(adapter, opened)
    faults = []
    for model, part in result.parts.items():
        lookup = Lookup(decode_base(model.part))
        binding = bind(rename_modules(part, model.root.__add__), lookup)
        faults += binding.faults
        if binding.moves and not binding.faults:
            raise UsageError(
                f"{adapter.label} fits {label} only after a change of prefix",
                code=Code.UNMATCHED,
                details=map(str, binding.moves),
                hint="Make the change with --rename, or with --strip-prefix and --add-prefix.",
            )
    require_sound(adapter, faults, label)
    return result


def split_for_peft(
    adapter: Adapter, over_base: Spread | None, options: WriteOptions, base: str | None = None
) -> list[BoundKeys]:
    """A PEFT adapter is for one model."""
    results = []
    parts: list[tuple[str, Adapter, Network | None]]
    if over_base:
        parts = [(model.component, part, model) for model, part in over_base.parts.items()]
    else:
        split = split_components(adapter)
        if adapter.families and (open_names := list_unplaced_modules(adapter)):
            raise make_unknown_family_error(adapter, "peft", open_names)
        if flat := [name for name in list_modules(split[""]) if "." not in name] if "" in split else []:
            reason = "its names have underscores for dots, and are not those of a built-in family"
            raise make_refusal(
                adapter, "peft", reason, flat, "Pass the model with --base to match its names."
            )
        parts = [(component, part, None) for component, part in split.items()]
    if len(parts) > 1 and options.single_file:
        raise UsageError(
            f"{adapter.label} has parts for {' and '.join(name for name, _, _ in parts)}, "
            "and a PEFT adapter is for one model",
            hint="Name a folder with -o to get a subfolder for each, or keep one part with --include.",
        )
    for component, part, model in parts:
        _require_peft_kinds(part)
        keeps_level = "WithProjection" in model.class_name if model else component != "text_encoder"
        part = rename_modules(part, functools.partial(_name_in_memory, keeps_level=keeps_level))
        own = options
        if model:
            modules = {_name_in_memory(module, keeps_level) for module in model.modules}
            modules |= {parent for module in modules for parent in parents(module)}
            own = replace(options, base=model.part, base_modules=frozenset(modules))
        elif any("." not in module for module in part.updates):
            # In a list, Flux's top-level `proj_out` would also select the one in each block.
            part.config = part.config | {"target_modules": "|".join(map(re.escape, part.updates))}
            part.configured_modules = frozenset(part.updates)
        folder = f"{component}/" if len(parts) > 1 and component else ""
        results.append(BoundKeys(folder, part, own, base))
    return results


def _name_in_memory(module: str, keeps_level: bool) -> str:
    """transformers 5 took the `text_model` level out of CLIP, but for the class with a projection."""
    path = CLIP.find_module(module) if "." in module else None
    if path is None:
        return module
    version = installed_transformers()
    is_older = version is not None and version < (5, 6)
    return path if keeps_level or is_older else path.removeprefix("text_model.")


def _require_peft_kinds(part: Adapter) -> None:
    if others := {n: u for n, u in part.updates.items() if not u.peft_method}:
        kinds = sorted(
            {f"part of a fused {u.label}" if u.core is u and u.rank else u.label for u in others.values()}
        )
        raise make_refusal(
            part, "peft", f"peft has no layer for these kinds of update: {', '.join(kinds)}", list(others)
        )
