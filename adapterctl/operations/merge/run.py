"""`merge`: fold adapters into their base."""

from __future__ import annotations

import functools

from adapterctl.execution.runner import execute
from adapterctl.operations.command import command
from adapterctl.operations.merge.binding import bind_target
from adapterctl.operations.merge.engines import start_engine
from adapterctl.operations.merge.job import open_job
from adapterctl.operations.merge.options import MergeOptions
from adapterctl.operations.merge.planning import plan_output
from adapterctl.operations.merge.report import MergeReport
from adapterctl.operations.merge.results import describe_inputs, describe_rounding, require_update
from adapterctl.operations.writing import describe_output
from adapterctl.storage.hub.store import stream_from_hub


@command(MergeOptions)
def merge(options: MergeOptions) -> MergeReport:
    """Fold `adapters` into `base`, in order, and write a complete model to `output`."""
    with stream_from_hub(options.no_cache):
        job = open_job(options)
    inputs = [adapter.checkpoint for adapter in job.adapters] + [one.part.checkpoint for one in job.targets]
    job.destination.check_early(inputs)
    with start_engine(job) as bind_adapters:
        bound = [bind_target(job, target, bind_adapters) for target in job.targets]
        plan, planned = plan_output(job, bound)
        outcome = execute(plan, job.destination, functools.partial(require_update, job, plan))
    return describe_inputs(job, bound).including(
        planned, describe_rounding(job, plan, outcome), describe_output(plan, job.destination, outcome)
    )
