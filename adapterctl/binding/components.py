"""A diffusion adapter under the names that each model of a base stores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.names import NATIVE, is_transformer
from adapterctl.adapters.update import Difference, Update
from adapterctl.architectures.diffusion.family import Denoiser, DiffusionFamily
from adapterctl.architectures.diffusion.registry import list_denoisers
from adapterctl.architectures.diffusion.rules import flatten
from adapterctl.dialects.diffusion.names import (
    KOHYA_ENCODERS,
    list_families,
    list_titles,
    make_family_error,
    rename_to_native,
    standardise_names,
)
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.models.model import Network
from adapterctl.tensors import views

_KOHYA_PREFIXES = {
    **dict.fromkeys(
        ("lora_unet_", "oft_unet_", "lora_transformer_", "lycoris_", f"{NATIVE}."), ("unet", "transformer")
    ),
    **{prefix: (component,) for prefix, component in KOHYA_ENCODERS.items()},
    "lora_te3_": ("text_encoder_3", "text_encoder_2"),
}


def place_adapter(adapter: Adapter, models: Sequence[Network]) -> Adapter:
    """`adapter` under standard names, with those that only a base can explain taken from `models`."""
    families = _fit_families(models)
    adapter = _restore_native_names(adapter, families)
    adapter = _follow_family_of_base(adapter, models, families)
    open_names = adapter.list_unplaced()
    fits = {module: list(dict.fromkeys(_find_fits(module, models))) for module in open_names}
    # A trainer puts one prefix before all its names, so a name that needs another has matched by chance.
    prefixes = Counter(found[0][0] for found in fits.values() if found and found[0][0] not in _KOHYA_PREFIXES)
    allowed = {*_KOHYA_PREFIXES, *(prefix for prefix, _ in prefixes.most_common(1))}
    new = {}
    for module, found in fits.items():
        meanings = [name for prefix, name in found if prefix == found[0][0] and prefix in allowed]
        if len(meanings) > 1:
            adapter.add_fault(Code.AMBIGUOUS_BINDING, module, f"fits as {' and as '.join(meanings)}")
        elif meanings:
            new[module] = meanings[0]
    for prefix in allowed - {"", *_KOHYA_PREFIXES}:
        note(Code.NAMES_MOVED, f"{adapter.label} is matched to the base without its prefix {prefix}")
    return _rename_and_settle(adapter, new, families)


def name_as_standard(adapter: Adapter, models: Sequence[Network]) -> Adapter:
    """Standardise an adapter that has the names of `models`, each after its component's."""
    for model in models:
        if model.encoder and model.is_native:
            start = f"{model.component}."
            parts = {
                module: {start + name: part for name, part in rule.to_diffusers(update).items()}
                for module, update in adapter.updates.items()
                if module.startswith(start)
                for rule in model.encoder.list_rules_for_native(module.removeprefix(start))
            }
            adapter = _turn_projection(adapter.renamed(lambda module: module, parts), model, start)
    own = next((tuple(family.name for family in model.families) for model in models if model.families), ())
    if not own:  # No table vouches for its names, whatever they look like.
        return adapter
    return standardise_names(replace(adapter, families=own), _fit_families(models), by_base=True)


def _fit_families(models: Sequence[Network]) -> list[Denoiser]:
    modules = {model.component: model.modules for model in reversed(models)}
    return [f.fit_to_model(modules[f.component]) if f.component in modules else f for f in list_denoisers()]


def rename_for_model(part: Adapter, model: Network) -> Adapter:
    """A component's part of a placed adapter under `model`'s names, without its root."""
    family: DiffusionFamily | None = model.encoder or _choose_family(part, model)
    if family and not model.class_name:
        family, stored = family.fit_to_model(model.modules), {}
        for module in part.list_modules():  # With no rule, the model has diffusers' name.
            rules = family.list_rules_for_module(module)
            usual = rules[0] if rules and model.is_native and module not in model.modules else None
            stored[module] = next((rule for rule in rules if rule.native in model.modules), usual)
        part = rename_to_native(part, stored)

    def find_stored_name(module: str) -> str:
        # Flux's relatives have the same flattened names as Flux, with the dots elsewhere.
        twins = model.by_flat_name.get(flatten(module), [])
        core = model.encoder and model.encoder.find_core(module)
        spellings = (module, model.by_core_name.get(core or "", ""), *(twins if len(twins) == 1 else ()))
        return next((name for name in spellings if name in model.modules), module)

    part = _turn_projection(part.renamed(find_stored_name), model, "")
    bare = {name: name.removesuffix(".weight") for name in part.saved}
    saved = {
        bare[n] if model.root + bare[n] in model.checkpoint.tensors else n: s for n, s in part.saved.items()
    }
    return replace(part, saved=saved)


