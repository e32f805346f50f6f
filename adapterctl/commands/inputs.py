"""From a command's arguments to its adapters."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import is_component
from adapterctl.adapters.selection import Reweighting, Selection
from adapterctl.architectures.diffusion.registry import get_denoiser
from adapterctl.commands.options import (
    DIFFUSION_FLAGS,
    ReaderOptions,
    SelectionOptions,
    SourceOptions,
    Weighted,
    list_names,
)
from adapterctl.containers.checkpoint import Checkpoint, Source
from adapterctl.containers.sources import choose_step, has_weights, list_steps, locate, open_in, spell_path
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.diffusion.names import is_for_diffusion
from adapterctl.dialects.peft.companions import find_unread_weights
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.dialects.registry import DIALECTS, read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import note
from adapterctl.models.model import decode_if_known, open_local_base, open_model
from adapterctl.storage.files import Folder
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.registry import open_file
from adapterctl.storage.text import as_number, read_json_object


def make_read_options(options: SourceOptions, one_of_several: bool = False) -> ReadOptions:
    """What the dialects need to know of a command's options, with the file of `--config` read."""
    reading = ReadOptions(options.adapter_name, one_of_several=one_of_several)
    if isinstance(options, ReaderOptions):
        if options.alpha is not None and not math.isfinite(options.alpha):
            raise UsageError(f"--alpha {options.alpha} is not a finite number")
        if options.component is not None and not is_component(options.component):
            raise UsageError(
                f"--component {options.component} is not known",
                hint="Name a folder of the pipeline, such as transformer_2, unet or text_encoder.",
            )
        reading = replace(
            reading,
            alpha=as_number(options.alpha),
            ignore_fields=list_names(options.ignore_field),
            checkpoint=parse_checkpoint(options.checkpoint),
            reweighting=Reweighting(options.scale),
            family=get_denoiser(options.family).name if options.family else None,
            component=options.component,
        )
    if (base := getattr(options, "base", None)) is not None:
        reading = replace(reading, open_base=lambda: open_model(base).stored)
    if options.config is None:
        return reading
    file = open_file(spell_path(options.config), ADAPTER_CONFIG)
    return replace(reading, config=read_json_object(file), config_label=file.label)


def parse_checkpoint(choice: str | int | None) -> str | None:
    if choice is None:
        return None
    text = str(choice).lower().removeprefix("checkpoint-")
    if not re.fullmatch(r"best|last|\d{1,15}", text):
        raise UsageError(f"--checkpoint {choice} is not known", hint="Use best, last or a step's number.")
    return text


def make_selection(options: SelectionOptions) -> Selection:
    return Selection(options.include, options.exclude, options.layers)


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
    adapter = read_adapter(checkpoint, options, selection)
    if fitting := _find_fitting_files(adapter, options):
        note(Code.INPUT_CHOSEN, f"the tensors in {', '.join(fitting)} fit the base, so they are applied too")
        return read_adapter(replace(checkpoint, companions=fitting), options, selection)
    return adapter


def _find_fitting_files(adapter: Adapter, options: ReadOptions) -> tuple[str, ...]:
    """The unknown files beside `adapter` in which each tensor is one of the base's, and no other file's."""
    files = {} if adapter.dialect.for_diffusion else find_unread_weights(adapter)
    if not any(files.values()):
        return ()
    try:
        base = options.open_base() if options.open_base else (own := open_local_base(adapter)) and own.stored
        if not base:
            return ()
        base = decode_if_known(base)
    except AdapterctlError:  # A command that needs the base says what is wrong with it.
        return ()
    names = {key: base.memory_name(parse_key(key).name) for tensors in files.values() for key in tensors}
    # A weight that the adapter updates may hold that update already.
    taken = map(base.memory_name, (*adapter.saved, *(f"{module}.weight" for module in adapter.updates)))
    uses = Counter([*taken, *(names[key] for tensors in files.values() for key in tensors)])
    return tuple(
        path
        for path, tensors in files.items()
        if tensors
        and all(uses[names[k]] == 1 and base.shape(names[k]) == t.shape for k, t in tensors.items())
    )


