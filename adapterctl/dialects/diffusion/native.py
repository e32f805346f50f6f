"""kohya's and ComfyUI's dialects, which have a denoiser's native names and an alpha tensor for each module.

kohya and LyCORIS write underscores for the dots in a name, and ComfyUI keeps the dots.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import NATIVE, is_text_encoder, is_transformer
from adapterctl.adapters.update import Lora, Update
from adapterctl.architectures.diffusion.family import Denoiser, TextEncoder
from adapterctl.architectures.diffusion.registry import CLIP, find_text_encoder, get_denoiser
from adapterctl.architectures.diffusion.rules import Rule, flatten
from adapterctl.dialects.dialect import Dialect, Spelled, WriteOptions, make_refusal, refuse_any
from adapterctl.dialects.diffusion.names import (
    KOHYA_ENCODERS,
    list_families,
    make_collision_error,
    prepare_for_writing,
    refuse_collisions,
    refuse_unknown_names,
    rename_to_native,
)
from adapterctl.dialects.diffusion.reader import HEADER_PLACEHOLDERS, is_comfy, is_kohya, read
from adapterctl.errors import Code
from adapterctl.errors.findings import doubt, note
from adapterctl.tensors import TensorRef, views
from adapterctl.text import first_few


class _NativeFile:
    """An adapter on its way into a file with native names."""

    def __init__(self, source: Adapter, options: WriteOptions, dialect: str) -> None:
        self.adapter, self.dialect = prepare_for_writing(source, dialect), dialect
        self.flattens, self.base_modules = dialect == "kohya", options.base_modules or frozenset()
        self.tensors: dict[str, TensorRef] = {}
        self.parts = parts = self.adapter.split_components(as_native=True)
        """By component. A transformer that has got its native names is under `NATIVE`."""
        if further := [name for name in parts if is_transformer(name) and name != "transformer"]:
            reason = "a file in that dialect is for one denoiser, and does not name it"
            self.refuse(further, reason, f"Choose one, as in --component {further[0]}.")
        self.family = family = _choose_family(self.adapter, parts, self.base_modules)
        is_vouched_for = options.base is not None or source.dialect.name == dialect
        refuse_unknown_names(self.adapter, dialect, _list_guesses(parts, family, is_vouched_for))
        if family and family.component in parts:
            self._name_denoiser(family)
        for part in parts.values() if options.fold_scale else ():
            part.updates = {module: update.with_alpha(None) for module, update in part.updates.items()}

    @property
    def has_transformer(self) -> bool:
        return "transformer" in self.parts or NATIVE in self.parts

    def refuse(self, names: Collection[str], reason: str, hint: str | None = None) -> None:
        refuse_any(self.adapter, self.dialect, names, reason, hint)

    def add_updates(self, part: Adapter, stems: Mapping[str, str]) -> None:
        """Add a part's tensors. `stems` has the start of each module's keys."""
        spelled = {module: update.kohya_tensors() for module, update in part.updates.items()}
        lacking = [module for module, own in spelled.items() if own is None]
        self.refuse(lacking, "it has no way to store the updates of some modules")
        taken = {key.removesuffix(".weight").rpartition(".")[0] for key in self.tensors}
        for module, own in spelled.items():
            if stems[module] in taken:
                raise make_collision_error(part, [f"two modules would be {stems[module]}"])
            taken.add(stems[module])
            self.tensors |= {f"{stems[module]}.{ending}": tensor for ending, tensor in (own or {}).items()}

    def _name_denoiser(self, family: Denoiser) -> None:
        parts, part = self.parts, self.parts[family.component]
        native = rename_to_native(part, self._choose_rules(part, family))
        if family.component != "transformer":  # A UNet has one prefix for both kinds of names.
            parts[family.component] = native
        elif not (apart := [name for name, update in native.updates.items() if not update.kohya_tensors()]):
            parts.setdefault(NATIVE, native.emptied()).absorb(native)
            del parts[family.component]
            self._note_skipped_by_diffusers(native, family)
            refuse_collisions(parts[NATIVE])
        elif ("lora_transformer_" if self.flattens else "transformer.") in (family.comfy_reads or ()):
            message = (
                "updates of this kind cannot be fused, so they keep diffusers' names, which ComfyUI reads"
            )
            note(Code.OTHER_SPELLING, message)
        else:
            self.refuse(apart, "it fuses these weights, and updates of this kind cannot be joined")

    def _choose_rules(self, part: Adapter, family: Denoiser) -> dict[str, Rule | None]:
        modules = [m for m in part.list_modules() if not self.flattens or family.is_native_in_kohya(m)]
        known = {module: family.list_rules_for_module(module) for module in modules}
        hint = "Pass the model with --base, or use --to kohya." if family.component == "unet" else None
        unknown = [module for module in modules if not known[module]]
        self.refuse(unknown, "the names that some modules have in that dialect are not known", hint)
        rules = {module: choose_rule(family, module, self.flattens) for module in modules}
        nameless = [module for module in modules if rules[module] is None]
        hint = "Use --to comfy." if all(choose_rule(family, module) for module in nameless) else None
        self.refuse(nameless, "it has no name for some tensors of the model", hint)
        # kohya's trainers match a model's own names, so the names that the base has come first.
        for module in modules if self.flattens and family.component == "transformer" else ():
            own = next((rule for rule in known[module] if rule.native in self.base_modules), rules[module])
            stays = family.is_trained_under_diffusers_names and module in self.base_modules
            rules[module] = None if stays else own
        return rules

    def _note_skipped_by_diffusers(self, native: Adapter, family: Denoiser) -> None:
        """Note the modules that diffusers skips, if it reads the rest of the file and so seems to work."""
        patterns = [reads.stems for reads in family.diffusers_reads if "lora_down+alpha" in reads.endings]
        stems = {n: f"lora_unet_{flatten(n)}" if self.flattens else f"{NATIVE}.{n}" for n in native.updates}
        skipped = [name for name, stem in stems.items() if not any(re.match(own, stem) for own in patterns)]
        if 0 < len(skipped) < len(stems):
            names = ", ".join(first_few(skipped, 3))
            note(Code.LOADERS_DIFFER, f"diffusers skips {names} in this dialect; --to diffusers keeps them")


def list_unknown_names(adapter: Adapter, options: WriteOptions) -> list[str]:
    """The modules of a standardised adapter whose names in the original code would be a guess."""
    parts = adapter.split_components(as_native=True)
    return _list_guesses(parts, _choose_family(adapter, parts, ()), options.base is not None)


def _list_guesses(parts: dict[str, Adapter], family: Denoiser | None, is_vouched_for: bool) -> list[str]:
    """Only a base, or the file that they came from, can vouch for names that no table has."""
    unknown = [] if is_vouched_for else ["", NATIVE]
    if not (family and family.component == "transformer"):
        unknown.append("transformer")
    return [module for name in unknown if name in parts for module in parts[name].list_modules()]


def _choose_family(adapter: Adapter, parts: dict[str, Adapter], base: Collection[str]) -> Denoiser | None:
    """Choose a family of a standardised adapter whose native names all its other families understand."""
    families = list_families(adapter) or ([get_denoiser("sd")] if "unet" in parts else [])
    for family in families:
        if (part := parts.get(family.component)) is None:
            return family
        modules, shapes = part.list_modules(), [update.shape for update in part.updates.values()]
        has_native_names = family.rules or not family.other_modules
        if has_native_names and all(_understands(f, family, modules) for f in families if f is not family):
            two_clips = "text_encoder_2" in parts
            return family.fit_to_model(base) if base else family.fit_to_adapter(modules, shapes, two_clips)
    return None


def choose_rule(family: Denoiser, module: str, flattens: bool = False) -> Rule | None:
    """The rule for the native name that ComfyUI matches."""
    matched = ("always",) if flattens else ("always", "dotted")
    return next((rule for rule in family.list_rules_for_module(module) if rule.in_comfy in matched), None)


def _understands(reader: Denoiser, writer: Denoiser, modules: list[str]) -> bool:
    def reads(rule: Rule) -> bool:
        matched = (own for own in reader.list_rules_for_native(rule.native) if own.in_comfy != "none")
        return any((rule.motion, rule.modules) == (own.motion, own.modules) for own in matched)

    return all(reads(rule) for module in modules if (rule := choose_rule(writer, module)))


WEIGHTS_NAME = "lora.safetensors"

_PREFIXES = {
    "": "",
    NATIVE: "lora_unet_",
    "unet": "lora_unet_",
    "transformer": "lora_transformer_",
    **{component: prefix for prefix, component in KOHYA_ENCODERS.items()},
}


def _write_kohya(adapter: Adapter, options: WriteOptions) -> Spelled:
    file = _NativeFile(adapter, options, "kohya")
    _judge_for_kohya(adapter, file)
    placeholders: list[str] = []
    for component, part in file.parts.items():
        encoder = find_text_encoder(next(iter(part.updates))) if is_text_encoder(component) else None
        if encoder and not encoder.is_loaded_by_diffusers:
            note(Code.LOADERS_DIFFER, f"diffusers skips the updates of {encoder.title}")
        added = _add_placeholder(part) if encoder is CLIP else []
        prefix = _choose_prefix(file, component, encoder)
        stems = {m: prefix + flatten((encoder and encoder.find_core(m)) or m) for m in part.updates}
        placeholders += [stems[name] for name in added]
        states_alpha = file.has_transformer or share_one_alpha(part, options.fold_scale)
        file.add_updates(part, stems)
        for stem in () if states_alpha else stems.values():
            del file.tensors[f"{stem}.alpha"]
    sizes = make_size_entries(update for part in file.parts.values() for update in part.updates.values())
    header = {"format": "pt", **sizes}
    if placeholders:
        header[HEADER_PLACEHOLDERS] = " ".join(placeholders)
        note(
            Code.PADDED,
            "diffusers reads CLIP's attention only beside an out_proj, so an out_proj of zeros is added",
        )
    tensors = {_respell_for_lycoris(key, file.tensors): tensor for key, tensor in file.tensors.items()}
    return Spelled(WEIGHTS_NAME, tensors, header)


def _choose_prefix(file: _NativeFile, component: str, encoder: TextEncoder | None) -> str:
    family, is_first = file.family, component == "text_encoder"
    is_alone = is_first and (family is None or len(family.encoders) == 1)
    if own := encoder and encoder.kohya_prefixes.get("alone" if is_alone else "beside"):
        return own
    has_second = "text_encoder_2" in file.parts or (family and not family.has_one_text_encoder)
    return "lora_te_" if is_first and not file.has_transformer and not has_second else _PREFIXES[component]


def _judge_for_kohya(adapter: Adapter, file: _NativeFile) -> None:
    """Refuse what the dialect has no room for, and note what some of its loaders get wrong."""
    whole = [saved.source for saved in adapter.saved.values()]
    file.refuse(whole, "it has no way to store tensors that are saved whole")
    biased = [n for n, u in adapter.updates.items() if u.needs_bias and u.core and not u.core.as_dense()]
    file.refuse(biased, "it has no way to store a bias beside factors", "Use --to comfy.")
    others = [f"{n}.{m}" for n, part in file.parts.items() if n not in _PREFIXES for m in part.list_modules()]
    file.refuse(others, "it has no prefix for some components")
    if remark := file.family and NATIVE in file.parts and _tell_whose_names(file.parts[NATIVE], file.family):
        note(Code.LOADERS_DIFFER, remark)
    if any(update.label.endswith("dora") for update in adapter.updates.values()):
        remark = "only LyCORIS applies dora_scale as trained: diffusers drops it, and ComfyUI's norm differs"
        note(Code.LOADERS_DIFFER, remark)


def _tell_whose_names(part: Adapter, family: Denoiser) -> str | None:
    """Say whose names were written, where ComfyUI and the trainers have different ones."""
    for name in part.updates:
        rules = family.list_rules_for_native(name)
        if not any(rule.in_comfy == "always" for rule in rules) and (rules or family.find_module(name)):
            return f"{name} is the trainers' name; ComfyUI needs --to comfy"
        first = family.list_rules_for_module(rules[0].modules[0])[0].native if rules else name
        if flatten(first) != flatten(name):
            return f"{name} is ComfyUI's name; musubi-tuner expects {first}, which its model as --base gives"
    return None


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


def _add_placeholder(clip: Adapter) -> list[str]:
    """Add an out_proj of zeros if CLIP's attention has none, because diffusers fails without it."""
    attention = {name: lora for name, lora in clip.loras().items() if "self_attn" in name}
    if not attention or any(name.endswith("out_proj") for name in attention):
        return []
    first, lora = next(iter(attention.items()))
    if (name := f"{first.rpartition('.')[0]}.out_proj") in clip.updates or lora.magnitude:
        return []
    clip.updates[name] = Lora(a=lora.a, b=views.zeros(lora.b.dtype, lora.b.shape), scale=lora.scale)
    return [name]


