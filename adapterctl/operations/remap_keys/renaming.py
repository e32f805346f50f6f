"""`remap-keys` where only keys change: rules by hand, plain models, and PEFT methods of any formula."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.registry import KINDS
from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.diagnoses.faults import explain, require_sound
from adapterctl.dialects.dialect import ReadOptions, Spelled
from adapterctl.dialects.peft import fields
from adapterctl.dialects.peft import reading as peft
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.dialects.peft.reading import PEFT
from adapterctl.dialects.peft.renaming import split_key
from adapterctl.dialects.peft.updates import ATTENTION_OUTPUT
from adapterctl.dialects.peft.writing import HEADER_CONFIG, WEIGHTS_NAME
from adapterctl.dialects.registry import detect
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError, counted
from adapterctl.operations.remap_keys.job import NOT_ABOUT_NAMES, RemapJob, Remapped
from adapterctl.operations.remap_keys.output import add_spelled
from adapterctl.operations.remap_keys.rules import (
    Renaming,
    drop_other_adapters,
    settle_scale,
)
from adapterctl.plan.carrying import carry_adapters, carry_model
from adapterctl.plan.model_config import set_dtype
from adapterctl.plan.steps import copy_step
from adapterctl.storage.names import ADAPTER_CONFIG, MODEL_CONFIG
from adapterctl.storage.text import encode_json

# With these, a LoRA has tensors that an `Adapter` does not keep.
_VARIANTS = (*fields.NO_FORMULA, "velora_config", "monteclora_config", "enable_lora")


def stays_at_key_level(renaming: Renaming, job: RemapJob) -> bool:
    if job.experts or job.to not in (None, "peft"):
        return False
    if renaming.dialect is None:
        if job.by_hand and detect(renaming.renamed(renaming.source)) and (job.to or job.base):
            return False
        return bool(renaming.source.tensors) and not (job.to or job.fold_scale)
    # Another release may need other values for these, which no renaming gives.
    may_rescale = job.peft_version and any(ATTENTION_OUTPUT in key for key in renaming.keys)
    literal = job.by_hand and not job.to and job.base is None and not may_rescale
    if not renaming.dialect.loaded_by_peft:
        # MLX's config lists its modules in a way of its own, so its writer makes a new one.
        return literal and not job.fold_scale and not renaming.dialect.lists_modules
    values = renaming.stated.values if renaming.stated else {}
    is_variant = any(fields.is_set(values.get(name)) for name in _VARIANTS)
    is_opaque = is_variant or renaming.method == "ADALORA" or renaming.method not in KINDS
    must_fold = job.fold_scale or (renaming.method == "ADALORA" and job.destination.is_file)
    return not must_fold if is_opaque else literal


def add_renamed(renaming: Renaming, job: RemapJob, entry: Remapped) -> None:
    if job.peft_version and (renaming.dialect is not PEFT or not (renaming.stated or job.options.alpha)):
        raise UsageError(f"{entry.path} has no PEFT config for --peft-version to rewrite")
    if renaming.dialect is None:
        _add_model(renaming, job, entry)
        return
    before = renaming.stated.values if renaming.stated else {}
    base_modules = None
    if not job.by_hand or job.to or job.base is not None:
        base_modules = _repair(renaming, job, entry)
    elif renaming.dialect.loaded_by_peft:
        settle_scale(renaming, job)
    result, config = renaming.renamed(renaming.source), renaming.config(base_modules)
    result.metadata.pop(HEADER_CONFIG, None)
    stem = PurePath(next(iter(result.shards), "")).stem if len(result.shards) == 1 else "model"
    is_adapter = renaming.dialect.loaded_by_peft and (config is not None or stem == "adapter_model")
    entry.to = found.name if (found := detect(result)) else None
    if job.by_hand:
        job.report.warnings += _harm_done(renaming, result, config, job.options)
    spelled = Spelled(WEIGHTS_NAME if is_adapter else f"{stem}.safetensors", result.tensors)
    spelled.metadata = {"format": "pt", **result.metadata}
    spelled.companions = {name: renaming.renamed(file).tensors for name, file in renaming.companions.items()}
    spelled.companions = {name: tensors for name, tensors in spelled.companions.items() if tensors}
    if config and job.destination.is_file:
        spelled.metadata = {**spelled.metadata, HEADER_CONFIG: json.dumps(config.values)}
    elif config:
        spelled.side_files[ADAPTER_CONFIG] = encode_json(config.values)
    entry.note_keys(renaming.keys.items())
    is_model = stem in ("model", "pytorch_model", "diffusion_pytorch_model") and not spelled.companions
    if is_model and not job.destination.is_file:
        _add_shards(result, renaming.source, job, entry)
        spelled.tensors = {}
    add_spelled(spelled, renaming.source, before, job, entry)
    if spelled.tensors:
        carry_adapters(job.plan, [renaming.source], entry.folder)


def _add_model(renaming: Renaming, job: RemapJob, entry: Remapped) -> None:
    if not job.by_hand:
        renaming.then(unwrapped)
    if job.base is not None:
        from adapterctl.operations.remap_keys.binding import follow_stored_names

        follow_stored_names(renaming, job, entry)
    result = renaming.renamed(renaming.source)
    entry.to = found.name if (found := detect(result)) else None
    entry.note_keys(renaming.keys.items())
    _add_shards(result, renaming.source, job, entry)


def _add_shards(model: Checkpoint, source: Checkpoint, job: RemapJob, entry: Remapped) -> None:
    steps = [copy_step(key, tensor, job.dtype) for key, tensor in model.tensors.items()]
    entry.tensors_written += len(steps)
    entry.recomputed += sum(
        step.slots[0].dtype != tensor.dtype
        for step, tensor in zip(steps, model.tensors.values(), strict=True)
    )
    folder = entry.folder
    job.plan.add_model(
        steps, like=model, max_shard_size=job.max_shard_size, folder=folder, metadata=model.metadata
    )
    carry_model(job.plan, source, folder)
    if (
        job.dtype
        and f"{folder}config.json" in job.plan.carried
        and (config := model.read_side_json(MODEL_CONFIG))
    ):
        set_dtype(config, job.dtype)
        job.plan.files[f"{folder}config.json"] = encode_json(config)


def _repair(renaming: Renaming, job: RemapJob, entry: Remapped) -> Collection[str] | None:
    """Make the keys those that peft saves. Returns the base's modules, if there is a base."""
    drop_other_adapters(renaming, job.options.adapter_name)
    for key in [old for old, new in renaming.keys.items() if parse_key(new).part == "original"]:
        del renaming.keys[key]
        renaming.others[key] = "the frozen original of a saved module"
    entry.left_out |= renaming.others
    renaming.then(lambda key: split_key(key, renaming.method).standard)
    config = renaming.config()
    assert config is not None  # Only a config shows that the method is not plain LoRA.
    options = replace(job.options, adapter_name=None, config=config.values, config_label=config.label)
    adapter = peft.read(renaming.renamed(renaming.source), options)
    packed = (Code.MISMATCHED_FACTORS, Code.CONFIG_MISMATCH) if config.values.get("use_bdlora") else ()
    require_sound(adapter, allow=(*NOT_ABOUT_NAMES, *packed))
    parsed = [split_key(key, renaming.method) for key in renaming.keys.values()]
    adapted = {key.owner for key in parsed if key.adapts}
    if sum(f"{PEFT_PREFIX}{name}.base_layer.weight" in adapter.checkpoint.tensors for name in adapted) > 4:
        raise whole_model_error(adapter)
    if job.base is None or not adapted:
        return None
    from adapterctl.operations.remap_keys.binding import follow_loaded_names

    return follow_loaded_names(renaming, adapter, job, entry)


