"""Findings about what an adapter would do to its base: for `merge` to heed, and for `check` to foretell."""

from __future__ import annotations

import glob
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from adapterctl.architectures.configs import nested_configs
from adapterctl.binding.bind import Binding
from adapterctl.binding.effects import effects_of
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.values import does_nothing
from adapterctl.compute.merging import estimate_size, measure_against_weight
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import has_role, parse_key
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.plan import Merge
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import as_flag
from adapterctl.tensors.dtypes import F32
from adapterctl.text import counted

# Training seldom moves a weight by its own size. The margin is for layers that start near zero.
_DWARFING = 50.0
_SUSPECTS = 8
# Their embedding layer scaled its own output when peft did not yet know. The second group does so on request.
_SCALED = ("gemma3_text", "gemma3n_text")
_MAY_BE_SCALED = (
    *("bart", "bigbird_pegasus", "biogpt", "blenderbot", "m2m_100", "mbart", "nllb-moe", "pegasus_x"),
    *("plbart", "seamless_m4t", "seamless_m4t_v2", "trocr", "xglm"),
)
_FOLLOWS_SCALE = (0, 18, 0)


def find_merge_obstacles(bindings: Sequence[Binding], lookup: Lookup) -> Iterator[Finding]:
    """Notes, because they stop a merge and not a loader."""
    base, label = lookup.base, bindings[0].adapter.label
    adapted = {key.name for key in map(parse_key, filter(has_role, base.tensors)) if key.part == "update"}
    if twice := sorted(
        adapted & {parse_key(n).name.removesuffix(".weight") for b in bindings for n, _ in b.placements}
    ):
        message = f"{base.label} holds adapters of its own on {counted(len(twice), 'module')} that it updates"
        hint = (
            "A merge would keep those, so an update that is among them would count twice. Merge onto the "
            "plain model, which `adapterctl extract BASE -o ADAPTERS --base-out PLAIN` writes."
        )
        yield Finding(Code.WRAPPED_BASE, label, message, twice, hint)
    if base.architecture.outline and base.model_type:
        return
    effects = effects_of(bindings, lookup)
    added = [
        name
        for name in effects.by_tensor
        if name not in base.tensors and base.architecture.is_token_head(name)
    ]
    if added or effects.untied:
        unknown = (
            f"where a {base.model_type} model reads it"
            if base.model_type
            else "with no model_type, where it is read"
        )
        message = f"the merged model needs a head of its own, and {unknown} is not known"
        hint = (
            "Serve it as an adapter, or leave out the embedding and the head with --exclude."
            if base.model_type
            else "Pass the model's folder, with its config.json, as --base."
        )
        yield Finding(Code.UNKNOWN_FAMILY, label, message, added, hint)


def check_effect(binding: Binding, lookup: Lookup, reads_values: bool) -> Iterator[Finding]:
    yield from _check_embedding_scale(binding, lookup)
    if reads_values:
        yield from _check_bypassed_modules(binding, lookup)
        yield from _check_update_size(binding, lookup)


def _check_embedding_scale(binding: Binding, lookup: Lookup) -> Iterator[Finding]:
    adapter = binding.adapter
    is_scaled = any(
        part.get("model_type") in _SCALED
        or (part.get("model_type") in _MAY_BE_SCALED and as_flag(part.get("scale_embedding")))
        for part in nested_configs(lookup.base.config)
    )
    if not is_scaled or not adapter.dialect.loaded_by_peft:
        return
    config = PeftConfig(adapter.config, adapter.label)
    tables = {
        module: update
        for module, update in adapter.updates.items()
        if module.endswith(("embed_tokens", "embed_tokens_per_layer"))
    }
    if not tables or (config.peft_version or ()) >= _FOLLOWS_SCALE:
        return
    version = {"peft_version": ".".join(map(str, _FOLLOWS_SCALE))}
    if all(update.is_additive and module.endswith("embed_tokens") for module, update in tables.items()):
        alphas = {module: config.alpha(module) / math.sqrt(u.shape[0]) for module, u in tables.items()}
        alphas |= {
            key: v for key, v in (config.values.get("alpha_pattern") or {}).items() if key not in alphas
        }
        repair = f"set {json.dumps({'alpha_pattern': alphas} | version)} in its {ADAPTER_CONFIG}"
    else:
        repair = "no merge gives what training saw, so serve it with that peft"
    yield Finding(
        Code.EMBEDDING_SCALE,
        adapter.label,
        "this model scales its embedding, and peft 0.17 or older did not scale the embedding's update",
        list(tables),
        f"If such a peft trained it, {repair}. If a later one did, state only that peft_version.",
    )


def _check_bypassed_modules(binding: Binding, lookup: Lookup) -> Iterator[Finding]:
    """Layers whose parent reads their weight and never calls them, so that peft's update takes no part."""
    adapter, bound = binding.adapter, set(binding.names.values())

    def is_bypassed(module: str) -> bool:
        parent, _, last = module.rpartition(".")
        if last in ("dt_proj", "conv1d"):
            return f"{parent}.A_log" in lookup.stored
        return last == "out_proj" and f"{parent}.in_proj_weight" in lookup.stored and parent not in bound

    modules = [m for m, u in adapter.updates.items() if is_bypassed(binding.names[m]) and not does_nothing(u)]
    if modules and adapter.dialect.loaded_by_peft:
        endings = sorted({".".join(module.split(".")[-2:]) for module in modules})
        flags = " ".join(f"--exclude {shlex.quote(f'*{glob.escape(ending)}.*')}" for ending in endings)
        yield Finding(
            Code.BYPASSED_MODULES,
            adapter.label,
            f"the model reads the weights of {counted(len(modules), 'module')} without calling them, so "
            "their updates have no effect under peft, and would have one in a merge",
            modules,
            f"Unless training ran on code that calls them, leave them out with {flags}",
        )


def _check_update_size(binding: Binding, lookup: Lookup) -> Iterator[Finding]:
    """Only the largest updates are held against the base, which spares reading the rest of it."""
    placements = [
        (name, placement)
        for name, placement in binding.placements
        if placement.update.sources and not placement.update.token_indices
    ]
    ratios: dict[str, float] = {}
    for name, placement in sorted(placements, key=lambda pair: -estimate_size(pair[1].update))[:_SUSPECTS]:
        weight = binding.saved[name].tensor if name in binding.saved else lookup.tensors[name]
        merges = [Merge(weight, (placement,), F32)]
        if (dora := placement.update.as_lora()) and dora.magnitude is not None:
            # Its rescaling would hide a product that has drowned the weight's direction.
            merges.append(Merge(weight, (replace(placement, update=replace(dora, magnitude=None)),), F32))
        if len(weight.shape) > 1 and (ratio := max(map(measure_against_weight, merges))) >= _DWARFING:
            ratios[name] = max(ratio, ratios.get(name, 0.0))
    if ratios:
        yield Finding(
            Code.UPDATE_TOO_LARGE,
            binding.adapter.label,
            f"its update is up to {max(ratios.values()):,.0f} times as large as the weight that it goes into",
            [f"{name} ({ratio:,.0f} times)" for name, ratio in ratios.items()],
            "Training may have diverged, or its alpha is wrong. Check that, or use an earlier checkpoint.",
        )