def _respell_for_lycoris(key: str, tensors: dict[str, TensorRef]) -> str:
    """Give the differences of a norm the endings that LyCORIS has for them."""
    stem, _, ending = key.rpartition(".")
    is_norm = ending in ("diff", "diff_b") and len(tensors.get(f"{stem}.diff", tensors[key]).shape) == 1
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
    recognises=is_kohya,
    reader=functools.partial(read, zero_alpha_means_rank=True),
    writer=_write_kohya,
    for_diffusion=True,
    has_native_names=True,
)


OTHER_FORMULA = "ComfyUI rescales the rows of these modules otherwise than training did"
MERGE_INSTEAD = "`adapterctl merge` gives a model that computes what was trained."

_NUMBERED_BY_LAYOUT = re.compile(r"(down|up)_blocks[._](?!0[._](attentions|resnets))")


def _write_comfy(adapter: Adapter, options: WriteOptions) -> Spelled:
    file, modules = _NativeFile(adapter, options, "comfy"), list_computed_otherwise(adapter)
    if adapter.dialect is COMFY:
        modules = [m for m in modules if not any("scale" in key for key in adapter.updates[m].sources)]
    elif file.family:
        _doubt_names(file, file.family)
    if modules:
        doubt(Code.LOADERS_DIFFER, f"{adapter.label}: {OTHER_FORMULA}", MERGE_INSTEAD, modules)
    for component, part in file.parts.items():
        stems = _choose_stems(component, part, file.family)
        file.add_updates(part, stems)
        # Flux's query and key norms have a `scale` in place of a weight.
        others = [s.source for n, s in part.saved.items() if not n.endswith(".weight") or "_norm." in n]
        file.refuse(others, "ComfyUI can replace a weight, but not a bias or a norm's scale")
        for name, saved in part.saved.items():
            file.tensors[f"{stems[name.removesuffix('.weight')]}.set_weight"] = saved.tensor
    return Spelled(WEIGHTS_NAME, file.tensors)


