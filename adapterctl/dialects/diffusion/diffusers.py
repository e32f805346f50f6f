"""diffusers' dialect: peft's keys behind a component's name, with each component's config in the header."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.diffusion.components import (
    get_component,
    is_component,
    is_text_encoder,
    is_transformer,
)
from adapterctl.architectures.diffusion.registry import find_text_encoder, is_denoiser_module
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import reading as diffusion_reading
from adapterctl.dialects.diffusion.components import (
    list_modules,
    list_unplaced_modules,
    rename_modules,
    split_components,
)
from adapterctl.dialects.diffusion.keys import find_telling_keys, is_saved_by_peft
from adapterctl.dialects.diffusion.lokr_for_diffusers import spell_lokr
from adapterctl.dialects.diffusion.reading import HEADER_CONFIG
from adapterctl.dialects.diffusion.writing import make_refusal, make_unknown_family_error, prepare_for_writing
from adapterctl.dialects.peft import writing as peft_writing
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.storage.names import ADAPTER_CONFIG

WEIGHTS_NAME = "pytorch_lora_weights.safetensors"

# Language models such as GPT-2 begin with `transformer.` too, and have none of these.
_DENOISER_SEGMENT = re.compile(
    r"\.(\w*transformer_blocks|to_[qkv]\w*|to_out|add_[qkv]_proj|\w+_embedder)(\.|$)"
)
_REPLACEABLE = re.compile(r"transformer\..*\.norm(_added)?_[qk]\.weight")
# diffusers refuses a field that its peft does not know, so only these old ones are written.
_FIELDS = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern")
_FIELDS_IF_SET = ("use_dora", "lora_bias", "lora_dropout")


def recognises(checkpoint: Checkpoint) -> bool:
    is_named_so = any(name.startswith("pytorch_lora_weights") for name in checkpoint.shards)
    by_peft = is_saved_by_peft(checkpoint)
    for key in find_telling_keys(checkpoint):
        component = get_component(key.stem)
        if HEADER_CONFIG in checkpoint.metadata or key.spelling.endswith((".down", ".up")):
            return True
        if is_component(component) and not by_peft:
            is_telling = key.spelling != key.role or f"{key.stem}.alpha" in checkpoint.tensors
            is_telling |= is_denoiser_module(key.stem.removeprefix(f"{component}."))
            if component != "transformer" or is_named_so or is_telling or _DENOISER_SEGMENT.search(key.stem):
                return True
    return False


def read(checkpoint: Checkpoint, options: ReadOptions) -> Adapter:
    return diffusion_reading.read(checkpoint, options, DIALECT, needs_plain_keys=True)


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    adapter = prepare_for_writing(adapter, "diffusers")
    if unknown := list_unplaced_modules(adapter):
        raise make_unknown_family_error(adapter, "diffusers", unknown)
    if (
        adapter.updates
        and not adapter.saved
        and all(u.label == "lokr" and u.is_additive and not u.needs_bias for u in adapter.updates.values())
    ):
        return Spelled(WEIGHTS_NAME, spell_lokr(adapter))
    _require_loadable(adapter)
    spelled = Spelled(WEIGHTS_NAME, {name: saved.tensor for name, saved in adapter.saved.items()})
    for module, update in adapter.loras().items():
        tensors = (update.with_scale(1.0) if options.fold_scale else update).tensors()
        spelled.tensors |= {f"{module}.{ending}": tensor for ending, tensor in tensors.items()}
    header = make_header_fields(adapter, options.fold_scale)
    spelled.metadata = {"format": "pt", HEADER_CONFIG: json.dumps(header, indent=2, sort_keys=True)}
    if not options.fold_scale and any(update.scale != 1 for update in adapter.updates.values()):
        note(
            Code.LOADERS_DIFFER,
            "alpha is in the header, which only diffusers reads; --fold-scale suits any loader",
        )
    if is_transformer(adapter.component or "") and adapter.component != "transformer":
        note(
            Code.NEEDS_FLAG,
            f"the keys do not name {adapter.component}; load_lora_weights takes a flag for it",
        )
    return spelled


def make_header_fields(adapter: Adapter, fold_scale: bool) -> dict[str, object]:
    """Each component's config, with the component's name before each field."""
    fields: dict[str, object] = {}
    for component, part in split_components(replace(adapter, saved={})).items():
        # Without this level, a name matches CLIP whether transformers keeps the level or not.
        part = rename_modules(part, lambda name: name.removeprefix("text_model."))
        part = replace(part, configured_modules=frozenset(), config=part.config | {"use_rslora": False})
        spelled = peft_writing.write(part, WriteOptions(fold_scale=fold_scale))
        config = json.loads(spelled.side_files[ADAPTER_CONFIG])
        names = (*_FIELDS, *filter(config.get, _FIELDS_IF_SET))
        fields |= {f"{component}.{name}": config[name] for name in names}
    return fields


def _require_loadable(adapter: Adapter) -> None:
    others = {n: u for n, u in adapter.updates.items() if not u.as_lora() or u.transposed}
    if others:
        kinds = sorted({"embedding" if u.as_lora() else u.label for u in others.values()})
        reason = f"diffusers loads LoRA, DoRA on outputs or a LoKr alone, and this holds {', '.join(kinds)}"
        raise make_refusal(adapter, "diffusers", reason, list(others))
    if whole := [saved.source for name, saved in adapter.saved.items() if not _REPLACEABLE.fullmatch(name)]:
        raise make_refusal(
            adapter, "diffusers", "diffusers does not load tensors that are saved whole", whole
        )
    if skipped := list_skipped_encoders(adapter):
        reason = f"pipelines skip the updates of {next(iter(skipped.values()))} without a warning"
        raise make_refusal(adapter, "diffusers", reason, list(skipped))


def list_skipped_encoders(adapter: Adapter) -> dict[str, str]:
    """The modules in text encoders into which no pipeline loads a LoRA, each with its encoder's title."""
    encoders = {
        module: find_text_encoder(module.partition(".")[2])
        for module in list_modules(adapter)
        if is_text_encoder(get_component(module))
    }
    return {module: own.title for module, own in encoders.items() if own and not own.is_loaded_by_diffusers}


DIALECT = Dialect("diffusers", recognises=recognises, reader=read, writer=write, for_diffusion=True)
