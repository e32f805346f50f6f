"""`check`: everything that is wrong with some adapters, or with a merge of them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

from adapterctl.adapters.selection import Selection
from adapterctl.commands.check.adapter import check_adapter
from adapterctl.commands.check.merged import audit_merge, open_claim
from adapterctl.commands.check.model import check_model
from adapterctl.commands.check.options import CheckOptions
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
from adapterctl.containers.sources import Source, has_weights, list_steps, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.keys import adapter_names
from adapterctl.dialects.registry import is_plain_model, read_adapter
from adapterctl.errors import AdapterctlError, Code, UsageError
from adapterctl.errors.findings import allowing, convert_error, is_allowed, keep_log, log
from adapterctl.models.model import open_model
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG


@command(CheckOptions)
def check(options: CheckOptions) -> CheckReport:
    """Diagnose adapters, models, or all those of a run folder. With `merged`, audit the adapters' merge."""
    report, selection = CheckReport(), make_selection(options)
    with keep_log() as findings:
        if options.merged is None:
            sources = split_weights(options.paths)
            reading = make_read_options(options, one_of_several=len(sources) > 1)
            checked = [
                one for source, _ in sources for one in _check_source(source, reading, selection, options)
            ]
            if all(finding.severity != "error" for finding in findings):
                selection.require_all_used()
        else:
            check_device(options.device)
            merged = open_model(options.merged)
            claim = open_claim(options, merged)
            options = claim.options
            with allowing(list_allowed(options)):
                checked = [check_adapter(adapter, options) for adapter in claim.adapters]
                for finding in (one for one in findings if one.severity == "error" and is_allowed(one.code)):
                    finding.severity = "warning"
            report = audit_merge(merged, claim)
    log(finding for finding in findings if not (options.residual_base and finding.code == Code.RESIDUAL_BASE))
    return replace(report, strict=options.strict, checked=checked)


def _check_source(
    source: Source, reading: ReadOptions, selection: Selection, options: CheckOptions
) -> Iterator[Checked]:
    """An adapter that cannot be read is a finding, so that the others are still checked."""
    folder, file_name, _ = locate_step(source, reading, options.revision)
    places = [] if file_name else list(_find_adapter_folders(folder, reading.adapter_name))
    for place in places or [folder]:
        label = os.path.join(place.label, file_name) if file_name else place.label
        named = place is not folder and os.path.basename(place.label) == reading.adapter_name
        try:
            with reading_files():
                checkpoint = open_in(place, file_name)
                if is_plain_model(checkpoint) and options.base is None and options.for_ is None:
                    yield check_model(checkpoint, options)
                    continue
                names = [] if reading.adapter_name else adapter_names(checkpoint.tensors)
                several = [replace(reading, adapter_name=name) for name in names if len(names) > 1]
                one = replace(reading, adapter_name=None) if named else reading
                adapters = [read_adapter(checkpoint, own, selection) for own in several or [one]]
        except AdapterctlError as error:
            if isinstance(error, UsageError) or error.code.startswith("hub-"):
                raise
            log([convert_error(label, error)])
            yield Checked(label)
        else:
            yield from (check_adapter(adapter, options) for adapter in adapters)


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
