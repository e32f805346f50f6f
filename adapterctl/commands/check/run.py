"""`check`: everything that is wrong with some adapters, or with a merge of them."""

import os
from collections.abc import Iterator
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.adapter import (
    check_overwritten_tables,
    check_rounding,
    find_merge_obstacles,
    find_misplaced,
    find_working_dtype,
    judge_alone,
    judge_bound,
    warn_maybe_merged,
)
from adapterctl.checks.faults import defer_repairs, explain, offer
from adapterctl.checks.model import check_blank_tensors, check_described, check_empty_tensors
from adapterctl.checks.pipeline_loaders import LOADERS, check_loader
from adapterctl.checks.runtimes import Subject, check_runtime, find_special_scales, find_vllm_max_lora_rank
from adapterctl.commands.check.interface import Checked, CheckOptions, CheckReport
from adapterctl.commands.check.merged import audit_merge, open_claim
from adapterctl.commands.check.outputs import rank_checkpoints
from adapterctl.commands.command import command, reading_files
from adapterctl.commands.inputs import make_reader, split_weights
from adapterctl.commands.options import list_allowed
from adapterctl.compute.statistics import is_finite
from adapterctl.compute.worker import check_device
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sources import has_weights, list_library, list_steps, open_checkpoint, open_in
from adapterctl.dialects.peft.keys import PROMPT_METHODS, adapter_names
from adapterctl.dialects.registry import is_plain_model, read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError, UsageError
from adapterctl.errors.findings import (
    Finding,
    allowing,
    convert_error,
    is_allowed,
    keep_log,
    list_logged,
    log,
    note,
    warn,
)
from adapterctl.execution.threads import map_with_progress
from adapterctl.models.model import open_base, open_model
from adapterctl.plan.merged_model import fold_bindings
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.surgery.prefixes import fit_prefix
from adapterctl.surgery.reader import Reader
from adapterctl.surgery.receipts import find_held_weight, hash_adapter, review_receipt
from adapterctl.surgery.targets import bind_everywhere
from adapterctl.surgery.verdict import bind_to_named_base
from adapterctl.text import counted

_ADAPTER_MARKS = (ADAPTER_CONFIG, "pytorch_lora_weights.safetensors")


@command(CheckOptions)
def check(options: CheckOptions) -> CheckReport:
    """Diagnose adapters, models, or all those of a run folder. With `merged`, audit the adapters' merge."""
    check_device(options.device)
    with keep_log() as findings:
        report = _check_paths(options) if options.merged is None else _check_merged(options.merged, options)
    is_residual = options.residual_base or report.weights is not None
    log(f for f in findings if not (is_residual and f.code == Code.RESIDUAL_BASE and f.severity != "error"))
    return replace(report, strict=options.strict)


def _check_paths(options: CheckOptions) -> CheckReport:
    sources = [
        (member, weight)
        for source, weight in split_weights(options.paths)
        for member in list_library(source, options.revision).values() or [source]
    ]
    reader = make_reader(options, one_of_several=len(sources) > 1)
    rows = [(*row, w) for source, w in sources for row in _check_source(source, reader, options)]
    report = CheckReport(checked=[row for row, _, _ in rows])
    errors = [finding for finding in list_logged() if finding.severity == "error"]
    if not errors:
        reader.selection.require_all_used()
    if options.run:
        broken = {one.path for one in errors if not (one.command or is_allowed(one.code))}
        if sound := [(row, replace(one, weight=w)) for row, one, w in rows if one and row.path not in broken]:
            report.run = rank_checkpoints(sound, options)
        elif not broken:
            raise UsageError("--run needs an adapter", hint="Write `check ADAPTER --merged MODEL --run`.")
    return report


def _check_merged(source: Source, options: CheckOptions) -> CheckReport:
    merged = open_model(source)
    claim = open_claim(options, merged)
    with allowing(list_allowed(claim.options)):
        checked = [_check_adapter(adapter, claim.options) for adapter in claim.adapters]
        for finding in (one for one in list_logged() if one.severity == "error" and is_allowed(one.code)):
            finding.severity = "warning"
    return replace(audit_merge(merged, claim), checked=checked)


