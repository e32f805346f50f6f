"""From a command's arguments to its adapters."""

import math
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import is_component
from adapterctl.adapters.selection import Reweighting, Selection
from adapterctl.architectures.diffusion.registry import get_denoiser
from adapterctl.commands.options import DIFFUSION_FLAGS, ReaderOptions, SourceOptions, Weighted, list_names
from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import spell_path
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.diffusion.names import is_for_diffusion
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import UsageError
from adapterctl.models.model import open_model
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.registry import open_file
from adapterctl.storage.text import as_number, read_json_object
from adapterctl.surgery.reader import Reader


def make_reader(options: SourceOptions, one_of_several: bool = False) -> Reader:
    """Gather those of a command's flags that bear on reading, and read the file of `--config`."""
    given = vars(options).get
    alpha, base, step, family, component = map(given, ("alpha", "base", "checkpoint", "family", "component"))
    if alpha is not None and not math.isfinite(alpha):
        raise UsageError(f"--alpha {alpha} is not a finite number")
    if component is not None and not is_component(component):
        raise UsageError(
            f"--component {component} is not known",
            hint="Name a folder of the pipeline, such as transformer_2, unet or text_encoder.",
        )
    choice = None if step is None else str(step).lower().removeprefix("checkpoint-")
    if choice is not None and not re.fullmatch(r"best|last|\d{1,15}", choice):
        raise UsageError(f"--checkpoint {step} is not known", hint="Use best, last or a step's number.")
    reading = ReadOptions(
        options.adapter_name,
        alpha=as_number(alpha),
        ignore_fields=list_names(given("ignore_field")),
        one_of_several=one_of_several,
        checkpoint=choice,
        reweighting=Reweighting(given("scale")),
        family=get_denoiser(family).name if family else None,
        component=component,
        open_base=None if base is None else lambda: open_model(base).stored,
    )
    if options.config is not None:
        file = open_file(spell_path(options.config), ADAPTER_CONFIG)
        reading = replace(reading, config=read_json_object(file), config_label=file.label)
    return Reader(reading, Selection(*map(given, ("include", "exclude", "layers"))), options.revision, base)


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


def open_weighted(adapters: Weighted | Sequence[Weighted], options: SourceOptions) -> list[Adapter]:
    """Open the adapters with their weights. Each pattern and flag must apply to at least one of them."""
    sources = split_weights(adapters)
    reader = make_reader(options, one_of_several=len(sources) > 1)
    opened = [replace(reader.open_adapter(source), weight=weight) for source, weight in sources]
    reader.selection.require_all_used()
    reader.reading.reweighting.require_all_used()
    reader.require_alpha_used(opened)
    reader.require_run([adapter.checkpoint for adapter in opened])
    return opened


def require_diffusion(options: ReaderOptions, adapters: Iterable[Adapter]) -> None:
    """`--family` and `--component` need an adapter, a base or a dialect that may be for diffusion."""
    to = DIALECTS.get(getattr(options, "to", None) or "")
    is_open = getattr(options, "base", None) or (to and to.for_diffusion)
    unflagged = (replace(adapter, family=None, component=None) for adapter in adapters)
    if (options.family or options.component) and not is_open and not any(map(is_for_diffusion, unflagged)):
        options.refuse_flags(DIFFUSION_FLAGS, "no input is for a diffusion model")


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
