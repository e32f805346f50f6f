"""The base inside a whole wrapped model: what training changed in it, and writing it out by itself."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from adapterctl.adapters.adapter import Adapter, base_tensors, is_whole_model
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.part import Part
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.mixing import has_same_values
from adapterctl.containers.checkpoint import Checkpoint, find_main_dtype
from adapterctl.containers.sources import Source, locate
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import warn
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model, open_local_base
from adapterctl.plan.layouts import write_model
from adapterctl.plan.plan import Plan, copy_step
from adapterctl.storage.files import Folder
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_flag, as_number
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import has_same_bytes
from adapterctl.text import counted, first_few


def find_changed_tensors(adapter: Adapter, original: Checkpoint | None) -> set[str]:
    """The base's tensors in `adapter` that differ from `original`'s; without that, the resized embeddings."""
    if not is_whole_model(adapter):
        return set()
    if original is None:
        return _find_resized_tables(adapter)
    lookup = Lookup(Model.of(original).decoded)
    own = {name: saved.tensor for name, saved in adapter.saved.items() if saved.role == "base"}
    # A quantized weight cannot have been trained, and its scales are named after it.
    own = {
        name: t
        for name, t in own.items()
        if t.dtype.is_float and ".weight." not in name and name[-4:] != ".SCB"
    }
    found = lookup.find({name: tensor.shape.__eq__ for name, tensor in own.items()}).names
    if 2 * len(found) < len(own):
        raise InputError(
            f"{original.label} has only {len(found):,} of the {len(own):,} base tensors in {adapter.label}",
            code=Code.UNMATCHED,
            details=[name for name in own if name not in found],
            hint="It is another model, or has other names in its files. `adapterctl inspect --keys` lists "
            "them; without --base, nothing is compared.",
        )
    changed = {
        name
        for name, tensor in own.items()
        if found.get(name) not in lookup.stored
        or not has_same_values(tensor, lookup.tensors[lookup.stored[found[name]]])
    }
    under = changed & {f"{module}.weight" for module in adapter.updates}
    is_merged = adapter.dialect.may_be_merged
    if under:
        outcome = (
            "They are not kept, since loralib adds the update to them in eval mode."
            if is_merged
            else "They are kept whole. Check that this is the base it was trained on."
        )
        warn(
            Code.BASE_DIFFERS,
            f"{counted(len(under), 'weight')} under the factors differ from those of {original.label}: "
            f"{', '.join(first_few(sorted(under), 2))}. {outcome}",
        )
    return changed - under if is_merged else changed


def _find_resized_tables(adapter: Adapter) -> set[str]:
    """As in peft, the size to compare with is the named base's. Nothing is downloaded for it."""
    named = open_local_base(adapter, needs_weights=False)
    if named is None or named.is_pipeline:
        return set()
    config = named.stored.config
    base = Part(adapter.checkpoint, config, base_tensors(adapter))
    sizes = {as_number(part.get("vocab_size")) for part in text_configs(config)} - {None}
    tables = base.architecture.embeddings[:1]
    if not tables or not sizes or base.tensors[tables[0]].rows in sizes:
        return set()
    return {*tables, f"{base.architecture.head}.weight", f"{base.architecture.head}.bias"}


def make_base_destination(base_out: Source, adapter_out: Destination) -> Destination:
    destination = replace(adapter_out, output=base_out)
    first, second = destination.path, adapter_out.path
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise UsageError(
            f"--base-out {destination.label} and -o {adapter_out.label} overlap",
            hint="Name two folders side by side.",
        )
    return destination


def plan_base(
    adapter: Adapter,
    original: Checkpoint | None,
    destination: Destination,
    dtype: DType | None,
    max_shard_size: int | None,
) -> Plan:
    tensors = base_tensors(adapter)
    lacking = [module for module in adapter.updates if not {module, f"{module}.weight"} & tensors.keys()]
    if not is_whole_model(adapter) or len(lacking) == len(adapter.updates):
        raise InputError(
            f"{adapter.label} holds no base to write: its frozen weights were not saved",
            code=Code.NO_BASE,
            hint="Drop --base-out. The base is the model that training began from.",
        )
    around = _find_config(adapter, original)
    base = Part(adapter.checkpoint, copy.deepcopy(around.read_side_json(MODEL_CONFIG) or {}), tensors)
    _leave_out_tied(base)
    usual = find_main_dtype(tensors.values())
    # ZeRO gives trained tensors in float32, whatever the type of the rest.
    trained = {
        name for name, saved in adapter.saved.items() if saved.source in (adapter.checkpoint.trainable or ())
    }
    steps = [copy_step(name, t, dtype or (usual if name in trained else None)) for name, t in tensors.items()]
    plan = Plan([adapter.checkpoint, *filter(None, [original])], single_file=destination.is_file)
    write_model(
        plan,
        replace(around, shards={}, metadata={}, header=None),
        steps,
        base.config and _correct_vocabulary(base),
        dtype=dtype or usual,
        max_shard_size=max_shard_size,
        trained=[adapter.checkpoint],
    )
    if not base.config and not destination.is_file:
        warn(
            Code.NO_CONFIG,
            f"no config.json lies beside {adapter.label}, so {destination.label} has none; "
            "--base names a model to take it from",
        )
    if adapter.dialect.may_be_merged:
        warn(
            Code.MAYBE_MERGED,
            f"loralib adds the update to the weights in eval mode, so {destination.label} may contain it; "
            "`adapterctl check --base` tells, given the original",
        )
    packed = any(name.endswith(".weight") and not tensor.dtype.is_float for name, tensor in tensors.items())
    if packed and "quantization_config" not in base.config:
        warn(
            Code.BAD_QUANTIZATION,
            f"{destination.label} is quantized; add the run's quantization_config to its config",
        )
    return plan


def _find_config(adapter: Adapter, original: Checkpoint | None) -> Checkpoint:
    """Whatever has the model's config beside it: the input, `--base`, or the base that the adapter names."""
    for checkpoint in filter(None, (adapter.checkpoint, original)):
        if checkpoint.read_side_json(MODEL_CONFIG):
            return checkpoint
    folder: Folder | None
    try:
        folder = locate(adapter.base_model)[0] if adapter.base_model else None
    except InputError:
        folder = None
    return Checkpoint("", "", {}, folder)


def _leave_out_tied(base: Part) -> None:
    """A state dict holds a tied weight under each of its names, and a model's files hold it once."""
    for first, *others in (tie.members for tie in Lookup(base).ties if base.config):
        for name in others:
            if (
                name in base.tensors
                and _is_tied(base)
                and has_same_bytes(base.tensors[name], base.tensors[first])
            ):
                del base.tensors[name]


def _is_tied(base: Part) -> bool:
    return any(as_flag(part.get("tie_word_embeddings")) for part in text_configs(base.config))


def _correct_vocabulary(base: Part) -> dict[str, Any]:
    for table in base.architecture.embeddings[:1]:
        for part in text_configs(base.config):
            if "vocab_size" in part:
                part["vocab_size"] = base.tensors[table].rows
    return base.config