def _check_source(
    source: Source, reader: Reader, options: CheckOptions
) -> Iterator[tuple[Checked, Adapter | None]]:
    """Check all that a path holds. What cannot be read is a finding, so that the rest is still checked."""
    (folder, file_name, _), reading = reader.locate_step(source), reader.reading
    places = [] if file_name else list(_find_adapter_folders(folder, reading.adapter_name))
    for place in places or [folder]:
        label = os.path.join(place.label, file_name) if file_name else place.label
        named = place is not folder and os.path.basename(place.label) == reading.adapter_name
        try:
            with reading_files():
                checkpoint = open_in(place, file_name)
                if is_plain_model(checkpoint) and options.base is None:
                    yield _check_model(checkpoint, options), None
                    continue
                names = [] if reading.adapter_name else adapter_names(checkpoint.tensors)
                several = [replace(reading, adapter_name=name) for name in names if len(names) > 1]
                one = replace(reading, adapter_name=None) if named else reading
                adapters = [read_adapter(checkpoint, own, reader.selection) for own in several or [one]]
        except AdapterctlError as error:
            if isinstance(error, UsageError) or error.code.startswith("hub-"):
                raise
            log([convert_error(label, error)])
            yield Checked(label), None
        else:
            yield from ((_check_adapter(adapter, options), adapter) for adapter in adapters)


def _find_adapter_folders(folder: Folder, name: str | None) -> Iterator[Folder]:
    """A run's own adapter, its named adapters, and the same for each `checkpoint-N`."""
    inner = folder.folders()
    if name in inner and name is not None:
        yield folder.sub(name)
    elif has_weights(folder) or folder.has(ADAPTER_CONFIG):
        yield folder
    steps = [saved.folder.name for saved in list_steps(folder)]
    for sub in inner if name is None else ():
        if sub not in steps and not sub.startswith(".") and any(map(folder.sub(sub).has, _ADAPTER_MARKS)):
            yield folder.sub(sub)
    for sub in steps:
        yield from list(_find_adapter_folders(folder.sub(sub), name)) or [folder.sub(sub)]


def _check_adapter(adapter: Adapter, options: CheckOptions) -> Checked:
    entry = Checked(adapter.label, adapter.name, len(adapter.updates))
    findings, bound = [*explain(adapter), *judge_alone(adapter, not options.headers_only)], []
    if options.base is not None and adapter.method in PROMPT_METHODS:
        findings += _check_prompt(adapter, options)
    elif options.base is not None:
        base = open_base(options.base, [adapter], options.revision, options.trust_remote_code)
        try:
            bound = bind_everywhere(adapter, base)
        except InputError as error:
            if error.code != Code.WRONG_FAMILY:
                raise
            findings.append(convert_error(adapter.label, error))
    elif bound := bind_to_named_base(adapter):
        note(Code.INPUT_CHOSEN, f"the base is {adapter.base_model}, which the adapter's config names")
    for binding in bound:
        findings += _check_binding(binding, options)
        entry.bound = (entry.bound or 0) + _count_found(adapter, binding, options.for_)
    if not bound and adapter.dialect.may_be_merged and adapter.saved:
        findings.append(warn_maybe_merged(adapter.label))
    findings += _check_loaders(adapter, bound[0] if bound else None, options)
    if options.for_ in LOADERS:
        findings = [finding for finding in findings if finding.code != Code.WRAPPED_KEYS]
    entry.max_lora_rank = find_vllm_max_lora_rank(adapter) if options.for_ == "vllm" else None
    defer_repairs(findings)
    log(findings)
    return entry


def _check_loaders(adapter: Adapter, bound: Binding | None, options: CheckOptions) -> Iterator[Finding]:
    if options.for_ in LOADERS or (bound and not options.for_ and adapter.dialect.for_diffusion):
        base = str(options.base or adapter.base_model) if bound else None
        yield from check_loader(options.for_, adapter, bound.adapter.families if bound else (), base)
    elif options.for_:
        yield from check_runtime(options.for_, Subject(adapter, bound, not options.headers_only))
    scales = [] if options.for_ else find_special_scales(adapter)
    if scales and any(update.scale != 1 for update in adapter.updates.values()):
        message = "its scale is not alpha over rank, which some loaders assume"
        finding = Finding(Code.SPECIAL_SCALE, adapter.label, message, scales, "To make all loaders agree:")
        yield offer(finding, adapter, "remap-keys", "--fold-scale")


