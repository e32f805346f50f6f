"""What `merge` says of its inputs and of the bytes that it wrote."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.compute.measure import total
from adapterctl.diagnoses.rounding import describe_loss
from adapterctl.errors import Code, InputError
from adapterctl.execution.runner import Outcome
from adapterctl.operations.merge.binding import BoundTarget
from adapterctl.operations.merge.job import MergeJob, list_missing_formulas
from adapterctl.operations.merge.report import MergedAdapter, MergeReport, Rounding
from adapterctl.plan.plan import Plan
from adapterctl.plan.steps import Step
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
    folder = job.targets[0].part.checkpoint.folder if job.targets else None
    return MergeReport(
        base=job.base.label,
        base_from_config=job.base.from_config,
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
    if rounding and rounding.dtype == "float32" and job.options.rounding == "stochastic":
        report.notes.append("--rounding stochastic has no effect on float32 weights")
    if loss := _explain_loss(job, plan, outcome):
        report.warnings.append(f"{loss.message}. {loss.hint}")
    return report


def require_update(job: MergeJob, plan: Plan, outcome: Outcome) -> None:
    """Refuses an output that lacks an adapter's update. `--rounding nearest` accepts a loss of part of it."""
    if not any(measure.changed for measure in outcome.measures.values()):
        raise _explain_no_change(job, plan, outcome)
    if job.options.rounding != "nearest" and (loss := _explain_loss(job, plan, outcome)):
        raise loss


def _explain_loss(job: MergeJob, plan: Plan, outcome: Outcome) -> InputError | None:
    for index, share in total(outcome.measures.values()).shares.items():
        if share.is_lost:
            steps = [step for step in plan.steps() if step.merge and step.merge.placements]
            biases = {name: m.shares[index].bias for name, m in outcome.measures.items() if index in m.shares}
            worst = min(steps, key=lambda step: biases.get(step.name, 0.0))
            return InputError(
                f"rounding to {_name_type(job, worst)} {describe_loss(share.survived)} the update of "
                f"{job.adapters[index].label}",
                code=Code.UPDATE_LOST,
                hint=_suggest_remedy(job, worst, outcome),
            )
    return None


def _explain_no_change(job: MergeJob, plan: Plan, outcome: Outcome) -> InputError:
    labels = " and ".join(adapter.label for adapter in job.adapters)
    start = f"merging {labels} changes no value of {job.base.label}"
    rounding = _measure_rounding(job, plan, outcome)
    if rounding and rounding.dtype != "float32":
        worst = next(step for step in plan.steps() if step.name == rounding.worst_tensor)
        return InputError(
            f"{start}: the whole update is lost in rounding to {rounding.dtype}",
            code=Code.UPDATE_LOST,
            hint=_suggest_remedy(job, worst, outcome),
        )
    return InputError(
        f"{start}: the update is zero",
        code=Code.NO_CHANGE,
        hint="B is all zeros until training changes it. Use a trained checkpoint, at a weight other than 0.",
    )


def _measure_rounding(job: MergeJob, plan: Plan, outcome: Outcome) -> Rounding | None:
    overall = total(outcome.measures.values())
    if not overall.update:
        return None
    worst, measure = max(outcome.measures.items(), key=lambda entry: entry[1].relative_error)
    return Rounding(
        dtype=_name_type(job, next(step for step in plan.steps() if step.name == worst)),
        error=overall.relative_error,
        worst_tensor=worst,
        worst_error=measure.relative_error,
        survived=overall.survived,
        method="stochastic" if overall.is_stochastic else "nearest",
        seed=(job.options.seed or 0) if overall.is_stochastic else None,
        stochastic=sum(measure.is_stochastic for measure in outcome.measures.values()),
    )


def _name_type(job: MergeJob, step: Step) -> str:
    return step.slots[0].dtype.name if job.options.quantize in (None, SAME) else str(job.options.quantize)


def _suggest_remedy(job: MergeJob, step: Step, outcome: Outcome) -> str:
    if step.encoder and not step.encoder.takes_draws:
        return (
            f"llama.cpp encodes {step.encoder.name}, and rounds each value back to the level that it had. "
            "Leave out --quantize, use --quantize q8_0, or merge into the floating-point model with "
            "--quantize."
        )
    wider = "leave out --quantize" if step.encoder else "use --dtype float32"
    if outcome.measures[step.name].is_stochastic:
        return f"To keep it, {wider}."
    drawn = "leave out --rounding" if job.options.rounding == "nearest" else "use --rounding stochastic"
    return f"To keep it, {drawn}, or {wider}."
