"""The streaming engine of `merge`: bind, plan, and write tile by tile."""

from __future__ import annotations

from adapterctl.binding.base import CONFIG_NAME, Base, stored_base
from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.binding.quantized import decoded
from adapterctl.diagnoses.faults import require_sound
from adapterctl.operations.merge_job import MergeJob, MergeReport
from adapterctl.operations.merge_output import add_side_files, start_plan, write_merged
from adapterctl.operations.merge_quantized import as_trained, quantize_model
from adapterctl.operations.pipelines import Target
from adapterctl.plan.merged_model import merged_model
from adapterctl.plan.plan import Plan
from adapterctl.plan.steps import Copy, Merge


def merge_streaming(job: MergeJob, report: MergeReport) -> None:
    plan = start_plan(job, report)
    for target in job.bases.targets:
        _add_target(plan, job, target, report)
    write_merged(plan, job, report)


def _add_target(plan: Plan, job: MergeJob, target: Target, report: MergeReport) -> None:
    base = as_trained(decoded(_base(target)), job, report)
    lookup = Lookup(base)
    bindings = [
        bind(adapter, lookup, weight) for adapter, weight in zip(target.adapters, job.weights, strict=True)
    ]
    for binding in bindings:
        require_sound(binding.adapter, binding.faults, base.label)
        report.notes += [
            f"{binding.adapter.label} binds after a change of prefix: {move}" for move in binding.moves
        ]
    model = merged_model(bindings, lookup, job.dtype)
    report.notes += base.notes + model.notes
    report.warnings += model.warnings
    report.added += model.added
    for step in model.steps:
        report.copied += isinstance(step.recipe, Copy)
        if isinstance(step.recipe, Merge):
            report.updated += bool(step.recipe.placements)
            report.replaced += step.recipe.original is not None
    if job.quantize:
        quantize_model(model, lookup, job, report)
    like = None if job.destination.is_file else target.checkpoint
    plan.add_model(model.steps, like=like, max_shard_size=job.max_shard_size, folder=target.folder)
    add_side_files(plan, job, target, model.config, report)


def _base(target: Target) -> Base:
    base = stored_base(target.checkpoint)
    for adapter in target.adapters:
        # LLaVA adds a projector to a text-only base, and saves the whole model's config with the adapter.
        if any(saved.companion == "non_lora_trainables.bin" for saved in adapter.saved.values()):
            trained = adapter.checkpoint.side_json(CONFIG_NAME) or base.config
            quantization = {key: value for key, value in base.config.items() if key == "quantization_config"}
            base.config = {
                key: value for key, value in trained.items() if key != "quantization_config"
            } | quantization
    return base
