"""A diffusion adapter's names: `<component>.<path in diffusers>`, whatever its file calls them.

Names that no family explains, or that two explain differently, stay as they are, flattened or behind
`diffusion_model.`, until a base or `--family` says what they mean.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.family import (
    NATIVE,
    SIDE_MODELS,
    TRANSFORMERS,
    Denoiser,
    TextEncoder,
    get_component,
    guess_from_class,
    guess_from_modules,
    is_component,
    is_transformer,
)
from adapterctl.architectures.diffusion.registry import (
    find_text_encoder,
    get_denoiser,
    is_denoiser_module,
    list_denoisers,
)
from adapterctl.architectures.diffusion.rules import Rule
from adapterctl.dialects.dialect import make_refusal
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.tensors.ref import Shape


def list_modules(adapter: Adapter) -> list[str]:
    return list(dict.fromkeys([*adapter.updates, *(name.rpartition(".")[0] for name in adapter.saved)]))


def list_unplaced_modules(adapter: Adapter) -> list[str]:
    return [module for module in list_modules(adapter) if not is_component(get_component(module))]


def get_base_class(adapter: Adapter) -> str:
    mapped = adapter.config.get("auto_mapping")
    return str(mapped.get("base_model_class", "")) if isinstance(mapped, dict) else ""


def rename_to_native(part: Adapter, rules: Mapping[str, Rule | None]) -> Adapter:
    """Give `part` native names, and join each fused weight. A module with no rule keeps its name."""
    leaders = {rule: module for module in reversed(part.updates) if (rule := rules.get(module))}
    fused = {module: {rule.native: rule.to_native(part.updates)} for rule, module in leaders.items()}
    saved = {name.rpartition(".")[0] for name in part.saved}

    def rename(module: str) -> str | None:
        rule = rules.get(module)
        if rule is None or (module in saved and rule.motion):
            return module
        return None if rule.motion else rule.native

    return rename_modules(part, rename, fused)


def rename_modules(
    adapter: Adapter,
    rename: Callable[[str], str | None],
    parts: Mapping[str, dict[str, Update]] | None = None,
) -> Adapter:
    """A copy without the modules that `rename` gives None for. `parts` replace a module's update."""
    result = replace(adapter, updates={}, saved={}, faults=list(adapter.faults))
    for module, update in adapter.updates.items():
        new = rename(module)
        for name, part in ((parts or {}).get(module) or ({} if new is None else {new: update})).items():
            if name in result.updates:
                first = "".join(result.updates[name].sources[:1])
                result.faults.append(
                    Fault(Code.COLLISION, "".join(part.sources[:1]) or module, f"and {first}")
                )
            result.updates[name] = part
    for name, saved in adapter.saved.items():
        module, dot, leaf = name.rpartition(".")
        if (new := rename(module)) is not None:
            is_native_norm = leaf == "scale" and module.endswith("_norm") and not new.endswith("_norm")
            result.add_saved(new + dot + ("weight" if is_native_norm else leaf), saved)
    return result


def split_components(adapter: Adapter, as_native: bool = False) -> dict[str, Adapter]:
    """Each component's part of a standardised adapter, under the component's own names.

    `as_native`: the side models stay in the transformer's part, under their whole names.
    """

    def find_place(name: str) -> str:
        component = get_component(name)
        return "transformer" if as_native and component in SIDE_MODELS else component

    def take_part(component: str) -> Adapter:
        prefix = f"{component}." if component else ""
        return rename_modules(
            adapter, lambda name: name.removeprefix(prefix) if find_place(name) == component else None
        )

    return {
        component: take_part(component) for component in dict.fromkeys(map(find_place, list_modules(adapter)))
    }


def join_parts(first: Adapter, second: Adapter) -> Adapter:
    """Join two parts for one model. A name that both have is a fault."""
    twice = (first.updates.keys() & second.updates.keys()) | (first.saved.keys() & second.saved.keys())
    faults = [
        *first.faults,
        *second.faults,
        *(Fault(Code.COLLISION, name, "is named twice in the adapter") for name in twice),
    ]
    return replace(
        first, updates=first.updates | second.updates, saved=first.saved | second.saved, faults=faults
    )


KOHYA_ENCODERS = {
    "lora_te_": "text_encoder",
    **{f"lora_te{number}_": f"text_encoder_{number}".removesuffix("_1") for number in range(1, 5)},
}

_TEXT = re.compile(
    r"(?:(?P<kohya>lora_te[1-4]?_)|(?P<component>text_encoder(?:_[2-9])?)\."
    r"|text_encoders\.(?:(?P<comfy>\w+)\.)?transformer\.)(?P<path>.+)"
)
# Trainers use these for one kind of encoder, whichever component it is.
_LOOSE_PREFIXES = ("lora_te_", "lora_te3_")


