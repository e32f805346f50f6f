"""From adapters and a base to every tensor and file of their merge."""

import contextlib
import copy
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.language.gguf import USE_CONVERTER
from adapterctl.architectures.language.mistral import PARAMS
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, Placement, bind
from adapterctl.checks.adapter import find_idle_modules
from adapterctl.checks.faults import explain, require_sound
from adapterctl.compute.lowrank import InitialRemoved
from adapterctl.dialects import mlx
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import doubt, keep_log, log, note
from adapterctl.execution.destination import Destination
from adapterctl.execution.processes import join_group
from adapterctl.models.model import Model
from adapterctl.plan.layouts import set_dtype, write_model
from adapterctl.plan.merged_model import MergedPart, fold_bindings, set_labels
from adapterctl.plan.plan import Plan
from adapterctl.plan.side_files import carry_files
from adapterctl.plan.trained_config import follow_trained_config
from adapterctl.quantization import decode_base, list_settings_files
from adapterctl.quantization.codecs.comfy import HEADER_FORMATS
from adapterctl.quantization.codecs.mlx import is_rescaled
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.surgery.merge.gguf import hide_copied_head, write_merged_gguf
from adapterctl.surgery.merge.quantized import (
    find_training_format,
    keep_packed,
    quantize_model,
    require_packed,
    restore_as_trained,
)
from adapterctl.surgery.merge.settings import MergeSettings, is_recomputable, require_layout, require_rows
from adapterctl.surgery.receipts import list_old_tables
from adapterctl.surgery.targets import list_targets, list_unchanged_files
from adapterctl.surgery.verdict import heed, heed_merge

_UNKNOWN_TO_US = f"llama.cpp may store them in a way that adapterctl does not know. {USE_CONVERTER}"
_Binder = Callable[[Sequence[Adapter], Part], list[Binding]]


class MergePlan(NamedTuple):
    output: Plan
    """It lacks only the receipt and the model card."""
    parts: list[MergedPart]


@contextlib.contextmanager
def plan_merge(adapters: Sequence[Adapter], base: Model, settings: MergeSettings) -> Iterator[MergePlan]:
    """Plan the merge. The model engine computes only while the plan runs, so run it inside the block."""
    require_layout(settings, base)
    _doubt_inputs(adapters, base, settings)
    targets = list_targets(base, adapters)
    inputs = [*(adapter.checkpoint for adapter in adapters), *(part.checkpoint for part, _ in targets)]
    plan = settings.destination.start_plan(inputs)
    if base.is_pipeline and base.folder:
        carry_files(plan, list_unchanged_files(base.folder, base.parts, [part.folder for part, _ in targets]))

    with _start_engine(adapters, base, settings) as bind_all:
        parts = [_merge_part(part, own, base, bind_all, settings) for part, own in targets]
        require_packed(parts, settings)
        for part in parts:
            _write_part(plan, part, settings)
        yield MergePlan(plan, parts)


def _doubt_inputs(adapters: Sequence[Adapter], base: Model, settings: MergeSettings) -> None:
    is_quantized = settings.as_quantized or any(p.config.get("quantization_config") for p in base.parts)
    for adapter in adapters:
        if base.from_config and not is_quantized and (format := find_training_format(adapter)):
            doubt(
                Code.BASE_DIFFERS,
                f"{adapter.label} was trained on {base.label} in {format} and not in floating point",
                f"Pass --as-quantized {format} to merge onto the weights that training saw, or name the base "
                "with --base to merge onto it as it is.",
            )
        if adapter.dialect is not mlx.DIALECT and any(is_rescaled(one, adapter.saved) for one in base.parts):
            doubt(
                Code.BASE_DIFFERS,
                f"mlx-lm has rescaled weights of {base.label}, and {adapter.label} was trained without that",
                "Merge onto the model that training ran on, and convert the result.",
            )
        # One idle adapter alone is refused once nothing has changed.
        if len(adapters) > 1 and not settings.destination.dry_run:
            heed(explain(adapter, find_idle_modules(adapter)))


def _merge_part(
    stored: Part, adapters: list[Adapter], model: Model, bind_all: _Binder, settings: MergeSettings
) -> MergedPart:
    stored = replace(stored, earlier_tables=list_old_tables(model))
    for adapter in adapters:
        stored = replace(stored, config=follow_trained_config(adapter, stored))
    stored = hide_copied_head(stored)
    with keep_log() as of_decoding:
        decoded = decode_base(stored)
    base = restore_as_trained(decoded, adapters, settings)
    bindings = bind_all(adapters, base)
    for binding in bindings:
        adapter = binding.adapter
        try:
            require_sound(adapter, binding.faults, base.label)
        except InputError as error:
            error.hint = _UNKNOWN_TO_US if error.code == Code.UNMATCHED and base.origins else error.hint
            raise
        if is_recomputable(adapter) and not settings.residual_base:
            _remove_initial_values(binding)
        for move in binding.moves:
            note(Code.NAMES_MOVED, f"{adapter.label} fits the base after a change of prefix: {move}")
    heed_merge(bindings, base, reads_values=not settings.destination.dry_run)
    part = fold_bindings(bindings, settings.destination.dtype, settings.rounding)
    if settings.labels:
        set_labels(part, settings.labels)
    if settings.tokenizer:
        require_rows(settings.tokenizer, part)
    part.packed = keep_packed(part, stored, settings)
    log(finding for finding in of_decoding if not (part.packed and finding.code == Code.DECODED))
    return part


