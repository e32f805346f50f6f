"""`check --merged`: audit a merge that any tool made."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.adapters.adapter import Adapter
from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.faults import explain, require_sound
from adapterctl.checks.merged import MergeAudit, check_merged_config, check_side_files
from adapterctl.checks.rounding import find_working_dtype
from adapterctl.commands.check.options import CheckOptions
from adapterctl.commands.check.outputs import Trial, compare_outputs
from adapterctl.commands.check.prompts import read_prompts
from adapterctl.commands.check.report import CheckReport, WeightAudit
from adapterctl.compute.audit import Audit
from adapterctl.containers.opening import Located, Source, locate
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import keep_log, list_logged, log, note, warn
from adapterctl.execution.working import map_with_progress
from adapterctl.models.model import open_model
from adapterctl.plan.merged_model import fold_bindings
from adapterctl.plan.steps import Step
from adapterctl.quantization import decode_base
from adapterctl.surgery.merge.residual import is_recomputable, remove_initial_values
from adapterctl.surgery.targets import list_targets, open_merge_base


def audit_merge(
    merged: Source,
    adapters: Sequence[Adapter],
    weights: Sequence[float],
    options: CheckOptions,
) -> CheckReport:
    """Call it once the findings about the adapters themselves are logged."""
    if any(finding.severity == "error" and finding.command is None for finding in list_logged()):
        warn(Code.NOT_CHECKED, f"{merged} was not audited, because of the errors in the adapter")
        return CheckReport()
    for adapter in adapters:
        may_be_residual = options.residual_base or is_recomputable(adapter)
        require_sound(adapter, allow=[Code.RESIDUAL_BASE] if may_be_residual else [])
    base = open_merge_base(options.base, list(adapters), options.revision, options.trust_remote_code)
    targets = list_targets(base, adapters)
    report = CheckReport(weights=[])
    if base.from_config:
        note(Code.INPUT_CHOSEN, f"the base is {base.label}, which the adapter's config names")
    folder, file_name = locate(merged)
    chats = read_prompts(options.prompts) if options.run else []
    if options.run and any(
        target.part.folder or not target.part.checkpoint.owns_folder for target in targets
    ):
        raise UnsupportedError(
            f"--run loads models with transformers, and {base.label} is not the folder of one",
            code=Code.CANNOT_RUN,
            hint="Leave out --run.",
        )
    for target in targets:
        lookup = Lookup(decode_base(target.part))
        bindings = [
            bind(adapter, lookup, weight) for adapter, weight in zip(target.adapters, weights, strict=True)
        ]
        if unbound := [f for b in bindings for f in explain(b.adapter, b.faults, lookup.base.label)]:
            log(unbound)
            continue
        for binding in bindings:
            if is_recomputable(binding.adapter) and not options.residual_base:
                remove_initial_values(binding, lookup)
        place = folder.sub(target.part.folder.rstrip("/")) if target.part.folder else folder
        result = Lookup(open_model(Located(merged, place, file_name)).decoded)
        if options.run and result.base.checkpoint.header:
            raise UnsupportedError(
                f"--run loads models with transformers, and {result.base.label} is a GGUF file",
                code=Code.CANNOT_RUN,
                hint="Leave out --run.",
            )
        with keep_log():
            model = fold_bindings(bindings, lookup, find_working_dtype(lookup))
        report.weights = [*(report.weights or ()), *_audit_tensors(model.steps, lookup, result, options.jobs)]
        log(check_merged_config(model.config, lookup.base, result.base))
        if not target.part.folder:
            trained = [adapter.checkpoint for adapter in adapters]
            log(check_side_files(trained, lookup.base, result.base))
        if options.run:
            trial = Trial(
                target.part.checkpoint, target.adapters, weights, model, result.base.checkpoint, chats
            )
            report.run = compare_outputs(trial, options)
    return report


def _audit_tensors(steps: list[Step], base: Lookup, merged: Lookup, jobs: int | None) -> list[WeightAudit]:
    auditor = MergeAudit(steps, base, merged)
    sizes = [step.nbytes for step in steps]
    results = map_with_progress(f"auditing {merged.base.label}", auditor.judge, steps, sizes, jobs)
    weights = [
        WeightAudit(step.name, result.verdict, result.times)
        for step, result in zip(steps, results, strict=True)
        if isinstance(result, Audit)
    ]
    log(auditor.findings(steps, results))
    return weights
