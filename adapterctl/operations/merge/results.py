"""What `merge` says of its inputs and of the bytes that it wrote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.compute.measure import MOSTLY_KEPT, MOSTLY_LOST, total
from adapterctl.diagnoses.rounding import describe_loss
from adapterctl.errors import Code, InputError
from adapterctl.execution.runner import Outcome
from adapterctl.operations.merge.binding import BoundTarget
from adapterctl.operations.merge.job import MergeJob, list_missing_formulas
from adapterctl.operations.merge.report import MergedAdapter, MergeReport, Rounding
from adapterctl.plan.plan import Plan
from adapterctl.quantization.codecs.gguf import SAME
from adapterctl.tensors import kernel


def describe_inputs(job: MergeJob, bound: Sequence[BoundTarget]) -> MergeReport:
    adapters = [_describe_adapter(*pair) for pair in zip(job.adapters, job.weights, strict=True)]
    if job.engine == "model":
        adapters = [_recount_tensors(e, b.adapter) for e, b in zip(adapters, bound[0].bindings, strict=True)]
    notes = [
        f"{cause}, which the streaming engine has no formula for, so peft merges it"
        for cause in list_missing_formulas(job.adapters)
        if job.options.engine == "auto"
    ]
    folder = job.bases.targets[0].checkpoint.folder if job.bases.targets else None
    return MergeReport(
        base=job.bases.label,
        base_from_config=job.bases.from_config,
        base_commit=folder.commit if folder else None,
        engine=job.engine,
        kernel=kernel.choose_path(),
        adapters=adapters,
        notes=[
            *notes,
        ],
    )


def _describe_adapter(adapter: Adapter, weight: float) -> MergedAdapter:
    saved = len(adapter.saved)
    frozen = (name for name, tensor in adapter.originals.items() if adapter.saved[name].tensor is not tensor)
    left_out = adapter.skipped | dict.fromkeys(frozen, "the frozen original of a saved module")
    total = adapter.tensor_count + len(left_out)
    return MergedAdapter(
        adapter.label,
        weight,
        adapter.dialect.name,
        total,
        adapter.tensor_count - saved,
        saved,
        left_out,
        adapter.checkpoint.chosen_as,
    )


def _recount_tensors(entry: MergedAdapter, adapter: Adapter) -> MergedAdapter:
    """The reader has counted only the tensors that it knows. peft has found a place for all the others."""
    beside = sum(bool(saved.companion) for saved in adapter.saved.values())
    used, saved = len(adapter.checkpoint.tensors.keys() - adapter.skipped.keys()) + beside, len(adapter.saved)
    return replace(entry, tensors=used + len(adapter.skipped), saved=saved, applied=used - saved)


def describe_rounding(job: MergeJob, plan: Plan, outcome: Outcome) -> MergeReport:
    if job.destination.dry_run:
        return MergeReport()
    rounding = _measure_rounding(job, plan, outcome)
    report = MergeReport(
        changed=sum(measure.changed for measure in outcome.measures.values()), rounding=rounding
    )
    if rounding and rounding.method == "stochastic":
        if rounding.dtype == "float32":
            report.notes.append("--rounding stochastic has no effect on float32 weights")
    elif rounding and rounding.error >= MOSTLY_LOST:
        report.warnings.append(
            f"rounding to {rounding.dtype} {describe_loss(rounding.survived)} the update: its error is "
            f"{rounding.error:.0%} of the update's size. {_suggest_remedy(job, rounding)}"
        )
    return report


def require_change(job: MergeJob, plan: Plan, outcome: Outcome) -> None:
    if any(measure.changed for measure in outcome.measures.values()):
        return
    labels = " and ".join(adapter.label for adapter in job.adapters)
    start = f"merging {labels} changes no value of {job.bases.label}"
    rounding = _measure_rounding(job, plan, outcome)
    if rounding and rounding.dtype != "float32":
        raise InputError(
            f"{start}: the whole update is lost in rounding to {rounding.dtype}",
            code=Code.UPDATE_LOST,
            hint=_suggest_remedy(job, rounding),
        )
    raise InputError(
        f"{start}: the update is zero",
        code=Code.NO_CHANGE,
        hint="B is all zeros until training changes it. Use a trained checkpoint, at a weight other than 0.",
    )


def _measure_rounding(job: MergeJob, plan: Plan, outcome: Outcome) -> Rounding | None:
    overall = total(outcome.measures.values())
    if not overall.update:
        return None
    worst, measure = max(outcome.measures.items(), key=lambda entry: entry[1].relative_error)
    dtype = next(step.slots[0].dtype.name for step in plan.steps() if step.name == worst)
    if job.options.quantize not in (None, SAME):
        dtype = str(job.options.quantize)
    return Rounding(
        dtype=dtype,
        error=overall.relative_error,
        worst_tensor=worst,
        worst_error=measure.relative_error,
        survived=overall.survived,
        method=job.options.rounding,
        seed=job.options.rounding_seed,
    )


def _suggest_remedy(job: MergeJob, rounding: Rounding) -> str:
    if job.options.quantize:
        return "Leave out --quantize to keep it."
    if rounding.method == "nearest" and rounding.dtype != "float32" and rounding.survived < MOSTLY_KEPT:
        return "Use --rounding stochastic or --dtype float32 to keep it."
    return "Use --dtype float32 to keep it."
