"""The models in a diffusion base, and a diffusion adapter under the names that each of them stores."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.architectures.base import CONFIG_NAME
from adapterctl.architectures.diffusion import names
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.diffusion.components import (
    NATIVE,
    clip_path,
    is_component,
    modules_without_component,
    renamed,
    standardised,
)
from adapterctl.dialects.diffusion.native import UnetLayout, in_sgm, in_table
from adapterctl.errors import Code

Naming = Literal["diffusers", "sgm", "bfl", "open_clip", "other"]

# Where a single file keeps each model. A denoiser's names say which component it is.
_ROOTS = {
    f"model.{NATIVE}.": "",
    f"{NATIVE}.": "",
    "cond_stage_model.transformer.": "text_encoder",
    "cond_stage_model.model.": "text_encoder",
    "conditioner.embedders.0.transformer.": "text_encoder",
    "conditioner.embedders.0.model.": "text_encoder_2",
    "conditioner.embedders.1.model.": "text_encoder_2",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.clip_g.transformer.": "text_encoder_2",
    "text_encoders.t5xxl.transformer.": "text_encoder_2",
}
_KOHYA_PREFIXES = {
    **dict.fromkeys(("lora_unet_", "lora_transformer_", "lycoris_", f"{NATIVE}."), ("unet", "transformer")),
    **dict.fromkeys(("lora_te_", "lora_te1_"), ("text_encoder",)),
    "lora_te2_": ("text_encoder_2",),
    "lora_te3_": ("text_encoder_3", "text_encoder_2"),
}


@dataclass(frozen=True, eq=False)
class Model:
    checkpoint: Checkpoint
    component: str
    """Empty where neither its place nor its names tell."""
    root: str
    """What its tensors' names begin with."""
    modules: frozenset[str]
    """After the root."""
    naming: Naming
    class_name: str

    @property
    def is_denoiser(self) -> bool:
        return not self.component.startswith("text_encoder")

    @functools.cached_property
    def by_flat_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for module in sorted(self.modules):
            found[names.flattened(module)].append(module)
        return dict(found)


def models_in(checkpoint: Checkpoint, folder_name: str) -> list[Model]:
    config = (checkpoint.side_json(CONFIG_NAME) if checkpoint.owns_folder else None) or {}
    class_name = str(config.get("_class_name") or config.get("architectures") or "")
    modules = {name.rpartition(".")[0] for name in checkpoint.tensors}
    roots = {root: part for root, part in _ROOTS.items() if any(name.startswith(root) for name in modules)}
    if "text_encoders.clip_g.transformer." in roots and "text_encoders.t5xxl.transformer." in roots:
        roots["text_encoders.t5xxl.transformer."] = "text_encoder_3"
    own_place = folder_name if is_component(folder_name) and config else ""
    models = []
    for root, component in (roots or {"": own_place}).items():
        own = frozenset(name[len(root) :] for name in modules if name.startswith(root))
        naming, guess = _family(own, class_name)
        component = component or guess or ("transformer" if root else "")
        models.append(Model(checkpoint, component, root, own, naming, class_name))
    return models


def placed(adapter: Adapter, models: Sequence[Model]) -> Adapter:
    """`adapter` under standard names, with those that only a base can explain taken from `models`."""
    unet = next((model for model in models if model.component == "unet"), None)
    depth = UnetLayout.of_model(unet.modules).depth if unet else names.USUAL_DEPTH
    if depth != names.USUAL_DEPTH:
        adapter = _back_in_sgm(adapter)
    adapter = standardised(adapter, depth)
    open_names = modules_without_component(adapter)
    fits = {module: list(_fits(module, models)) for module in open_names}
    # A trainer puts one prefix before all its names, so a name that needs another has matched by chance.
    prefixes = Counter(found[0][0] for found in fits.values() if found and found[0][0] not in _KOHYA_PREFIXES)
    allowed = {*_KOHYA_PREFIXES, *(prefix for prefix, _ in prefixes.most_common(1))}
    new = {}
    for module, found in fits.items():
        meanings = [name for prefix, name in found if prefix == found[0][0] and prefix in allowed]
        if len(meanings) > 1:
            adapter.faults.append(
                Fault(Code.AMBIGUOUS_BINDING, module, f"fits as {' and as '.join(meanings)}")
            )
        elif meanings:
            new[module] = meanings[0]
    adapter.notes += [
        f"{adapter.label} is matched to the base without its prefix {prefix}"
        for prefix in allowed - {"", *_KOHYA_PREFIXES}
    ]
    return standardised(renamed(adapter, lambda module: new.get(module, module)), depth)


