"""kohya's and ComfyUI's dialects, which have a denoiser's native names and an alpha tensor for each module.

kohya and LyCORIS write underscores for the dots in a name, and ComfyUI keeps the dots.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import unwrapped
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.diffusion.family import (
    NATIVE,
    Denoiser,
    Evidence,
    TextEncoder,
    get_component,
    is_component,
    is_transformer,
)
from adapterctl.architectures.diffusion.registry import find_text_encoder, is_denoiser_module, list_denoisers
from adapterctl.architectures.diffusion.rules import Rule, flatten
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, Spelled, WriteOptions, make_refusal
from adapterctl.dialects.diffusion import reader as diffusion_reader
from adapterctl.dialects.diffusion.names import (
    KOHYA_ENCODERS,
    join_parts,
    list_families,
    list_modules,
    make_collision_error,
    make_unknown_family_error,
    prepare_for_writing,
    rename_to_native,
    split_components,
    split_prefix,
)
from adapterctl.dialects.diffusion.reader import find_telling_keys, is_saved_by_peft, name_unread_kind
from adapterctl.errors import Code
from adapterctl.errors.findings import doubt, note
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import first_few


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
            (rule.motion, rule.modules) == (own.motion, own.modules) and own.in_comfy != "none"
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


WEIGHTS_NAME = "lora.safetensors"

_PREFIXES = {
    "": "",
    NATIVE: "lora_unet_",
    "unet": "lora_unet_",
    "transformer": "lora_transformer_",
    **{component: prefix for prefix, component in KOHYA_ENCODERS.items()},
}


def _is_kohya(checkpoint: Checkpoint) -> bool:
    return bool(name_unread_kind(checkpoint)) or any(
        key.stem.startswith(("lora_", "lycoris_", "oft_unet_"))
        or key.spelling in ("lora_down", "lora_up")
        or f"{key.stem}.alpha" in checkpoint.tensors
        for key in find_telling_keys(checkpoint)
        if "." not in key.stem and "_" in key.stem
    )


def _write_kohya(adapter: Adapter, options: WriteOptions) -> Spelled:
    parts, family = prepare_parts(adapter, options, "kohya", flattens=True)
    _require_loadable(adapter, parts)
    _note_other_loaders(adapter, parts, family)
    has_transformer = not parts.keys().isdisjoint(("transformer", NATIVE))
    prefixes = dict(_PREFIXES)
    has_second_encoder = "text_encoder_2" in parts or (family and not family.has_one_text_encoder)
    if not has_transformer and not has_second_encoder:
        prefixes["text_encoder"] = "lora_te_"
    tensors: dict[str, TensorRef] = {}
    placeholders: list[str] = []
    for component, part in parts.items():
        encoder = (
            None
            if component in ("", NATIVE, "unet", "transformer")
            else find_text_encoder(next(iter(part.updates)))
        )
        prefix = prefixes[component]
        if encoder:
            prefix = encoder.choose_kohya_prefix(_has_one_encoder(family, component)) or prefix
            if not encoder.is_loaded_by_diffusers:
                note(Code.LOADERS_DIFFER, f"diffusers skips the updates of {encoder.title}")
        stem = functools.partial(_make_stem, prefix, encoder)
        placeholders += map(stem, _add_placeholder(part, encoder) if encoder else ())
        states_alpha = has_transformer or share_one_alpha(part, options.fold_scale)
        add_updates(tensors, part, stem, "kohya")
        for module in () if states_alpha else part.updates:
            del tensors[f"{stem(module)}.alpha"]
    spelled = Spelled(WEIGHTS_NAME, {_respell_for_lycoris(key, t, tensors): t for key, t in tensors.items()})
    sizes = make_size_entries(update for part in parts.values() for update in part.updates.values())
    spelled.metadata = {"format": "pt", **sizes}
    if placeholders:
        spelled.metadata = {**spelled.metadata, diffusion_reader.HEADER_PLACEHOLDERS: " ".join(placeholders)}
        note(
            Code.PADDED,
            "diffusers reads CLIP's attention only beside an out_proj, so an out_proj of zeros is added",
        )
    return spelled


def _note_other_loaders(adapter: Adapter, parts: dict[str, Adapter], family: Denoiser | None) -> None:
    if family and NATIVE in parts:
        _note_other_names(parts[NATIVE], family)
    if any(update.label.endswith("dora") for update in adapter.updates.values()):
        note(
            Code.LOADERS_DIFFER,
            "only LyCORIS applies dora_scale as trained: diffusers drops it, and ComfyUI's norm differs",
        )


def _note_other_names(part: Adapter, family: Denoiser) -> None:
    """Say whose names were written, where ComfyUI and the trainers have different ones."""
    for name in part.updates:
        rules = family.list_rules_for_native(name)
        if not any(rule.in_comfy == "always" for rule in rules) and (rules or family.find_module(name)):
            note(Code.LOADERS_DIFFER, f"{name} is the trainers' name; ComfyUI needs --to comfy")
            return
        first = family.list_rules_for_module(rules[0].modules[0])[0].native if rules else name
        if flatten(first) != flatten(name):
            note(
                Code.LOADERS_DIFFER,
                f"{name} is ComfyUI's name; musubi-tuner expects {first}, which its model as --base gives",
            )
            return


def _has_one_encoder(family: Denoiser | None, component: str) -> bool:
    return component == "text_encoder" and (family is None or len(family.encoders) == 1)


def _make_stem(prefix: str, encoder: TextEncoder | None, module: str) -> str:
    return prefix + flatten((encoder and encoder.find_core(module)) or module)


def _require_loadable(adapter: Adapter, parts: dict[str, Adapter]) -> None:
    if whole := [saved.source for saved in adapter.saved.values()]:
        raise make_refusal(adapter, "kohya", "it has no way to store tensors that are saved whole", whole)
    if biased := [n for n, u in adapter.updates.items() if u.needs_bias and u.core and not u.core.as_dense()]:
        raise make_refusal(
            adapter, "kohya", "it has no way to store a bias beside factors", biased, "Use --to comfy."
        )
    if others := [
        f"{name}.{m}" for name in parts.keys() - _PREFIXES.keys() for m in list_modules(parts[name])
    ]:
        raise make_refusal(adapter, "kohya", "it has no prefix for some components", others)


def share_one_alpha(part: Adapter, folded: bool) -> bool:
    """Give all modules the most common alpha, as diffusers does. Return whether to state alpha at all."""
    alphas = Counter(update.plain_alpha for update in part.updates.values())
    if not all(update.as_lora() for update in part.updates.values()) or len(alphas) < 2:
        return True
    if folded:  # Without alpha, every loader takes each module's own rank.
        return False
    usual = alphas.most_common(1)[0][0] or 1.0
    part.updates = {n: u if u.plain_alpha == usual else u.with_alpha(usual) for n, u in part.updates.items()}
    return True


def _add_placeholder(part: Adapter, encoder: TextEncoder) -> list[str]:
    loras = part.loras()
    if (pair := encoder.find_missing_partner(loras)) is None:
        return []
    lora, name = loras[pair[0]], pair[1]
    if name in part.updates or lora.magnitude:
        return []
    part.updates[name] = Lora(a=lora.a, b=views.zeros(lora.b.dtype, lora.b.shape), scale=lora.scale)
    return [name]


def _respell_for_lycoris(key: str, tensor: TensorRef, tensors: dict[str, TensorRef]) -> str:
    """Give the differences of a norm the endings that LyCORIS has for them."""
    stem, _, ending = key.rpartition(".")
    is_norm = ending in ("diff", "diff_b") and len(tensors.get(f"{stem}.diff", tensor).shape) == 1
    return f"{stem}.{'w_norm' if ending == 'diff' else 'b_norm'}" if is_norm else key


def make_size_entries(updates: Iterable[Update]) -> dict[str, str]:
    """The header entries that give the most common rank and alpha."""
    sizes = Counter((u.rank, u.plain_alpha) for u in updates if u.as_lora())
    if not sizes:
        return {}
    rank, alpha = sizes.most_common(1)[0][0]
    return {"ss_network_dim": str(rank), "ss_network_alpha": f"{alpha:g}"}


KOHYA = Dialect(
    "kohya",
    recognises=_is_kohya,
    reader=functools.partial(diffusion_reader.read, zero_alpha_means_rank=True),
    writer=_write_kohya,
    for_diffusion=True,
    has_native_names=True,
)


OTHER_FORMULA = "ComfyUI rescales the rows of these modules otherwise than training did"
MERGE_INSTEAD = "`adapterctl merge` gives a model that computes what was trained."

_NUMBERED_BY_LAYOUT = re.compile(r"(down|up)_blocks[._](?!0[._](attentions|resnets))")
_ROOTS = (f"{NATIVE}.", f"model.{NATIVE}.", "text_encoders.", "pipe.dit.", "conditional_transformer.")


def _is_comfy(checkpoint: Checkpoint) -> bool:
    """Whether a file is ComfyUI's: by its prefix, its native names, or DiffSynth's adapter name."""
    by_peft = is_saved_by_peft(checkpoint)
    return any(
        (key.spelling in ("lora_down", "lora_up") and not is_component(get_component(key.stem)))
        or (not by_peft and (key.stem.startswith(_ROOTS) or _is_native_block(key.stem)))
        or (not by_peft and key.adapter and is_denoiser_module(key.stem) and not _is_wrapped(checkpoint))
        for key in find_telling_keys(checkpoint)
    )


def _write_comfy(adapter: Adapter, options: WriteOptions) -> Spelled:
    parts, family = prepare_parts(adapter, options, "comfy", flattens=False)
    if adapter.dialect is not COMFY:
        _doubt_names(parts, family, options)
    if modules := [
        name
        for name in list_computed_otherwise(adapter)
        if adapter.dialect is not COMFY or not any("scale" in key for key in adapter.updates[name].sources)
    ]:
        doubt(Code.LOADERS_DIFFER, f"{adapter.label}: {OTHER_FORMULA}", MERGE_INSTEAD, modules)
    spelled = Spelled(WEIGHTS_NAME)
    for component, part in parts.items():
        stem = _choose_spelling(component, part, family)
        add_updates(spelled.tensors, part, stem, "comfy")
        # Flux's query and key norms have a `scale` in place of a weight.
        if others := [s.source for n, s in part.saved.items() if not n.endswith(".weight") or "_norm." in n]:
            raise make_refusal(
                part, "comfy", "ComfyUI can replace a weight, but not a bias or a norm's scale", others
            )
        for name, saved in part.saved.items():
            spelled.tensors[f"{stem(name.removesuffix('.weight'))}.set_weight"] = saved.tensor
    return spelled


def list_computed_otherwise(adapter: Adapter) -> list[str]:
    """List the modules for which ComfyUI has another formula: DoRA on outputs, and a rescaled OFT."""
    return [
        name for name, update in adapter.updates.items() if update.label.endswith(("dora", "rescaled oft"))
    ]


def _doubt_names(parts: dict[str, Adapter], family: Denoiser | None, options: WriteOptions) -> None:
    if family and family.assumption and "unet" in parts:
        keys = [key for update in parts["unet"].updates.values() for key in update.sources]
        if any(map(_NUMBERED_BY_LAYOUT.search, keys)):
            doubt(
                Code.FAMILY_ASSUMED, f"{family.assumption}, but not its widths", "Pass the model with --base."
            )
    natives = set(list_modules(parts[NATIVE])) if NATIVE in parts else set()
    if family and family.comfy_reads is None and not natives <= (options.base_modules or set()):
        doubt(
            Code.UNKNOWN_FAMILY,
            f"it is not known which names ComfyUI has for {family.title}",
            "Pass the single file that ComfyUI loads with --base.",
        )


def _is_wrapped(checkpoint: Checkpoint) -> bool:
    return any(key != unwrapped(key) for key in checkpoint.tensors)


def _is_native_block(stem: str) -> bool:
    prefix, path = split_prefix(stem)
    return prefix in ("", "net.") and is_denoiser_module(path, only_native=True)


def _choose_spelling(component: str, part: Adapter, family: Denoiser | None) -> Callable[[str], str]:
    """What gives a module's stem."""
    modules = list_modules(part)
    if component in ("unet", NATIVE):
        return f"{NATIVE}.".__add__
    if component in ("", "transformer"):  # ComfyUI also takes flattened names.
        return (component and f"{component}.").__add__
    encoder = find_text_encoder(modules[0])
    if encoder and all(encoder.find_module(module) == module for module in modules):
        name = family.encoders.get(component) if family else None
        if name not in encoder.comfy_names:
            name = encoder.choose_comfy_name(component, [update.shape for update in part.updates.values()])
        if name:
            return functools.partial(encoder.spell_for_comfy, name)
    raise make_refusal(part, "comfy", f"ComfyUI's name for this {component} is not known", modules)


COMFY = Dialect(
    "comfy",
    recognises=_is_comfy,
    reader=diffusion_reader.read,
    writer=_write_comfy,
    for_diffusion=True,
    has_native_names=True,
    holds_any_difference=True,
)
