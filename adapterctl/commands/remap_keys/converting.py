"""From checkpoints to an adapter, and from its parts to the files of a dialect."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.checks.faults import require_sound
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.commands.remap_keys.keys import make_whole_model_error
from adapterctl.commands.remap_keys.members import joins_components
from adapterctl.commands.remap_keys.output import Member, Result
from adapterctl.commands.remap_keys.renaming import Renaming, trace_origins
from adapterctl.dialects.dialect import Dialect, Spelled
from adapterctl.dialects.diffusion.names import join_components
from adapterctl.dialects.diffusion.own_spelling import fuse_weights, has_no_other_spelling, write_as_read
from adapterctl.dialects.peft.keys import parse_key
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.peft.versions import EXACT_PATTERNS_BEFORE, written_for
from adapterctl.dialects.registry import DIALECTS, read_adapter
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import keep_log, log
from adapterctl.surgery.conversion import Fitted


class Conversion(NamedTuple):
    adapter: Adapter
    to: Dialect
    inputs: list[tuple[Renaming, Adapter]]
    """What `adapter` is made of."""


def read_group(group: Sequence[Renaming], job: RemapJob) -> Conversion:
    inputs = [(renaming, _read_adapter(renaming, job)) for renaming in group]
    adapter = inputs[0][1]
    to = _choose_dialect(adapter, job)
    if joins_components(group, job):
        adapter = join_components({renaming.folder.rstrip("/"): part for renaming, part in inputs})
    if job.peft_version:
        has_patterns = adapter.config.get("rank_pattern") or adapter.config.get("alpha_pattern")
        if has_patterns and job.peft_version < EXACT_PATTERNS_BEFORE:
            adapter = replace(adapter, configured_modules=frozenset())
        adapter = written_for(adapter, job.peft_version)
    return Conversion(adapter, to, inputs)


def spell_parts(conversion: Conversion, parts: Sequence[Fitted], job: RemapJob) -> Result:
    adapter, to, inputs = conversion
    files, skipped = {}, dict(adapter.skipped)
    for folder, part, options, _ in parts:
        skipped |= part.skipped
        # Where only the updates are to change, the keys stay those that the user's loader reads.
        only_edits = bool(job.reading.reweighting) and to.for_diffusion and not (job.to or job.by_hand)
        stays = only_edits or has_no_other_spelling(part, to, options)
        if options.base is None and not options.fold_scale and stays:
            whole = fuse_weights(part)
            files[folder] = write_as_read(whole, [whole])
        else:
            files[folder] = to.write(part, options)
    group = [renaming for renaming, _ in inputs]
    return Result(
        members=[_trace_member(renaming, own, files.values(), skipped) for renaming, own in inputs],
        to=to.name,
        folder="" if joins_components(group, job) else group[0].folder,
        files=files,
        bases=[part.options.base.checkpoint for part in parts if part.options.base],
        base_label=parts[0].base_label,
    )


def _read_adapter(renaming: Renaming, job: RemapJob) -> Adapter:
    checkpoint, options = renaming.make_checkpoint(), job.reading
    is_changed = checkpoint.tensors.keys() != renaming.source.tensors.keys()
    if is_changed and (config := renaming.make_config()):
        options = replace(options, config=config.values, config_label=config.label)
    with keep_log() as logged:
        adapter = read_adapter(checkpoint, options)
    adapter.updates = {n: u for n, u in adapter.updates.items() if n not in renaming.dropped_modules}
    if renaming.stated and adapter.dialect.for_diffusion:
        adapter = _restore_scales(adapter, read_adapter(renaming.source, job.reading), renaming)
    else:
        log(logged)
    for name, saved in [item for item in adapter.saved.items() if item[1].companion]:
        del adapter.saved[name]
        if saved.source in renaming.keys:
            adapter.add_saved(parse_key(renaming.keys[saved.source]).name, saved)
    for_peft = _choose_dialect(adapter, job).loaded_by_peft
    keeps_meaning = for_peft and not job.options.experts
    require_sound(adapter, allow=(Code.RESIDUAL_BASE, Code.NOT_MERGEABLE) if keeps_meaning else ())
    if adapter.holds_base:
        raise make_whole_model_error(adapter)
    if not adapter.updates and for_peft:
        raise InputError(
            f"{adapter.label} holds only whole tensors, from which peft cannot make an adapter",
            code=Code.NOT_AN_ADAPTER,
            hint="If it is of a method other than LoRA, pass its adapter_config.json with --config. "
            "`adapterctl merge` puts whole tensors into a model.",
        )
    return adapter


def _choose_dialect(adapter: Adapter, job: RemapJob) -> Dialect:
    own = DIALECTS[adapter.dialect.name]
    stays = own.for_diffusion or (own.lists_modules and job.by_hand)
    return job.to or (own if stays and job.options.base is None and not job.peft_version else PEFT)


def _restore_scales(adapter: Adapter, before: Adapter, renaming: Renaming) -> Adapter:
    """Give each update its old scale, where rules made a PEFT adapter read as a dialect with no config."""
    require_sound(before)
    scales, updates = renaming.list_scales(before), dict(adapter.updates)
    for module, update in updates.items():
        scale = scales.get(update.sources[0])
        if update.peft_method and update.scale is not None and scale is not None:
            updates[module] = update.restated(scale, None)
    faults = [fault for fault in adapter.faults if fault.code != Code.NO_ALPHA]
    return replace(adapter, updates=updates, faults=faults)


def _trace_member(
    renaming: Renaming, adapter: Adapter, written: Iterable[Spelled], skipped: dict[str, str]
) -> Member:
    inputs = renaming.source.tensors | {s.source: s.tensor for s in adapter.saved.values() if s.companion}
    files = [tensors for spelled in written for tensors in (spelled.tensors, *spelled.companions.values())]
    pairs = [pair for tensors in files for pair in trace_origins(tensors, inputs)]
    old_key = {new: old for old, new in renaming.keys.items()}
    left_out = {old_key.get(key, key): why for key, why in skipped.items()}
    used = {old for old, _ in pairs}
    for old, new in renaming.keys.items():
        if old not in used and parse_key(new).part == "original":
            left_out[old] = "the frozen original of a saved module"
    return Member(renaming, adapter.dialect.name, pairs, left_out)