def whole_model_error(adapter: Adapter) -> InputError:
    return InputError(
        f"{adapter.label} is a whole model with an adapter inside it",
        code=Code.WRAPPED_MODEL,
        hint="`adapterctl extract` writes the adapter, and with --base-out the base. To keep it whole and "
        "change only its keys, give a rule such as --unwrap or --strip-prefix.",
    )


def _harm_done(
    renaming: Renaming, result: Checkpoint, config: PeftConfig | None, options: ReadOptions
) -> list[str]:
    """Rules are followed to the letter, so say what they do to the adapter's meaning."""
    name = detect(result)
    if renaming.dialect is None or renaming.method not in KINDS:
        return []
    try:
        stated = replace(options, alpha=None, config=renaming.stated.values) if renaming.stated else options
        old = renaming.dialect.read(renaming.source, stated)
        if name is None:
            return ["the new keys are those of no known adapter dialect"]
        own = replace(options, alpha=None, config=config.values) if config and name is PEFT else ReadOptions()
        new = name.read(replace(result, folder=None, label="the output"), own)
    except AdapterctlError:  # Rules also serve files that cannot be read as one adapter.
        return []
    known = {fault.code for fault in old.faults} & {*NOT_ABOUT_NAMES, Code.NO_ALPHA, Code.UNKNOWN_FIELD}
    faults = [fault for fault in new.faults if fault.code not in known]
    warnings = [
        f"in the output, {finding.message}" + "".join(f" ({text})" for text in finding.details[:1])
        for finding in explain(new, faults)
        if not (new.holds_base and finding.code == Code.WRAPPED_KEYS)
    ]
    scales = {renaming.keys.get(key): u.scale for u in old.updates.values() for key in u.sources}
    changed = [
        module
        for module, update in new.updates.items()
        if any(f"{scales.get(key) or 0:.6g}" != f"{update.scale or 0:.6g}" for key in update.sources)
    ]
    if changed and Code.NO_ALPHA not in known:
        warnings.append(
            f"read as {name}, the new keys give {counted(len(changed), 'module')} another scale; "
            "--fold-scale or --to keeps it"
        )
    return warnings
