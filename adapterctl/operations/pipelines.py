"""A base may be several models: a pipeline has a folder for each, and a single file a prefix."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.base import stored_base
from adapterctl.architectures.diffusion.components import (
    NATIVE,
    SIDE_MODELS,
    is_component,
    is_text_encoder,
    is_transformer,
)
from adapterctl.architectures.diffusion.registry import find_text_encoder
from adapterctl.binding.components import place_adapter, rename_for_model
from adapterctl.binding.pipeline_models import Model, find_models
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import has_weights, open_in
from adapterctl.containers.sidecars import Sidecars, list_pipeline_sidecars
from adapterctl.diagnoses.faults import require_sound
from adapterctl.dialects.diffusion.components import (
    get_base_class,
    join_parts,
    list_modules,
    rename_modules,
    split_components,
)
from adapterctl.dialects.diffusion.standard_names import names_a_denoiser
from adapterctl.errors import Code, InputError, UnsupportedError, counted
from adapterctl.errors.findings import note
from adapterctl.plan.side_files import list_model_files
from adapterctl.quantization import decode_base
from adapterctl.storage.files import Folder
from adapterctl.storage.text import read_json_object

INDEX_NAME = "model_index.json"

_WEIGHTS = re.compile(r".*\.(safetensors|ckpt|bin|pt|pth|gguf)")
_KEY_PREFIX = re.compile(r"lora_[a-z]+\d?_|text_encoders\.\w+\.|\w+\.")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32)(?=\.)")


@dataclass
class Target:
    checkpoint: Checkpoint
    adapters: list[Adapter]
    """Each adapter's part for this model, in the order given, and empty where it has none."""
    folder: str = ""
    """Its place in the output: empty, or ending in `/`."""


@dataclass
class Bases:
    label: str
    targets: list[Target]
    passed: Sidecars = field(default_factory=Sidecars)
    """The files outside the targets, which an output copies or leaves out."""
    from_config: bool = False


@dataclass
class Spread:
    """One adapter over the models of a diffusion base."""

    whole: Adapter
    """Under standard names."""
    parts: dict[Model, Adapter]
    """Under each model's own names, without its root."""


def split_by_component(folder: Folder, file_name: str | None, adapters: Sequence[Adapter]) -> Bases | None:
    """None where the base is one ordinary model."""
    is_pipeline = is_pipeline_folder(folder, file_name)
    if not is_pipeline and not any(a.dialect.for_diffusion or names_a_denoiser(a) for a in adapters):
        return None
    label, models = open_models(folder, file_name)
    spreads = [spread_adapter(adapter, models, label) for adapter in adapters]
    bases = Bases(label, [])
    for model in models if is_pipeline else models[:1]:
        parts = [_gather_for_file(one, model.checkpoint) for one in spreads]
        if not is_pipeline or any(part.updates or part.saved for part in parts):
            bases.targets.append(
                Target(model.checkpoint, parts, f"{model.component}/" if is_pipeline else "")
            )
    if is_pipeline:
        _pass_the_rest(bases, folder)
    return bases


def open_models(folder: Folder, file_name: str | None) -> tuple[str, list[Model]]:
    """The base's label, and the models in it that an adapter can be for."""
    if not is_pipeline_folder(folder, file_name):
        checkpoint = open_in(folder, file_name, prefer="model")
        place = Path(os.path.abspath(folder.path) if folder.path else folder.label).name
        return checkpoint.label, find_models(checkpoint, place)
    return folder.label, [
        replace(find_models(open_in(folder.sub(name), prefer="model"), name)[0], component=name)
        for name in _list_components(folder)
        if is_component(name) and has_weights(folder.sub(name))
    ]


def open_whole_pipeline(folder: Folder, decoded: bool = False) -> dict[str, Checkpoint]:
    """Every component that has weights, with its name before those of its tensors and files."""
    found = {}
    for name in _list_components(folder):
        if has_weights(folder.sub(name)):
            checkpoint = open_in(folder.sub(name), prefer="model")
            base = stored_base(checkpoint)
            with contextlib.suppress(
                UnsupportedError
            ):  # A format that we cannot decode stays as it is stored.
                base = decode_base(base) if decoded else base
            tensors = {f"{name}.{key}": tensor for key, tensor in base.tensors.items()}
            shards = {
                f"{name}/{file}": [f"{name}.{key}" for key in keys]
                for file, keys in checkpoint.shards.items()
            }
            found[name] = replace(checkpoint, tensors=tensors, shards=shards)
    return found


def join_pipeline(folder: Folder, parts: Mapping[str, Checkpoint]) -> Checkpoint:
    formats = ", ".join(dict.fromkeys(part.format for part in parts.values()))
    tensors = {key: tensor for part in parts.values() for key, tensor in part.tensors.items()}
    shards = {file: keys for part in parts.values() for file, keys in part.shards.items()}
    return Checkpoint(folder.label, formats, tensors, folder, shards)


def spread_adapter(adapter: Adapter, models: Sequence[Model], base: str) -> Spread:
    whole = place_adapter(adapter, models)
    found: dict[Model, Adapter] = {}
    has_side_models = any(model.component in SIDE_MODELS for model in models)
    parts = split_components(whole, as_native=not has_side_models and any(m.is_native for m in models))
    homeless = {}
    for component, part in parts.items():
        if (
            adapter.component
            and component in ("transformer", NATIVE, "")
            and is_transformer(adapter.component)
        ):
            component = adapter.component
        model = _choose_model(component, part, models, is_whole=len(parts) == 1)
        if model is None:
            homeless[component] = part
        elif _is_controlnet(part) and "UNet" in model.class_name:
            homeless["controlnet"] = part
        else:
            part = rename_for_model(part, model)
            found[model] = join_parts(found[model], part) if model in found else part
    if homeless:
        raise _make_missing_error(adapter, homeless, models, base)
    known = set(adapter.faults)
    faults = [fault for part in found.values() for fault in part.faults if fault not in known]
    require_sound(adapter, dict.fromkeys(faults), base)
    denoisers = [model.component for model in models if is_transformer(model.component)]
    changed = [model.component for model in found if model.component in denoisers]
    if changed and not adapter.component and (others := [name for name in denoisers if name not in changed]):
        note(
            Code.FAMILY_ASSUMED,
            f"{adapter.label} is taken to be for {changed[0]}, and not for {' or '.join(others)}; "
            f"--component {others[0]} chooses that one",
        )
    return Spread(whole, found)


