"""A diffusion adapter's names: `<component>.<path in diffusers>`, whatever its file calls them.

Names that no family explains, or that two explain differently, stay as they are, flattened or behind
`diffusion_model.`, until a base or `--family` says what they mean.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import NATIVE, TRANSFORMERS, get_component, is_transformer
from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder, guess_from_class
from adapterctl.architectures.diffusion.registry import (
    CLIP,
    find_text_encoder,
    get_denoiser,
    is_denoiser_module,
    list_denoisers,
)
from adapterctl.architectures.diffusion.rules import Rule
from adapterctl.dialects.dialect import refuse_any
from adapterctl.errors import Code, InputError
from adapterctl.tensors import Shape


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

    return part.renamed(rename, fused)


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
    """A module of a known text encoder."""

    encoder: TextEncoder
    path: str
    component: str | None
    """None where the prefix does not settle it."""
    label: str
    """kohya's prefix, or ComfyUI's name for the encoder."""

    def find_component(self, family: Denoiser) -> str | None:
        """Find the encoder in the family's pipeline."""
        places = [place for place, own in family.encoders.items() if own in self.encoder.comfy_names]
        if self.component:
            return self.component if self.component in places else None
        return min(places, key=lambda place: family.encoders[place] != self.label, default=None)

    def guess_component(self, has_second_clip: bool = False) -> str:
        if self.component or self.label == "lora_te_":
            return self.component or KOHYA_ENCODERS[self.label]
        usual = self.encoder.comfy_names.get(self.label, self.encoder.component)
        return self.encoder.choose_place(has_second_clip) if usual == self.encoder.component else usual


def _parse_text_names(adapter: Adapter) -> dict[str, _TextName]:
    names = {}
    for found in filter(None, map(_TEXT.fullmatch, adapter.list_modules())):
        encoder = find_text_encoder(found["path"])
        if encoder and (path := encoder.find_module(found["path"])):
            label = found["kohya"] or found["comfy"] or ""
            by_label = None if label in _LOOSE_PREFIXES else KOHYA_ENCODERS.get(label)
            names[found.string] = _TextName(encoder, path, found["component"] or by_label, label)
    return names


def _read_text_names(adapter: Adapter, family: Denoiser | None) -> dict[str, str]:
    """The standard name of each module that is a known text encoder's."""
    names = _parse_text_names(adapter)
    two_clips = "text_encoder_2" in (one.guess_component() for one in names.values() if one.encoder is CLIP)
    return {
        module: f"{(family and name.find_component(family)) or name.guess_component(two_clips)}.{name.path}"
        for module, name in names.items()
    }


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
    rule: Rule
    """For a name that is diffusers' already, it changes nothing."""

    @property
    def effect(self) -> tuple[list[str], object]:
        """The new names and what happens to the rows, by which to compare meanings."""
        return list(map(self.place, self.rule.modules)), self.rule.motion

    @property
    def name(self) -> str:
        return self.place(self.rule.modules[0])

    def place(self, module: str) -> str:
        return module if get_component(module) else f"{self.component}.{module}"


Readings = dict[Denoiser, dict[str, Meaning]]


def list_families(adapter: Adapter) -> list[Denoiser]:
    return [get_denoiser(name) for name in adapter.families]


def _find_readings(adapter: Adapter, paths: Paths, denoisers: Sequence[Denoiser], by_base: bool) -> Readings:
    """Each family that fits as well as any other, with the meaning that it gives each module."""
    allowed = (adapter.family,) if adapter.family else adapter.families
    pool = [family for family in denoisers if not allowed or family.name in allowed]
    is_given = bool(adapter.family or by_base)
    if not is_given and (not paths or _may_be_another_kind_of_model(paths)):
        return {}
    readings = {family: _read_names(adapter, paths, family, is_given) for family in pool}
    if is_given:
        most = max(map(len, readings.values()), default=0)
        if adapter.family and paths and not most:
            raise make_family_error(adapter, f"has none of the names of {pool[0].title}", paths)
        return {family: own for family, own in readings.items() if len(own) == most and (most or not paths)}
    return _narrow_down(adapter, readings, len(paths))


def _may_be_another_kind_of_model(paths: Paths) -> bool:
    has_stack = any(_PLAIN_STACK.match(path) for _, path in paths.values())
    return has_stack and not any(prefix or is_denoiser_module(path) for prefix, path in paths.values())


def _find_unknown_model(adapter: Adapter, candidates: Iterable[Denoiser] = ()) -> str | None:
    """What the header calls a model of no known family, unless it also names one of `candidates`."""
    texts = [text for text in _list_header_names(adapter) if not _NO_NAME.fullmatch(text)]
    if any(family.is_named_in(text) for family in candidates for text in texts):
        return None
    return next((text for text in texts if not any(f.is_named_in(text) for f in list_denoisers())), None)


