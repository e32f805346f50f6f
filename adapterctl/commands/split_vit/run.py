"""`split-vit`: a vision-language fine-tune as an adapter and `vit.safetensors`, and back."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.checks.faults import require_sound
from adapterctl.commands.command import command
from adapterctl.commands.inputs import locate_step, make_read_options, make_selection, open_named
from adapterctl.commands.output import make_destination, run_plan
from adapterctl.commands.split_vit.adapter import join_adapter, plan_adapter, split_adapter
from adapterctl.commands.split_vit.job import SplitJob
from adapterctl.commands.split_vit.model import join_model, split_model
from adapterctl.commands.split_vit.options import SplitVitOptions
from adapterctl.commands.split_vit.report import SplitReport
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import Source, open_in
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.companions import COMPANIONS, VIT_NAME, open_companions
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import note
from adapterctl.execution.pooled_folder import with_pooled_files
from adapterctl.models.model import decode_if_known, open_base, open_local_base
from adapterctl.plan.plan import Plan, parse_size
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.tensors.dtypes import parse_output_dtype


@command(SplitVitOptions)
def split_vit(options: SplitVitOptions) -> SplitReport:
    """Write the tower of `source` to `vit.safetensors`, and the rest beside it. `join` is the reverse."""
    destination = make_destination(options)
    if destination.is_file:
        raise UsageError(f"{destination.label} names one file, and split-vit writes a folder")
    reading, selection = make_read_options(options), make_selection(options)
    dtype, shard_size = parse_output_dtype(options.dtype), parse_size(options.max_shard_size)

    def split_source(source: Source, distributed: bool) -> SplitReport:
        checkpoint, remaining = _open_source(source, reading, options.revision, options.tag, options.join)
        model_type = str((checkpoint.read_side_json(MODEL_CONFIG) or {}).get("model_type") or "") or None
        job = SplitJob(options, checkpoint.label, model_type, selection, dtype, shard_size)
        plan, planned = _plan_output(checkpoint, remaining, job)
        selection.require_all_used()
        written = run_plan(plan, replace(destination, distributed=distributed))
        return SplitReport(source=checkpoint.label, joined=options.join).including(planned, written)

    return with_pooled_files(options.source, options.distributed, split_source)


def _open_source(
    source: Source, options: ReadOptions, revision: str | None, tag: str | None, join: bool
) -> tuple[Checkpoint, ReadOptions]:
    """To split, shards come first: the adapter file that a trainer saves beside them lacks the tower."""
    folder, name, _ = locate_step(source, options, revision)
    if tag or not (join or options.adapter_name in folder.folders()):
        checkpoint = open_in(folder, name, prefer="shards", tag=tag)
        if tag or name or detect(checkpoint):
            return checkpoint, options
    return open_named(source, options, revision)


def _plan_output(checkpoint: Checkpoint, reading: ReadOptions, job: SplitJob) -> tuple[Plan, SplitReport]:
    base, join, companions = job.options.base, job.options.join, open_companions(checkpoint)
    is_model = bool(checkpoint.tensors) and detect(checkpoint) is None
    if join and not (VIT_NAME in companions if is_model else companions):
        raise InputError(
            f"{checkpoint.label} has no {' or '.join(COMPANIONS)}, so there is nothing to join",
            code=Code.NO_COMPANION,
            hint="Name the folder that holds both parts. To split this one, leave out --join.",
        )
    if is_model:
        if base is not None:
            raise UsageError(f"{checkpoint.label} is a plain model, and --base is for adapters")
        return join_model(checkpoint, companions[VIT_NAME], job) if join else split_model(checkpoint, job)
    adapter = read_adapter(checkpoint, reading, job.selection)
    require_sound(adapter, allow=[Code.RESIDUAL_BASE])
    model = open_local_base(adapter) if base is None else open_base(base, [adapter], job.options.revision)
    lookup = model and Lookup(decode_if_known(model.stored))
    given = lookup if base is not None else None
    if lookup:
        job = replace(job, model_type=job.model_type or lookup.base.model_type)
    if join:
        adapter, moved = join_adapter(adapter, lookup.stored if lookup else (), job)
    else:
        adapter, moved = split_adapter(adapter, given.base.checkpoint if given else None, job)
    if given:
        require_sound(adapter, bind(adapter, given).faults, given.base.label, allow=[Code.QUANTIZED_BASE])
    plan, report = plan_adapter(adapter, job)
    if lookup:
        plan.inputs.append(lookup.base.checkpoint)
        if base is None:
            note(Code.INPUT_CHOSEN, f"the base is {lookup.base.label} (from adapter_config.json)")
    return plan, report.including(moved)