def _check_prompt(adapter: Adapter, options: CheckOptions) -> Iterator[Finding]:
    if any(fault.code == Code.WRAPPED_KEYS for fault in adapter.faults):
        return
    try:
        checkpoint = open_checkpoint(adapter.label, revision=options.revision)
        fit_prefix(checkpoint, Reader(revision=options.revision, base=options.base))
    except AdapterctlError as error:
        if error.code.startswith(("hub-", Code.NOT_FOUND)):
            raise
        yield convert_error(adapter.label, error)


def _check_receipt(adapter: Adapter, base: Part) -> Iterator[Finding]:
    history = review_receipt(base.checkpoint)
    if history and (held := find_held_weight(history, hash_adapter(adapter))):
        message = f"the receipt of {base.label} shows that it holds this adapter already, at weight {held:g}"
        hint = "On that model, the adapter would apply once more. Use the original base."
        yield Finding(Code.ALREADY_MERGED, adapter.label, message, hint=hint)


def _count_found(adapter: Adapter, binding: Binding, runtime: str | None) -> int:
    """Count the adapter's modules that the loader would find. A fused weight holds several."""
    found = (binding.names.keys() & binding.adapter.updates.keys()) - find_misplaced(binding, runtime).keys()
    keys = {key for name in found for key in binding.adapter.updates[name].sources}
    return sum(not keys.isdisjoint(update.sources) for update in adapter.updates.values()) or len(found)


def _check_binding(binding: Binding, options: CheckOptions) -> Iterator[Finding]:
    adapter, base = binding.adapter, binding.base
    yield from judge_bound(binding, not options.headers_only, options.for_)
    if not base.has_values:
        note(Code.NOT_CHECKED, f"{base.label} is in a format that is not decoded, so only shapes count")
    if binding.faults or options.headers_only or not base.has_values:
        return
    if not options.for_:  # Whether a runtime reads a saved table at all is a finding of its own.
        yield from (found for found in check_overwritten_tables(binding) if found.severity != "note")
    yield from find_merge_obstacles([binding])
    try:
        with keep_log():  # No merge is made, so what one would decide is not said.
            steps = fold_bindings([binding], find_working_dtype(base)).steps
        if options.merged is None:  # The audit says what the merge at hand has kept.
            yield from _check_receipt(adapter, base)
            yield from () if options.run else check_rounding(adapter.label, steps)
    except AdapterctlError as error:
        if error.code != Code.VOCABULARY_MISMATCH:
            raise
        yield convert_error(adapter.label, error)


def _check_model(model: Checkpoint, options: CheckOptions) -> Checked:
    log(check_empty_tensors(model))
    review_receipt(model)
    try:
        log(check_described(model, options.for_))
    except UnsupportedError as error:
        warn(Code.NOT_CHECKED, f"its shapes and its tokenizer were not checked: {error.message}")
    except InputError as error:
        if error.code.startswith("hub-"):
            raise
        log([convert_error(model.label, error)])
    if not options.headers_only:
        log(check_blank_tensors(model))
        log(_check_values(model, options.jobs))
    return Checked(model.label, content="model", tensors=len(model.tensors))


def _check_values(model: Checkpoint, jobs: int | None) -> Iterator[Finding]:
    floats = (name for name, t in model.tensors.items() if t.dtype.is_float or t.dtype.code.startswith("F8_"))
    # Older saves hold this mask, which is -inf in float16.
    names = [name for name in floats if not name.endswith("masked_bias")]
    tensors = [model.tensors[name] for name in names]
    for file in {file for tensor in tensors for file in tensor.files()}:
        file.prefetch()
    sizes = [tensor.nbytes for tensor in tensors]
    finite = map_with_progress(f"reading {model.label}", is_finite, tensors, sizes, jobs)
    if broken := [name for name, is_sound in zip(names, finite, strict=True) if not is_sound]:
        message = f"NaN or infinite values in {counted(len(broken), 'tensor')}"
        hint = "Training diverged, or a value overflowed in a 16-bit type. Use an earlier checkpoint."
        yield Finding(Code.NOT_FINITE, model.label, message, broken, hint)
