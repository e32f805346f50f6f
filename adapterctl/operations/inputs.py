"""From a command's arguments to its adapters."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, has_weights, locate, open_in, spell_path
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import UsageError
from adapterctl.operations.options import ReaderOptions, SelectionOptions, SourceOptions, Weighted, list_names
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.registry import open_file
from adapterctl.storage.text import as_number, read_json_object


def make_read_options(options: SourceOptions, one_of_several: bool = False) -> ReadOptions:
    """What the dialects need to know of a command's options, with the file of `--config` read."""
    reading = ReadOptions(options.adapter_name, one_of_several=one_of_several)
    if isinstance(options, ReaderOptions):
        if options.alpha is not None and not math.isfinite(options.alpha):
            raise UsageError(f"--alpha {options.alpha} is not a finite number")
        reading = replace(
            reading, alpha=as_number(options.alpha), ignore_fields=list_names(options.ignore_field)
        )
    if options.config is None:
        return reading
    file = open_file(spell_path(options.config), ADAPTER_CONFIG)
    return replace(reading, config=read_json_object(file), config_label=file.label)


def make_selection(options: SelectionOptions) -> Selection:
    return Selection(options.include, options.exclude)


def split_weights(adapters: Weighted | Sequence[Weighted]) -> list[tuple[Source, float]]:
    if not isinstance(adapters, Collection) or isinstance(adapters, (str, bytes)):
        adapters = [adapters]
    elif len(adapters) == 2 and isinstance(adapters[1], (int, float)):
        adapters = [tuple(adapters)]  # type: ignore[list-item]
    pairs = [_split_weight(adapter) for adapter in adapters]  # type: ignore[arg-type]
    if not pairs:
        raise UsageError("no adapter was given")
    if bad := [f"{source}:{weight}" for source, weight in pairs if not math.isfinite(weight)]:
        raise UsageError(f"the weight in {bad[0]} is not a finite number")
    return pairs


def open_adapter(
    source: Source, options: ReadOptions, revision: str | None = None, selection: Selection | None = None
) -> Adapter:
    """Read leniently. Whoever goes on to use the values calls `require_sound` first."""
    checkpoint, options = open_named(source, options, revision)
    return read_adapter(checkpoint, options, selection)


def open_weighted(
    adapters: Weighted | Sequence[Weighted], options: SourceOptions, selection: Selection
) -> tuple[list[Adapter], list[float]]:
    """The adapters and their weights. Each pattern of `selection` must match in at least one of them."""
    sources = split_weights(adapters)
    reading = make_read_options(options, one_of_several=len(sources) > 1)
    opened = [open_adapter(source, reading, options.revision, selection) for source, _ in sources]
    selection.require_all_used()
    return opened, [weight for _, weight in sources]


def open_named(
    source: Source, options: ReadOptions, revision: str | None = None
) -> tuple[Checkpoint, ReadOptions]:
    """The checkpoint, from the subfolder of `--adapter-name` if there is one, and its remaining options."""
    folder, file_name = locate(source, revision)
    name = options.adapter_name
    if name and file_name is None and name in folder.folders() and has_weights(folder.sub(name)):
        folder, options = folder.sub(name), replace(options, adapter_name=None)
    return open_in(folder, file_name), options


def _split_weight(adapter: Weighted) -> tuple[Source, float]:
    if isinstance(adapter, tuple):
        return adapter[0], float(adapter[1])
    path, colon, weight = spell_path(adapter).rpartition(":")
    if not colon or not path or os.path.lexists(adapter):
        return adapter, 1.0
    try:
        return path, float(weight)
    except ValueError:
        return adapter, 1.0