class _TextName(NamedTuple):
    module: str
    encoder: TextEncoder
    path: str
    component: str | None
    """None where the prefix does not settle it."""
    label: str
    """kohya's prefix, or ComfyUI's name for the encoder."""


def is_text_name(module: str) -> bool:
    return _TEXT.fullmatch(module) is not None


def has_encoders(family: Denoiser, modules: Iterable[str]) -> bool:
    """Whether the family's pipeline has the text encoders that `modules` are for."""
    return all(_find_component(family, name) for name in _parse_names(modules))


def read_text_names(modules: Iterable[str], family: Denoiser | None) -> dict[str, str]:
    """The standard name of each module that is a known text encoder's."""
    names = list(_parse_names(modules))
    has_second_clip = any(
        name.encoder.is_loaded_by_diffusers and _guess_component(name, False) == "text_encoder_2"
        for name in names
    )
    new = {}
    for name in names:
        component = (family and _find_component(family, name)) or _guess_component(name, has_second_clip)
        new[name.module] = f"{component}.{name.path}"
    return new


def _parse_names(modules: Iterable[str]) -> Iterator[_TextName]:
    for found in filter(None, map(_TEXT.fullmatch, modules)):
        encoder = find_text_encoder(found["path"])
        if encoder and (path := encoder.find_module(found["path"])):
            label = found["kohya"] or found["comfy"] or ""
            component = found["component"] or (
                None if label in _LOOSE_PREFIXES else KOHYA_ENCODERS.get(label)
            )
            yield _TextName(found.string, encoder, path, component, label)


def _find_component(family: Denoiser, name: _TextName) -> str | None:
    places = [component for component, own in family.encoders.items() if own in name.encoder.comfy_names]
    if name.component:
        return name.component if name.component in places else None
    return next((place for place in places if family.encoders[place] == name.label), next(iter(places), None))


def _guess_component(name: _TextName, has_second_clip: bool) -> str:
    if name.component or name.label == "lora_te_":
        return name.component or KOHYA_ENCODERS[name.label]
    usual = name.encoder.comfy_names.get(name.label, name.encoder.component)
    return name.encoder.choose_place(has_second_clip) if usual == name.encoder.component else usual


Paths = Mapping[str, tuple[str, str]]
"""By module: its prefix, and the rest of its name."""

_HEADER_ENTRIES = ("modelspec.architecture", "ss_base_model_version")
_NO_NAME = re.compile(r"(?i)\s*(unknown|none|null|other)?/?(lora)?")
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
        return self.names == other.names and (self.rule and self.rule.motion) is (
            other.rule and other.rule.motion
        )


Readings = dict[Denoiser, dict[str, Meaning]]


def list_families(adapter: Adapter) -> list[Denoiser]:
    return [get_denoiser(name) for name in adapter.families]


def find_readings(adapter: Adapter, paths: Paths, denoisers: Sequence[Denoiser], by_base: bool) -> Readings:
    """Each family that fits as well as any other, with the meaning that it gives each module."""
    allowed = (adapter.family,) if adapter.family else adapter.families
    pool = [family for family in denoisers if not allowed or family.name in allowed]
    if adapter.family or by_base:
        return _find_best_readings(adapter, paths, pool)
    if not paths or _may_be_another_kind_of_model(paths):
        return {}
    readings = {}
    for family in pool:
        reading = _read_names(adapter, paths, family, is_given=False)
        if reading and family.claims([meaning.names[0] for meaning in reading.values()], len(paths)):
            readings[family] = reading
    if not adapter.families:
        if find_unknown_model(adapter, readings):
            return {family: own for family, own in readings.items() if family.component == "unet"}
        readings = {f: own for f, own in readings.items() if not f.is_variant or _shows(adapter, f, readings)}
    return _narrow_down(adapter, readings)


def find_unknown_model(adapter: Adapter, candidates: Iterable[Denoiser] = ()) -> str | None:
    """What the header calls a model of no known family, unless it also names one of `candidates`."""
    texts = [text for text in _list_header_names(adapter) if not _NO_NAME.fullmatch(text)]
    if any(family.is_named_in(text) for family in candidates for text in texts):
        return None
    return next((text for text in texts if not any(f.is_named_in(text) for f in list_denoisers())), None)


def _list_header_names(adapter: Adapter) -> list[str]:
    return [adapter.checkpoint.metadata.get(entry, "") for entry in _HEADER_ENTRIES]


def _shows(adapter: Adapter, variant: Denoiser, readings: Readings) -> bool:
    """Whether the header names a variant, or it alone has the names and they reach all of its blocks."""
    fills = len(readings) == 1 and variant.fits_release(_list_shapes(adapter, readings[variant]), fills=True)
    return fills or any(map(variant.is_named_in, _list_header_names(adapter)))


