"""Conversion: an adapter under the names, and in the parts, that a dialect's loader expects."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.language.experts import expert_module
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, bind
from adapterctl.binding.experts import with_expert_layout
from adapterctl.binding.loaded_names import LoadedNames, find_loaded_names
from adapterctl.checks.faults import require_sound
from adapterctl.containers.sources import Source
from adapterctl.dialects.dialect import Dialect, ReadOptions, WriteOptions, make_refusal
from adapterctl.dialects.diffusion.names import (
    is_for_diffusion,
    refuse_unknown_names,
    rename_modules,
)
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import note
from adapterctl.models.model import Model, open_base
from adapterctl.quantization import outline_base
from adapterctl.surgery.targets import Fitted, Spread, split_for_peft, spread_adapter
from adapterctl.tensors import views


@dataclass(frozen=True, kw_only=True)
class RemapSettings:
    """What a conversion or a renaming must achieve."""

    reading: ReadOptions
    writing: WriteOptions
    to: Dialect | None
    base: Source | None
    revision: str | None
    experts: str | None
    peft_version: tuple[int, ...] | None
    by_hand: bool
    """Whether the user's own rules change keys."""

    @property
    def has_target(self) -> bool:
        """Whether the user named a dialect or a base that the output must suit."""
        return self.to is not None or self.base is not None

    def open_base(self, adapter: Adapter) -> Model:
        return open_base(self.base, [adapter], self.revision)


def fit_to_dialect(adapter: Adapter, to: Dialect, settings: RemapSettings) -> list[Fitted]:
    """Give `adapter` its base's names, and the parts and the layout of experts that `to` needs."""
    if to.for_diffusion or (is_for_diffusion(adapter) and not adapter.is_opaque):
        return _fit_to_pipeline(adapter, to, settings)
    layout = settings.experts or ("per-expert" if adapter.parameters() and not to.loaded_by_peft else None)
    table = None if to.has_one_tied_layer else adapter.table_for_head
    is_prompt = adapter.is_opaque and not adapter.updates  # It has no modules that a base could name.
    if is_prompt or (settings.base is None and not to.needs_base and not layout and not table):
        return [Fitted("", adapter, settings.writing)]
    base = outline_base(settings.open_base(adapter).stored)
    if settings.base is None:
        note(Code.INPUT_CHOSEN, f"the base is {base.label}, which the adapter's config names")
    if table:
        adapter = _update_tied_head(adapter, table, base)
    return [_fit_to_model(adapter, to, base, layout, settings.writing)]


def _fit_to_model(
    adapter: Adapter, to: Dialect, base: Part, layout: str | None, options: WriteOptions
) -> Fitted:
    # A lora_bias needs a bias in the base only to be merged.
    updates = adapter.updates | {module: replace(lora, bias=None) for module, lora in adapter.loras().items()}
    binding = bind(replace(adapter, updates=updates), base)
    require_sound(adapter, binding.faults, base.label)
    for move in binding.moves:
        note(Code.NAMES_MOVED, f"the names fit after a change of prefix: {move}")
    adapter = _restore_kernels(adapter, binding, base)
    experts = filter(None, map(expert_module, binding.names.values()))
    if not to.loaded_by_peft:
        adapter = _drop_copies_of_base(adapter, binding)
    elif (
        not layout and not adapter.is_opaque and any(expert.find_parameter(base.shape) for expert in experts)
    ):
        layout = "fused"
        note(Code.OTHER_SPELLING, "transformers 5 fuses these experts; --experts per-expert keeps them apart")
    names = find_loaded_names(base, adapter, binding.names, whole=to.loaded_by_peft)
    options = replace(options, base=base, base_modules=None if layout else names.modules)
    moved = with_expert_layout(adapter, layout, binding) if layout else _take_names(names, adapter, binding)
    is_same = [*moved.updates, *moved.saved] == [*adapter.updates, *adapter.saved]
    config = moved.config | _name_base(adapter.config, names, base.label, not is_same)
    return Fitted("", replace(moved, config=config), options, base.label)


def _update_tied_head(adapter: Adapter, table: str, base: Part) -> Adapter:
    """Give the head its own copy of the update that mlx-lm applies through the embedding."""
    updates, head = dict(adapter.updates), base.architecture.head
    lora = updates[table].as_lora()
    if lora and any(base.stored.get(f"{head}.weight") in tie.members for tie in base.ties):
        b, a = lora.factors(transposed=True)
        updates[head] = replace(lora, a=a, b=b, embedding=False)
    return replace(adapter, dialect=PEFT, updates=updates)


