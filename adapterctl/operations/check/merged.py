"""`check --merged`: audit a merge that any tool made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.base import stored_base
from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.compute.audit import Audit
from adapterctl.containers.opening import Source, locate, open_in
from adapterctl.diagnoses.faults import explain, require_sound
from adapterctl.diagnoses.merged import MergeAudit, WeightAudit, config_findings, side_file_findings
from adapterctl.errors import Code
from adapterctl.execution.progress import tracking
from adapterctl.execution.workers import parallel_map
from adapterctl.operations.bases import open_bases
from adapterctl.operations.merge.residual import is_recomputable, remove_initial_values
from adapterctl.plan.merged_model import merged_model
from adapterctl.plan.steps import Step
from adapterctl.quantization import decoded

if TYPE_CHECKING:
    from adapterctl.operations.check.run import CheckReport


def audit_merge(
    adapters: Sequence[Adapter],
    weights: Sequence[float],
    base: Source | None,
    merged: Source,
    residual_base: bool,
    revision: str | None,
    jobs: int | None,
    report: CheckReport,
) -> None:
    if any(finding.severity == "error" and finding.command is None for finding in report.findings):
        report.warnings.append(f"{merged} was not audited, because of the errors in the adapter")
        return
    for adapter in adapters:
        require_sound(adapter, allow=[Code.RESIDUAL_BASE] * (residual_base or is_recomputable(adapter)))
    bases = open_bases(base, adapters, revision)
    report.notes += [f"the base is {bases.label}, which the adapter's config names"] * bases.from_config
    folder, file_name = locate(merged)
    report.weights = []
    for target in bases.targets:
        lookup = Lookup(decoded(stored_base(target.checkpoint)))
        bindings = [
            bind(adapter, lookup, weight) for adapter, weight in zip(target.adapters, weights, strict=True)
        ]
        if unbound := [f for b in bindings for f in explain(b.adapter, b.faults, lookup.base.label)]:
            report.findings += [finding for finding in unbound if finding not in report.findings]
            continue
        for binding in bindings:
            if is_recomputable(binding.adapter) and not residual_base:
                remove_initial_values(binding, lookup)
        place = folder.sub(target.folder.rstrip("/")) if target.folder else folder
        result = Lookup(decoded(stored_base(open_in(place, file_name, prefer="model"))))
        model = merged_model(bindings, lookup, None)
        _audit(model.steps, lookup, result, jobs, report)
        report.findings += config_findings(model.config, lookup.base, result.base)
        if not target.folder:
            trained = [adapter.checkpoint for adapter in adapters]
            report.findings += side_file_findings(trained, lookup.base, result.base)


def _audit(steps: list[Step], base: Lookup, merged: Lookup, jobs: int | None, report: CheckReport) -> None:
    for lookup in (base, merged):
        lookup.base.checkpoint.download()
    auditor = MergeAudit(steps, base, merged)
    with tracking(f"auditing {merged.base.label}", sum(step.nbytes for step in steps)) as progress:

        def judge(step: Step) -> Audit | str | None:
            result = auditor.judge(step)
            progress.advance(step.nbytes)
            return result

        results = parallel_map(judge, steps, jobs)
    report.findings += auditor.findings(steps, results)
    report.weights = (report.weights or []) + [
        WeightAudit(step.name, result.verdict, result.times)
        for step, result in zip(steps, results, strict=True)
        if isinstance(result, Audit)
    ]
