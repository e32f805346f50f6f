"""The streaming engine of `merge`: bind, plan, and write tile by tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from adapterctl.architectures.base import CONFIG_NAME, Base, stored_base
from adapterctl.binding.bind import Binding, bind
from adapterctl.binding.lookup import Lookup
from adapterctl.diagnoses.beside import overwrite_findings, unread_findings
from adapterctl.diagnoses.effect import merge_warnings
from adapterctl.diagnoses.faults import require_sound
from adapterctl.diagnoses.finding import Finding, as_error
from adapterctl.diagnoses.fit import vocabulary_findings
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.operations.merge.job import MergeJob, MergeReport
from adapterctl.operations.merge.output import add_side_files, start_plan, write_merged
from adapterctl.operations.merge.quantized import as_trained, describe_base, quantize_model
from adapterctl.operations.merge.residual import is_recomputable, remove_initial_values
from adapterctl.operations.pipelines import Target
from adapterctl.plan.merged_model import merged_model
from adapterctl.plan.plan import Plan
from adapterctl.plan.steps import Copy, Merge
from adapterctl.quantization import decoded

BindAll = Callable[[Target, Lookup], list[Binding]]


def merge_streaming(job: MergeJob, report: MergeReport, bind_all: BindAll | None = None) -> None:
    """The model engine passes `bind_all`, and shares everything else."""
    plan = start_plan(job)
    for target in job.bases.targets:
        _add_target(plan, job, target, report, bind_all)
    write_merged(plan, job, report)


def _add_target(
    plan: Plan, job: MergeJob, target: Target, report: MergeReport, bind_all: BindAll | None
) -> None:
    base = as_trained(decoded(_base(target, report)), job, report)
    lookup = Lookup(base)
    pairs = zip(target.adapters, job.weights, strict=True)
    bindings = bind_all(target, lookup) if bind_all else [bind(a, lookup, weight) for a, weight in pairs]
    for binding in bindings:
        require_sound(binding.adapter, binding.faults, base.label)
        if is_recomputable(binding.adapter) and not job.residual_base:
            remove_initial_values(binding, lookup)
            report.notes.append(
                f"the {binding.adapter.initialisation} initial values are taken out of the base first"
            )
        report.notes += [
            f"{binding.adapter.label} binds after a change of prefix: {move}" for move in binding.moves
        ]
    for doubt in _doubts(bindings, lookup, job):
        texts = report.notes if doubt.severity == "note" else report.warnings
        texts.append(f"{doubt.path}: {doubt.message}. {doubt.hint}")
    model = merged_model(bindings, lookup, job.dtype)
    report.notes += base.notes + model.notes
    report.warnings += model.warnings
    report.added += model.added
    for step in model.steps:
        report.copied += isinstance(step.recipe, Copy)
        if isinstance(step.recipe, Merge):
            report.updated += bool(step.recipe.placements)
            report.replaced += step.recipe.original is not None
    describe_base(model, base, job, report)
    if job.quantize:
        quantize_model(model, lookup, job, report)
    plan.add_model(
        model.steps, like=target.checkpoint, max_shard_size=job.max_shard_size, folder=target.folder
    )
    add_side_files(plan, job, target, model.config, report)


def _doubts(bindings: list[Binding], lookup: Lookup, job: MergeJob) -> Iterator[Finding]:
    """What `check` would say and the user should hear. Weights that hold their update already are refused."""
    yield from merge_warnings(bindings, job.weights, lookup, not job.destination.dry_run)
    for binding in bindings:
        yield from vocabulary_findings(binding, lookup)
        yield from unread_findings(binding.adapter)
        if job.destination.dry_run:
            continue
        yield from overwrite_findings(binding, lookup)
        if binding.adapter.dialect.may_be_merged:
            from adapterctl.diagnoses.merged import already_merged

            for finding in already_merged(binding, lookup):
                if finding.severity == "error":
                    raise as_error([finding])
                yield finding


def _base(target: Target, report: MergeReport) -> Base:
    base = stored_base(target.checkpoint)
    for adapter in target.adapters:
        # LLaVA adds a projector to a text-only base, and saves the whole model's config with the adapter.
        if any(saved.companion == LLAVA_NAME for saved in adapter.saved.values()):
            if adapter.checkpoint.side_json(CONFIG_NAME) is None:
                report.warnings.append(
                    f"{adapter.label} has no config.json beside {LLAVA_NAME}, so the output keeps the "
                    "base's, which may not build the projector"
                )
            trained = adapter.checkpoint.side_json(CONFIG_NAME) or base.config
            quantization = {key: value for key, value in base.config.items() if key == "quantization_config"}
            base.config = {
                key: value for key, value in trained.items() if key != "quantization_config"
            } | quantization
    return base
