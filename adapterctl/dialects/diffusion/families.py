"""Which families of denoisers an adapter can be for, by its names, its shapes and its header."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.components import NATIVE, get_component, is_transformer
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import get_denoiser, is_denoiser_module
from adapterctl.architectures.diffusion.rules import Rule
from adapterctl.dialects.diffusion.components import get_base_class, list_modules
from adapterctl.dialects.diffusion.text_names import has_encoders
from adapterctl.errors import Code, InputError
from adapterctl.tensors.ref import Shape

Paths = Mapping[str, tuple[str, str]]
"""By module: its prefix, and the rest of its name."""

_HEADER_ENTRIES = ("modelspec.architecture", "ss_base_model_version")
# The prefixes that began with the UNet stand before the native names of any denoiser.
_GENERAL_PREFIX = re.compile(rf".*(unet|{NATIVE})[._]+")
_PLAIN_STACK = re.compile(r"(layers|blocks)\.\d")


class Meaning(NamedTuple):
    """What one family takes a name for."""

    component: str
    modules: tuple[str, ...]
    rule: Rule | None
    """None for a name that is diffusers' already."""

    @property
    def names(self) -> list[str]:
        return [self.place(module) for module in self.modules]

    def place(self, module: str) -> str:
        return module if get_component(module) else f"{self.component}.{module}"

    def equals(self, other: Meaning) -> bool:
        moves = [type(rule) if rule and rule.moves_rows else None for rule in (self.rule, other.rule)]
        return self.names == other.names and moves[0] is moves[1]


Readings = dict[Denoiser, dict[str, Meaning]]


def list_families(adapter: Adapter) -> list[Denoiser]:
    return [get_denoiser(name) for name in adapter.families]


def find_readings(adapter: Adapter, paths: Paths, denoisers: Sequence[Denoiser], by_base: bool) -> Readings:
    """Each family that fits as well as any other, with the meaning that it gives each module."""
    allowed = (adapter.family,) if adapter.family else adapter.families
    pool = [family for family in denoisers if not allowed or family.name in allowed]
    if adapter.family or by_base:
        readings = {family: _read_names(adapter, paths, family, is_given=True) for family in pool}
        most = max(map(len, readings.values()), default=0)
        if adapter.family and paths and not most:
            raise make_family_error(adapter, f"has none of the names of {pool[0].title}", paths)
        return {family: own for family, own in readings.items() if len(own) == most and (most or not paths)}
    if not paths or _may_be_another_kind_of_model(paths):
        return {}
    readings = {}
    for family in pool:
        reading = _read_names(adapter, paths, family, is_given=False)
        if reading and family.claims([meaning.names[0] for meaning in reading.values()], len(paths)):
            readings[family] = reading
    return _narrow_down(adapter, readings)


def make_family_error(
    adapter: Adapter, cause: str, details: Iterable[str] = (), hint: str = ""
) -> InputError:
    return InputError(
        f"{adapter.label} {cause}",
        code=Code.WRONG_FAMILY,
        details=details,
        hint=hint or "`adapterctl inspect` shows which families an adapter or a model fits.",
    )


def list_titles(families: Iterable[Denoiser]) -> str:
    return " or ".join(family.title for family in families)


def _may_be_another_kind_of_model(paths: Paths) -> bool:
    if any(prefix or is_denoiser_module(path) for prefix, path in paths.values()):
        return False
    return any(_PLAIN_STACK.match(path) for _, path in paths.values())


def _read_names(adapter: Adapter, paths: Paths, family: Denoiser, is_given: bool) -> dict[str, Meaning]:
    saved = {name.rpartition(".")[0] for name in adapter.saved}
    reading = {}
    for module, (prefix, path) in paths.items():
        is_general = _GENERAL_PREFIX.fullmatch(prefix) is not None
        if "transformer" in prefix and not is_transformer(family.component):
            continue
        component = prefix[:-1] if is_transformer(prefix[:-1]) else family.component
        update = adapter.updates.get(module)
        for rule in family.list_rules_for_native(path):
            if (update is None or rule.accepts(update)) and not (module in saved and rule.moves_rows):
                reading[module] = Meaning(component, rule.modules, rule)
                break
        else:
            is_usual = not is_general or is_given or family.is_trained_under_diffusers_names
            if is_usual and (name := family.find_module(path)):
                reading[module] = Meaning(component, (name,), None)
    return reading


def _narrow_down(adapter: Adapter, readings: Readings) -> Readings:
    """Evidence that fits none of the families is ignored, as trainers do write wrong headers."""
    class_name, modules = get_base_class(adapter), list_modules(adapter)
    header = adapter.checkpoint.metadata

    def list_shapes(family: Denoiser) -> dict[str, Shape]:
        meanings = readings[family]
        return {meanings[name].modules[0]: u.shape for name, u in adapter.updates.items() if name in meanings}

    tests: list[Callable[[Denoiser], bool]] = [
        lambda family: family.has_class(class_name),
        lambda family: any(family.is_named_in(header.get(entry, "")) for entry in _HEADER_ENTRIES),
        lambda family: has_encoders(family, modules),
        lambda family: family.fits_release(list_shapes(family)),
    ]
    for test in tests:
        if len(readings) > 1:
            readings = {family: own for family, own in readings.items() if test(family)} or readings
    return readings
