"""`check`: everything that is wrong with some adapters, or with a merge of them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.commands.check.adapter import check_adapter
from adapterctl.commands.check.merged import audit_merge, open_claim
from adapterctl.commands.check.model import check_model
from adapterctl.commands.check.options import CheckOptions
from adapterctl.commands.check.outputs import rank_checkpoints
from adapterctl.commands.check.report import Checked, CheckReport
from adapterctl.commands.command import command, reading_files
from adapterctl.commands.inputs import (
    locate_step,
    make_read_options,
    make_selection,
    split_weights,
)
from adapterctl.commands.options import list_allowed
from adapterctl.compute.worker import check_device
from adapterctl.containers.sources import Source, has_weights, list_library, list_steps, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.registry import is_plain_model, read_adapter
from adapterctl.errors import AdapterctlError, Code, UsageError
from adapterctl.errors.findings import allowing, convert_error, is_allowed, keep_log, list_logged, log
from adapterctl.models.model import open_model
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG


@command(CheckOptions)
def check(options: CheckOptions) -> CheckReport:
    """Diagnose adapters, models, or all those of a run folder. With `merged`, audit the adapters' merge."""
    check_device(options.device)
    with keep_log() as findings:
        report = _check_paths(options) if options.merged is None else _check_merged(options.merged, options)
    is_residual = options.residual_base or report.weights is not None
    log(
        finding
        for finding in findings
        if not (is_residual and finding.code == Code.RESIDUAL_BASE and finding.severity != "error")
    )
    return replace(report, strict=options.strict)


def _check_paths(options: CheckOptions) -> CheckReport:
    selection = make_selection(options)
    sources = [
        (member, weight)
        for source, weight in split_weights(options.paths)
        for member in list_library(source, options.revision).values() or [source]
    ]
    reading = make_read_options(options, one_of_several=len(sources) > 1)
    rows = [(*row, w) for source, w in sources for row in _check_source(source, reading, selection, options)]
    report = CheckReport(checked=[row for row, _, _ in rows])
    errors = [finding for finding in list_logged() if finding.severity == "error"]
    if not errors:
        selection.require_all_used()
    if options.run:
        broken = {one.path for one in errors if not (one.command or is_allowed(one.code))}
        if sound := [(row, one, w) for row, one, w in rows if one and row.path not in broken]:
            report.run = rank_checkpoints(sound, options)
        elif not broken:
            raise UsageError("--run needs an adapter", hint="Write `check ADAPTER --merged MODEL --run`.")
    return report


def _check_merged(source: Source, options: CheckOptions) -> CheckReport:
    merged = open_model(source)
    claim = open_claim(options, merged)
    with allowing(list_allowed(claim.options)):
        checked = [check_adapter(adapter, claim.options) for adapter in claim.adapters]
        for finding in (one for one in list_logged() if one.severity == "error" and is_allowed(one.code)):
            finding.severity = "warning"
    return replace(audit_merge(merged, claim), checked=checked)


def _check_source(
    source: Source, reading: ReadOptions, selection: Selection, options: CheckOptions
) -> Iterator[tuple[Checked, Adapter | None]]:
    """An adapter that cannot be read is a finding, so that the others are still checked."""
    folder, file_name, _ = locate_step(source, reading, options.revision)
    places = [] if file_name else list(_find_adapter_folders(folder, reading.adapter_name))
    for place in places or [folder]:
        label = os.path.join(place.label, file_name) if file_name else place.label
        named = place is not folder and os.path.basename(place.label) == reading.adapter_name
        try:
            with reading_files():
                checkpoint = open_in(place, file_name)
                if is_plain_model(checkpoint) and options.base is None:
                    yield check_model(checkpoint, options), None
                    continue
                names = [] if reading.adapter_name else adapter_names(checkpoint.tensors)
                several = [replace(reading, adapter_name=name) for name in names if len(names) > 1]
                one = replace(reading, adapter_name=None) if named else reading
                adapters = [read_adapter(checkpoint, own, selection) for own in several or [one]]
        except AdapterctlError as error:
            if isinstance(error, UsageError) or error.code.startswith("hub-"):
                raise
            log([convert_error(label, error)])
            yield Checked(label), None
        else:
            yield from ((check_adapter(adapter, options), adapter) for adapter in adapters)


def _find_adapter_folders(folder: Folder, name: str | None) -> Iterator[Folder]:
    """A run's own adapter, its named adapters, and the same for each `checkpoint-N`."""
    inner = folder.folders()
    if name in inner and name is not None:
        yield folder.sub(name)
    elif has_weights(folder) or folder.has(ADAPTER_CONFIG):
        yield folder
    steps = [saved.folder.name for saved in list_steps(folder)]
    for sub in inner if name is None else ():
        if sub not in steps and not sub.startswith(".") and _is_adapter_folder(folder.sub(sub)):
            yield folder.sub(sub)
    for sub in steps:
        yield from list(_find_adapter_folders(folder.sub(sub), name)) or [folder.sub(sub)]


def _is_adapter_folder(folder: Folder) -> bool:
    return folder.has(ADAPTER_CONFIG) or folder.has("pytorch_lora_weights.safetensors")
