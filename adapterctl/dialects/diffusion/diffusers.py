"""diffusers' dialect: peft's keys behind a component's name, with each component's config in the header."""

import json
import math
import re
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.lycoris import LoKr
from adapterctl.adapters.names import get_component, is_text_encoder, is_transformer
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import find_text_encoder
from adapterctl.dialects.dialect import Dialect, Spelled, WriteOptions, make_refusal, refuse_any
from adapterctl.dialects.diffusion.names import (
    list_families,
    list_titles,
    prepare_for_writing,
    refuse_unknown_names,
    rename_to_native,
)
from adapterctl.dialects.diffusion.reader import HEADER_CONFIG, is_diffusers, read
from adapterctl.dialects.peft import writer as peft_writer
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.tensors import TensorRef

WEIGHTS_NAME = "pytorch_lora_weights.safetensors"

_FUSED = ("to_qkv", "to_added_qkv")
_REPLACEABLE = re.compile(r"transformer\..*\.norm(_added)?_[qk]\.weight")
# diffusers refuses a field that its peft does not know, so only these old ones are written.
_FIELDS = ("r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern")
_FIELDS_IF_SET = ("use_dora", "lora_bias", "lora_dropout")


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    adapter = prepare_for_writing(adapter, "diffusers")
    refuse_unknown_names(adapter, "diffusers", adapter.list_unplaced())
    are_lokr = (u.label == "lokr" and u.is_additive and not u.needs_bias for u in adapter.updates.values())
    if adapter.updates and not adapter.saved and all(are_lokr):
        return Spelled(WEIGHTS_NAME, _spell_lokr(adapter))
    _require_loadable(adapter)
    spelled = Spelled(WEIGHTS_NAME, {name: saved.tensor for name, saved in adapter.saved.items()})
    for module, update in adapter.loras().items():
        tensors = (update.with_scale(1.0) if options.fold_scale else update).tensors()
        spelled.tensors |= {f"{module}.{ending}": tensor for ending, tensor in tensors.items()}
    header = make_header_fields(adapter, options.fold_scale)
    spelled.metadata = {"format": "pt", HEADER_CONFIG: json.dumps(header, indent=2, sort_keys=True)}
    if not options.fold_scale and any(update.scale != 1 for update in adapter.updates.values()):
        note(Code.LOADERS_DIFFER, "only diffusers reads alpha from the header; --fold-scale suits any loader")
    if is_transformer(component := adapter.component or "") and component != "transformer":
        note(Code.NEEDS_FLAG, f"the keys do not name {component}; load_lora_weights takes a flag for it")
    return spelled


def make_header_fields(adapter: Adapter, fold_scale: bool) -> dict[str, object]:
    """Each component's config, with the component's name before each field."""
    fields: dict[str, object] = {}
    for component, part in replace(adapter, saved={}).split_components().items():
        # Without this level, a name matches CLIP whether transformers keeps the level or not.
        part = part.renamed(lambda name: name.removeprefix("text_model."))
        part = replace(part, configured_modules=frozenset(), config=part.config | {"use_rslora": False})
        config = peft_writer.write(part, WriteOptions(fold_scale=fold_scale)).config
        names = (*_FIELDS, *filter(config.get, _FIELDS_IF_SET))
        fields |= {f"{component}.{name}": config[name] for name in names}
    return fields


def _require_loadable(adapter: Adapter) -> None:
    others = {n: u for n, u in adapter.updates.items() if not u.as_lora() or u.transposed}
    kinds = ", ".join(sorted({"embedding" if u.as_lora() else u.label for u in others.values()}))
    reason = f"diffusers loads LoRA, DoRA on outputs or a LoKr alone, and this holds {kinds}"
    refuse_any(adapter, "diffusers", others, reason)
    whole = [saved.source for name, saved in adapter.saved.items() if not _REPLACEABLE.fullmatch(name)]
    refuse_any(adapter, "diffusers", whole, "diffusers does not load tensors that are saved whole")
    texts = [module for module in adapter.list_modules() if is_text_encoder(get_component(module))]
    encoders = {module: find_text_encoder(module.partition(".")[2]) for module in texts}
    if skipped := {module: own for module, own in encoders.items() if own and not own.is_loaded_by_diffusers}:
        reason = f"pipelines skip the updates of {next(iter(skipped.values())).title} without a warning"
        raise make_refusal(adapter, "diffusers", reason, skipped)


def _spell_lokr(adapter: Adapter) -> dict[str, TensorRef]:
    """Spell a LoKr at scale 1, because diffusers infers its config from the shapes."""
    families, parts = list_families(adapter), adapter.split_components()
    loading = [family for family in families if family.diffusers_loads_lokr]
    hint = "Use --to comfy, or `adapterctl merge`."
    if not loading or parts.keys() != {"transformer"}:
        reason = f"diffusers has no loader for a LoKr of {list_titles(families) or 'this model'}"
        raise make_refusal(adapter, "diffusers", reason, adapter.updates, hint)
    updates = _fuse_projections(parts["transformer"], loading[0]).updates
    lokrs = {name: u for name, u in updates.items() if isinstance(u, LoKr) and len(u.shape) == 2}
    others = [name for name in updates if name not in lokrs]
    refuse_any(adapter, "diffusers", others, "a LoKr of a fused weight cannot be split")
    sizes = {pair for lokr in lokrs.values() for pair in zip(lokr.shape, lokr.w1.shape, strict=True)}
    factors = {-1, *(lokr.w1.shape[0] for lokr in lokrs.values())}
    if not any(all(_find_first_size(size, factor) == own for size, own in sizes) for factor in factors):
        reason = "peft cannot build the shapes of this LoKr from one decompose_factor"
        raise make_refusal(adapter, "diffusers", reason, lokrs, hint)
    return {
        f"transformer.{name}.{ending}": tensor
        for name, lokr in lokrs.items()
        for ending, tensor in _fit_to_peft(lokr).tensors().items()
    }


def _fuse_projections(part: Adapter, family: Denoiser) -> Adapter:
    """Fuse the projections that diffusers itself fuses, under names in its own blocks."""
    pieces = [module for module, update in part.updates.items() if not isinstance(update, LoKr)]
    rules = ((module, rule) for module in pieces for rule in family.list_rules_for_module(module))
    return rename_to_native(part, {m: rule for m, rule in rules if rule.native.endswith(_FUSED)})


def _find_first_size(size: int, factor: int) -> int:
    """What peft gives w1 of an axis: the factor, or else the largest divisor up to it and to the root."""
    if factor > 0 and not size % factor:
        return factor
    limit = min(math.isqrt(size), factor if factor > 0 else size)
    return max(divisor for divisor in range(1, limit + 1) if not size % divisor)


def _fit_to_peft(lokr: LoKr) -> LoKr:
    """Multiply out w1, and w2 unless its rank is low, because peft holds those whole."""
    lokr = lokr.with_scale(1.0)
    is_low = lokr.w2.rank is not None and 2 * lokr.w2.rank < max(lokr.w2.shape)
    return replace(lokr, w1=lokr.w1.multiplied_out(), w2=lokr.w2 if is_low else lokr.w2.multiplied_out())


DIALECT = Dialect("diffusers", recognises=is_diffusers, reader=read, writer=write, for_diffusion=True)
