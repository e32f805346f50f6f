"""`diff`: how two checkpoints differ."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.checks.faults import require_sound
from adapterctl.commands.command import command
from adapterctl.commands.diff.options import DiffOptions
from adapterctl.commands.diff.report import DiffReport
from adapterctl.commands.diff.tensors import compare_tensors, pair_weights
from adapterctl.commands.diff.updates import compare_settings, compare_updates
from adapterctl.commands.inputs import make_read_options, make_selection, open_named, require_run
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import Located, Source, locate
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import Code
from adapterctl.errors.findings import warn
from adapterctl.models.model import is_pipeline_folder, open_model
from adapterctl.text import as_argument, command_line

# Folding a scale into float32 factors moves an update by less than this.
_UPDATE_RTOL = 1e-6
# The most embedding tables that peft saves with an adapter alone.
_SAVED_TABLES = 4
_OPAQUE = (Code.PROMPT_METHOD, Code.NO_FORMULA, Code.NOT_MERGEABLE)


@command(DiffOptions)
def diff(options: DiffOptions) -> DiffReport:
    """Compare two models tensor by tensor, or two adapters by each module's effective update."""
    reading, selection = make_read_options(options, one_of_several=True), make_selection(options)
    opened = [_open_input(source, reading, options.revision) for source in (options.a, options.b)]
    a, b = (checkpoint for checkpoint, _ in opened)
    require_run(reading, [a, b])
    report = DiffReport(a=a.label, b=b.label)
    update_rtol = _UPDATE_RTOL if options.rtol is None else options.rtol
    adapters = []
    if detect(a) and detect(b):
        adapters = [read_adapter(checkpoint, own, selection) for checkpoint, own in opened]
    if adapters and not any(fault.code in _OPAQUE for adapter in adapters for fault in adapter.faults):
        for adapter in adapters:
            require_sound(adapter, allow=[Code.RESIDUAL_BASE, Code.MISSING_HEAD, Code.ZERO_ALPHA])
        selection.require_all_used()
        tensors, paired = compare_updates(adapters[0], adapters[1], options.atol, update_rtol, options.jobs)
    else:
        _warn_of_adapter_beside_model([a, b])
        tensors, paired = pair_weights(a, b, selection), DiffReport()
        report.changed += compare_settings(*adapters) if adapters else []
        selection.require_all_used()
    reading.reweighting.require_all_used()
    rtol = update_rtol if paired.updates else options.rtol or 0.0
    compared = compare_tensors(tensors, options.atol, rtol, options.jobs)
    return replace(report.including(paired, compared), same=paired.same + compared.same)


def _open_input(source: Source, reading: ReadOptions, revision: str | None) -> tuple[Checkpoint, ReadOptions]:
    folder, file_name = locate(source, revision)
    if is_pipeline_folder(folder, file_name):
        return open_model(Located(source, folder, file_name)).as_checkpoint(decoded=True), reading
    return open_named(source, reading, revision)


def _warn_of_adapter_beside_model(checkpoints: list[Checkpoint]) -> None:
    """A model that peft has wrapped may well be compared with a plain one."""
    adapters, models = ([c for c in checkpoints if bool(detect(c)) == kind] for kind in (True, False))
    if len(adapters) != 1 or sum(".base_layer." in key for key in adapters[0].tensors) > _SAVED_TABLES:
        return
    adapter, model = (as_argument(side[0].label) for side in (adapters, models))
    warn(
        Code.ADAPTER_AND_MODEL,
        f"{adapter} is an adapter and {model} is a model. To see whether the model holds its update, run: "
        + command_line("check", adapter, "--base", "BASE", "--merged", model),
    )
