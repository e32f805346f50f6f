"""A model, the networks in it if it is a diffusion model, and the only way to open one."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adapterctl.adapters.adapter import Adapter, base_tensors
from adapterctl.adapters.names import NATIVE, is_component, is_text_encoder
from adapterctl.architectures.configs import Config
from adapterctl.architectures.diffusion.family import Denoiser, DiffusionFamily, TextEncoder, guess_from_class
from adapterctl.architectures.diffusion.registry import TEXT_ENCODERS, is_denoiser_module, list_denoisers
from adapterctl.architectures.diffusion.rules import find_owner, flatten
from adapterctl.architectures.language import gguf
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sources import Located, has_weights, locate, open_in
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import keep_log
from adapterctl.quantization import decode_base
from adapterctl.quantization.codecs.comfy import FILE_SCALES
from adapterctl.storage.files import Folder, LocalFolder
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG, PIPELINE_INDEX
from adapterctl.storage.text import read_json_object, read_leniently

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


@dataclass
class Model:
    """One set of weights with its config, or a pipeline with one such part for each component."""

    label: str
    folder: Folder | None
    parts: list[Part]
    """As they are stored, with any quantized weights still packed."""
    is_pipeline: bool = False
    from_config: bool = False
    """Whether an adapter's config named it, and no flag did."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, trusts_code: bool = False) -> Model:
        """The model in a checkpoint that is open already."""
        return cls(checkpoint.label, checkpoint.folder, [_read_part(checkpoint, trusts_code)])

    @property
    def stored(self) -> Part:
        """The only part, for the jobs that a pipeline cannot have."""
        if self.is_pipeline:
            names = ", ".join(part.folder.rstrip("/") for part in self.parts)
            raise InputError(
                f"{self.label} is a pipeline, and this job needs one model",
                code=Code.NO_WEIGHTS,
                hint=f"Name one of its subfolders: {names}.",
            )
        return self.parts[0]

    @functools.cached_property
    def decoded(self) -> Part:
        """The only part, with each quantized weight as a floating-point view."""
        return decode_base(self.stored)

    @functools.cached_property
    def networks(self) -> list[Network]:
        """The denoisers and text encoders in it, which a diffusion adapter can be for."""
        if not self.is_pipeline:
            folder = self.folder
            place = Path(os.path.abspath(folder.path) if folder.path else folder.label).name if folder else ""
            return find_networks(self.stored, place)
        return [
            replace(find_networks(part, name)[0], component=name)
            for part in self.parts
            if is_component(name := part.folder.rstrip("/"))
        ]

    def as_checkpoint(self, decoded: bool = False) -> Checkpoint:
        """All tensors in one table. In a pipeline, each name starts with its component's."""
        if not self.is_pipeline:
            return self.stored.checkpoint
        formats = ", ".join(dict.fromkeys(part.checkpoint.format for part in self.parts))
        whole = Checkpoint(self.label, formats, {}, self.folder)
        for part in map(decode_if_known, self.parts) if decoded else self.parts:
            start = part.folder.replace("/", ".")
            whole.tensors |= {start + name: tensor for name, tensor in part.tensors.items()}
            for file, names in part.checkpoint.shards.items():
                whole.shards[part.folder + file] = [start + name for name in names]
        return whole


def open_model(
    source: Source, revision: str | None = None, trusts_code: bool = False, needs_weights: bool = True
) -> Model:
    """Read the headers and configs. Unless it `needs_weights`, a folder with only a config will do."""
    folder, name = locate(source, revision)
    if pipeline := open_pipeline(Located(source, folder, name), trusts_code=trusts_code):
        return pipeline
    if not (needs_weights or name or has_weights(folder)) and folder.has(MODEL_CONFIG):
        return Model.of(Checkpoint(folder.label, "", {}, folder))
    return Model.of(open_in(folder, name, prefer="model"), trusts_code)


def open_pipeline(source: Source, revision: str | None = None, trusts_code: bool = False) -> Model | None:
    """Open each component that has weights. None if `source` is no pipeline."""
    folder, name = locate(source, revision)
    if name not in (None, PIPELINE_INDEX) or not folder.has(PIPELINE_INDEX):
        return None
    parts = [
        _read_part(open_in(folder.sub(own), prefer="model"), trusts_code, f"{own}/")
        for own in list_components(folder)
        if has_weights(folder.sub(own))
    ]
    return Model(folder.label, folder, parts, is_pipeline=True)