def _choose_family(part: Adapter, model: Network) -> Denoiser | None:
    """Choose the family that both fit. Where a single file's names show none, the adapter settles it."""
    if model.families:
        return next((family for family in model.families if family.name in part.families), model.families[0])
    for family in list_families(part) if model.is_denoiser else ():
        rules = (rule for module in part.updates for rule in family.list_rules_for_module(module))
        if any(rule.native in model.modules for rule in rules):
            return family
    return None


def _turn_projection(adapter: Adapter, model: Network, start: str) -> Adapter:
    """Transpose the update of a text projection that OpenCLIP stores as a bare matrix, inputs first."""
    name = f"{start}text_projection"
    update = adapter.updates.get(name)
    if update is None or f"{model.root}text_projection" not in model.checkpoint.tensors:
        return adapter
    turned: Update
    if (lora := update.as_lora()) and lora.is_additive:
        b, a = lora.factors(transposed=True)
        turned = replace(lora, a=a, b=b)
    elif dense := update.as_dense():
        turned = Difference(delta=views.transpose(dense), sources=update.sources)
    else:
        cause = f"is {update.label}, which cannot be transposed for this file"
        return replace(adapter, faults=[*adapter.faults, Fault(Code.SHAPE_MISMATCH, name, cause)])
    return replace(adapter, updates=adapter.updates | {name: turned})


def _follow_family_of_base(
    adapter: Adapter, models: Sequence[Network], fitted: Sequence[Denoiser]
) -> Adapter:
    """The base settles which family the adapter is read for, unless the adapter is clearly for another."""
    model, own = next((model for model in models if model.families), None), list_families(adapter)
    if model is None or any(family.component != model.families[0].component for family in own[:1]):
        return adapter
    shared = [family for family in own if family in model.families]
    shapes = {name.partition(".")[2]: update.shape for name, update in adapter.updates.items()}
    filled = [family for family in own if family.fits_release(shapes, fills=True)]
    if own and (not shared or (filled and set(filled).isdisjoint(shared))):
        theirs = model.families[0]
        cause = f"is for {list_titles(filled or own)}, and {model.checkpoint.label} is {theirs.title}"
        hint = f"Pass a model of its own family. If it is meant for this one, pass --family {theirs.name}."
        raise make_family_error(adapter, cause, hint=hint)
    names = tuple(family.name for family in shared or model.families)
    return standardise_names(replace(adapter, families=names), fitted, by_base=True)


def _restore_native_names(adapter: Adapter, families: Sequence[Denoiser]) -> Adapter:
    """Undo the reading of native names where it assumed another layout than the base has."""
    new = {
        module: f"{NATIVE}.{native}"
        for family in families
        for module, update in adapter.updates.items()
        if (native := family.restore_native(module.removeprefix(f"{family.component}."), update.sources))
    }
    return _rename_and_settle(adapter, new, families)


def _rename_and_settle(adapter: Adapter, new: dict[str, str], families: Sequence[Denoiser]) -> Adapter:
    """Rename some modules in a copy. Names are read again only if that can tell something new."""
    renamed = adapter.renamed(lambda module: new.get(module, module))
    return standardise_names(renamed, families) if new or len(adapter.families) != 1 else renamed


def _find_fits(module: str, models: Sequence[Network]) -> Iterator[tuple[str, str]]:
    """Each prefix that leaves a module of `models`, the shortest first, with that module's name."""
    known = next((prefix for prefix in _KOHYA_PREFIXES if module.startswith(prefix)), None)
    for prefix in [known] if known else _guess_prefixes(module):
        path = module[len(prefix) :]
        for model in models:
            place = "transformer" if is_transformer(model.component) else model.component
            if known and place and place not in _KOHYA_PREFIXES[known]:
                continue
            is_native = model.is_denoiser and model.is_native
            component = NATIVE if is_native else place or "transformer"
            for name in model.by_flat_name.get(flatten(path), ()):
                if "." not in path or name == path:
                    yield prefix, f"{component}.{name}"


def _guess_prefixes(module: str) -> list[str]:
    """The starts of a flattened name, up to its first number."""
    if "." in module:
        return [""]
    words = module.split("_")[:8]
    count = next((index for index, word in enumerate(words) if word.isdigit()), len(words))
    return ["".join(f"{word}_" for word in words[:length]) for length in range(count)]
