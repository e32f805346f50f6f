"""A base's names as the trained class has them in memory, where peft looks for them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from adapterctl.adapters.adapter import AUTO_CLASSES, HEAD_TASKS, Adapter
from adapterctl.adapters.names import parents, unwrapped
from adapterctl.architectures.language.architecture import GENERATING, Architecture
from adapterctl.architectures.language.family import is_other_release
from adapterctl.architectures.language.moves import Move, stem_of
from adapterctl.binding.lookup import Lookup


class LoadedNames:
    def __init__(self, lookup: Lookup, architecture: Architecture | None = None) -> None:
        """By default, as the class that the base was saved from."""
        self._lookup = lookup
        self._architecture = architecture or _as_installed(lookup.base.architecture)
        outline, stated = self._architecture.outline, lookup.base.config.get("architectures")
        is_stated = architecture is None or outline is None
        own = str(stated[0]) if isinstance(stated, list) and stated else None
        self.model_class = own if is_stated or outline is None else outline.name

    @functools.cached_property
    def modules(self) -> frozenset[str]:
        lookup = self._lookup
        names = (*lookup.stored, *lookup.aliases, *lookup.base.architecture.conversions)
        return frozenset(module for name in names for module in parents(self.tensor(name)))

    def tensor(self, name: str) -> str:
        """From a tensor's name in a `Lookup`. A head that the base lacks keeps its name."""
        lookup, architecture = self._lookup, self._architecture
        if (stored := lookup.stored.get(name)) is not None:
            is_own = stored in lookup.base.tensors or architecture.outline is not None
            return architecture.add_prefix(architecture.memory_name(unwrapped(stored))) if is_own else name
        if lookup.shape(name) is None or (move := self._moves.get(stem_of(name))) is None:
            return architecture.add_prefix(name) if lookup.shape(name) else name
        return move.apply(name)

    def has_layer(self, module: str) -> bool:
        """Whether the class has this layer of the base, as far as that is known."""
        outline = self._architecture.outline
        return outline is None or outline.find_layer(module) is not None

    def module(self, name: str) -> str:
        """For a targeted parameter too."""
        if self._lookup.shape(name) is not None:
            return self.tensor(name)
        return self.tensor(f"{name}.weight").removesuffix(".weight")

    @functools.cached_property
    def _moves(self) -> dict[str, Move]:
        """For names that no stored tensor has: how the start of their neighbours' names changes."""
        neighbours = {stem_of(name): name for name in self._lookup.stored}
        return {stem: Move(stem, stem_of(self.tensor(name))) for stem, name in neighbours.items()}


def find_loaded_names(lookup: Lookup, adapter: Adapter, targets: dict[str, str] | None = None) -> LoadedNames:
    """Of the classes that `adapter` may be meant for, the first that has its names, or else the likeliest.

    `targets` leads from the adapter's modules to their names in the lookup.
    """
    likeliest = None
    for architecture in _list_classes(lookup, adapter):
        names = LoadedNames(lookup, architecture)
        if all(
            names.module(targets[module]) == module
            for module in adapter.updates
            if targets and module in targets
        ):
            return names
        likeliest = likeliest or names
    return likeliest or LoadedNames(lookup)


def name_trained_class(lookup: Lookup, adapter: Adapter) -> str | None:
    """Where the adapter's config leaves no doubt."""
    mapped, task = adapter.config.get("auto_mapping"), adapter.config.get("task_type")
    if isinstance(mapped, dict) and isinstance(name := mapped.get("base_model_class"), str):
        return name
    return lookup.base.architecture.family.tasks.get(AUTO_CLASSES[task]) if task in HEAD_TASKS else None


def _list_classes(lookup: Lookup, adapter: Adapter) -> Iterator[Architecture]:
    own, task = lookup.base.architecture, adapter.config.get("task_type")
    family = own.family
    if own.outline is None:
        return
    trained = name_trained_class(lookup, adapter)
    names = [trained, own.outline.name]
    if task in HEAD_TASKS:
        names = [trained]
    elif task == "FEATURE_EXTRACTION":
        names += family.class_names
    elif task:
        # Users of a multimodal model set CAUSAL_LM, whichever of its generating classes they load.
        picked = [family.tasks.get(auto) for auto in (AUTO_CLASSES.get(task, ""), *GENERATING)]
        generating = [name for name in family.class_names if name.endswith(("Generation", "CausalLM"))]
        is_generating = own.outline.head or own.outline.name in generating
        names = [trained, own.outline.name if is_generating else None, *picked, *generating]
    for name in filter(None, dict.fromkeys(names)):
        if (other := own.as_class(name)) and _can_load(other):
            yield _as_installed(other)
    if family.has_own_code:
        yield own.as_stored()


def _can_load(architecture: Architecture) -> bool:
    """A class for one part of a model has no place for the other parts."""
    return architecture.share_placed > 0.1


def _as_installed(architecture: Architecture) -> Architecture:
    """Where a family has renamings, another release than the stored one may have other names in memory."""
    if architecture.outline and architecture.has_own_rules and is_other_release():
        return architecture.as_class(architecture.outline.name, is_exact=True) or architecture
    return architecture