def open_weighted(
    adapters: Weighted | Sequence[Weighted], options: SourceOptions, selection: Selection
) -> tuple[list[Adapter], list[float]]:
    """The adapters and their weights. Each pattern of `selection` must match in at least one of them."""
    sources = split_weights(adapters)
    reading = make_read_options(options, one_of_several=len(sources) > 1)
    opened = [open_adapter(source, reading, options.revision, selection) for source, _ in sources]
    selection.require_all_used()
    reading.reweighting.require_all_used()
    require_alpha_used(reading, opened)
    require_run(reading, [adapter.checkpoint for adapter in opened])
    return opened, [weight for _, weight in sources]


def open_named(
    source: Source, options: ReadOptions, revision: str | None = None
) -> tuple[Checkpoint, ReadOptions]:
    """The checkpoint, from the subfolder of `--adapter-name` if there is one, and its remaining options."""
    folder, file_name, chosen_as = locate_step(source, options, revision)
    name, outer = options.adapter_name, None
    if name and file_name is None and name in folder.folders() and has_weights(folder.sub(name)):
        outer, folder, options = folder, folder.sub(name), replace(options, adapter_name=None)
    return replace(open_in(folder, file_name), chosen_as=chosen_as, outer=outer), options


def locate_step(
    source: Source, options: ReadOptions, revision: str | None = None
) -> tuple[Folder, str | None, str | None]:
    """As `locate`, but inside the folder that `--checkpoint` chooses, and with the reason for that."""
    folder, file_name = locate(source, revision)
    if options.checkpoint is None:
        return folder, file_name, None
    if steps := [] if file_name else list_steps(folder):
        saved, reason = choose_step(folder, steps, options.checkpoint)
        return saved.folder, None, reason
    if not options.one_of_several:
        raise _make_no_run_error([spell_path(source)])
    return folder, file_name, None


def require_alpha_used(options: ReadOptions, adapters: Sequence[Adapter]) -> None:
    """`--alpha` must stand in for some adapter's, or be what one states."""
    stated = (update.alpha for adapter in adapters for update in adapter.updates.values())
    is_read = any(one.alpha_source == "--alpha" or one.faults for one in adapters)
    if options.alpha is not None and not is_read and options.alpha not in stated:
        raise UsageError(
            "--alpha would do nothing: each input states its own alpha, or is of a kind that has none",
            hint="To change an adapter's strength, use --scale or a weight.",
        )


def require_diffusion(options: ReaderOptions, adapters: Iterable[Adapter]) -> None:
    """`--family` and `--component` need an adapter, a base or a dialect that may be for diffusion."""
    to = DIALECTS.get(getattr(options, "to", None) or "")
    if (
        not (options.family or options.component)
        or getattr(options, "base", None)
        or (to and to.for_diffusion)
    ):
        return
    unflagged = (replace(adapter, family=None, component=None) for adapter in adapters)
    if not any(is_for_diffusion(one) for one in unflagged):
        options.refuse_flags(DIFFUSION_FLAGS, "no input is for a diffusion model")


def require_run(options: ReadOptions, inputs: Sequence[Checkpoint]) -> None:
    """Of several inputs, `--checkpoint` must apply to at least one."""
    if options.checkpoint and not any(checkpoint.chosen_as for checkpoint in inputs):
        raise _make_no_run_error([checkpoint.label for checkpoint in inputs])


def _make_no_run_error(labels: Sequence[str]) -> InputError:
    return InputError(
        f"--checkpoint chooses among checkpoint-N folders, and there are none in {' or '.join(labels)}",
        code=Code.NOT_A_RUN,
        hint="Name the trainer's output folder, or leave out --checkpoint.",
    )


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
