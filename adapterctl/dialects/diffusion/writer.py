"""What the writers of diffusion dialects share: their refusals, and a denoiser's original names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.components import NATIVE, get_component, is_transformer
from adapterctl.architectures.diffusion.family import Denoiser, Evidence
from adapterctl.architectures.diffusion.registry import list_denoisers
from adapterctl.architectures.diffusion.rules import Rule, flatten
from adapterctl.dialects.dialect import WriteOptions
from adapterctl.dialects.diffusion.components import (
    join_parts,
    list_modules,
    rename_to_native,
    split_components,
)
from adapterctl.dialects.diffusion.names import (
    find_unknown_model,
    list_families,
    list_titles,
    standardise_names,
)
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import first_few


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


def make_refusal(
    adapter: Adapter, dialect: str, reason: str, names: list[str], hint: str | None = None
) -> UnsupportedError:
    return UnsupportedError(
        f"{adapter.label} cannot be written for {dialect}: {reason}",
        code=Code.LOSSY_CONVERSION,
        details=names,
        hint=hint
        or "Leave these out with --exclude, or fold the adapter into a model with `adapterctl merge`.",
    )


def prepare_parts(
    adapter: Adapter, options: WriteOptions, dialect: str, flattens: bool
) -> tuple[dict[str, Adapter], Denoiser | None]:
    """Split `adapter` by component. A transformer that gets its native names is under `NATIVE`."""
    adapter = prepare_for_writing(adapter, dialect)
    parts = split_components(adapter, as_native=True)
    if further := [name for name in parts if is_transformer(name) and name != "transformer"]:
        reason = "a file in that dialect is for one denoiser, and does not name it"
        raise make_refusal(adapter, dialect, reason, further, f"Choose one, as in --component {further[0]}.")
    if unknown := list_unknown_names(adapter, options, are_own=adapter.dialect.name == dialect):
        raise make_unknown_family_error(adapter, dialect, unknown)
    family = choose_family(adapter, options)
    if family and family.component in parts:
        _name_denoiser(adapter, parts, family, dialect, flattens, options.base_modules or frozenset())
    if options.fold_scale:
        for part in parts.values():
            part.updates = {module: update.with_alpha(None) for module, update in part.updates.items()}
    return parts, family


def _name_denoiser(
    adapter: Adapter,
    parts: dict[str, Adapter],
    family: Denoiser,
    dialect: str,
    flattens: bool,
    base_modules: frozenset[str],
) -> None:
    part = parts[family.component]
    rules = _choose_rules(part, family, dialect, flattens)
    if flattens and family.component == "transformer":
        rules = {module: _follow_base(family, module, rule, base_modules) for module, rule in rules.items()}
    native = rename_to_native(part, rules)
    if family.component != "transformer":  # A UNet has one prefix for both kinds of names.
        parts[family.component] = native
    elif all(update.kohya_tensors() for update in native.updates.values()):
        parts[NATIVE] = join_parts(parts[NATIVE], native) if NATIVE in parts else native
        del parts[family.component]
        _note_skipped_by_diffusers(native, family, flattens)
        if twice := [fault.name for fault in parts[NATIVE].faults if fault.code == Code.COLLISION]:
            raise make_collision_error(adapter, twice)
    elif ("lora_transformer_" if flattens else "transformer.") in (family.comfy_reads or ()):
        note(
            Code.OTHER_SPELLING,
            "updates of this kind cannot be fused, so they keep diffusers' names, which ComfyUI reads",
        )
    else:
        apart = [name for name, update in native.updates.items() if not update.kohya_tensors()]
        reason = "it stores these weights as one tensor, and updates of this kind cannot be joined into one"
        raise make_refusal(adapter, dialect, reason, apart)


def add_updates(
    tensors: dict[str, TensorRef], part: Adapter, stem: Callable[[str], str], dialect: str
) -> None:
    spelled = {module: update.kohya_tensors() for module, update in part.updates.items()}
    if lacking := [module for module, own in spelled.items() if own is None]:
        raise make_refusal(part, dialect, "it has no way to store the updates of some modules", lacking)
    taken = {key.removesuffix(".weight").rpartition(".")[0] for key in tensors}
    for module, own in spelled.items():
        if stem(module) in taken:
            raise make_collision_error(part, [f"two modules would be {stem(module)}"])
        taken.add(stem(module))
        tensors |= {f"{stem(module)}.{ending}": tensor for ending, tensor in (own or {}).items()}


def list_unknown_names(adapter: Adapter, options: WriteOptions, are_own: bool = False) -> list[str]:
    """The modules of a standardised adapter whose names in the original code would be a guess.

    `are_own`: it was read from the dialect that is being written.
    """
    parts = split_components(adapter, as_native=True)
    # Only a base, or the file that they came from, can vouch for names that no table has.
    unknown = [name for name in ("", NATIVE) if name in parts and options.base is None and not are_own]
    if "transformer" in parts and not (
        (family := choose_family(adapter, options)) and family.component == "transformer"
    ):
        unknown.append("transformer")
    return [module for name in unknown for module in list_modules(parts[name])]


def choose_family(adapter: Adapter, options: WriteOptions) -> Denoiser | None:
    """Choose a family of a standardised adapter whose native names all its other families understand."""
    parts = split_components(adapter, as_native=True)
    families = list_families(adapter)
    if not families and "unet" in parts:
        families = [family for family in list_denoisers() if family.component == "unet"]
    for family in families:
        part = parts.get(family.component)
        if part is None:
            return family
        modules = list_modules(part)
        if family.other_modules and not family.rules:
            continue
        if all(_understands(other, family, modules) for other in families if other is not family):
            shapes = [update.shape for update in part.updates.values()]
            return family.fit_to_adapter(Evidence(modules, shapes, parts, options.base_modules or ()))
    return None


def choose_rule(family: Denoiser, module: str, flattens: bool = False) -> Rule | None:
    """The rule for the native name that ComfyUI matches."""
    matched = ("always",) if flattens else ("always", "dotted")
    return next((rule for rule in family.list_rules_for_module(module) if rule.in_comfy in matched), None)


def _follow_base(
    family: Denoiser, module: str, usual: Rule | None, base_modules: frozenset[str]
) -> Rule | None:
    """The rule for the name that the base has, because kohya's trainers match a model's own names."""
    rules = family.list_rules_for_module(module)
    if family.is_trained_under_diffusers_names and module in base_modules:
        return None
    return next((rule for rule in rules if rule.native in base_modules), usual)


def _note_skipped_by_diffusers(native: Adapter, family: Denoiser, flattens: bool) -> None:
    """Note the modules that diffusers skips, if it reads the rest of the file and so seems to work."""
    patterns = [reads.stems for reads in family.diffusers_reads if "lora_down+alpha" in reads.endings]
    stems = {
        name: f"lora_unet_{flatten(name)}" if flattens else f"{NATIVE}.{name}" for name in native.updates
    }
    skipped = [name for name, stem in stems.items() if not any(re.match(own, stem) for own in patterns)]
    if 0 < len(skipped) < len(stems):
        note(
            Code.LOADERS_DIFFER,
            f"diffusers skips {', '.join(first_few(skipped, 3))} in this dialect; --to diffusers keeps them",
        )


def _understands(reader: Denoiser, writer: Denoiser, modules: list[str]) -> bool:
    rules = filter(None, (choose_rule(writer, module) for module in modules))
    return all(
        any(
            rule.acts_like(own) and own.in_comfy != "none"
            for own in reader.list_rules_for_native(rule.native)
        )
        for rule in rules
    )


def _choose_rules(part: Adapter, family: Denoiser, dialect: str, flattens: bool) -> Mapping[str, Rule | None]:
    modules = [module for module in list_modules(part) if not flattens or family.is_native_in_kohya(module)]
    rules = {module: choose_rule(family, module, flattens) for module in modules}
    if unknown := [module for module in modules if not family.list_rules_for_module(module)]:
        reason = "the names that some modules have in that dialect are not known"
        hint = "Pass the model with --base, or use --to kohya." if family.component == "unet" else None
        raise make_refusal(part, dialect, reason, unknown, hint)
    if nameless := [module for module, rule in rules.items() if rule is None]:
        hint = "Use --to comfy." if all(choose_rule(family, module) for module in nameless) else None
        raise make_refusal(part, dialect, "it has no name for some tensors of the model", nameless, hint)
    return rules
