"""Everything that is wrong with one adapter, alone and against its base."""

from __future__ import annotations

from collections.abc import Iterator

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.checks.contents import check_overwritten_tables, check_rounding, find_working_dtype
from adapterctl.checks.faults import defer_repairs, explain, offer
from adapterctl.checks.fit import (
    find_merge_obstacles,
    find_misplaced,
    warn_maybe_merged,
)
from adapterctl.checks.pipeline_loaders import LOADERS, check_loader
from adapterctl.checks.runtimes import Subject, check_runtime, find_special_scales, find_vllm_max_lora_rank
from adapterctl.commands.check.options import CheckOptions
from adapterctl.commands.check.report import Checked
from adapterctl.containers.sources import open_checkpoint
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.keys import PROMPT_METHODS
from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.errors.findings import Finding, convert_error, keep_log, log, note
from adapterctl.models.model import open_base
from adapterctl.plan.merged_model import fold_bindings
from adapterctl.surgery.prefixes import fit_prefix
from adapterctl.surgery.receipts import find_held_weight, hash_adapter, review_receipt
from adapterctl.surgery.targets import bind_everywhere
from adapterctl.surgery.verdict import bind_to_named_base, judge_alone, judge_bound


def check_adapter(adapter: Adapter, options: CheckOptions) -> Checked:
    entry = Checked(adapter.label, adapter.name, len(adapter.updates))
    findings, bound = [*explain(adapter), *judge_alone(adapter, not options.headers_only)], []
    if options.base is not None and adapter.method in PROMPT_METHODS:
        findings += _check_prompt(adapter, options)
    elif options.base is not None:
        try:
            bound = bind_everywhere(
                adapter, open_base(options.base, [adapter], options.revision, options.trust_remote_code)
            )
        except InputError as error:
            if error.code != Code.WRONG_FAMILY:
                raise
            findings.append(convert_error(adapter.label, error))
    elif bound := bind_to_named_base(adapter):
        note(Code.INPUT_CHOSEN, f"the base is {adapter.base_model}, which the adapter's config names")
    for binding in bound:
        base = binding.base
        findings += _check_binding(binding, base, options)
        found = binding.names.keys() & binding.adapter.updates.keys()
        found -= find_misplaced(binding, base, options.for_).keys()
        entry.bound = (entry.bound or 0) + _count_held(adapter, binding, found)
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
        families = bound.adapter.families if bound else ()
        yield from check_loader(
            options.for_, adapter, families, str(options.base or adapter.base_model) if bound else None
        )
    elif options.for_:
        yield from check_runtime(options.for_, Subject(adapter, bound, not options.headers_only))
    if (
        not options.for_
        and (scales := find_special_scales(adapter))
        and any(u.scale != 1 for u in adapter.updates.values())
    ):
        message = "its scale is not alpha over rank, which some loaders assume"
        finding = Finding(Code.SPECIAL_SCALE, adapter.label, message, scales, "To make all loaders agree:")
        yield offer(finding, adapter, "remap-keys", "--fold-scale")


def _check_prompt(adapter: Adapter, options: CheckOptions) -> Iterator[Finding]:
    if any(fault.code == Code.WRAPPED_KEYS for fault in adapter.faults):
        return
    try:
        fit_prefix(
            open_checkpoint(adapter.label, revision=options.revision),
            options.base,
            ReadOptions(),
            options.revision,
            Selection(),
        )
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


def _count_held(adapter: Adapter, binding: Binding, found: set[str]) -> int:
    """Count the adapter's modules in the weights that were `found`. A fused weight holds several."""
    keys = {key for name in found for key in binding.adapter.updates[name].sources}
    return sum(not keys.isdisjoint(update.sources) for update in adapter.updates.values()) or len(found)


def _check_binding(binding: Binding, base: Part, options: CheckOptions) -> Iterator[Finding]:
    adapter = binding.adapter
    yield from judge_bound(binding, base, not options.headers_only, options.for_)
    if not base.has_values:
        note(Code.NOT_CHECKED, f"{base.label} is in a format that is not decoded, so only shapes count")
    if binding.faults or options.headers_only or not base.has_values:
        return
    if not options.for_:  # Whether a runtime reads a saved table at all is a finding of its own.
        yield from (found for found in check_overwritten_tables(binding, base) if found.severity != "note")
    yield from find_merge_obstacles([binding], base)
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
