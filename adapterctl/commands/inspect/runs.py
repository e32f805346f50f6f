"""`inspect RUN`: one row for each checkpoint of a trainer's output folder."""

from __future__ import annotations

import math
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.checks.faults import explain
from adapterctl.checks.values import find_value_faults
from adapterctl.commands.command import reading_files
from adapterctl.commands.inputs import open_named
from adapterctl.commands.inspect.options import InspectOptions
from adapterctl.commands.inspect.report import InspectReport, RunStep
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.containers.runs import SavedStep, find_best_step
from adapterctl.containers.sources import Located
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import Finding, convert_error, note
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import open_base
from adapterctl.storage.files import Folder
from adapterctl.surgery.targets import bind_everywhere


def describe_run(
    run: Folder, steps: list[SavedStep], reading: ReadOptions, options: InspectOptions
) -> InspectReport:
    report = InspectReport()
    reads_values = options.stats or run.path is not None
    if not reads_values:
        note(
            Code.VALUES_UNREAD, "the checkpoints are not on this machine, so only --stats reads their values"
        )
    best = None
    try:
        best = find_best_step(run, steps)[0]
    except InputError as error:
        note(Code.NO_BEST_CHECKPOINT, f"none is marked as the best, because {error.message}")
    for saved in steps:
        row = RunStep(saved.step, saved.folder.label, best=saved is best)
        try:
            row.train_loss, row.eval_loss = saved.train_loss, saved.eval_loss
        except InputError as error:
            row.findings.append(convert_error(row.path, error).with_severity("warning"))
        report.checkpoints.append(_add_weights(row, saved.folder, reading, options, reads_values))
    return report


def _add_weights(
    row: RunStep, folder: Folder, reading: ReadOptions, options: InspectOptions, reads_values: bool
) -> RunStep:
    """A checkpoint that cannot be read, such as one that is still being saved, is a row with a fault."""
    try:
        with reading_files():
            checkpoint, own = open_named(Located(folder.label, folder, None), reading)
            if checkpoint.tensors and detect(checkpoint) is None:
                return row
            adapter = read_adapter(checkpoint, own)
            findings = explain(
                adapter, [*adapter.faults, *(find_value_faults(adapter) if reads_values else ())]
            )
            norm = _measure_adapter(adapter) if reads_values else None
    except AdapterctlError as error:
        if isinstance(error, UsageError) or error.code.startswith("hub-"):
            raise
        return replace(row, findings=[*row.findings, convert_error(row.path, error)])
    return replace(row, update_norm=norm, findings=row.findings + findings + _find_misfits(adapter, options))


def _measure_adapter(adapter: Adapter) -> float | None:
    norms = parallel_map(measure_update_norm, list(adapter.updates.values()))
    known = [norm for norm in norms if norm is not None]
    return math.hypot(*known) if known else None


def _find_misfits(adapter: Adapter, options: InspectOptions) -> list[Finding]:
    if options.base is None:
        return []
    base = open_base(options.base, [adapter], options.revision)
    return explain(
        adapter,
        [fault for _, binding in bind_everywhere(adapter, base) for fault in binding.faults],
        base.label,
    )
