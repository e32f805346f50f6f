"""The chain of a remapping: from inputs under their new keys to the files of each output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds import KINDS
from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.diffusion.family import is_component
from adapterctl.checks.faults import require_sound
from adapterctl.checks.runtimes import check_template
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect, Spelled
from adapterctl.dialects.diffusion.names import join_components
from adapterctl.dialects.diffusion.own_spelling import fuse_weights, has_no_other_spelling, write_as_read
from adapterctl.dialects.peft.config import NO_FORMULA, is_set, written_for
from adapterctl.dialects.peft.keys import ATTENTION_OUTPUT, parse_key
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.peft.writer import HEADER_CONFIG, WEIGHTS_NAME, attach_config
from adapterctl.dialects.registry import DIALECTS, detect, read_adapter
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import keep_log, log, warn
from adapterctl.surgery.conversion import RemapSettings, fit_to_dialect
from adapterctl.surgery.renaming import (
    Renaming,
    follow_stored_names,
    list_harms,
    make_whole_model_error,
    repair_keys,
    settle_scale,
    trace_origins,
)
from adapterctl.surgery.targets import Fitted
from adapterctl.surgery.verdict import heed_mlx

# With these, a LoRA has tensors that an `Adapter` does not keep.
_VARIANTS = (*NO_FORMULA, "velora_config", "monteclora_config", "enable_lora")
_MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")


class Output(NamedTuple):
    """One adapter or model, spelled as files."""

    inputs: list[tuple[Renaming, list[tuple[str, str]]]]
    """Each input, and each of its keys with each key of the output that it goes into."""
    to: Dialect | None
    folder: str
    files: dict[str, Spelled]
    """By further subfolder, which is empty or ends in `/`."""
    bases: list[Checkpoint]
    base_label: str | None
    model: Checkpoint | None = None
    """Set where the weights are a model's, which are written in shards and keep its side files."""


def remap(renamings: Sequence[Renaming], settings: RemapSettings) -> list[Output]:
    """Finish each renaming. An input is converted only if new keys alone cannot do the job."""
    for renaming in renamings:
        if renaming.dropped and not renaming.make_checkpoint().tensors:
            raise InputError(
                f"every tensor of {renaming.source.label} is left out",
                code=Code.NO_TENSORS,
                hint="Select more with --include, or leave out less with --exclude.",
            )
    to = settings.to
    if to and to.for_diffusion and all(is_component(one.folder.rstrip("/")) for one in renamings):
        return [_convert(renamings, settings, joins=True)]
    return [
        _convert([one], settings)
        if _needs_conversion(one, settings)
        else _spell_keys(_finish_keys(one, settings), settings)
        for one in renamings
    ]


def _needs_conversion(renaming: Renaming, settings: RemapSettings) -> bool:
    to, folds = settings.to, settings.writing.fold_scale
    if settings.reading.reweighting or renaming.dropped_modules or settings.experts:
        return True
    if renaming.dialect is None:
        return folds or _is_taken_for_adapter(renaming, settings)
    if to and not to.loaded_by_peft:
        return True
    # Another release may need other values for these, which no renaming gives.
    may_rescale = settings.peft_version and any(ATTENTION_OUTPUT in key for key in renaming.keys)
    is_literal = settings.by_hand and not settings.has_target and not may_rescale
    if not renaming.is_peft:
        return not is_literal or folds or renaming.dialect.lists_modules
    if _is_opaque(renaming):
        return folds or (renaming.method == "ADALORA" and settings.writing.single_file)
    return not is_literal


def _is_taken_for_adapter(renaming: Renaming, settings: RemapSettings) -> bool:
    """Whether a file that no dialect claims is meant as an adapter, and not as a plain model."""
    if settings.to:
        return not (renaming.source.header and settings.to.own_suffix)
    becomes_adapter = settings.by_hand and settings.has_target and detect(renaming.make_checkpoint())
    return bool(becomes_adapter) or not renaming.source.tensors


def _is_opaque(renaming: Renaming) -> bool:
    """Whether a PEFT adapter has tensors that no update would give back as they are."""
    values = renaming.stated.values if renaming.stated else {}
    is_variant = any(is_set(values.get(name)) for name in _VARIANTS)
    return is_variant or renaming.method == "ADALORA" or renaming.method not in KINDS


def _finish_keys(renaming: Renaming, settings: RemapSettings) -> Renaming:
    if settings.peft_version and not (renaming.is_peft and (renaming.stated or settings.reading.alpha)):
        raise UsageError(f"{renaming.source.label} has no PEFT config for --peft-version to rewrite")
    if renaming.dialect is None:
        renaming = renaming if settings.by_hand else renaming.rename_keys(unwrapped)
        return renaming if settings.base is None else follow_stored_names(renaming, settings)
    if settings.has_target or not settings.by_hand:
        return repair_keys(renaming, settings)
    return settle_scale(renaming, settings) if renaming.is_peft else renaming


