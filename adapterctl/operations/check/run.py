"""`check`: everything that is wrong with some adapters, or with a merge of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.opening import Source, has_weights, locate, open_in
from adapterctl.diagnoses.beside import overwrite_findings, unread_findings
from adapterctl.diagnoses.effect import effect_findings, merge_obstacles
from adapterctl.diagnoses.faults import defer_repairs, explain, offer
from adapterctl.diagnoses.finding import Finding
from adapterctl.diagnoses.fit import misplaced, naming_findings, orientation_findings, vocabulary_findings
from adapterctl.diagnoses.runtimes import (
    RUNTIMES,
    Subject,
    runtime_findings,
    special_scales,
    vllm_max_lora_rank,
)
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.config import CONFIG_NAME
from adapterctl.dialects.peft.fields import PROMPT_METHODS
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import AdapterctlError, Code, UsageError
from adapterctl.operations.bases import bind_everywhere
from adapterctl.operations.command import operation, reading_files
from adapterctl.operations.inputs import Names, Weighted, chosen, open_named, read_options, weighted
from adapterctl.operations.report import Report
from adapterctl.plan.merged_model import merged_model
from adapterctl.storage.files import Folder

if TYPE_CHECKING:
    from adapterctl.diagnoses.merged import WeightAudit

_CHECKPOINT = re.compile(r"checkpoint-(\d{1,15})")


@dataclass
class Checked:
    path: str
    name: str | None = None
    """The adapter's name, where its keys carry one."""
    modules: int = 0
    bound: int | None = None
    """The modules that the loader would find in the base; null without one."""
    max_lora_rank: int | None = None
    """With `--for vllm`: the least value of vLLM's flag that admits it."""


@dataclass(kw_only=True)
class CheckReport(Report):
    strict: bool = False
    checked: list[Checked] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    weights: list[WeightAudit] | None = None
    """With `--merged`: each updated tensor."""

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(finding.severity in failing for finding in self.findings)


@dataclass
class _Job:
    base: Source | None
    revision: str | None
    runtime: str | None
    reads_values: bool
    report: CheckReport


@operation
def check(
    paths: Weighted | Sequence[Weighted],
    *,
    base: Source | None = None,
    merged: Source | None = None,
    residual_base: bool = False,
    for_: str | None = None,
    strict: bool = False,
    headers_only: bool = False,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    jobs: int | None = None,
) -> CheckReport:
    """Diagnose adapters, or every adapter of a run folder. With `merged`, they are those merged into it."""
    if merged is not None and headers_only:
        raise UsageError("--merged reads values, which --headers-only forbids", hint="Drop one of them.")
    sources = weighted(paths)
    options = replace(
        read_options(adapter_name, alpha, config, ignore_field), one_of_several=len(sources) > 1
    )
    report = CheckReport(strict=strict)
    job = _Job(base, revision, for_ and chosen("--for", for_, RUNTIMES), not headers_only, report)
    if merged is not None:
        from adapterctl.operations.check.merged import audit_merge

        adapters = [read_adapter(*open_named(source, options, revision)) for source, _ in sources]
        for adapter in adapters:
            _check(adapter, job)
        audit_merge(
            adapters, [weight for _, weight in sources], base, merged, residual_base, revision, jobs, report
        )
    else:
        for adapter in (adapter for source, _ in sources for adapter in _adapters(source, options, job)):
            _check(adapter, job)
    if residual_base:
        report.findings = [finding for finding in report.findings if finding.code != Code.RESIDUAL_BASE]
    return report


def _adapters(source: Source, options: ReadOptions, job: _Job) -> Iterator[Adapter]:
    """One that cannot be read is a finding, so that the others are still checked."""
    folder, file_name = locate(source, job.revision)
    for place in (
        (folder,) if file_name else list(_adapter_folders(folder, options.adapter_name)) or (folder,)
    ):
        label = os.path.join(place.label, file_name) if file_name else place.label
        named = place is not folder and os.path.basename(place.label) == options.adapter_name
        try:
            with reading_files():
                checkpoint = open_in(place, file_name)
                names = [] if options.adapter_name else adapter_names(checkpoint.tensors)
                several = [replace(options, adapter_name=name) for name in names if len(names) > 1]
                one = replace(options, adapter_name=None) if named else options
                read = [read_adapter(checkpoint, own) for own in several or [one]]
        except UsageError:
            raise
        except AdapterctlError as error:
            if error.code.startswith("hub-"):
                raise
            job.report.checked.append(Checked(label))
            job.report.findings.append(_from_error(label, error))
        else:
            yield from read