def _list_shapes(adapter: Adapter, meanings: Mapping[str, Meaning]) -> dict[str, Shape]:
    return {meanings[name].modules[0]: u.shape for name, u in adapter.updates.items() if name in meanings}


def _find_best_readings(adapter: Adapter, paths: Paths, pool: Sequence[Denoiser]) -> Readings:
    readings = {family: _read_names(adapter, paths, family, is_given=True) for family in pool}
    most = max(map(len, readings.values()), default=0)
    if adapter.family and paths and not most:
        raise make_family_error(adapter, f"has none of the names of {pool[0].title}", paths)
    return {family: own for family, own in readings.items() if len(own) == most and (most or not paths)}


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
            if (update is None or rule.accepts(update)) and not (module in saved and rule.motion):
                reading[module] = Meaning(component, rule.modules, rule)
                break
        else:
            is_usual = not is_general or is_given or family.is_trained_under_diffusers_names
            if is_usual and (name := family.find_module(path)):
                reading[module] = Meaning(component, (name,), None)
    return reading


def _narrow_down(adapter: Adapter, readings: Readings) -> Readings:
    """Keep the families that the evidence fits. Evidence for none is ignored, as headers can be wrong."""
    class_name, modules = get_base_class(adapter), list_modules(adapter)
    tests: list[Callable[[Denoiser], bool]] = [
        lambda family: family.has_class(class_name),
        lambda family: any(map(family.is_named_in, _list_header_names(adapter))),
        lambda family: has_encoders(family, modules),
        lambda family: family.fits_release(_list_shapes(adapter, readings[family])),
    ]
    for test in tests:
        if len(readings) > 1:
            readings = {family: own for family, own in readings.items() if test(family)} or readings
    return readings


def names_a_denoiser(adapter: Adapter) -> bool:
    """Whether an adapter of any dialect is for a denoiser, by the user's word or by its own names."""
    paths = (split_prefix(module)[1] for module in adapter.updates)
    return bool(adapter.family or adapter.component) or any(map(is_denoiser_module, paths))


def standardise_names(adapter: Adapter, denoisers: Sequence[Denoiser] = (), by_base: bool = False) -> Adapter:
    """Give the names that the adapter's family knows their standard form, and split fused updates.

    `by_base`: its families are those of its base, so they need not explain every name.
    """
    adapter = _name_lone_component(adapter)
    paths = {module: split_prefix(module) for module in list_modules(adapter) if not is_text_name(module)}
    readings = find_readings(adapter, paths, denoisers or list_denoisers(), by_base)
    reading = next(iter(readings.values()), {})
    if not all(_agree(reading, other) for other in readings.values()):
        reading = {}
    new = _choose_names(adapter, paths, readings, reading)
    parts = {
        module: {meaning.place(name): part for name, part in meaning.rule.to_diffusers(update).items()}
        for module, update in adapter.updates.items()
        if (meaning := reading.get(module)) and meaning.rule
    }
    result = rename_modules(adapter, lambda module: new.get(module, module), parts)
    result.families = tuple(family.name for family in readings) or (() if by_base else adapter.families)
    return _keep_chosen_denoiser(result)


def _choose_names(
    adapter: Adapter, paths: Paths, readings: Readings, reading: dict[str, Meaning]
) -> dict[str, str]:
    """The new name of each module that gets one. `reading` is what all of `readings` agree on."""
    modules = list_modules(adapter)
    new = read_text_names(modules, next(iter(readings), None))
    new |= {module: meaning.names[0] for module, meaning in reading.items()}
    for module, (prefix, path) in paths.items():
        if module not in new and prefix.endswith(f"{NATIVE}."):
            new[module] = f"{NATIVE}.{path}"
    bare = [module for module in modules if not get_component(new.get(module, module))]
    if any("." in module for module in bare) and (reading or not readings):
        new |= _guess_names(adapter, bare)
    return new


def join_components(parts: Mapping[str, Adapter]) -> Adapter:
    """One adapter from one for each component."""
    whole = replace(next(iter(parts.values())), updates={}, saved={}, skipped={}, faults=[])
    for component, part in parts.items():
        whole.updates |= {f"{component}.{name}": update for name, update in part.updates.items()}
        whole.saved |= {f"{component}.{name}": saved for name, saved in part.saved.items()}
        whole.skipped |= part.skipped
        whole.faults += part.faults
    return standardise_names(whole)


def _agree(first: Mapping[str, Meaning], second: Mapping[str, Meaning]) -> bool:
    return first.keys() == second.keys() and all(first[module].equals(second[module]) for module in first)


