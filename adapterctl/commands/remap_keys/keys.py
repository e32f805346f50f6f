"""Steps that change only keys. They serve rules by hand, plain models, and PEFT methods of any formula."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import PurePath

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.registry import KINDS
from adapterctl.adapters.names import PEFT_PREFIX, unwrapped
from adapterctl.checks.faults import explain, require_sound
from adapterctl.commands.remap_keys.binding import follow_loaded_names, follow_stored_names
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.commands.remap_keys.output import Member, Result
from adapterctl.commands.remap_keys.renaming import Renaming, drop_other_adapters, trace_origins
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.peft import fields
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import ATTENTION_OUTPUT, parse_key, split_key
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.peft.writer import HEADER_CONFIG, WEIGHTS_NAME
from adapterctl.dialects.registry import detect
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import keep_log, warn
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.text import counted

_NOT_ABOUT_NAMES = (Code.RESIDUAL_BASE, Code.NOT_MERGEABLE, Code.NO_FORMULA, Code.PROMPT_METHOD)
"""The faults that stop a merge or a conversion, and are none for an adapter that stays with peft."""
# With these, a LoRA has tensors that an `Adapter` does not keep.
_VARIANTS = (*fields.NO_FORMULA, "velora_config", "monteclora_config", "enable_lora")
_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")


def needs_meaning(renaming: Renaming, job: RemapJob) -> bool:
    """Whether the input must be read as an adapter, because new keys alone cannot do the job."""
    folds = job.options.fold_scale
    changes_updates = job.reading.reweighting or renaming.dropped_modules
    if renaming.dialect is None and renaming.source.header and job.to and job.to.own_suffix:
        return bool(folds or changes_updates or job.options.experts)
    if changes_updates or job.options.experts or (job.to and not job.to.loaded_by_peft):
        return True
    if renaming.dialect is None:
        becomes_adapter = job.by_hand and job.has_target and detect(renaming.make_checkpoint())
        return bool(becomes_adapter or job.to or folds or not renaming.source.tensors)
    # Another release may need other values for these, which no renaming gives.
    may_rescale = job.peft_version and any(ATTENTION_OUTPUT in key for key in renaming.keys)
    is_literal = job.by_hand and not job.has_target and not may_rescale
    if not renaming.dialect.loaded_by_peft:
        return not is_literal or folds or renaming.dialect.lists_modules
    values = renaming.stated.values if renaming.stated else {}
    is_variant = any(fields.is_set(values.get(name)) for name in _VARIANTS)
    if is_variant or renaming.method == "ADALORA" or renaming.method not in KINDS:
        return folds or (renaming.method == "ADALORA" and job.destination.is_file)
    return not is_literal


def finish_keys(renaming: Renaming, job: RemapJob) -> Renaming:
    """The steps that follow the user's rules."""
    is_peft = renaming.dialect is not None and renaming.dialect.loaded_by_peft
    if job.peft_version and not (is_peft and (renaming.stated or job.reading.alpha)):
        raise UsageError(f"{renaming.source.label} has no PEFT config for --peft-version to rewrite")
    if renaming.dialect is None:
        renaming = renaming if job.by_hand else renaming.rename_keys(unwrapped)
        return renaming if job.options.base is None else follow_stored_names(renaming, job)
    if job.has_target or not job.by_hand:
        return _repair_keys(renaming, job)
    return _settle_scale(renaming, job) if is_peft else renaming


def spell_keys(renaming: Renaming, job: RemapJob) -> Result:
    checkpoint, base = renaming.make_checkpoint(), renaming.base
    files, is_model = {}, True
    if renaming.dialect is not None:
        config = renaming.make_config()
        checkpoint.metadata.pop(HEADER_CONFIG, None)
        stem = PurePath(next(iter(checkpoint.shards))).stem if len(checkpoint.shards) == 1 else "model"
        is_adapter = renaming.dialect.loaded_by_peft and (config is not None or stem == "adapter_model")
        companions = {
            name: renaming.make_checkpoint(file).tensors for name, file in renaming.companions.items()
        }
        spelled = Spelled(WEIGHTS_NAME if is_adapter else f"{stem}.safetensors", checkpoint.tensors)
        spelled.metadata = {"format": "pt", **checkpoint.metadata}
        spelled.companions = {name: tensors for name, tensors in companions.items() if tensors}
        if config and job.destination.is_file:
            spelled.metadata = {**spelled.metadata, HEADER_CONFIG: json.dumps(config.values)}
        elif config:
            spelled.side_files[ADAPTER_CONFIG] = encode_json(config.values)
        is_model = stem in _MODEL_STEMS and not spelled.companions and not job.destination.is_file
        files = {"": replace(spelled, tensors={}) if is_model else spelled}
        with keep_log():  # What the trial readings assume is of no interest.
            harms = _find_harm(renaming, checkpoint, config, job.reading) if job.by_hand else []
        for harm in harms:
            warn(Code.RULES_CHANGE_MEANING, harm)
    dialect, to = renaming.dialect, detect(checkpoint)
    return Result(
        members=[Member(renaming, dialect.name if dialect else None, list(renaming.keys.items()), {})],
        to=to.name if to else None,
        folder=renaming.folder,
        files=files,
        model=checkpoint if is_model else None,
        bases=[base] if base else [],
        base_label=base.label if base else None,
    )