def _list_header_names(adapter: Adapter) -> list[str]:
    return [adapter.checkpoint.metadata.get(entry, "") for entry in _HEADER_ENTRIES]


def _list_shapes(adapter: Adapter, meanings: Mapping[str, Meaning]) -> dict[str, Shape]:
    return {meanings[m].rule.modules[0]: u.shape for m, u in adapter.updates.items() if m in meanings}


def make_family_error(
    adapter: Adapter, cause: str, details: Iterable[str] = (), hint: str = ""
) -> InputError:
    hint = hint or "`adapterctl inspect` shows which families an adapter or a model fits."
    return InputError(f"{adapter.label} {cause}", code=Code.WRONG_FAMILY, details=details, hint=hint)


def list_titles(families: Iterable[Denoiser]) -> str:
    return " or ".join(family.title for family in families)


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
                reading[module] = Meaning(component, rule)
                break
        else:
            is_usual = not is_general or is_given or family.is_trained_under_diffusers_names
            if is_usual and (name := family.find_module(path)):
                reading[module] = Meaning(component, Rule(name, (name,)))
    return reading


def _narrow_down(adapter: Adapter, readings: Readings, count: int) -> Readings:
    """Keep the families that the evidence fits, of those that claim the adapter's `count` modules."""
    readings = {
        f: own for f, own in readings.items() if own and f.claims([m.name for m in own.values()], count)
    }
    if not adapter.families:
        if _find_unknown_model(adapter, readings):
            return {family: own for family, own in readings.items() if family.component == "unet"}
        readings = {f: own for f, own in readings.items() if not f.is_variant or _shows(adapter, f, readings)}
    texts = _parse_text_names(adapter).values()
    tests: list[Callable[[Denoiser], bool]] = [
        lambda family: family.has_class(adapter.base_class),
        lambda family: any(map(family.is_named_in, _list_header_names(adapter))),
        lambda family: all(name.find_component(family) for name in texts),
        lambda family: family.fits_release(_list_shapes(adapter, readings[family])),
    ]
    for test in tests:
        if len(readings) > 1:  # Evidence for none is ignored, as headers can be wrong.
            readings = {family: own for family, own in readings.items() if test(family)} or readings
    return readings


def _shows(adapter: Adapter, variant: Denoiser, readings: Readings) -> bool:
    """Whether the header names a variant, or it alone has the names and they reach all of its blocks."""
    fills = len(readings) == 1 and variant.fits_release(_list_shapes(adapter, readings[variant]), fills=True)
    return fills or any(map(variant.is_named_in, _list_header_names(adapter)))


def is_for_diffusion(adapter: Adapter) -> bool:
    """Whether an adapter is for a diffusion model: by its dialect, the user's word, or its own names."""
    is_said = adapter.dialect.for_diffusion or adapter.family or adapter.component
    return bool(is_said) or any(is_denoiser_module(split_prefix(module)[1]) for module in adapter.updates)


def standardise_names(adapter: Adapter, denoisers: Sequence[Denoiser] = (), by_base: bool = False) -> Adapter:
    """Give the names that the adapter's family knows their standard form, and split fused updates.

    Once all its names are settled, it is returned as it is.
    `by_base`: its families are those of its base, so they need not explain every name.
    """
    if adapter.standard_modules and adapter.standard_modules.issuperset(adapter.list_modules()):
        return adapter
    adapter = _name_lone_component(adapter)
    paths = {name: split_prefix(name) for name in adapter.list_modules() if not _TEXT.fullmatch(name)}
    readings = _find_readings(adapter, paths, denoisers or list_denoisers(), by_base)
    effects = [{module: meaning.effect for module, meaning in own.items()} for own in readings.values()]
    reading = next(iter(readings.values()), {}) if all(own == effects[0] for own in effects) else {}
    new = _choose_names(adapter, paths, readings, reading)
    parts = {
        module: {meaning.place(name): part for name, part in meaning.rule.to_diffusers(update).items()}
        for module, update in adapter.updates.items()
        if (meaning := reading.get(module))
    }
    result = _keep_chosen_denoiser(adapter.renamed(lambda module: new.get(module, module), parts))
    result.families = tuple(family.name for family in readings) or (() if by_base else adapter.families)
    if reading and len(reading) == len(paths) and not result.list_unplaced():
        result.standard_modules = frozenset(result.list_modules())
    return result


