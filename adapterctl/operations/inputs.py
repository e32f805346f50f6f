"""From a command's arguments to its adapters."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, has_weights, locate, open_in, path_text
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.config import CONFIG_NAME
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import UsageError
from adapterctl.operations.options import ReaderOptions, SourceOptions, list_names
from adapterctl.storage.files import LocalFile
from adapterctl.storage.text import as_number, read_json_object

Weighted = Source | tuple[Source, float]
"""A path, `path:0.5`, or a path and its weight."""
Names = str | Iterable[str] | None
"""The value of a repeatable flag."""


def listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def chosen(flag: str, value: str, choices: Sequence[str]) -> str:
    """`value` in lower case, if it is one of `choices`."""
    if (choice := str(value).lower()) not in choices:
        raise UsageError(f"{flag} {value} is not known", hint=f"Use one of: {', '.join(choices)}.")
    return choice


def read_options(
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
) -> ReadOptions:
    if alpha is not None and not math.isfinite(alpha):
        raise UsageError(f"--alpha {alpha} is not a finite number")
    options = ReadOptions(adapter_name, as_number(alpha), ignore_fields=listed(ignore_field))
    if config is None:
        return options
    path = Path(path_text(config)).expanduser()
    file = LocalFile(path / CONFIG_NAME if path.is_dir() else path)
    return replace(options, config=read_json_object(file), config_label=file.label)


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
    path = Path(path_text(options.config)).expanduser()
    file = LocalFile(path / CONFIG_NAME if path.is_dir() else path)
    return replace(reading, config=read_json_object(file), config_label=file.label)


def weighted(adapters: Weighted | Sequence[Weighted]) -> list[tuple[Source, float]]:
    if not isinstance(adapters, Collection) or isinstance(adapters, (str, bytes)):
        adapters = [adapters]
    elif len(adapters) == 2 and isinstance(adapters[1], (int, float)):
        adapters = [tuple(adapters)]  # type: ignore[list-item]
    pairs = [_with_weight(adapter) for adapter in adapters]  # type: ignore[arg-type]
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


def open_adapters(
    sources: Sequence[Source], options: ReadOptions, revision: str | None, selection: Selection
) -> list[Adapter]:
    """Each pattern of `selection` must match in at least one of them."""
    options = replace(options, one_of_several=len(sources) > 1)
    adapters = [open_adapter(source, options, revision, selection) for source in sources]
    selection.require_all_used()
    return adapters


def open_named(
    source: Source, options: ReadOptions, revision: str | None = None
) -> tuple[Checkpoint, ReadOptions]:
    """The checkpoint, from the subfolder of `--adapter-name` if there is one, and its remaining options."""
    folder, file_name = locate(source, revision)
    name = options.adapter_name
    if name and file_name is None and name in folder.folders() and has_weights(folder.sub(name)):
        folder, options = folder.sub(name), replace(options, adapter_name=None)
    return open_in(folder, file_name), options


def _with_weight(adapter: Weighted) -> tuple[Source, float]:
    if isinstance(adapter, tuple):
        return adapter[0], float(adapter[1])
    path, colon, weight = path_text(adapter).rpartition(":")
    if not colon or not path or os.path.lexists(adapter):
        return adapter, 1.0
    try:
        return path, float(weight)
    except ValueError:
        return adapter, 1.0
