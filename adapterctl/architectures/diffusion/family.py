"""A family of models in a diffusion pipeline: its rules, and how it is recognised.

A module has two names: the one in diffusers, and the native one in the model's original code.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from adapterctl.architectures.diffusion.names import Names
from adapterctl.architectures.diffusion.rules import Rule
from adapterctl.tensors.ref import Shape

NATIVE = "diffusion_model"
"""In the place of a component: a denoiser under its native names."""

_BLOCK = re.compile(r"((?:[a-z_]+\.)*?(?:[a-z_]*blocks|layers))\.([0-9]{1,4})(\..*)")


class Family:
    component: ClassVar[str]
    """Its usual folder in a pipeline."""

    def __init__(self, rules: Collection[Rule], other_modules: Iterable[str] = ()) -> None:
        self._by_native = {rule.native: rule for rule in rules}
        self._by_module = {module: rule for rule in rules for module in rule.modules}
        self.natives = Names(self._by_native)
        self.modules = Names([*self._by_module, *other_modules])

    def find_module(self, path: str) -> str | None:
        """The name in diffusers that `path` spells, flattened or not."""
        return self.modules.find(path)

    def find_rule_for_native(self, native: str) -> Rule | None:
        return _look_up(native, self._by_native)

    def find_rule_for_module(self, module: str) -> Rule | None:
        return _look_up(module, self._by_module)

    def fit_to_model(self, modules: Collection[str]) -> Family:
        """The family with the rules for the model that has `modules`, where those depend on its layout."""
        return self

    def choose_component(self, class_name: str, is_native: bool) -> str:
        """The component that a lone model of this family is."""
        return self.component


class Evidence(NamedTuple):
    """What is known about the model that a denoiser's part of an adapter is for."""

    modules: Sequence[str]
    shapes: Sequence[Shape]
    keys: Collection[str]
    """As the adapter's file has them."""
    class_name: str
    components: Collection[str]
    """All that the adapter has a part for."""
    base_modules: Collection[str]
    """Empty without a base."""


class Denoiser(Family):
    component = "transformer"
    class_name: ClassVar[str]
    """A part of the name of its class in diffusers."""
    marks: ClassVar[tuple[str, ...]] = ()
    """Parts of names that its relatives lack."""
    foreign_components: ClassVar[tuple[str, ...]] = ()
    """Components that only its relatives have."""
    has_one_text_encoder = False
    assumption: str | None = None
    """What its native names rest on, where neither the adapter nor a base settled it."""

    def claims(self, known: Collection[str], count: int) -> bool:
        """Whether an adapter is for it, if of its `count` modules the rules explain those in `known`."""
        return len(known) == count  # Relatives share many names.

    def identify(self, evidence: Evidence) -> Denoiser | None:
        """The family with the rules for this adapter, or None if its native names would be a guess."""
        names = evidence.base_modules or [*evidence.modules, *evidence.keys]
        is_marked = any(mark in name for mark in self.marks for name in names)
        is_certain = (
            (is_marked or self.class_name in evidence.class_name)
            and {"", NATIVE, *self.foreign_components}.isdisjoint(evidence.components)
            and all(map(self.find_rule_for_module, (*evidence.modules, *evidence.base_modules)))
        )
        return self if is_certain else None

    def fit_to_model(self, modules: Collection[str]) -> Denoiser:
        return self

    def restore_native(self, module: str, keys: Iterable[str]) -> str | None:
        """The native name in `keys`, if reading it as `module` took a layout that this model lacks."""
        return None

    def is_native_in_kohya(self, module: str) -> bool:
        """Whether a kohya file has `module` under its native name."""
        return self.find_rule_for_module(module) is not None

    def is_read_by_diffusers(self, native: str) -> bool:
        """Whether diffusers loads this module from a kohya or ComfyUI file."""
        return True


class TextEncoder(Family):
    title: ClassVar[str]
    roots: ClassVar[Mapping[str, str]]
    """The prefixes under which a single-file model holds it, each with the component that it is there."""
    comfy_names: ClassVar[Mapping[str, str]]
    """ComfyUI's names for it, each with the component that it usually is."""
    kohya_prefix: ClassVar[str | None] = None
    """Set where kohya has one prefix for it, whichever component it is."""
    is_loaded_by_diffusers = True

    def choose_comfy_name(self, component: str, shapes: Sequence[Shape]) -> str | None:
        return next(iter(self.comfy_names))


def _look_up(name: str, rules: Mapping[str, Rule]) -> Rule | None:
    found = _BLOCK.fullmatch(name)
    pattern, number = (f"{found[1]}.*{found[3]}", found[2]) if found else (name, "")
    return rules[pattern].fill_in(number) if pattern in rules else None
