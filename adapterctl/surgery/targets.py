"""A base may be several models: a pipeline has a folder for each, and a single file a prefix."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import NATIVE, SIDE_MODELS, is_text_encoder, is_transformer, parents
from adapterctl.architectures.diffusion.registry import CLIP, find_text_encoder
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, bind
from adapterctl.binding.components import place_adapter, rename_for_model
from adapterctl.checks.faults import require_sound
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sidecars import Sidecars, list_pipeline_sidecars
from adapterctl.dialects.dialect import WriteOptions, doubt_bundled, refuse_any
from adapterctl.dialects.diffusion.names import is_for_diffusion, refuse_unknown_names
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import doubt, note
from adapterctl.models.model import Model, Network, list_components, open_base, open_inner_base
from adapterctl.plan.side_files import list_model_files
from adapterctl.quantization import outline_base
from adapterctl.storage.files import Folder
from adapterctl.storage.names import PIPELINE_INDEX
from adapterctl.storage.text import read_json_object
from adapterctl.text import counted

_WEIGHTS = re.compile(r".*\.(safetensors|ckpt|bin|pt|pth|gguf)")
_KEY_PREFIX = re.compile(r"lora_[a-z]+\d?_|text_encoders\.\w+\.|\w+\.")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)(?=\.)")


@dataclass
class Spread:
    """One adapter over the models of a diffusion base."""

    whole: Adapter
    """Under standard names."""
    parts: dict[Network, Adapter]
    """Under each model's own names, without its root."""


def list_targets(model: Model, adapters: Sequence[Adapter]) -> list[tuple[Part, list[Adapter]]]:
    """Divide the adapters between the parts that they change. One with nothing for a part is empty."""
    if not model.is_pipeline and not any(map(is_for_diffusion, adapters)):
        return [(model.stored, list(adapters))]
    spreads = [spread_adapter(adapter, model) for adapter in adapters]
    targets = [(part, [_gather_for_file(one, part.checkpoint) for one in spreads]) for part in model.parts]
    return [(p, own) for p, own in targets if not model.is_pipeline or any(a.updates or a.saved for a in own)]


def bind_everywhere(adapter: Adapter, model: Model) -> list[Binding]:
    """Bind `adapter` to each part of `model` that it changes."""
    return [bind(own, outline_base(part)) for part, (own,) in list_targets(model, [adapter])]


def spread_adapter(adapter: Adapter, whole_model: Model) -> Spread:
    models, base = whole_model.networks, whole_model.label
    whole = place_adapter(adapter, models)
    found: dict[Network, Adapter] = {}
    has_side_models = any(model.component in SIDE_MODELS for model in models)
    parts = whole.split_components(as_native=not has_side_models and any(m.is_native for m in models))
    homeless = {}
    for component, part in parts.items():
        if component in ("transformer", NATIVE, "") and is_transformer(chosen := adapter.component or ""):
            component = chosen
        model = _choose_model(component, part, models, is_whole=len(parts) == 1)
        if model is None:
            homeless[component] = part
        elif "UNet" in model.class_name and _is_controlnet(part):
            homeless["controlnet"] = part
        else:
            found.setdefault(model, part.emptied()).absorb(rename_for_model(part, model))
    if homeless:
        raise _make_missing_error(adapter, homeless, models, base)
    known = set(adapter.faults)
    faults = [fault for part in found.values() for fault in part.faults if fault not in known]
    require_sound(adapter, dict.fromkeys(faults), base)
    _doubt_denoiser(adapter, found, models)
    return Spread(whole, found)


def _doubt_denoiser(adapter: Adapter, found: Collection[Network], models: Sequence[Network]) -> None:
    denoisers = [model.component for model in models if is_transformer(model.component)]
    changed = [model.component for model in found if model.component in denoisers]
    if changed and not adapter.component and (others := [name for name in denoisers if name not in changed]):
        doubt(
            Code.FAMILY_ASSUMED,
            f"{adapter.label} does not say whether it is for {changed[0]} or for {' or '.join(others)}",
            f"Pass --component {changed[0]} or --component {others[0]}. In Wan 2.2, transformer is the "
            "high-noise model, and transformer_2 the low-noise one.",
        )