def in_model(part: Adapter, model: Model) -> Adapter:
    """A component's part of a placed adapter under `model`'s names, without its root."""
    if model.naming == "sgm":
        part = in_sgm(part, UnetLayout.of_model(model.modules))
    elif model.naming in ("bfl", "open_clip"):
        part = in_table(part, names.FLUX if model.naming == "bfl" else names.OPEN_CLIP)

    def stored(module: str) -> str:
        # Flux's relatives have the same flattened names as Flux, with the dots elsewhere.
        twins = model.by_flat_name.get(names.flattened(module), [])
        spellings = (module, module.removeprefix("text_model."), *(twins if len(twins) == 1 else ()))
        return next((name for name in spellings if name in model.modules), module)

    part = renamed(part, stored)
    tensors = model.checkpoint.tensors
    scales = {name: f"{name.removesuffix('.weight')}.scale" for name in part.saved}
    saved = {scales[n] if model.root + scales[n] in tensors else n: s for n, s in part.saved.items()}
    return replace(part, saved=saved)


def _family(modules: frozenset[str], class_name: str) -> tuple[Naming, str]:
    """The naming, and the component that the names point to."""
    inner = [names.flattened(name) for name in modules if "block" in name or "layer" in name]
    known: tuple[tuple[names.Family, Naming, str], ...] = (
        (names.UNET, "diffusers", "unet"),
        (names.SGM, "sgm", "unet"),
        (names.FLUX.modules, "diffusers", "transformer"),
        (names.FLUX.natives, "bfl", "transformer"),
        (names.OPEN_CLIP.natives, "open_clip", "text_encoder_2"),
        (names.T5, "diffusers", "text_encoder_2"),
    )
    for family, naming, component in known:
        if any(map(family.dotted, inner)) and (naming == "diffusers" or not class_name):
            return naming, component
    if any(map(clip_path, inner)):
        return "diffusers", "text_encoder_2" if "WithProjection" in class_name else "text_encoder"
    guess = "unet" if "UNet" in class_name else "transformer" if "Transformer" in class_name else ""
    return "diffusers" if class_name else "other", guess


def _back_in_sgm(adapter: Adapter) -> Adapter:
    """Undo the reading of SGM's block numbers, which assumed the usual depth."""

    def rename(module: str) -> str:
        update = adapter.updates.get(module)
        was_sgm = update is not None and any("put_blocks" in source for source in update.sources)
        native = names.to_sgm(module.removeprefix("unet."), names.USUAL_DEPTH) if was_sgm else None
        return f"{NATIVE}.{native}" if native else module

    return renamed(adapter, rename)


def _fits(module: str, models: Sequence[Model]) -> Iterator[tuple[str, str]]:
    """Each prefix that leaves a module of `models`, the shortest first, with that module's name."""
    known = next((prefix for prefix in _KOHYA_PREFIXES if module.startswith(prefix)), None)
    if known:
        prefixes = [known]
    elif "." in module:
        prefixes = [""]
    else:
        words = module.split("_")[:8]
        count = next((index for index, word in enumerate(words) if word.isdigit()), len(words))
        prefixes = ["".join(f"{word}_" for word in words[:length]) for length in range(count)]
    for prefix in prefixes:
        path = module[len(prefix) :]
        for model in models:
            if known and model.component and model.component not in _KOHYA_PREFIXES[known]:
                continue
            is_native = model.is_denoiser and model.naming != "diffusers"
            component = NATIVE if is_native else model.component or "transformer"
            for name in model.by_flat_name.get(names.flattened(path), ()):
                if "." not in path or name == path:
                    yield prefix, f"{component}.{name}"
