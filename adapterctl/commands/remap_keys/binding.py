"""`remap-keys --base`: the new names, solved from a base's names and shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter, Fault
from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.architectures.language.experts import expert_module
from adapterctl.architectures.language.family import installed_transformers
from adapterctl.binding.bind import HEADS, Binding, bind
from adapterctl.binding.experts import with_expert_layout
from adapterctl.binding.lookup import LoadedNames, Lookup, find_loaded_names
from adapterctl.checks.faults import require_sound
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.commands.remap_keys.renaming import Renaming
from adapterctl.dialects.dialect import Dialect
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import split_key
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.models.model import open_base
from adapterctl.surgery.conversion import Fitted
from adapterctl.tensors import views
from adapterctl.tensors.ref import Shape


def fit_to_base(adapter: Adapter, to: Dialect, job: RemapJob) -> list[Fitted]:
    """`adapter` under its base's names, and with its experts laid out as `to` needs them."""
    options = job.writing
    layout = job.options.experts or ("per-expert" if adapter.parameters() and not to.loaded_by_peft else None)
    table = None if to.has_one_tied_layer else adapter.table_for_head
    if job.options.base is None and not to.needs_base and not layout and not table:
        return [Fitted("", adapter, options)]
    lookup = Lookup(open_base(job.options.base, [adapter], job.options.revision).decoded)
    base = lookup.base.checkpoint
    if job.options.base is None:
        note(Code.INPUT_CHOSEN, f"the base is {base.label}, which the adapter's config names")
    if table:
        adapter = _update_tied_head(adapter, table, lookup)
    binding = _bind_soundly(adapter, lookup)
    for move in binding.moves:
        note(Code.NAMES_MOVED, f"the names fit after a change of prefix: {move}")
    adapter = _restore_kernels(adapter, binding, lookup)
    if not to.loaded_by_peft:
        adapter = _drop_copies_of_base(adapter, binding, lookup)
    elif not layout and _are_fused_in_memory(binding, lookup):
        layout = "fused"
        note(Code.OTHER_SPELLING, "transformers 5 fuses these experts; --experts per-expert keeps them apart")
    names = find_loaded_names(lookup, adapter, binding.names)
    options = replace(options, base=lookup.base, base_modules=None if layout else names.modules)
    moved = with_expert_layout(adapter, layout, lookup) if layout else _take_names(names, adapter, binding)
    is_same = [*moved.updates, *moved.saved] == [*adapter.updates, *adapter.saved]
    config = moved.config | _name_base(adapter.config, names, lookup.base.label, not is_same)
    return [Fitted("", replace(moved, config=config), options, base.label)]


def _update_tied_head(adapter: Adapter, table: str, lookup: Lookup) -> Adapter:
    """Give the head its own copy of the update that mlx-lm applies through the embedding."""
    updates, head = dict(adapter.updates), lookup.base.architecture.head
    lora = updates[table].as_lora()
    if lora and any(lookup.stored.get(f"{head}.weight") in tie.members for tie in lookup.ties):
        b, a = lora.factors(transposed=True)
        updates[head] = replace(lora, a=a, b=b, embedding=False)
    return replace(adapter, dialect=PEFT, updates=updates)


def _restore_kernels(adapter: Adapter, binding: Binding, lookup: Lookup) -> Adapter:
    """peft loads a convolution's LoRA only with the kernel's axes, which other methods flatten."""
    updates = dict(adapter.updates)
    for module, update in adapter.loras().items():
        shape = lookup.shape(f"{binding.names[module]}.weight") or ()
        if len(shape) > len(update.a.shape) and adapter.method == "LORA":
            a = views.reshape(update.a, (update.rank, *shape[1:]))
            b = views.reshape(update.b, (shape[0], update.rank, *(1 for _ in shape[2:])))
            updates[module] = replace(update, a=a, b=b)
    return replace(adapter, updates=updates)


def _are_fused_in_memory(binding: Binding, lookup: Lookup) -> bool:
    modules = filter(None, map(expert_module, binding.names.values()))
    is_recent = (installed_transformers() or (5,)) >= (5,)
    return is_recent and any(lookup.shape(module.parameter) is not None for module in modules)


def _bind_soundly(adapter: Adapter, lookup: Lookup) -> Binding:
    # A lora_bias needs a bias in the base only to be merged.
    updates = adapter.updates | {module: replace(lora, bias=None) for module, lora in adapter.loras().items()}
    binding = bind(replace(adapter, updates=updates), lookup)
    require_sound(adapter, binding.faults, lookup.base.label)
    return binding