def _repair_keys(renaming: Renaming, job: RemapJob) -> Renaming:
    """Make the keys those that peft saves."""
    method = renaming.method
    renaming = drop_other_adapters(renaming, job.reading.adapter_name)
    originals = [old for old, new in renaming.keys.items() if parse_key(new).part == "original"]
    renaming = renaming.leave_out(dict.fromkeys(originals, "the frozen original of a saved module"))
    renaming = renaming.rename_keys(lambda key: split_key(key, method).standard)
    config = renaming.make_config()
    assert config is not None  # Only a config shows that the method is not plain LoRA.
    options = replace(job.reading, adapter_name=None, config=config.values, config_label=config.label)
    adapter = PEFT.read(renaming.make_checkpoint(), options)
    packed = (Code.MISMATCHED_FACTORS, Code.CONFIG_MISMATCH) if config.values.get("use_bdlora") else ()
    require_sound(adapter, allow=(*_NOT_ABOUT_NAMES, *packed))
    parsed = [split_key(key, method) for key in renaming.keys.values()]
    adapted = {key.owner for key in parsed if key.adapts}
    if sum(f"{PEFT_PREFIX}{name}.base_layer.weight" in adapter.checkpoint.tensors for name in adapted) > 4:
        raise make_whole_model_error(adapter)
    return (
        follow_loaded_names(renaming, adapter, job) if job.options.base is not None and adapted else renaming
    )


def _settle_scale(renaming: Renaming, job: RemapJob) -> Renaming:
    """Where the output needs a scale folded in, or a config made, do that under the old keys."""
    source, is_file, folds = renaming.source, job.destination.is_file, job.options.fold_scale
    if not (folds or (is_file and renaming.stated) or job.reading.alpha is not None):
        return renaming
    adapter = PEFT.read(source, job.reading)
    if adapter.method not in ("LORA", "LOHA", "LOKR") and not folds:
        return renaming
    require_sound(adapter, allow=_NOT_ABOUT_NAMES)
    spelled = PEFT.write(adapter, WriteOptions(is_file, folds))
    folded = {old: spelled.tensors[new] for old, new in trace_origins(spelled.tensors, source.tensors)}
    config = spelled.metadata[HEADER_CONFIG] if is_file else spelled.side_files[ADAPTER_CONFIG]
    return replace(
        renaming,
        source=replace(
            source, tensors=source.tensors | folded, metadata={**source.metadata, **spelled.metadata}
        ),
        restated=PeftConfig(json.loads(config), source.label),
    )


def make_whole_model_error(adapter: Adapter) -> InputError:
    return InputError(
        f"{adapter.label} is a whole model with an adapter inside it",
        code=Code.WRAPPED_MODEL,
        hint="`adapterctl extract` writes the adapter, and with --base-out the base. To keep it whole and "
        "change only its keys, give a rule such as --unwrap or --strip-prefix.",
    )


def _find_harm(
    renaming: Renaming, result: Checkpoint, config: PeftConfig | None, options: ReadOptions
) -> list[str]:
    """Rules are followed to the letter, so say what they do to the adapter's meaning."""
    dialect = detect(result)
    if renaming.dialect is None or renaming.method not in KINDS:
        return []
    try:
        stated = renaming.restated or renaming.stated
        old = renaming.dialect.read(
            renaming.source, replace(options, alpha=None, config=stated.values) if stated else options
        )
        if dialect is None:
            return ["no known adapter dialect has the new keys, so no loader will read them"]
        own = (
            replace(options, alpha=None, config=config.values)
            if config and dialect.loaded_by_peft
            else ReadOptions()
        )
        new = dialect.read(replace(result, folder=None, label="the output"), own)
    except AdapterctlError:  # Rules also serve files that cannot be read as one adapter.
        return []
    known = {fault.code for fault in old.faults} & {*_NOT_ABOUT_NAMES, Code.NO_ALPHA, Code.UNKNOWN_FIELD}
    faults = [fault for fault in new.faults if fault.code not in known]
    warnings = [
        f"in the output, {finding.message}" + "".join(f" ({text})" for text in finding.details[:1])
        for finding in explain(new, faults)
        if not (new.holds_base and finding.code == Code.WRAPPED_KEYS)
    ]
    scales = renaming.list_scales(old)
    changed = [
        module
        for module, update in new.updates.items()
        if any(f"{scales.get(key) or 0:.6g}" != f"{update.scale or 0:.6g}" for key in update.sources)
    ]
    if changed and Code.NO_ALPHA not in known:
        warnings.append(
            f"read as {dialect.name}, the new keys give {counted(len(changed), 'module')} another scale; "
            "pass --fold-scale or --to to keep the old one"
        )
    return warnings
