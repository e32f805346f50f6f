"""The writer that keeps the keys of a diffusion file, so that its loaders still match them."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import PEFT_PREFIX, get_component, is_transformer
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.dialects.dialect import Spelled, make_refusal
from adapterctl.dialects.diffusion import diffusers, native
from adapterctl.dialects.diffusion.names import list_families, split_prefix
from adapterctl.dialects.diffusion.reader import (
    HEADER_CONFIG,
    DiffusionKey,
    has_toolkit_magnitude,
    parse_keys,
)
from adapterctl.tensors import TensorRef, views

_TEXT_PREFIX = re.compile(r"lora_te\d?_|text_encoder\w*\.|")
_ROLES = {"lora_down.weight": "lora_A", "lora_up.weight": "lora_B"}


def fuse_weights(adapter: Adapter, everywhere: bool = False) -> Adapter:
    """One update for each weight that the file fuses; with `everywhere`, for each that the family fuses."""
    fused: dict[str, dict[str, Update]] = {}
    # Where families differ on the file's names, those are not split.
    for family in list_families(adapter)[:1]:
        for component, part in adapter.split_components().items():
            seen = set()
            for module, update in part.updates.items() if is_transformer(component) else ():
                rules = family.list_rules_for_module(module)
                spelled = (rule for rule in rules if rule.is_spelled_in(update))
                rule = native.choose_rule(family, module) if everywhere else next(spelled, None)
                if rule and rule.motion:
                    # Two files may have different native names for one weight.
                    name = next(other.native for other in rules if other.modules == rule.modules)
                    whole = {} if rule in seen else {f"{component}.{name}": rule.to_native(part.updates)}
                    fused[f"{component}.{module}"] = whole
                    seen.add(rule)
    return adapter.renamed(lambda name: None if name in fused else name, fused)


def spell_alike(adapters: Sequence[Adapter]) -> bool:
    """Whether their keys can share one file: the same prefixes, the same naming and the same endings."""
    styles: dict[str, set[frozenset[tuple[object, ...]]]] = defaultdict(set)
    namings = set()
    for adapter in adapters:
        own: dict[str, set[tuple[object, ...]]] = defaultdict(set)
        family, naming = next(iter(list_families(adapter)), None), set()
        for name, update in adapter.updates.items():
            for source, key in parse_keys(update.sources).items():
                prefix, path = split_prefix(key.stem)
                start = (PEFT_PREFIX in source, prefix or _TEXT_PREFIX.findall(path)[0], key.adapter)
                if key.role == "lora_A":
                    own[get_component(name)].add((*start, key.spelling))
                elif not update.as_lora():
                    own[get_component(name)].add((*start, "lora_down"))
                naming.add(family and _tell_naming(family, path))
        for component, style in own.items():
            styles[component].add(frozenset(style))
        namings.add(frozenset(naming - {None}))
    headers = {(adapter.dialect, HEADER_CONFIG in adapter.checkpoint.metadata) for adapter in adapters}
    is_one_naming = len(namings - {frozenset()}) <= 1
    return len(headers) == 1 and is_one_naming and all(len(found) == 1 for found in styles.values())


def _tell_naming(family: Denoiser, path: str) -> str | None:
    """Tell whose name `path` is. Return None if both sides have it, or neither."""
    rules, is_diffusers = family.list_rules_for_native(path), family.find_module(path) is not None
    if bool(rules) == is_diffusers:
        return None
    if is_diffusers:
        return "diffusers"
    return "a trainer's own" if all(rule.in_comfy == "none" for rule in rules) else "native"


def write_as_read(result: Adapter, inputs: Sequence[Adapter]) -> Spelled:
    """Write `result` under the keys of `inputs`, which spell alike and went through `fuse_weights`."""
    keys: dict[str, dict[str, tuple[str, DiffusionKey]]] = defaultdict(dict)
    for adapter in reversed(inputs):
        for name, update in adapter.updates.items():
            keys[name] |= {key.role: (source, key) for source, key in parse_keys(update.sources).items()}
    # Only an alpha tensor can state a scale for every loader, so without one the factors must hold it.
    sources = {name: [source for source, _ in own.values()] for name, own in keys.items() if "alpha" in own}
    scaled = {name for name, own in sources.items() if not has_toolkit_magnitude(own)}
    updates = {n: u if n in scaled else u.with_alpha(None) for n, u in result.updates.items()}
    result = replace(result, updates=updates)
    spelled = Spelled(
        (diffusers if result.dialect is diffusers.DIALECT else native).WEIGHTS_NAME,
        {saved.source: saved.tensor for saved in result.saved.values()} | result.bundled,
        _make_header(result),
    )
    parts = result.split_components()
    for component, part in parts.items():
        names = {module: f"{component}.{module}" if component else module for module in part.updates}
        if "unet" in parts and scaled.issuperset(names.values()):
            native.share_one_alpha(part, folded=False)
        for module, update in part.updates.items():
            spelled.tensors |= _spell_update(result, update, keys[names[module]])
    return spelled


def _spell_update(
    adapter: Adapter, update: Update, keys: dict[str, tuple[str, DiffusionKey]]
) -> dict[str, TensorRef]:
    source, key = next(iter(keys.values()))
    tensors = update.kohya_tensors()
    if tensors is None:
        raise make_refusal(adapter, adapter.dialect.name, "it has no way to store this update", [source])
    if (lora := update.as_lora()) and lora.magnitude and "lora_magnitude_vector" in keys:
        del tensors["dora_scale"]
        tensors["lora_magnitude_vector"] = lora.magnitude
    if "lora_B.bias" in keys:
        tensors["lora_B.bias"] = views.scaled(tensors.pop("diff_b"), 1 / (update.scale or 1))
    if "alpha" not in keys and "oft_blocks" not in keys:  # The scale is 1, which is what no alpha means.
        tensors.pop("alpha", None)
    stem = source.rpartition(f".{key.spelling}")[0]
    return {
        keys[role][0] if (role := _ROLES.get(ending, ending)) in keys else f"{stem}.{ending}": tensor
        for ending, tensor in tensors.items()
    }


def _make_header(result: Adapter) -> dict[str, str]:
    header = dict(result.checkpoint.metadata)
    sizes = native.make_size_entries(result.updates.values())
    header |= {name: text for name, text in sizes.items() if name in header}
    if HEADER_CONFIG in header:
        is_prefixed = any("." in field for field in json.loads(header[HEADER_CONFIG]))
        fields = diffusers.make_header_fields(result, fold_scale=False)
        header[HEADER_CONFIG] = json.dumps(
            {name if is_prefixed else name.rpartition(".")[2]: value for name, value in fields.items()}
        )
    return header