def _spell_keys(renaming: Renaming, settings: RemapSettings) -> Output:
    checkpoint, base = renaming.make_checkpoint(), renaming.base
    inputs, bases = [(renaming, list(renaming.keys.items()))], [base] if base else []
    output = Output(inputs, None, renaming.folder, {}, bases, base.label if base else None, checkpoint)
    if renaming.dialect is None:
        return output._replace(to=detect(checkpoint))
    config, single_file = renaming.make_config(), settings.writing.single_file
    checkpoint.metadata.pop(HEADER_CONFIG, None)
    stem = PurePath(next(iter(checkpoint.shards))).stem if len(checkpoint.shards) == 1 else "model"
    name = WEIGHTS_NAME if renaming.is_peft and config else f"{stem}.safetensors"
    spelled = Spelled(name, metadata={"format": "pt", **checkpoint.metadata})
    for name, file in renaming.companions.items():
        if tensors := renaming.make_checkpoint(file).tensors:
            spelled.companions[name] = tensors
    if config:
        attach_config(spelled, config.values, single_file)
    with keep_log():  # What the trial readings assume is of no interest.
        harms = list_harms(renaming, checkpoint, config, settings.reading) if settings.by_hand else []
    for harm in harms:
        warn(Code.RULES_CHANGE_MEANING, harm)  # The user has asked for these very keys.
    if stem not in _MODEL_STEMS or spelled.companions or single_file:
        spelled.tensors, output = checkpoint.tensors, output._replace(model=None)
    return output._replace(to=detect(checkpoint), files={"": spelled})


def _convert(group: Sequence[Renaming], settings: RemapSettings, joins: bool = False) -> Output:
    """Read, fit and write. With `joins`, the inputs are the components of one pipeline's adapter."""
    read = [(renaming, _read_adapter(renaming, settings)) for renaming in group]
    adapter = read[0][1]
    to = _choose_dialect(adapter, settings)
    if joins:
        adapter = join_components({renaming.folder.rstrip("/"): part for renaming, part in read})
    if settings.peft_version:
        adapter = written_for(adapter, settings.peft_version)
    parts = fit_to_dialect(adapter, to, settings)
    files = {part.folder: _write_part(part, to, settings) for part in parts}
    heed_mlx([adapter], parts[0].options.base, files[parts[0].folder])
    if runtime := {"mlx": "mlx", "gguf": "llama.cpp"}.get(to.name):
        log(check_template(runtime, adapter, parts[0].options.base))
    skipped = adapter.skipped | {key: why for part in parts for key, why in part.adapter.skipped.items()}
    inputs = [_trace_input(renaming, own, files.values(), skipped) for renaming, own in read]
    bases = [part.options.base.checkpoint for part in parts if part.options.base]
    return Output(inputs, to, "" if joins else group[0].folder, files, bases, parts[0].base_label)


def _write_part(part: Fitted, to: Dialect, settings: RemapSettings) -> Spelled:
    # Where only the updates are to change, the keys stay those that the user's loader reads.
    only_edits = settings.reading.reweighting and to.for_diffusion and not (settings.to or settings.by_hand)
    stays = only_edits or has_no_other_spelling(part.adapter, to, part.options)
    if part.options.base is None and not part.options.fold_scale and stays:
        whole = fuse_weights(part.adapter)
        return write_as_read(whole, [whole])
    return to.write(part.adapter, part.options)


def _read_adapter(renaming: Renaming, settings: RemapSettings) -> Adapter:
    checkpoint, options = renaming.make_checkpoint(), settings.reading
    if checkpoint.tensors.keys() != renaming.source.tensors.keys():
        options = renaming.follow_config(options)
    with keep_log() as logged:
        adapter = read_adapter(checkpoint, options)
    adapter.updates = {n: u for n, u in adapter.updates.items() if n not in renaming.dropped_modules}
    if renaming.stated and adapter.dialect.for_diffusion:
        adapter = _restore_scales(adapter, read_adapter(renaming.source, settings.reading), renaming)
    else:
        log(logged)
    for name, saved in [item for item in adapter.saved.items() if item[1].companion]:
        del adapter.saved[name]
        if saved.source in renaming.keys:
            adapter.add_saved(parse_key(renaming.keys[saved.source]).name, saved)
    for_peft = _choose_dialect(adapter, settings).loaded_by_peft
    keeps_meaning = for_peft and not settings.experts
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


def _choose_dialect(adapter: Adapter, settings: RemapSettings) -> Dialect:
    own = DIALECTS[adapter.dialect.name]
    stays = own.for_diffusion or (own.lists_modules and settings.by_hand)
    return settings.to or (own if stays and settings.base is None and not settings.peft_version else PEFT)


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


def _trace_input(
    renaming: Renaming, adapter: Adapter, written: Iterable[Spelled], skipped: dict[str, str]
) -> tuple[Renaming, list[tuple[str, str]]]:
    inputs = renaming.source.tensors | {s.source: s.tensor for s in adapter.saved.values() if s.companion}
    files = [tensors for spelled in written for tensors in (spelled.tensors, *spelled.companions.values())]
    pairs = [pair for tensors in files for pair in trace_origins(tensors, inputs)]
    old_key = {new: old for old, new in renaming.keys.items()}
    left_out = {old_key.get(key, key): why for key, why in skipped.items()}
    used = {old for old, _ in pairs}
    for old, new in renaming.keys.items():
        if old not in used and parse_key(new).part == "original":
            left_out[old] = "the frozen original of a saved module"
    return replace(renaming, dialect=DIALECTS[adapter.dialect.name], others=renaming.others | left_out), pairs