def _take_names(names: LoadedNames, adapter: Adapter, binding: Binding) -> Adapter:
    renamed = replace(adapter, updates={}, saved={}, faults=[])
    for module, update in adapter.updates.items():
        renamed.add_update(names.module(binding.names[module]), update)
    for name, saved in adapter.saved.items():
        renamed.add_saved(names.tensor(binding.names[name]), saved)
    require_sound(renamed)
    return renamed


def _drop_copies_of_base(adapter: Adapter, binding: Binding, lookup: Lookup) -> Adapter:
    """peft saves embeddings that training never changed. Dialects with no room for them lose nothing."""
    same = binding.copies_of_base(lookup)
    return replace(
        adapter,
        saved={name: saved for name, saved in adapter.saved.items() if saved.source not in same},
        skipped=adapter.skipped | dict.fromkeys(sorted(same), "equal to the base's own"),
    )


def follow_loaded_names(renaming: Renaming, adapter: Adapter, job: RemapJob) -> Renaming:
    """By names alone, for a method whose shapes we do not know."""
    lookup = Lookup(open_base(job.options.base, [adapter], job.options.revision).decoded)
    base = lookup.base.checkpoint
    names = find_loaded_names(lookup, adapter)
    parsed = {key: split_key(key, renaming.method) for key in renaming.keys.values()}
    weights = {k: f"{p.owner}.weight" if p.adapts else p.owner for k, p in parsed.items() if p.owner}
    found = _find_names(adapter, lookup, dict.fromkeys(weights.values(), lambda shape: True))

    def rename(key: str) -> str:
        if key not in weights:
            return key
        old, new = weights[key].split("."), names.tensor(found[weights[key]]).split(".")
        return PEFT_PREFIX + ".".join(new[:-1] + key.removeprefix(PEFT_PREFIX).split(".")[len(old) - 1 :])

    result, stated = renaming.rename_keys(rename), renaming.stated
    assert stated is not None
    values = stated.values | _name_base(
        adapter.config, names, lookup.base.label, result.keys != renaming.keys
    )
    return replace(result, restated=PeftConfig(values, stated.label), base=base, base_modules=names.modules)


def follow_stored_names(renaming: Renaming, job: RemapJob) -> Renaming:
    """A plain model takes the keys of the base's files."""
    model = Adapter(renaming.make_checkpoint(), PEFT)
    lookup = Lookup(open_base(job.options.base, [model], job.options.revision).decoded)
    base = lookup.base.checkpoint
    tests: dict[str, Callable[[Shape], bool]] = {
        unwrapped(key): functools.partial(operator.eq, tensor.shape)
        for key, tensor in model.checkpoint.tensors.items()
    }
    found = _find_names(model, lookup, tests)
    result = renaming.rename_keys(lambda key: lookup.stored.get(name := found[unwrapped(key)], name))
    return replace(result, base=base)


def _find_names(
    adapter: Adapter, lookup: Lookup, tests: Mapping[str, Callable[[Shape], bool]]
) -> dict[str, str]:
    """A head that the base lacks keeps its name."""
    heads = {
        name: name
        for name in tests
        if name.partition(".")[0] in HEADS and lookup.shape(lookup.memory_name(name)) is None
    }
    found = lookup.find({name: test for name, test in tests.items() if name not in heads})
    faults = found.faults + [
        Fault(Code.SHAPE_MISMATCH, name, f"is {list(shape)} in the base", blames_base=True)
        for name, target in found.names.items()
        if not tests[name](shape := lookup.shape(target) or ())
    ]
    names = found.names | heads
    faults += [Fault(Code.UNMATCHED, name, "is not in the base") for name in tests if name not in names]
    require_sound(adapter, faults, lookup.base.label)
    return names


def _name_base(config: dict[str, Any], names: LoadedNames, base: str, moved: bool) -> dict[str, Any]:
    """The fields by which peft finds the base. Once names have moved, the old base no longer fits."""
    values: dict[str, Any] = {}
    if moved or not config.get("base_model_name_or_path"):
        values |= {"base_model_name_or_path": base} | ({"revision": None} if "revision" in config else {})
    mapped = config.get("auto_mapping")
    if moved and isinstance(mapped, dict) and names.model_class not in (None, mapped.get("base_model_class")):
        values["auto_mapping"] = {"base_model_class": names.model_class, "parent_library": "transformers"}
    return values
