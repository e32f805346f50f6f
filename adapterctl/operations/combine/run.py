"""`combine`: one adapter from several, without a base."""

from __future__ import annotations

from adapterctl.adapters.update import Update
from adapterctl.compute.mixing import Method
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.errors import Code, InputError
from adapterctl.operations.combine.inputs import gather_terms
from adapterctl.operations.combine.options import CombineOptions
from adapterctl.operations.combine.report import CombinedAdapter, CombineReport
from adapterctl.operations.command import command
from adapterctl.operations.inputs import make_selection, open_weighted
from adapterctl.operations.reworking.job import ReworkJob, fuse_as_stored, take_factors
from adapterctl.operations.reworking.reduction import make_goal
from adapterctl.operations.writing import make_destination
from adapterctl.tensors.dtypes import parse_output_dtype

_DENSITY = 0.5


@command(CombineOptions)
def combine(options: CombineOptions) -> CombineReport:
    """Write one adapter that holds the weighted sum of `adapters`' updates, or their TIES or DARE merge."""
    destination, dtype = make_destination(options), parse_output_dtype(options.dtype)
    opened, weights = open_weighted(options.adapters, options, make_selection(options))
    read, taken = zip(*map(take_factors, opened), strict=True)
    report = CombineReport(
        method=options.method,
        density=None if options.method == "sum" else options.density or _DENSITY,
        seed=(options.seed or 0) if options.method == "dare" else None,
        adapters=[
            CombinedAdapter(adapter.label, weight, adapter.dialect.name, len(adapter.updates))
            for adapter, weight in zip(read, weights, strict=True)
        ],
    )
    fused = fuse_as_stored(read, options.to)
    result, terms, gathered = gather_terms(fused, weights, options.limits_rank)
    if not terms:
        raise InputError(
            "there is nothing to combine: no adapter with factors has a weight other than 0",
            code=Code.NO_CHANGE,
            hint="Check the weights.",
        )
    mixing = Method(report.method, report.density or 1.0, report.seed or 0)
    job = ReworkJob(fused, mixing, make_goal(options), destination, dtype, options.to)
    report = report.including(*taken, gathered, job.run(result, terms))
    if all(_cancels(module.norm, *terms[module.module][0]) for module in report.modules):
        report.warnings.append("the updates cancel out, so the result's factors change nothing")
    return report


def _cancels(norm: float, term: Update, weight: float) -> bool:
    """Whether a sum is mere rounding noise beside one of its terms."""
    return norm < 1e-5 * abs(weight) * (measure_update_norm(term) or 0.0)
