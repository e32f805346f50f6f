"""Deciding what each tensor and file of a merged model is."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from adapterctl.architectures.language.mistral import PARAMS
from adapterctl.operations.merge.binding import BoundTarget
from adapterctl.operations.merge.forgotten import require_rows, set_labels
from adapterctl.operations.merge.gguf import add_gguf_model
from adapterctl.operations.merge.job import MergeJob
from adapterctl.operations.merge.provenance import add_provenance, record_merge
from adapterctl.operations.merge.quantized import describe_base, quantize_model
from adapterctl.operations.merge.report import MergeReport
from adapterctl.operations.pipelines import Target, list_unchanged_files
from adapterctl.operations.report import Report
from adapterctl.plan.merged_model import plan_merged_model
from adapterctl.plan.plan import Content, Plan
from adapterctl.plan.side_files import carry_files, carry_into_model, carry_model, leave_out_adapter
from adapterctl.plan.steps import RoundingRule, set_rounding
from adapterctl.quantization.codecs.fp8_files import HEADER_FORMATS
from adapterctl.quantization.registry import list_settings_files
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import encode_json


def plan_output(job: MergeJob, bound: Sequence[BoundTarget]) -> tuple[Plan, MergeReport]:
    inputs = [*(adapter.checkpoint for adapter in job.adapters), *(t.part.checkpoint for t in job.targets)]
    plan = Plan(inputs, single_file=job.destination.is_file)
    if job.base.is_pipeline and job.base.folder:
        carry_files(
            plan, list_unchanged_files(job.base.folder, [target.part.folder for target in job.targets])
        )
    recorded = record_merge(job)
    # Earlier merges count too, or an adapter that is merged again would get the same draws again.
    merged = [(one.hash, float(one.weight)) for entry in recorded.receipt for one in entry.adapters]
    rounding = RoundingRule(job.options.rounding, repr((job.options.seed or 0, merged)))
    reports = [_add_model(plan, job, each, rounding) for each in bound]
    reports += [recorded, add_provenance(plan, job, recorded.receipt)]
    return plan, replace(
        MergeReport().including(*reports),
        copied=sum(step.merge is None for step in plan.steps()),
        updated=sum(report.updated for report in reports),
        replaced=sum(report.replaced for report in reports),
    )


def _add_model(plan: Plan, job: MergeJob, bound: BoundTarget, rounding: RoundingRule) -> MergeReport:
    target, base = bound.target, bound.lookup.base
    model = plan_merged_model(bound.bindings, bound.lookup, job.dtype)
    model.steps = [set_rounding(step, rounding) for step in model.steps]
    if job.labels:
        set_labels(model, job.labels, bound.lookup)
    if job.tokenizer:
        require_rows(job.tokenizer, model, bound.lookup)
    if target.part.checkpoint.header:
        report = MergeReport(notes=base.notes)
        return bound.report.including(
            report, describe_base(model, base, job), add_gguf_model(plan, job, bound, model)
        )
    merges = [step.merge for step in model.steps if step.merge]
    planned = MergeReport(
        notes=base.notes,
        added=model.added,
        updated=sum(bool(merge.placements) for merge in merges),
        replaced=sum(merge.original is not None for merge in merges),
    )
    report = bound.report.including(planned, describe_base(model, base, job))
    if job.options.quantize:
        report = report.including(quantize_model(model, bound.lookup, job))
    plan.add_model(
        model.steps, like=target.part.checkpoint, max_shard_size=job.max_shard_size, folder=target.part.folder
    )
    return report.including(_add_side_files(plan, job, target, model.config))


def _add_side_files(plan: Plan, job: MergeJob, target: Target, config: dict[str, Any]) -> Report:
    report = Report()
    carry_model(plan, target.part.checkpoint, target.part.folder)
    if HEADER_FORMATS in target.part.checkpoint.metadata:
        plan.leave_out_of_headers(HEADER_FORMATS, "the base's quantization settings")
    adapters = [adapter.checkpoint for adapter in job.adapters]
    if target.part.folder:
        for adapter in adapters:
            leave_out_adapter(plan, adapter, "a pipeline has no place for it")
    else:
        report.notes += carry_into_model(plan, adapters, config, job.tokenizer)
    for name in list_settings_files():
        plan.leave_out(target.part.folder + name, "the base's quantization settings")
    if plan.single_file:
        if config and config != target.part.checkpoint.read_side_json(MODEL_CONFIG):
            report.warnings.append(
                "the result needs changes to config.json, which a lone file does not carry"
            )
    elif not config:
        if PARAMS in plan.files:  # Mistral's own layout has this in its place.
            return report
        report.warnings.append(f"{target.part.checkpoint.label} has no config.json, so the output has none")
    elif not _holds_config(plan.files.get(target.part.folder + MODEL_CONFIG), config):
        plan.files[target.part.folder + MODEL_CONFIG] = encode_json(config)
    return report


def _holds_config(file: Content | None, config: dict[str, Any]) -> bool:
    """Whether a copy of `file` would do. Loaders read only plain UTF-8."""
    try:
        return isinstance(file, InputFile) and json.loads(file.read(0, file.size).decode()) == config
    except ValueError:
        return False