def _adapter_folders(folder: Folder, name: str | None) -> Iterator[Folder]:
    """A run's own adapter, its named adapters, and the same for each `checkpoint-N`."""
    inner = folder.folders()
    if name in inner and name is not None:
        yield folder.sub(name)
    elif has_weights(folder) or folder.has(CONFIG_NAME):
        yield folder
    steps = {sub: int(found[1]) for sub in inner if (found := _CHECKPOINT.fullmatch(sub))}
    for sub in inner if name is None else ():
        if sub not in steps and not sub.startswith(".") and _is_adapter_folder(folder.sub(sub)):
            yield folder.sub(sub)
    for sub in sorted(steps, key=steps.__getitem__):
        yield from list(_adapter_folders(folder.sub(sub), name)) or [folder.sub(sub)]


def _is_adapter_folder(folder: Folder) -> bool:
    return folder.has(CONFIG_NAME) or folder.has("pytorch_lora_weights.safetensors")


def _check(adapter: Adapter, job: _Job) -> None:
    entry = Checked(adapter.label, adapter.name, len(adapter.updates))
    job.report.checked.append(entry)
    job.report.notes += adapter.notes
    findings = [*explain(adapter), *unread_findings(adapter)]
    if job.reads_values:
        from adapterctl.diagnoses.values import value_faults

        adapter.checkpoint.download()
        findings += explain(adapter, value_faults(adapter))
    bound = []
    if job.base is not None and adapter.method in PROMPT_METHODS:
        findings += _prompt_against_base(adapter, job)
    elif job.base is not None:
        bound = bind_everywhere(adapter, job.base, job.revision)[1]
    for lookup, binding in bound:
        findings += _against_base(binding, lookup, job)
        found = binding.names.keys() & binding.adapter.updates.keys()
        entry.bound = (entry.bound or 0) + len(found - misplaced(binding, lookup, job.runtime).keys())
    if job.base is None and adapter.dialect.may_be_merged and adapter.saved:
        from adapterctl.diagnoses.merged import maybe_merged

        findings.append(maybe_merged(adapter.label))
    if job.runtime:
        findings += runtime_findings(
            job.runtime, Subject(adapter, bound[0] if bound else None, job.reads_values)
        )
        entry.max_lora_rank = vllm_max_lora_rank(adapter) if job.runtime == "vllm" else None
    elif (scales := special_scales(adapter)) and any(u.scale != 1 for u in adapter.updates.values()):
        message = "its scale is not alpha over rank, which some loaders assume"
        finding = Finding(Code.SPECIAL_SCALE, adapter.label, message, scales, "To make all loaders agree:")
        findings.append(offer(finding, adapter, "remap-keys", "--fold-scale"))
    defer_repairs(findings)
    job.report.findings += findings


def _prompt_against_base(adapter: Adapter, job: _Job) -> Iterator[Finding]:
    from adapterctl.operations.load_prefix.inputs import open_inputs

    if any(fault.code == Code.WRAPPED_KEYS for fault in adapter.faults):
        return
    try:
        open_inputs(adapter.label, job.base, ReadOptions(), job.revision, Selection())
    except AdapterctlError as error:
        if error.code.startswith(("hub-", Code.NOT_FOUND)):
            raise
        yield _from_error(adapter.label, error)


def _against_base(binding: Binding, lookup: Lookup, job: _Job) -> Iterator[Finding]:
    adapter = binding.adapter
    for finding in explain(adapter, binding.faults, lookup.base.label):
        # These stop a merge, not a loader.
        yield (
            finding.with_severity("note")
            if finding.code in (Code.MISSING_BIAS, Code.AMBIGUOUS_ORIENTATION, Code.MIXED_LAYERS)
            else finding
        )
    if binding.faults:
        return
    yield from naming_findings(binding, lookup, job.runtime)
    yield from orientation_findings(binding, lookup)
    yield from effect_findings(binding, lookup, job.reads_values)
    if not job.reads_values:
        return
    from adapterctl.diagnoses.merged import already_merged
    from adapterctl.diagnoses.rounding import rounding_findings

    yield from vocabulary_findings(binding, lookup)
    if not job.runtime:  # Whether a runtime reads a saved table at all is a finding of its own.
        yield from (found for found in overwrite_findings(binding, lookup) if found.severity != "note")
    yield from already_merged(binding, lookup)
    yield from merge_obstacles([binding], lookup)
    try:
        yield from rounding_findings(adapter.label, merged_model([binding], lookup, None).steps)
    except AdapterctlError as error:
        if error.code != Code.VOCABULARY_MISMATCH:
            raise
        yield _from_error(adapter.label, error)


def _from_error(label: str, error: AdapterctlError) -> Finding:
    message = error.message.removeprefix(f"{label}: ")
    return Finding(error.code, label, message, error.details, error.hint).with_severity("error")