def _choose_names(
    adapter: Adapter, paths: Paths, readings: Readings, reading: dict[str, Meaning]
) -> dict[str, str]:
    """The new name of each module that gets one. `reading` is what all of `readings` agree on."""
    new = _read_text_names(adapter, next(iter(readings), None))
    new |= {module: meaning.name for module, meaning in reading.items()}
    for module, (prefix, path) in paths.items():
        if module not in new and prefix.endswith(f"{NATIVE}."):
            new[module] = f"{NATIVE}.{path}"
    bare = [module for module in adapter.list_modules() if not get_component(new.get(module, module))]
    if any("." in module for module in bare) and (reading or not readings):
        new |= _guess_names(adapter, bare)
    return new


def join_components(parts: Mapping[str, Adapter]) -> Adapter:
    """One adapter from one for each component."""
    whole = next(iter(parts.values())).emptied()
    for component, part in parts.items():
        whole.absorb(part, f"{component}.")
    return standardise_names(whole)


def _name_lone_component(adapter: Adapter) -> Adapter:
    """Put the component before a PEFT adapter's names. Those of a denoiser are left to its family."""
    component = adapter.component or guess_from_class(adapter.base_class)
    is_named = (split_prefix(m)[0] or get_component(m) or _TEXT.fullmatch(m) for m in adapter.updates)
    if component in ("", "unet") or is_transformer(component) or any(is_named):
        return adapter
    return adapter.renamed(lambda module: f"{component}.{module}")


def _guess_names(adapter: Adapter, modules: list[str]) -> dict[str, str]:
    """Guess the component for names that carry none, and that no family of denoisers explains."""
    if all(map(CLIP.find_module, modules)):
        component = CLIP.choose_component(adapter.base_class, is_native=False)
        return {module: f"{component}.{CLIP.find_module(module)}" for module in modules}
    if adapter.component and not adapter.dialect.for_diffusion:
        component = adapter.component
    elif str(adapter.auto_mapping.get("parent_library")).startswith("diffusers"):
        component = guess_from_class(adapter.base_class)
    elif any(module.startswith(("down_blocks.", "mid_block.", "up_blocks.")) for module in modules):
        component = "unet"
    else:
        component = "transformer" if any(name.startswith("transformer_blocks.") for name in modules) else ""
    return {module: f"{component}.{module}" for module in modules} if component else {}


def _keep_chosen_denoiser(adapter: Adapter) -> Adapter:
    """Keep only the denoiser of `--component`, under the name `transformer` that loaders expect."""
    chosen = adapter.component or ""
    if not is_transformer(chosen) or chosen not in (parts := adapter.split_components()):
        return adapter
    others = [component for component in parts if is_transformer(component) and component != chosen]

    def rename(module: str) -> str | None:
        if get_component(module) == chosen:
            return f"transformer{module[len(chosen) :]}"
        return None if get_component(module) in others else module

    skipped = {key: f"not for {chosen}" for other in others for key in parts[other].list_sources()}
    return replace(adapter.renamed(rename), skipped=adapter.skipped | skipped)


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
    refuse_collisions(standard)
    has_task = adapter.config.get("task_type") not in (None, "FEATURE_EXTRACTION")
    unplaced = [m for m in standard.list_modules() if has_task or ("." in m and not get_component(m))]
    if standard.families and not has_task:
        refuse_unknown_names(standard, dialect, unplaced)
    reason = "its names do not say which component of a diffusion pipeline it is for"
    hint = "Pass the pipeline with --base, or name the component, as in `--component transformer`."
    refuse_any(adapter, dialect, unplaced, reason, hint)
    return standard


def refuse_unknown_names(adapter: Adapter, dialect: str, modules: list[str]) -> None:
    """Refuse to write any `modules` for which the adapter's families give no one name."""
    families = list_families(adapter)
    if len(families) > 1:
        reason = f"it may be for {list_titles(families)}, which name these modules differently"
        hint = f"Pass the model with --base, or --family with one of: {', '.join(adapter.families)}."
    elif not families and (named := _find_unknown_model(adapter)):
        reason = f"its header names {named[:80]!r}, and that model's names are not known"
        hint = "Pass the model with --base. If it is tuned from a known family, name that with --family."
    else:
        known_for = f" for {families[0].title}" if families else ""
        reason = f"the names of these modules in that dialect are not known{known_for}"
        hint = (
            "Pass the model with --base. If its family is not built in, kohya and ComfyUI need it as a "
            "single file. If it is, pass --family to see which modules are the unknown ones."
        )
    refuse_any(adapter, dialect, modules, reason, hint)


def refuse_collisions(adapter: Adapter) -> None:
    if twice := [f"{fault.name} {fault.cause}" for fault in adapter.faults if fault.code == Code.COLLISION]:
        raise make_collision_error(adapter, twice)


def make_collision_error(adapter: Adapter, names: list[str]) -> InputError:
    message = f"{adapter.label}: different keys mean the same tensor"
    hint = "Leave one of each pair out with --exclude."
    return InputError(message, code=Code.COLLISION, details=names, hint=hint)