def _choose_model(component: str, part: Adapter, models: Sequence[Network], is_whole: bool) -> Network | None:
    model = next((model for model in models if model.component == component), None)
    if is_text_encoder(component):
        # Its number in the adapter may be that of another family's pipeline.
        encoder = find_text_encoder(part.list_modules()[0])
        alike = [model for model in models if encoder and model.encoder is encoder]
        is_other = model is not None and model.encoder is not encoder
        is_by_kind = encoder is not None and not encoder.is_loaded_by_diffusers
        return alike[0] if len(alike) == 1 and (is_other or is_by_kind) else model
    return model or _choose_denoiser(component, part, models, is_whole)


def _choose_denoiser(
    component: str, part: Adapter, models: Sequence[Network], is_whole: bool
) -> Network | None:
    """Find the place of a part whose component the base does not have by that name."""
    denoiser = next((one for one in models if one.is_denoiser and one.component not in SIDE_MODELS), None)
    if component in ("", NATIVE):  # Binding says which of these names are not there.
        return denoiser or (models[0] if len(models) == 1 else None)
    if denoiser is None or (is_whole and not denoiser.component):
        return denoiser
    # A lone transformer may be any of a pipeline's, unless its folder and the user both say which.
    is_alone = (len(models) == 1 or not denoiser.class_name) and is_transformer(denoiser.component)
    is_open = denoiser.component == "transformer" and not denoiser.class_name
    is_meant = is_open and is_transformer(component) if part.component else component == "transformer"
    return denoiser if is_alone and is_meant else None


def _is_controlnet(part: Adapter) -> bool:
    """A ControlNet has the names and shapes of half a UNet, so binding could not tell them apart."""
    return "ControlNet" in part.base_class or any(name.startswith("controlnet.") for name in part.updates)


def _gather_for_file(one: Spread, checkpoint: Checkpoint) -> Adapter:
    adapter = one.whole.emptied()
    for model, part in one.parts.items():
        if model.checkpoint is checkpoint:
            adapter.absorb(part, model.root)
    return adapter


def _make_missing_error(
    adapter: Adapter, parts: dict[str, Adapter], models: Sequence[Network], base: str
) -> InputError:
    details, globs = [], []
    for component, part in parts.items():
        sources = part.list_sources()
        details.append(
            f"{component or 'the denoiser'}: {counted(len(sources), 'tensor')}, such as {sources[0]}"
        )
        prefixes = dict.fromkeys(found[0] for found in map(_KEY_PREFIX.match, sources) if found)
        globs += [f"--exclude '{prefix}*'" for prefix in prefixes]
    held = ", ".join(model.component for model in models if model.component) or "no component that is known"
    return InputError(
        f"{adapter.label} has a part for {' and '.join(name or 'the denoiser' for name in parts)}, "
        f"and {base} holds {held}",
        code=Code.MISSING_COMPONENT,
        details=details,
        hint=f"Pass the whole pipeline with --base, or leave that part out with {' '.join(globs)}",
    )


def list_unchanged_files(folder: Folder, parts: Sequence[Part], changed: Collection[str]) -> Sidecars:
    """List a pipeline's files outside the `changed` folders, which an output copies or leaves out."""
    components, unused = list_components(folder), f"{PIPELINE_INDEX} does not load it"
    if whole := ", ".join(filter(_WEIGHTS.fullmatch, folder.files())):
        note(Code.INPUT_CHOSEN, f"the update goes into the pipeline's folders, and not into {whole}")

    def find_reason(folder: Folder, name: str) -> str | None:
        return unused if name.endswith("/") or _WEIGHTS.fullmatch(name) else None

    passed = list_pipeline_sidecars(folder, find_reason)
    passed.left_out = {name: why for name, why in passed.left_out.items() if name[:-1] not in components}
    for name in components:
        if f"{name}/" not in changed:
            weights = next((part.checkpoint for part in parts if part.folder == f"{name}/"), None)
            inner = _list_loadable_files(folder.sub(name), weights)
            passed.files |= {f"{name}/{path}": file for path, file in inner.files.items()}
            passed.left_out |= {f"{name}/{path}": reason for path, reason in inner.left_out.items()}
            passed.unknown += [f"{name}/{path}" for path in inner.unknown]
    return passed


