"""The models in a diffusion base, and a diffusion adapter under the names that each of them stores."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.architectures.diffusion.family import NATIVE, Denoiser, Family
from adapterctl.architectures.diffusion.names import flatten
from adapterctl.architectures.diffusion.registry import DENOISERS, TEXT_ENCODERS
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.diffusion.components import (
    KOHYA_ENCODERS,
    guess_denoiser,
    is_component,
    list_unplaced_modules,
    rename_modules,
    rename_to_native,
    standardise_names,
)
from adapterctl.errors import Code
from adapterctl.storage.names import MODEL_CONFIG

# Where a single file keeps its denoiser, whose names say which component it is.
_DENOISER_ROOTS = {f"model.{NATIVE}.": "", f"{NATIVE}.": ""}
_KOHYA_PREFIXES = {
    **dict.fromkeys(("lora_unet_", "lora_transformer_", "lycoris_", f"{NATIVE}."), ("unet", "transformer")),
    **{prefix: (component,) for prefix, component in KOHYA_ENCODERS.items()},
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
    family: Family | None
    is_native: bool
    """Whether its names are those of its original code, and not diffusers'."""
    class_name: str

    @property
    def is_denoiser(self) -> bool:
        return not self.component.startswith("text_encoder")

    @functools.cached_property
    def by_flat_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for module in sorted(self.modules):
            found[flatten(module)].append(module)
        return dict(found)


def find_models(checkpoint: Checkpoint, folder_name: str) -> list[Model]:
    config = (checkpoint.read_side_json(MODEL_CONFIG) if checkpoint.owns_folder else None) or {}
    class_name = str(config.get("_class_name") or config.get("architectures") or "")
    modules = {name.rpartition(".")[0] for name in checkpoint.tensors}
    known = _DENOISER_ROOTS | {root: own for family in TEXT_ENCODERS for root, own in family.roots.items()}
    roots = {root: part for root, part in known.items() if any(name.startswith(root) for name in modules)}
    if "text_encoders.clip_g.transformer." in roots and "text_encoders.t5xxl.transformer." in roots:
        roots["text_encoders.t5xxl.transformer."] = "text_encoder_3"
    own_place = folder_name if is_component(folder_name) and config else ""
    models = []
    for root, component in (roots or {"": own_place}).items():
        own = frozenset(name[len(root) :] for name in modules if name.startswith(root))
        family, is_native = _recognise_family(own, class_name)
        guess = family.choose_component(class_name, is_native) if family else guess_denoiser(class_name)
        component = component or guess or ("transformer" if root else "")
        models.append(Model(checkpoint, component, root, own, family, is_native, class_name))
    return models


def place_adapter(adapter: Adapter, models: Sequence[Model]) -> Adapter:
    """`adapter` under standard names, with those that only a base can explain taken from `models`."""
    modules = {model.component: model.modules for model in reversed(models)}
    families = [f.fit_to_model(modules[f.component]) if f.component in modules else f for f in DENOISERS]
    adapter = standardise_names(_restore_native_names(adapter, families), families)
    open_names = list_unplaced_modules(adapter)
    fits = {module: list(_find_fits(module, models)) for module in open_names}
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
    return standardise_names(rename_modules(adapter, lambda module: new.get(module, module)), families)


def rename_for_model(part: Adapter, model: Model) -> Adapter:
    """A component's part of a placed adapter under `model`'s names, without its root."""
    if model.family and model.is_native:
        part = rename_to_native(part, model.family.fit_to_model(model.modules))

    def find_stored_name(module: str) -> str:
        # Flux's relatives have the same flattened names as Flux, with the dots elsewhere.
        twins = model.by_flat_name.get(flatten(module), [])
        spellings = (module, module.removeprefix("text_model."), *(twins if len(twins) == 1 else ()))
        return next((name for name in spellings if name in model.modules), module)

    part = rename_modules(part, find_stored_name)
    tensors = model.checkpoint.tensors
    scales = {name: f"{name.removesuffix('.weight')}.scale" for name in part.saved}
    saved = {scales[n] if model.root + scales[n] in tensors else n: s for n, s in part.saved.items()}
    return replace(part, saved=saved)


def _recognise_family(modules: frozenset[str], class_name: str) -> tuple[Family | None, bool]:
    """Also returns whether the names are native. A model whose config names a class has diffusers' names."""
    inner = [flatten(name) for name in modules if "block" in name or "layer" in name]
    for family in (*DENOISERS, *TEXT_ENCODERS):
        if any(map(family.find_module, inner)):
            return family, False
        if not class_name and any(map(family.natives.find, inner)):
            return family, True
    return None, not class_name


def _restore_native_names(adapter: Adapter, families: Sequence[Denoiser]) -> Adapter:
    """Undo the reading of native names where it assumed another layout than the base has."""
    new = {
        module: f"{NATIVE}.{native}"
        for family in families
        for module, update in adapter.updates.items()
        if (native := family.restore_native(module.removeprefix(f"{family.component}."), update.sources))
    }
    return rename_modules(adapter, lambda module: new.get(module, module))


def _find_fits(module: str, models: Sequence[Model]) -> Iterator[tuple[str, str]]:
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
            is_native = model.is_denoiser and model.is_native
            component = NATIVE if is_native else model.component or "transformer"
            for name in model.by_flat_name.get(flatten(path), ()):
                if "." not in path or name == path:
                    yield prefix, f"{component}.{name}"
