"""`split-vit`: a vision-language fine-tune as an adapter and `vit.safetensors`, and back."""

from __future__ import annotations

import os
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.architectures.base import CONFIG_NAME, stored_base
from adapterctl.binding.bind import bind
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, locate, open_in
from adapterctl.diagnoses.faults import require_sound
from adapterctl.dialects.dialect import ReadOptions
from adapterctl.dialects.peft.companions import COMPANIONS, VIT_NAME, open_companions
from adapterctl.dialects.registry import detect, read_adapter
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.bases import locate_base
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, listed, open_named, read_options
from adapterctl.operations.split_vit.adapter import adapter_plan, join_adapter, split_adapter
from adapterctl.operations.split_vit.job import SplitJob, SplitReport
from adapterctl.operations.split_vit.model import join_model, split_model
from adapterctl.operations.writing import write
from adapterctl.plan.plan import Plan, parse_size
from adapterctl.quantization import decoded
from adapterctl.tensors.dtypes import output_dtype


@operation
def split_vit(
    source: Source,
    *,
    output: Source,
    join: bool = False,
    vision_prefix: Names = (),
    aligner_prefix: Names = (),
    base: Source | None = None,
    tag: str | None = None,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    include: Names = (),
    exclude: Names = (),
    dtype: str | None = None,
    max_shard_size: str | int | None = None,
    jobs: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> SplitReport:
    """Write the tower of `source` to `vit.safetensors`, and the rest beside it. `join` is the reverse."""
    destination = Destination(output, force, dry_run, jobs, "cpu", distributed)
    if destination.is_file:
        raise UsageError(f"{destination.label} names one file, and split-vit writes a folder")
    options = read_options(adapter_name, alpha, config, ignore_field)
    stored_as, shard_size = output_dtype(dtype), parse_size(max_shard_size)
    prefixes = listed(vision_prefix), listed(aligner_prefix)

    def work(source: Source, distributed: bool) -> SplitReport:
        checkpoint, reading = _open_source(source, options, revision, tag, join)
        report = SplitReport(source=checkpoint.label, joined=join)
        selection = Selection(include, exclude)
        job = SplitJob(report, _model_type(checkpoint), *prefixes, selection, stored_as, shard_size)
        plan = _plan(checkpoint, reading, base, revision, job)
        selection.require_all_used()
        write(plan, replace(destination, distributed=distributed), report)
        return report

    if not distributed:
        return work(source, False)
    from adapterctl.execution.distributed.folder import with_pooled_files

    return with_pooled_files(source, distributed, work)


def _open_source(
    source: Source, options: ReadOptions, revision: str | None, tag: str | None, join: bool
) -> tuple[Checkpoint, ReadOptions]:
    """To split, shards come first: the adapter file that a trainer saves beside them lacks the tower."""
    folder, name = locate(source, revision)
    if tag or not (join or options.adapter_name in folder.folders()):
        checkpoint = open_in(folder, name, prefer="shards", tag=tag)
        if tag or name or detect(checkpoint):
            return checkpoint, options
    return open_named(source, options, revision)


def _plan(
    checkpoint: Checkpoint, options: ReadOptions, base: Source | None, revision: str | None, job: SplitJob
) -> Plan:
    join, companions = job.report.joined, open_companions(checkpoint)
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
    adapter = read_adapter(checkpoint, options, job.selection)
    require_sound(adapter, allow=[Code.RESIDUAL_BASE])
    lookup = _open_base(adapter, base, revision, job)
    given = lookup if base is not None else None
    if join:
        adapter, towers = join_adapter(adapter, lookup.stored if lookup else (), job)
    else:
        adapter, towers = split_adapter(adapter, given.base.checkpoint if given else None, job)
    if given:
        require_sound(adapter, bind(adapter, given).faults, given.base.label, allow=[Code.QUANTIZED_BASE])
    plan = adapter_plan(adapter, towers, job)
    plan.inputs += [lookup.base.checkpoint] if lookup else []
    return plan


def _model_type(checkpoint: Checkpoint) -> str | None:
    return str((checkpoint.side_json(CONFIG_NAME) or {}).get("model_type") or "") or None


def _open_base(adapter: Adapter, base: Source | None, revision: str | None, job: SplitJob) -> Lookup | None:
    """The base is optional: the one that the config names is used only if it lies on this machine."""
    if base is None and not os.path.isdir(adapter.base_model or ""):
        return None
    try:
        lookup = Lookup(
            decoded(stored_base(open_in(*locate_base(base, [adapter], revision), prefer="model")))
        )
    except AdapterctlError:
        if base is None:
            return None
        raise
    if base is None:
        job.report.notes.append(f"the base is {lookup.base.label} (from adapter_config.json)")
    job.model_type = job.model_type or lookup.base.model_type
    return lookup