def _restore_kernels(adapter: Adapter, binding: Binding, base: Part) -> Adapter:
    """Give a convolution's LoRA the kernel's axes, which peft needs and other methods flatten."""
    updates = dict(adapter.updates)
    for module, update in adapter.loras().items():
        shape = base.shape(f"{binding.names[module]}.weight") or ()
        if len(shape) > len(update.a.shape) and adapter.method == "LORA":
            a = views.reshape(update.a, (update.rank, *shape[1:]))
            b = views.reshape(update.b, (shape[0], update.rank, *(1 for _ in shape[2:])))
            updates[module] = replace(update, a=a, b=b)
    return replace(adapter, updates=updates)


def _take_names(names: LoadedNames, adapter: Adapter, binding: Binding) -> Adapter:
    renamed = replace(adapter, updates={}, saved={}, faults=[])
    for module, update in adapter.updates.items():
        renamed.place_update(names.module(binding.names[module]), update)
    for name, saved in adapter.saved.items():
        renamed.add_saved(names.tensor(binding.names[name]), saved)
    require_sound(renamed)
    return renamed


def _drop_copies_of_base(adapter: Adapter, binding: Binding) -> Adapter:
    """Leave out the saved tensors that equal the base's own, which loses nothing."""
    same = binding.copies_of_base()
    return replace(
        adapter,
        saved={name: saved for name, saved in adapter.saved.items() if saved.source not in same},
        skipped=adapter.skipped | dict.fromkeys(sorted(same), "equal to the base's own"),
    )


def _name_base(config: dict[str, Any], names: LoadedNames, base: str, moved: bool) -> dict[str, Any]:
    """The fields by which peft finds the base. Once names have moved, the old base no longer fits."""
    values: dict[str, Any] = {}
    if moved or not config.get("base_model_name_or_path"):
        values |= {"base_model_name_or_path": base} | ({"revision": None} if "revision" in config else {})
    mapped = config.get("auto_mapping")
    if moved and isinstance(mapped, dict) and names.model_class not in (None, mapped.get("base_model_class")):
        values["auto_mapping"] = {"base_model_class": names.model_class, "parent_library": "transformers"}
    return values


def _fit_to_pipeline(adapter: Adapter, to: Dialect, settings: RemapSettings) -> list[Fitted]:
    choices = [name for name, d in DIALECTS.items() if d.loaded_by_peft or d.for_diffusion]
    if to.name not in choices:
        reason = "it is for a diffusion model, and that dialect is for language models"
        raise make_refusal(adapter, to.name, reason, [], f"Use --to with one of: {', '.join(choices)}.")
    options = settings.writing
    if settings.base is None:
        must_split = to.loaded_by_peft and adapter.dialect.for_diffusion
        return split_for_peft(adapter, None, options) if must_split else [Fitted("", adapter, options)]
    spread, base = _spread_soundly(adapter, settings.open_base(adapter)), str(settings.base)
    if to.loaded_by_peft:
        return split_for_peft(adapter, spread, options, base)
    model = next((model for model in spread.parts if model.is_denoiser), next(iter(spread.parts)))
    is_known = model.component == "unet" or model.families or model.is_native
    if to.has_native_names and model.is_denoiser and not is_known:
        refuse_unknown_names(replace(adapter, families=()), to.name, spread.parts[model].list_modules())
    return [Fitted("", spread.whole, replace(options, base=model.part, base_modules=model.modules), base)]


def _spread_soundly(adapter: Adapter, base: Model) -> Spread:
    label, result = base.label, spread_adapter(adapter, base)
    faults = []
    for model, part in result.parts.items():
        binding = bind(rename_modules(part, model.root.__add__), outline_base(model.part))
        faults += binding.faults
        if binding.moves and not binding.faults:
            raise UsageError(
                f"{adapter.label} fits {label} only after a change of prefix",
                code=Code.UNMATCHED,
                details=map(str, binding.moves),
                hint="Make the change with --rename, or with --strip-prefix and --add-prefix.",
            )
    require_sound(adapter, faults, label)
    return result
