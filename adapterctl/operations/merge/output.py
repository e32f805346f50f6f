"""What both merge engines do around the weights: the other files, and the verdict on the result."""

from __future__ import annotations

import json
from typing import Any

from adapterctl.architectures.base import CONFIG_NAME
from adapterctl.compute.measure import MOSTLY_LOST, total
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.execution.runner import Outcome
from adapterctl.operations.merge.job import MergeJob, MergeReport, Rounding
from adapterctl.operations.pipelines import Target
from adapterctl.operations.writing import write
from adapterctl.plan.carrying import carry_files, carry_into_model, carry_model, leave_out_adapter
from adapterctl.plan.plan import Content, Plan
from adapterctl.quantization import QUANTIZATION_FILES
from adapterctl.storage.files import InputFile
from adapterctl.storage.text import json_bytes


def start_plan(job: MergeJob) -> Plan:
    inputs = [*(adapter.checkpoint for adapter in job.adapters), *(t.checkpoint for t in job.bases.targets)]
    plan = Plan(inputs, single_file=job.destination.is_file)
    if plan.single_file and job.bases.passed.files:
        raise UsageError(
            f"{job.destination.label} names one file, and {job.bases.label} is a pipeline",
            hint="Name a folder with -o.",
        )
    carry_files(plan, job.bases.passed)
    return plan


def add_side_files(
    plan: Plan, job: MergeJob, target: Target, config: dict[str, Any], report: MergeReport
) -> None:
    carry_model(plan, target.checkpoint, target.folder)
    adapters = [adapter.checkpoint for adapter in job.adapters]
    if target.folder:
        for adapter in adapters:
            leave_out_adapter(plan, adapter, "a pipeline has no place for it")
    else:
        report.notes += carry_into_model(plan, adapters, config)
    for name in QUANTIZATION_FILES:
        plan.leave_out(target.folder + name, "the base's quantization settings")
    if plan.single_file:
        if config and config != target.checkpoint.side_json(CONFIG_NAME):
            report.warnings.append(
                "the result needs changes to config.json, which a lone file does not carry"
            )
    elif not config:
        report.warnings.append(f"{target.checkpoint.label} has no config.json, so the output has none")
    elif not _holds(plan.files.get(target.folder + CONFIG_NAME), config):
        plan.files[target.folder + CONFIG_NAME] = json_bytes(config)


def _holds(file: Content | None, config: dict[str, Any]) -> bool:
    """Whether a copy of `file` would do. Loaders read only plain UTF-8."""
    try:
        return isinstance(file, InputFile) and json.loads(file.read(0, file.size).decode()) == config
    except ValueError:
        return False


def write_merged(plan: Plan, job: MergeJob, report: MergeReport) -> None:
    def verify(outcome: Outcome) -> None:
        report.changed = sum(measure.changed for measure in outcome.measures.values())
        overall = total(outcome.measures.values())
        if overall.update:
            worst, measure = max(outcome.measures.items(), key=lambda entry: entry[1].relative_error)
            stored_as = report.quantization or next(
                s.slots[0].dtype.name for s in plan.steps() if s.name == worst
            )
            report.rounding = Rounding(
                stored_as,
                overall.relative_error,
                worst,
                measure.relative_error,
                overall.kept / overall.update,
            )
        if not report.changed:
            raise _no_change(job, report.rounding)
        if report.rounding and report.rounding.error >= MOSTLY_LOST:
            remedy = "Leave out --quantize" if report.quantization else "Use --dtype float32"
            drowned = report.quantization and report.rounding.survived >= MOSTLY_LOST
            fate = "adds much noise to" if drowned else "loses most of"
            report.warnings.append(
                f"rounding to {report.rounding.dtype} {fate} the update: its error is "
                f"{report.rounding.error:.0%} of the update's size. {remedy} to keep it."
            )

    write(plan, job.destination, report, verify)


def _no_change(job: MergeJob, rounding: Rounding | None) -> InputError:
    labels = " and ".join(adapter.label for adapter in job.adapters)
    start = f"merging {labels} changes no value of {job.bases.label}"
    if rounding and rounding.dtype != "float32":
        return InputError(
            f"{start}: the whole update is lost in rounding to {rounding.dtype}",
            code=Code.UPDATE_LOST,
            hint=f"{'Leave out --quantize' if job.quantize else 'Use --dtype float32'} to keep it.",
        )
    return InputError(
        f"{start}: the update is zero",
        code=Code.NO_CHANGE,
        hint="B is all zeros until training changes it. Use a trained checkpoint, at a weight other than 0.",
    )