def _choose_model(component: str, part: Adapter, models: Sequence[Model], is_whole: bool) -> Model | None:
    model = next((model for model in models if model.component == component), None)
    if is_text_encoder(component):
        # Its number in the adapter may be that of another family's pipeline.
        encoder = find_text_encoder(list_modules(part)[0])
        alike = [model for model in models if encoder and model.encoder is encoder]
        is_other = model is not None and model.encoder is not encoder
        is_by_kind = encoder is not None and not encoder.is_loaded_by_diffusers
        return alike[0] if len(alike) == 1 and (is_other or is_by_kind) else model
    if model:
        return model
    denoiser = next(
        (model for model in models if model.is_denoiser and model.component not in SIDE_MODELS), None
    )
    if component in ("", NATIVE):  # Binding says which of these names are not there.
        return denoiser or (models[0] if len(models) == 1 else None)
    if denoiser and is_whole and not denoiser.component:
        return denoiser
    # A lone transformer may be any of a pipeline's, unless its folder and the user both say which.
    is_alone = denoiser is not None and (len(models) == 1 or not denoiser.class_name)
    if denoiser and is_alone and is_transformer(denoiser.component) and is_transformer(component):
        is_open = denoiser.component == "transformer" and not denoiser.class_name
        return (
            denoiser
            if (is_open and part.component) or (component == "transformer" and not part.component)
            else None
        )
    return None


def _is_controlnet(part: Adapter) -> bool:
    """A ControlNet has the names and shapes of half a UNet, so binding could not tell them apart."""
    return "ControlNet" in get_base_class(part) or any(
        name.startswith("controlnet.") for name in part.updates
    )


def is_pipeline_folder(folder: Folder, file_name: str | None) -> bool:
    return file_name in (None, INDEX_NAME) and folder.has(INDEX_NAME)


def _list_components(folder: Folder) -> list[str]:
    """The folders that the pipeline loads. A component that it goes without is listed as [null, null]."""
    index = read_json_object(folder.file(INDEX_NAME))
    listed = [name for name, entry in index.items() if isinstance(entry, list) and entry[:1] != [None]]
    return [name for name in folder.folders() if name in listed]


def _gather_for_file(one: Spread, checkpoint: Checkpoint) -> Adapter:
    adapter = rename_modules(one.whole, lambda module: None)
    for model, part in one.parts.items():
        if model.checkpoint is checkpoint:
            adapter.updates |= {model.root + name: update for name, update in part.updates.items()}
            adapter.saved |= {model.root + name: saved for name, saved in part.saved.items()}
    return adapter


def _make_missing_error(
    adapter: Adapter, parts: dict[str, Adapter], models: Sequence[Model], base: str
) -> InputError:
    details, globs = [], []
    for component, part in parts.items():
        sources = [source for update in part.updates.values() for source in update.sources]
        sources += [saved.source for saved in part.saved.values()]
        details.append(
            f"{component or 'the denoiser'}: {counted(len(set(sources)), 'tensor')}, such as {sources[0]}"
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


def _pass_the_rest(bases: Bases, folder: Folder) -> None:
    passed, components = bases.passed, _list_components(folder)
    unused = f"{INDEX_NAME} does not load it"
    if whole := ", ".join(filter(_WEIGHTS.fullmatch, folder.files())):
        note(Code.INPUT_CHOSEN, f"the update goes into the pipeline's folders, and not into {whole}")

    def find_reason(folder: Folder, name: str) -> str | None:
        return unused if name.endswith("/") or _WEIGHTS.fullmatch(name) else None

    own = list_pipeline_sidecars(folder, find_reason)
    passed.files |= own.files
    passed.left_out |= {name: why for name, why in own.left_out.items() if name[:-1] not in components}
    passed.unknown += own.unknown
    changed = [target.folder for target in bases.targets]
    for name in components:
        if f"{name}/" not in changed:
            inner = _list_loadable_files(folder.sub(name))
            passed.files |= {f"{name}/{path}": file for path, file in inner.files.items()}
            passed.left_out |= {f"{name}/{path}": reason for path, reason in inner.left_out.items()}
            passed.unknown += [f"{name}/{path}" for path in inner.unknown]


def _list_loadable_files(folder: Folder) -> Sidecars:
    """A component's files, with one copy of its weights. As in merged ones, its name has no variant."""
    if not has_weights(folder):
        return list_pipeline_sidecars(folder, lambda folder, name: None)
    checkpoint = open_in(folder, prefer="model")
    sidecars = list_model_files(checkpoint)
    for name in folder.files():
        listed = read_json_object(folder.file(name)).get("weight_map") if ".index." in name else None
        if isinstance(listed, dict) and set(map(str, listed.values())) == set(checkpoint.shards):
            sidecars.files |= {shard: folder.file(shard) for shard in checkpoint.shards}
            sidecars.files[_VARIANT.sub("", name)] = folder.file(name)
            return sidecars
    sidecars.files |= {_VARIANT.sub("", shard): folder.file(shard) for shard in checkpoint.shards}
    return sidecars
