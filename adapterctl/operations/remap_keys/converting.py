"""`remap-keys` by an adapter's meaning: read in one dialect, bound to a base, and spelled in another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.diagnoses.faults import require_sound
from adapterctl.dialects.dialect import Spelled, WriteOptions
from adapterctl.dialects.diffusion.components import is_component, join_components
from adapterctl.dialects.diffusion.own_spelling import fuse_weights, has_no_other_spelling, write_as_read
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.dialects.peft.versions import EXACT_PATTERNS_BEFORE, written_for
from adapterctl.dialects.registry import DIALECTS, read_adapter
from adapterctl.errors import Code, InputError
from adapterctl.operations.remap_keys.binding import fitted
from adapterctl.operations.remap_keys.diffusion import diffusion_outputs, is_diffusion
from adapterctl.operations.remap_keys.job import RemapJob, Remapped
from adapterctl.operations.remap_keys.output import add_spelled
from adapterctl.operations.remap_keys.renaming import whole_model_error
from adapterctl.operations.remap_keys.rules import Renaming, origins_of
from adapterctl.tensors.ref import TensorRef


def add_converted(members: Sequence[tuple[Renaming, Remapped]], job: RemapJob) -> None:
    read = [_read(renaming, job, entry) for renaming, entry in members]
    parts = {entry.folder.rstrip("/"): adapter for (_, entry), adapter in zip(members, read, strict=True)}
    if job.to and DIALECTS[job.to].for_diffusion and all(map(is_component, parts)):
        for _, entry in members:
            entry.folder = ""
        _convert(join_components(parts), members, job)
        return
    for adapter, member in zip(read, members, strict=True):
        _convert(adapter, [member], job)


def _read(renaming: Renaming, job: RemapJob, entry: Remapped) -> Adapter:
    checkpoint, options = renaming.renamed(renaming.source), job.options
    is_changed = checkpoint.tensors.keys() != renaming.source.tensors.keys()
    if is_changed and (config := renaming.config()):
        options = replace(options, config=config.values, config_label=config.label)
    adapter = read_adapter(checkpoint, options)
    if renaming.stated and adapter.dialect.for_diffusion:
        _keep_scales(adapter, read_adapter(renaming.source, job.options), renaming)
    for name, saved in [item for item in adapter.saved.items() if item[1].companion]:
        del adapter.saved[name]
        if saved.source in renaming.keys:
            adapter.add_saved(parse_key(renaming.keys[saved.source]).name, saved)
    entry.dialect = adapter.dialect.name
    entry.to = job.to or _usual_target(adapter, job)
    keeps_meaning = entry.to == "peft" and not job.experts
    require_sound(adapter, allow=(Code.RESIDUAL_BASE, Code.NOT_MERGEABLE) if keeps_meaning else ())
    if adapter.holds_base:
        raise whole_model_error(adapter)
    if not adapter.updates and entry.to == "peft":
        raise InputError(
            f"{adapter.label} holds only whole tensors, of which peft cannot make an adapter",
            code=Code.NOT_AN_ADAPTER,
            hint="If it is of a method other than LoRA, pass its adapter_config.json with --config. "
            "`adapterctl merge` puts whole tensors into a model.",
        )
    return adapter


def _usual_target(adapter: Adapter, job: RemapJob) -> str:
    stays = adapter.dialect.for_diffusion or (DIALECTS[adapter.dialect.name].lists_modules and job.by_hand)
    return adapter.dialect.name if stays and job.base is None and not job.peft_version else "peft"


def _keep_scales(adapter: Adapter, before: Adapter, renaming: Renaming) -> None:
    """Give each update its old scale, where rules made a PEFT adapter read as a dialect with no config."""
    require_sound(before)
    scales = {renaming.keys.get(key): u.scale for u in before.updates.values() for key in u.sources}
    for module, update in adapter.updates.items():
        if (
            update.peft_method
            and update.scale is not None
            and (scale := scales.get(update.sources[0])) is not None
        ):
            adapter.updates[module] = update.restated(scale, None)
    adapter.faults = [fault for fault in adapter.faults if fault.code != Code.NO_ALPHA]
    adapter.notes = before.notes


def _convert(adapter: Adapter, members: Sequence[tuple[Renaming, Remapped]], job: RemapJob) -> None:
    renaming, entry = members[0]
    to = entry.to or "peft"
    options = WriteOptions(job.destination.is_file, job.fold_scale)
    old_config = renaming.stated.values if renaming.stated else {}
    patterns = adapter.config.get("rank_pattern") or adapter.config.get("alpha_pattern")
    if patterns and job.peft_version and job.peft_version < EXACT_PATTERNS_BEFORE:
        adapter.configured_modules = frozenset()
    if job.peft_version:
        adapter = written_for(adapter, job.peft_version)
    if is_diffusion(adapter, to):
        outputs = list(diffusion_outputs(adapter, to, job.base, job.revision, options))
        job.plan.inputs += [options.base for _, _, options in outputs if options.base]
        entry.base = None if job.base is None else str(job.base)
    else:
        outputs = [("", *fitted(adapter, to, options, job, entry))]
    written: list[Spelled] = []
    for folder, part, options in outputs:
        if options.base is None and not job.fold_scale and has_no_other_spelling(part, to, options):
            whole = fuse_weights(part)
            written.append(write_as_read(whole, [whole]))
        else:
            written.append(DIALECTS[to].write(part, options))
        job.report.notes += part.notes
        add_spelled(written[-1], renaming.source, old_config, job, entry, folder)
    skipped = adapter.skipped | {key: why for _, part, _ in outputs for key, why in part.skipped.items()}
    for renaming, entry in members:
        _account(adapter, renaming, written, skipped, entry)


def _account(
    adapter: Adapter, renaming: Renaming, written: Sequence[Spelled], skipped: dict[str, str], entry: Remapped
) -> None:
    inputs: dict[str, TensorRef] = dict(renaming.source.tensors)
    inputs |= {saved.source: saved.tensor for saved in adapter.saved.values() if saved.companion}
    files = [tensors for spelled in written for tensors in (spelled.tensors, *spelled.companions.values())]
    pairs = [pair for tensors in files for pair in origins_of(tensors, inputs)]
    entry.note_keys(pairs)
    old_key = {new: old for old, new in renaming.keys.items()}
    entry.left_out |= {old_key.get(key, key): why for key, why in skipped.items()}
    used = {old for old, _ in pairs}
    for old, new in renaming.keys.items():
        if old not in used and parse_key(new).part == "original":
            entry.left_out[old] = "the frozen original of a saved module"