def open_base(
    base: Source | None,
    adapters: Sequence[Adapter],
    revision: str | None = None,
    trusts_code: bool = False,
    needs_weights: bool = True,
) -> Model:
    """Open `base`, or else the model that the adapters' configs name.

    `revision` is the adapters' if they are on the Hub, and otherwise the base's.
    """
    if any(adapter.checkpoint.revision_applies for adapter in adapters):
        revision = None
    source = _locate_named_base(adapters, revision) if base is None else base
    return replace(open_model(source, revision, trusts_code, needs_weights), from_config=base is None)


def open_local_base(adapter: Adapter, needs_weights: bool = True) -> Model | None:
    """Open the base that the adapter's config names, if it is on the disk or in the Hub's cache."""
    with contextlib.suppress(AdapterctlError, OSError):
        name = adapter.base_model or ""
        if place := name if os.path.exists(os.path.expanduser(name)) else _find_cached(name, adapter.config):
            return replace(open_model(place, needs_weights=needs_weights), from_config=True)
    return None


def open_inner_base(adapter: Adapter, config: Config | None = None, trusts_code: bool = False) -> Model:
    """Open the base inside a whole wrapped model. `config` takes the place of the one beside it."""
    shards: dict[str, list[str]] = {name: [] for name in adapter.checkpoint.shards}
    own = replace(adapter.checkpoint, tensors=base_tensors(adapter), shards=shards)
    if config is None:
        return Model.of(own, trusts_code)
    return Model(own.label, own.folder, [Part(own, config, own.tensors)])


def decode_if_known(part: Part) -> Part:
    """Decode a part, but leave it as it is stored if its format is not read."""
    with contextlib.suppress(UnsupportedError), keep_log():
        return decode_base(part)
    return part


def list_components(folder: Folder) -> list[str]:
    """List the folders that a pipeline loads. A component that it goes without is listed as [null, null]."""
    index = read_json_object(folder.file(PIPELINE_INDEX))
    listed = [name for name, entry in index.items() if isinstance(entry, list) and entry[:1] != [None]]
    return [name for name in folder.folders() if name in listed]


def _read_part(checkpoint: Checkpoint, trusts_code: bool, folder: str = "") -> Part:
    config, origins = gguf.describe_model(checkpoint)
    tensors = {name: origin.view for name, origin in origins.items()} or dict(checkpoint.tensors)
    config = config or checkpoint.read_side_json(MODEL_CONFIG) or {}
    return Part(checkpoint, config, tensors, trusts_code=trusts_code, folder=folder, origins=origins)


def _locate_named_base(adapters: Sequence[Adapter], revision: str | None) -> Located:
    stated = {adapter.base_model: adapter for adapter in adapters if adapter.base_model}
    if len(stated) != 1:
        raise UsageError(
            "the adapters name different bases" if stated else f"{adapters[0].label} does not name its base",
            code=Code.NO_BASE,
            details=stated,
            hint="Pass the base model with --base.",
        )
    name, adapter = stated.popitem()
    try:
        return Located(name, *locate(name, revision or _find_stated_revision(adapter.config)))
    except InputError as error:
        error.message += f" (it is the base that {adapter.label} names)"
        error.hint = "Pass the base with --base." if error.code == Code.NOT_FOUND else error.hint
        raise


def _find_stated_revision(config: dict[str, Any]) -> str | None:
    stated = config.get("revision")  # Unsloth signs its work there.
    return stated if isinstance(stated, str) and stated not in ("", "unsloth") else None


def _find_cached(name: str, config: dict[str, Any]) -> Path | None:
    """Find a Hub model in the cache, without a request."""
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        return None
    from huggingface_hub import constants

    # Its own look-up would take a third of a second to import.
    cache = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    commit = _find_stated_revision(config) or "main"
    if (cache / "refs" / commit).is_file():
        commit = (cache / "refs" / commit).read_text().strip()
    return snapshot if (snapshot := cache / "snapshots" / commit).is_dir() else None


def find_own_base(adapter: Checkpoint) -> Folder | None:
    """The folder of the base that an adapter's config names, on the disk or in the Hub's cache."""
    config = read_leniently(adapter.folder, ADAPTER_CONFIG) if adapter.folder else None
    if not isinstance(config, dict) or not isinstance(name := config.get("base_model_name_or_path"), str):
        return None
    place = Path(path) if os.path.isdir(path := os.path.expanduser(name)) else _find_cached(name, config)
    return LocalFolder(place, name) if place else None
