"""A base's names as the class that an adapter was trained on has them in memory."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from adapterctl.adapters.adapter import AUTO_CLASSES, HEAD_TASKS, Adapter
from adapterctl.adapters.names import parents, unwrapped
from adapterctl.architectures.configs import get_stated_class
from adapterctl.architectures.language.architecture import GENERATING, Architecture
from adapterctl.architectures.language.family import is_other_release
from adapterctl.architectures.language.moves import Move, stem_of
from adapterctl.architectures.part import Part

_OF_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


class LoadedNames:
    """A base's names as one class has them in memory. By default, it is the class that saved the base."""

    def __init__(self, base: Part, architecture: Architecture | None = None) -> None:
        self._base, self._architecture = base, architecture or _as_installed(base.architecture)
        outline = architecture and architecture.outline
        self.model_class = outline.name if outline else get_stated_class(base.config)

    @functools.cached_property
    def modules(self) -> frozenset[str]:
        outline = self._architecture.outline
        return self.list_modules().union(outline.namesakes if outline else ())

    def list_modules(self, all_experts: bool = True) -> frozenset[str]:
        """List the modules, perhaps with only the first expert of each layer, as the others are thousands."""
        base = self._base
        names = base.memory_names
        kept = names if all_experts else itertools.filterfalse(_OF_LATER_EXPERT.search, names)
        return frozenset(module for name in kept for module in parents(self.tensor(name)))

    def tensor(self, name: str) -> str:
        """Translate a tensor's name in the base. A head that the base lacks keeps its name."""
        base, architecture = self._base, self._architecture
        if (stored := base.stored.get(name)) is not None:
            is_own = stored in base.tensors or architecture.outline is not None
            return architecture.add_prefix(architecture.memory_name(unwrapped(stored))) if is_own else name
        if base.shape(name) is None or (move := self._moves.get(stem_of(name))) is None:
            return architecture.add_prefix(name) if base.shape(name) else name
        return move.apply(name)

    def has_layer(self, module: str) -> bool:
        """Whether the class has this layer of the base, as far as that is known."""
        outline = self._architecture.outline
        return outline is None or outline.find_layer(module) is not None

    def module(self, name: str) -> str:
        """Translate the name of a module or of a targeted parameter."""
        if self._base.shape(name) is not None:
            return self.tensor(name)
        return self.tensor(f"{name}.weight").removesuffix(".weight")

    @functools.cached_property
    def _moves(self) -> dict[str, Move]:
        """How each stem changes, for the names that no stored tensor has."""
        neighbours = {stem_of(name): name for name in self._base.stored}
        return {stem: Move(stem, stem_of(self.tensor(name))) for stem, name in neighbours.items()}


def find_loaded_names(
    base: Part, adapter: Adapter, targets: Mapping[str, str] | None = None, whole: bool = False
) -> LoadedNames:
    """Find the first class that has `adapter`'s names, or else the one that it is likeliest to be for.

    `targets` leads from the adapter's modules to their names in the base. With `whole`, a class that
    generates with only a part of the base, such as the text half of a multimodal model, does not count.
    """
    likeliest, own = None, base.architecture
    wanted = {module: target for module, target in (targets or {}).items() if module in adapter.updates}
    for architecture in _list_classes(base, adapter):
        generates = all(one.outline and one.outline.head for one in (architecture, own))
        if whole and generates and architecture.share_placed < own.share_placed:
            continue
        names = LoadedNames(base, architecture)
        if all(names.module(target) == module for module, target in wanted.items()):
            return names
        likeliest = likeliest or names
    return likeliest or LoadedNames(base)


def name_trained_class(base: Part, adapter: Adapter) -> str | None:
    """Name the class that was trained, if the adapter's config leaves no doubt."""
    mapped, task = adapter.config.get("auto_mapping"), adapter.config.get("task_type")
    if isinstance(mapped, dict) and isinstance(name := mapped.get("base_model_class"), str):
        return name
    return base.architecture.family.tasks.get(AUTO_CLASSES[task]) if task in HEAD_TASKS else None


def list_class_names(base: Part, adapter: Adapter) -> list[str]:
    """List the classes that `adapter` may have been trained on, the likeliest first."""
    family, own, task = base.architecture.family, base.outline, adapter.config.get("task_type")
    names: Sequence[str | None] = [own.name] if own else []
    if task in HEAD_TASKS:
        names = []
    elif own is None or task == "FEATURE_EXTRACTION":
        names = [*names, *family.class_names]
    elif task:
        # Users of a multimodal model set CAUSAL_LM, whichever of its generating classes they load.
        picked = [family.tasks.get(auto) for auto in (AUTO_CLASSES.get(task, ""), *GENERATING)]
        generating = [name for name in family.class_names if name.endswith(("Generation", "CausalLM"))]
        names = [own.name if own.head or own.name in generating else None, *picked, *generating]
    return list(filter(None, dict.fromkeys((name_trained_class(base, adapter), *names))))


def _list_classes(base: Part, adapter: Adapter) -> Iterator[Architecture]:
    own = base.architecture
    if own.outline is None:
        return
    for other in map(own.as_class, list_class_names(base, adapter)):
        if other and other.share_placed > 0.1:  # A class for a single part has no place for the rest.
            yield _as_installed(other)
    if own.family.has_own_code:
        yield own.with_outline(None)


def _as_installed(architecture: Architecture) -> Architecture:
    """Ask the installed transformers, if it is another release and the family has renamings."""
    if architecture.outline and architecture.has_own_rules and is_other_release():
        return architecture.as_class(architecture.outline.name, is_exact=True) or architecture
    return architecture
