"""`combine`: one adapter from several, without a base."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.adapters.update import Update
from adapterctl.commands.combine.inputs import gather_terms
from adapterctl.commands.combine.mean import average_set_values, divide_weights
from adapterctl.commands.combine.models import average_models
from adapterctl.commands.combine.options import CombineOptions
from adapterctl.commands.combine.report import CombinedAdapter, CombineReport
from adapterctl.commands.command import command
from adapterctl.commands.inputs import (
    make_read_options,
    make_selection,
    open_named,
    open_weighted,
    require_run,
    split_weights,
)
from adapterctl.commands.output import make_destination
from adapterctl.commands.reworking.job import ReworkJob, fuse_as_stored, take_factors
from adapterctl.commands.reworking.reduction import make_goal
from adapterctl.compute.mixing import Method
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.runs import list_steps
from adapterctl.containers.sources import Located, Source, locate
from adapterctl.dialects.registry import is_plain_model
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import warn
from adapterctl.tensors.dtypes import parse_output_dtype
from adapterctl.text import counted

_DENSITY = 0.5


@command(CombineOptions)
def combine(options: CombineOptions) -> CombineReport:
    """Write the weighted sum of `adapters`, their TIES or DARE merge, or the mean of adapters or models."""
    destination, dtype = make_destination(options), parse_output_dtype(options.dtype)
    sources = _list_sources(options)
    method = "mean" if options.last and options.method == "sum" else options.method
    if method == "mean":
        sources = list(zip([s for s, _ in sources], divide_weights([w for _, w in sources]), strict=True))
        if models := _open_models(sources, options):
            return average_models(models, [share for _, share in sources], options)
    opened, weights = open_weighted(sources, options, make_selection(options))
    read, taken = zip(*map(take_factors, opened), strict=True)
    report = CombineReport(
        method=method,
        density=options.density or _DENSITY if method in ("ties", "dare") else None,
        seed=(options.seed or 0) if method == "dare" else None,
        adapters=[
            CombinedAdapter(adapter.label, weight, adapter.dialect.name, len(adapter.updates))
            for adapter, weight in zip(read, weights, strict=True)
        ],
    ).including(*taken)
    inputs = fused = fuse_as_stored(read, options.to)
    if method == "mean":
        weights, used = [w for w in weights if w], [a for a, w in zip(fused, weights, strict=True) if w]
        inputs = average_set_values(used, weights, dtype)
    result, terms = gather_terms(inputs, weights, options.limits_rank, is_mean=method == "mean")
    if not terms and not (method == "mean" and result.updates):
        raise InputError(
            "there is nothing to combine: no adapter with factors has a weight other than 0",
            code=Code.NO_CHANGE,
            hint="Check the weights.",
        )
    mixing = Method("sum" if method == "mean" else method, report.density or 1.0, report.seed or 0)
    job = ReworkJob(fused, mixing, make_goal(options), destination, dtype, options.to)
    report = report.including(job.run(result, terms))
    if terms and all(_cancels(module.norm, *terms[module.module][0]) for module in report.modules):
        warn(Code.ZERO_UPDATE, "the updates cancel out, so the result's factors change nothing")
    return report


def _list_sources(options: CombineOptions) -> list[tuple[Source, float]]:
    """With `--last`, each run folder stands for its last checkpoints."""
    sources = split_weights(options.adapters)
    if options.last is None:
        return sources
    chosen: list[tuple[Source, float]] = []
    for source, weight in sources:
        folder, file_name = locate(source, options.revision)
        steps = [] if file_name else list_steps(folder)
        if len(steps) < options.last:
            raise InputError(
                f"{folder.label} has {counted(len(steps), 'checkpoint')}, too few for --last {options.last}",
                code=Code.NOT_A_RUN,
                hint="Pass a lower number." if steps else "Name the trainer's output folder.",
            )
        chosen += [(Located(s.folder.label, s.folder, None), weight) for s in steps[-options.last :]]
    return chosen


def _open_models(sources: Sequence[tuple[Source, float]], options: CombineOptions) -> list[Checkpoint]:
    """Empty unless the first input is a plain model."""
    reading = make_read_options(options, one_of_several=len(sources) > 1)
    first = open_named(sources[0][0], reading, options.revision)[0]
    if not is_plain_model(first):
        return []
    models = [first, *(open_named(source, reading, options.revision)[0] for source, _ in sources[1:])]
    require_run(reading, models)
    return models


def _cancels(norm: float, term: Update, weight: float) -> bool:
    """Whether a sum is mere rounding noise beside one of its terms."""
    return norm < 1e-5 * abs(weight) * (measure_update_norm(term) or 0.0)