def _name_lone_component(adapter: Adapter) -> Adapter:
    """Put the component before a PEFT adapter's names. Those of a denoiser are left to its family."""
    component = adapter.component or guess_from_class(get_base_class(adapter))
    if component in ("", "unet") or is_transformer(component):
        return adapter
    if any(
        split_prefix(module)[0] or get_component(module) or is_text_name(module) for module in adapter.updates
    ):
        return adapter
    return rename_modules(adapter, lambda module: f"{component}.{module}")


def _guess_names(adapter: Adapter, modules: list[str]) -> dict[str, str]:
    """Guess the component for names that carry none, and that no family of denoisers explains."""
    class_name, encoder = get_base_class(adapter), find_text_encoder(modules[0])
    if encoder and encoder.is_loaded_by_diffusers and all(map(encoder.find_module, modules)):
        component = encoder.choose_component(class_name, is_native=False)
        return {module: f"{component}.{encoder.find_module(module)}" for module in modules}
    mapped = adapter.config.get("auto_mapping")
    is_from_diffusers = isinstance(mapped, dict) and str(mapped.get("parent_library")).startswith("diffusers")
    component = guess_from_class(class_name) if is_from_diffusers else guess_from_modules(modules)
    if adapter.component and not adapter.dialect.for_diffusion:
        component = adapter.component
    return {module: f"{component}.{module}" for module in modules} if component else {}


def _keep_chosen_denoiser(adapter: Adapter) -> Adapter:
    """Keep only the denoiser of `--component`, under the name `transformer` that loaders expect."""
    chosen, present = adapter.component or "", set(map(get_component, list_modules(adapter)))
    if not is_transformer(chosen) or chosen not in present:
        return adapter
    others = set(filter(is_transformer, present)) - {chosen}
    keys = [key for name, u in adapter.updates.items() if get_component(name) in others for key in u.sources]
    keys += [saved.source for name, saved in adapter.saved.items() if get_component(name) in others]

    def rename(module: str) -> str | None:
        component = get_component(module)
        if component in others:
            return None
        return f"transformer{module[len(chosen) :]}" if component == chosen else module

    skipped = adapter.skipped | dict.fromkeys(keys, f"not for {chosen}")
    return replace(rename_modules(adapter, rename), skipped=skipped)


_PREFIX = re.compile(
    r"(?:lora_unet|oft_unet|lora_transformer|lycoris)_+(?=[^.]+$)"
    rf"|(?:unet|{TRANSFORMERS}|(?:model\.)?{NATIVE}|conditional_transformer|pipe\.dit|net)\.(?=.)|"
)


def split_prefix(module: str) -> tuple[str, str]:
    """The prefix with which trainers mark a denoiser, if there is one, and the rest."""
    prefix = _PREFIX.findall(module)[0]
    return prefix, module[len(prefix) :]


def prepare_for_writing(adapter: Adapter, dialect: str) -> Adapter:
    """An adapter of any dialect, with a component for each of its dotted names."""
    standard = standardise_names(adapter)  # Its weights may have been fused since it was read.
    if twice := [f"{fault.name} {fault.cause}" for fault in standard.faults if fault.code == Code.COLLISION]:
        raise make_collision_error(adapter, twice)
    has_task = adapter.config.get("task_type") not in (None, "FEATURE_EXTRACTION")
    if unplaced := [
        name for name in list_modules(standard) if has_task or ("." in name and not get_component(name))
    ]:
        if standard.families and not has_task:
            raise make_unknown_family_error(standard, dialect, unplaced)
        reason = "its names do not say which component of a diffusion pipeline it is for"
        hint = "Pass the pipeline with --base, or name the component, as in `--component transformer`."
        raise make_refusal(adapter, dialect, reason, unplaced, hint)
    return standard


def make_unknown_family_error(adapter: Adapter, dialect: str, modules: list[str]) -> UnsupportedError:
    families = list_families(adapter)
    if len(families) > 1:
        reason = f"it may be for {list_titles(families)}, which name these modules differently"
        hint = f"Pass the model with --base, or --family with one of: {', '.join(adapter.families)}."
    elif not families and (named := find_unknown_model(adapter)):
        reason = f"its header names {named[:80]!r}, and that model's names are not known"
        hint = (
            "Pass the model with --base. If it is a tuned model of a known family, name that with --family."
        )
    else:
        reason = "the names of these modules in that dialect are not known"
        if families:
            reason += f" for {families[0].title}"
        hint = (
            "Pass the model with --base. If its family is not built in, kohya and ComfyUI need it as a "
            "single file. If it is, pass --family to see which modules are the unknown ones."
        )
    return make_refusal(adapter, dialect, reason, modules, hint)


def make_collision_error(adapter: Adapter, names: list[str]) -> InputError:
    return InputError(
        f"{adapter.label}: different keys mean the same tensor",
        code=Code.COLLISION,
        details=names,
        hint="Leave one of each pair out with --exclude.",
    )
