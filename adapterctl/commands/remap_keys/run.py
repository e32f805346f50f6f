"""`remap-keys`: make an adapter load where it must."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.commands.command import command
from adapterctl.commands.output import run_plan
from adapterctl.commands.remap_keys.binding import fit_to_base
from adapterctl.commands.remap_keys.converting import read_group, spell_parts
from adapterctl.commands.remap_keys.diffusion import fit_to_pipeline, is_diffusion
from adapterctl.commands.remap_keys.frozen import drop_frozen
from adapterctl.commands.remap_keys.job import RemapJob, make_job
from adapterctl.commands.remap_keys.keys import finish_keys, needs_meaning, spell_keys
from adapterctl.commands.remap_keys.members import group_members, open_members
from adapterctl.commands.remap_keys.options import RemapKeysOptions
from adapterctl.commands.remap_keys.output import Result, add_result
from adapterctl.commands.remap_keys.renaming import Renaming, apply_rules
from adapterctl.commands.remap_keys.report import RemapReport
from adapterctl.errors import Code, UsageError
from adapterctl.plan.plan import Plan


@command(RemapKeysOptions)
def remap_keys(options: RemapKeysOptions) -> RemapReport:
    """Repair `source`'s keys, rename them by rules, or convert it to the dialect `to`."""
    job = make_job(options)
    members, reading = open_members(job)
    job = replace(job, reading=replace(reading, one_of_several=len(members) > 1))

    renamings = [apply_rules(checkpoint, folder, job) for folder, checkpoint in members.items()]
    job.rules.require_all_used(
        next((key for member in members.values() for key in member.tensors), "a.b.weight")
    )
    job.selection.require_all_used()
    if options.drop_frozen:
        renamings = [drop_frozen(renaming, job) for renaming in renamings]
    results = [_remap_group(group, job) for group in group_members(renamings, job)]
    job.reading.reweighting.require_all_used()
    if job.destination.is_file and len(results) > 1:
        raise UsageError(
            f"{options.source} holds {len(members)} adapters, and {job.destination.label} names one file",
            code=Code.ADAPTER_NAME,
            details=[name.rstrip("/") or "default" for name in members],
            hint="Pick one with --adapter-name, or name a folder with -o.",
        )

    bases = [base for result in results for base in result.bases]
    plan = Plan([*members.values(), *bases], single_file=job.destination.is_file)
    report = RemapReport().including(*(add_result(plan, result, job) for result in results))
    return report.including(run_plan(plan, job.destination))


def _remap_group(group: Sequence[Renaming], job: RemapJob) -> Result:
    """The inputs of one output. They are read as an adapter only if new keys alone cannot do the job."""
    if not needs_meaning(group[0], job):
        return spell_keys(finish_keys(group[0], job), job)
    conversion = read_group(group, job)
    fit = fit_to_pipeline if is_diffusion(conversion.adapter, conversion.to) else fit_to_base
    return spell_parts(conversion, fit(conversion.adapter, conversion.to, job), job)
