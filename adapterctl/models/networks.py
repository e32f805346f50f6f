"""The networks in a diffusion model's files: which component each is, and of which family."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from adapterctl.adapters.names import NATIVE, is_component, is_text_encoder
from adapterctl.architectures.diffusion.family import Denoiser, DiffusionFamily, TextEncoder, guess_from_class
from adapterctl.architectures.diffusion.registry import TEXT_ENCODERS, is_denoiser_module, list_denoisers
from adapterctl.architectures.diffusion.rules import find_owner, flatten
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.quantization.codecs.comfy import FILE_SCALES

_DENOISER_ROOTS = (f"model.{NATIVE}.", f"{NATIVE}.")
_RARE_ROOTS = ("net.", "model.model.")  # Other kinds of model have these too.
_COMFY_ENCODER = re.compile(r"text_encoders\.(\w+)\.transformer\.")
_CERTAIN_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class Network:
    part: Part
    component: str
    """Empty where neither its place nor its names tell."""
    root: str
    """What its tensors' names begin with."""
    modules: frozenset[str]
    """After the root."""
    class_name: str
    families: tuple[Denoiser, ...] = ()
    """Those that a denoiser may be of."""
    encoder: TextEncoder | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.part.checkpoint

    @property
    def is_denoiser(self) -> bool:
        return not is_text_encoder(self.component)

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether its names are those of its original code. One whose config names a class has diffusers'."""
        family: DiffusionFamily | None = self.encoder or next(iter(self.families), None)
        if self.class_name or family is None:
            return not self.class_name
        natives = sum(bool(family.list_rules_for_native(module)) for module in self.modules)
        return natives >= sum(bool(family.find_module(module)) for module in self.modules)

    @functools.cached_property
    def by_flat_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for module in sorted(self.modules):
            found[flatten(module)].append(module)
        return dict(found)

    @functools.cached_property
    def by_core_name(self) -> dict[str, str]:
        """A text encoder's modules, by what all their spellings share."""
        encoder = self.encoder
        return {core: name for name in self.modules if encoder and (core := encoder.find_core(name))}


def find_networks(part: Part, folder_name: str) -> list[Network]:
    checkpoint = part.checkpoint
    config = part.config if checkpoint.owns_folder else {}
    class_name = str(config.get("_class_name") or config.get("architectures") or "")
    modules = {find_owner(name) for name in checkpoint.tensors if not name.endswith(FILE_SCALES)}
    own_place = folder_name if is_component(folder_name) and config else ""
    models = []
    for root, component in (_find_roots(modules) or {"": own_place}).items():
        own = frozenset(name[len(root) :] for name in modules if name.startswith(root))
        models += _identify(Network(part, component, root, own, class_name))
    return [_place_encoder(model, models) for model in models]


def _find_roots(modules: Collection[str]) -> dict[str, str]:
    """Each prefix under which a single file keeps a model, with the component if the prefix tells it."""
    known = dict.fromkeys(_DENOISER_ROOTS, "")
    known.update(pair for encoder in TEXT_ENCODERS for pair in encoder.roots.items())
    roots = {root: own for root, own in known.items() if any(name.startswith(root) for name in modules)}
    for root in _RARE_ROOTS:
        if any(name.startswith(root) and is_denoiser_module(name[len(root) :]) for name in modules):
            roots = {root: ""} | roots
    for found in filter(None, map(_COMFY_ENCODER.match, sorted(modules))):
        roots.setdefault(found[0], "text_encoder")
    return roots


def _identify(model: Network) -> list[Network]:
    """One file may hold several text encoders with no prefix, as their names do not clash."""
    if model.is_denoiser and (families := _recognise_denoiser(model.modules, model.class_name)):
        guess = guess_from_class(model.class_name) or families[0].component
        return [replace(model, component=model.component or guess, families=families)]
    found = []
    for encoder in TEXT_ENCODERS if not (model.root and model.is_denoiser) else ():
        if any(map(encoder.knows, model.modules)):
            own = replace(model, encoder=encoder)
            guess = encoder.choose_component(model.class_name, own.is_native)
            found.append(replace(own, component=model.component or guess))
    if found and not guess_from_class(model.class_name):
        return found[:1] if model.component else found
    guess = guess_from_class(model.class_name) or ("transformer" if model.root else "")
    return [replace(model, component=model.component or guess)]


def _recognise_denoiser(modules: Collection[str], class_name: str) -> tuple[Denoiser, ...]:
    if by_class := [family for family in list_denoisers() if family.has_class(class_name)]:
        marked = [
            f for f in by_class if (own := f.telling_module) and any(m.startswith(own) for m in modules)
        ]
        return tuple(marked or (family for family in by_class if not family.telling_module))
    return _recognise_by_modules(modules, may_be_native=not class_name)


def _recognise_by_modules(modules: Collection[str], may_be_native: bool) -> tuple[Denoiser, ...]:
    counts = {}
    for family in list_denoisers():
        known = [module for module in modules if family.find_module(module)]
        natives = [module for module in modules if may_be_native and family.list_rules_for_native(module)]
        if (known and family.claims(known, len(modules))) or any(map(is_denoiser_module, natives)):
            counts[family] = len({*known, *natives})
    most = max(counts.values(), default=0)
    if most == max((count for family, count in counts.items() if not family.is_variant), default=0):
        counts = {family: count for family, count in counts.items() if not family.is_variant}
    # A relative that is not built in may be closer to any of them than the counts show.
    is_certain = most >= _CERTAIN_SHARE * len(modules)
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)
    return tuple(family for family in ranked if counts[family] == most or not is_certain)


def _place_encoder(model: Network, models: list[Network]) -> Network:
    """Behind ComfyUI's name for it, an encoder's number depends on the pipeline."""
    label = _COMFY_ENCODER.fullmatch(model.root)
    if model.encoder is None or label is None:
        return model
    for family in (other.families[0] for other in models if other.families):
        places = {own: place for place, own in family.encoders.items() if own in model.encoder.comfy_names}
        if places:
            return replace(model, component=places.get(label[1]) or next(iter(places.values())))
    has_second_clip = any("clip_g" in other.root for other in models)
    is_usual = model.component == model.encoder.component
    return replace(model, component=model.encoder.choose_place(has_second_clip)) if is_usual else model