def _write_part(plan: Plan, part: MergedPart, settings: MergeSettings) -> None:
    source, folder = part.base.checkpoint, part.base.folder
    if source.header:
        write_merged_gguf(plan, part, source.header, settings)
        return
    stored = source.read_side_json(MODEL_CONFIG) or {}
    if plan.dtype:  # A lone file shows its type by itself.
        set_dtype(stored := copy.deepcopy(stored), plan.dtype)
    steps, trained = part.packed or quantize_model(part, settings), [one.checkpoint for one in part.adapters]
    write_model(plan, source, steps, part.config, folder, trained, settings.tokenizer)
    if not part.packed and HEADER_FORMATS in source.metadata:
        plan.leave_out_of_headers(HEADER_FORMATS, "the base's quantization settings")
    for name in () if part.packed else list_settings_files():
        plan.leave_out(folder + name, "the base's quantization settings")
    if plan.single_file and part.config and part.config != stored:
        message = "the result needs changes to config.json, which a lone file does not carry"
        doubt(Code.STALE_CONFIG, message, "Name a folder with -o.")
    elif not (plan.single_file or part.config or PARAMS in plan.files):  # Mistral's own layout has no config.
        note(Code.NO_CONFIG, f"{source.label} has no config.json, so the output has none")


@contextlib.contextmanager
def _start_engine(adapters: Sequence[Adapter], base: Model, settings: MergeSettings) -> Iterator[_Binder]:
    """The two engines differ only in how they bind adapters."""
    if settings.engine == "stream":
        yield lambda own, base: [bind(one, base, one.weight) for one in own]
        return
    _require_model_engine(adapters, base, settings.destination)
    with join_group(settings.destination.distributed) as group:
        if group.size > 1:
            os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Read when DeepSpeed is imported, as peft may do.
        from adapterctl.integrations.model_engine.layers import bind_with_peft, make_repeatable
        from adapterctl.integrations.model_engine.skeleton import LayerMemory, PartitionedMemory

        def bind_layers(own: Sequence[Adapter], base: Part) -> list[Binding]:
            partitions = not settings.destination.dry_run and importlib.util.find_spec("deepspeed")
            store = PartitionedMemory(group) if group.size > 1 and partitions else LayerMemory()
            return bind_with_peft(own, base, store, base.trusts_code, settings.ignored_fields)

        with make_repeatable():
            yield bind_layers


def _require_model_engine(adapters: Sequence[Adapter], base: Model, destination: Destination) -> None:
    if destination.device != "cpu":
        raise UnsupportedError("--engine model works on the CPU only", hint="Leave out --device.")
    if sum(any(u.token_indices for u in adapter.updates.values()) for adapter in adapters) > 1:
        raise UnsupportedError(
            "--engine model cannot add up the trainable tokens of several adapters",
            hint="Use --engine stream.",
        )
    if base.is_pipeline:
        raise UnsupportedError(
            f"--engine model needs a transformers model, and {base.label} is a pipeline",
            hint="Use --engine stream, which merges LoRA, DoRA, LoHa and LoKr into pipelines.",
        )


def _remove_initial_values(binding: Binding) -> None:
    """Before each update, take out of its weight what the initialisation took out."""
    method, base, placements = binding.adapter.initialisation, binding.base, []
    for name, placement in binding.placements:
        update = placement.update.as_lora()
        # peft initialises embeddings and convolutions in the ordinary way.
        if update and not update.embedding and len(update.a.shape) == 2:
            original = base.all_tensors.get(name)
            unusual = placement.part != (0, 1) or (not update.is_additive and placement.weight != 1)
            if original is None or name in binding.saved or len(base.list_tied(name)) > 1 or unusual:
                raise UnsupportedError(
                    f"{binding.adapter.label}: what {method} took out of {name} cannot be computed again",
                    code=Code.RESIDUAL_BASE,
                    hint="Merge onto the residual base that training ran on, with --residual-base.",
                )
            removal = InitialRemoved(method=method, name=name, original=original, trained=update)
            placements.append((name, Placement(removal, placement.transposed, placement.weight)))
        placements.append((name, placement))
    binding.placements = placements
    note(Code.RESIDUAL_BASE, f"the {method} initial values are taken out of the base first")