def _list_loadable_files(folder: Folder, checkpoint: Checkpoint | None) -> Sidecars:
    """A component's files, with one copy of its weights. As in merged ones, its name has no variant."""
    if checkpoint is None:
        return list_pipeline_sidecars(folder, lambda folder, name: None)
    sidecars = list_model_files(checkpoint)
    for name in folder.files():
        listed = read_json_object(folder.file(name)).get("weight_map") if ".index." in name else None
        if isinstance(listed, dict) and set(map(str, listed.values())) == set(checkpoint.shards):
            sidecars.files |= {shard: folder.file(shard) for shard in checkpoint.shards}
            sidecars.files[_VARIANT.sub("", name)] = folder.file(name)
            return sidecars
    sidecars.files |= {_VARIANT.sub("", shard): folder.file(shard) for shard in checkpoint.shards}
    return sidecars


def open_merge_base(
    base: Source | None, adapters: list[Adapter], revision: str | None, trusts_code: bool
) -> Model:
    """Open the base of a merge. A whole wrapped model that names no other gives up its own."""
    for adapter in adapters:
        doubt_bundled(adapter, "a merged model")
    try:
        return open_base(base, adapters, revision, trusts_code)
    except AdapterctlError:
        if base is not None or len(adapters) > 1 or not (adapter := adapters[0]).holds_base:
            raise
    own = open_inner_base(adapter, trusts_code=trusts_code)
    adapter.saved = {name: saved for name, saved in adapter.saved.items() if saved.role != "base"}
    return own


class Fitted(NamedTuple):
    """An adapter that is ready for its dialect's writer."""

    folder: str
    """A subfolder for one component of a pipeline: empty, or ending in `/`."""
    adapter: Adapter
    options: WriteOptions
    base_label: str | None = None


def split_for_peft(
    adapter: Adapter, over_base: Spread | None, options: WriteOptions, base: str | None = None
) -> list[Fitted]:
    """Split a diffusion adapter by component, because a PEFT adapter is for one model."""
    parts: list[tuple[str, Adapter, Network | None]]
    if over_base:
        parts = [(model.component, part, model) for model, part in over_base.parts.items()]
    else:
        unplaced = adapter.list_unplaced()
        refuse_unknown_names(adapter, "peft", unplaced if adapter.families else [])
        reason = "its names have underscores for dots, and are not those of a built-in family"
        flat = [name for name in unplaced if "." not in name]
        refuse_any(adapter, "peft", flat, reason, "Pass the model with --base to match its names.")
        parts = [(component, part, None) for component, part in adapter.split_components().items()]
    if len(parts) > 1 and options.single_file:
        raise UsageError(
            f"{adapter.label} has parts for {' and '.join(name for name, _, _ in parts)}, "
            "and a PEFT adapter is for one model",
            hint="Name a folder with -o to get a subfolder for each, or keep one part with --include.",
        )
    return [
        Fitted(f"{name}/" if len(parts) > 1 and name else "", *_fit_part(part, name, model, options), base)
        for name, part, model in parts
    ]


def _fit_part(
    part: Adapter, component: str, model: Network | None, options: WriteOptions
) -> tuple[Adapter, WriteOptions]:
    others = {name: update for name, update in part.updates.items() if not update.peft_method}
    kinds = {f"part of a fused {u.label}" if u.core is u and u.rank else u.label for u in others.values()}
    refuse_any(
        part, "peft", others, f"peft has no layer for these kinds of update: {', '.join(sorted(kinds))}"
    )
    keeps_level = "WithProjection" in model.class_name if model else component != "text_encoder"
    part = part.renamed(functools.partial(_name_in_memory, keeps_level=keeps_level))
    if model:
        modules = {_name_in_memory(module, keeps_level) for module in model.modules}
        modules |= {parent for module in modules for parent in parents(module)}
        return part, replace(options, base=model.part, base_modules=frozenset(modules))
    if any("." not in module for module in part.updates):
        # In a list, Flux's top-level `proj_out` would also select the one in each block.
        part.config = part.config | {"target_modules": "|".join(map(re.escape, part.updates))}
        part.configured_modules = frozenset(part.updates)
    return part, options


def _name_in_memory(module: str, keeps_level: bool) -> str:
    """Name a module as transformers does, where only the CLIP with a projection has a `text_model` level."""
    path = CLIP.find_module(module) if "." in module else None
    if path is None:
        return module
    return path if keeps_level else path.removeprefix("text_model.")