def _doubt_names(file: _NativeFile, family: Denoiser) -> None:
    unet, native = file.parts.get("unet"), file.parts.get(NATIVE)
    if family.assumption and unet and any(map(_NUMBERED_BY_LAYOUT.search, unet.list_sources())):
        doubt(Code.FAMILY_ASSUMED, f"{family.assumption}, but not its widths", "Pass the model with --base.")
    if family.comfy_reads is None and native and not file.base_modules.issuperset(native.list_modules()):
        message = f"it is not known which names ComfyUI has for {family.title}"
        doubt(Code.UNKNOWN_FAMILY, message, "Pass the single file that ComfyUI loads with --base.")


def list_computed_otherwise(adapter: Adapter) -> list[str]:
    """List the modules for which ComfyUI has another formula: DoRA on outputs, and a rescaled OFT."""
    return [name for name, u in adapter.updates.items() if u.label.endswith(("dora", "rescaled oft"))]


def _choose_stems(component: str, part: Adapter, family: Denoiser | None) -> dict[str, str]:
    """Choose the start of each module's keys. ComfyUI also takes flattened names."""
    modules = part.list_modules()
    if component in ("", "transformer", "unet", NATIVE):
        prefix = f"{NATIVE}." if component == "unet" else component and f"{component}."
        return {module: prefix + module for module in modules}
    encoder = find_text_encoder(modules[0])
    if encoder and all(encoder.find_module(module) == module for module in modules):
        name = family.encoders.get(component) if family else None
        if name not in encoder.comfy_names:
            name = encoder.choose_comfy_name(component, [update.shape for update in part.updates.values()])
        if name:
            return {module: encoder.spell_for_comfy(name, module) for module in modules}
    raise make_refusal(part, "comfy", f"ComfyUI's name for this {component} is not known", modules)


COMFY = Dialect(
    "comfy",
    recognises=is_comfy,
    reader=read,
    writer=_write_comfy,
    for_diffusion=True,
    has_native_names=True,
    holds_any_difference=True,
)
