"""`combine`: one adapter from several, without a base."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from adapterctl.adapters.selection import Selection
from adapterctl.adapters.update import Update
from adapterctl.compute.mixing import Method
from adapterctl.compute.statistics import update_norm
from adapterctl.containers.opening import Source
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.combine.inputs import gather
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, Weighted, chosen, open_adapters, read_options, weighted
from adapterctl.operations.reworking.job import ReworkJob, ReworkReport, fuse_as_stored, usable
from adapterctl.operations.reworking.reduction import goal_of
from adapterctl.tensors.dtypes import output_dtype

_DENSITY = 0.5


@dataclass
class CombinedAdapter:
    path: str
    weight: float
    dialect: str
    modules: int


@dataclass(kw_only=True)
class CombineReport(ReworkReport):
    method: str
    density: float | None = None
    seed: int | None = None
    adapters: list[CombinedAdapter] = field(default_factory=list)


@operation
def combine(
    adapters: Weighted | Sequence[Weighted],
    *,
    output: Source,
    method: str = "sum",
    rank: int | None = None,
    keep: float | None = None,
    density: float | None = None,
    seed: int | None = None,
    to: str | None = None,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    include: Names = (),
    exclude: Names = (),
    dtype: str | None = None,
    jobs: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> CombineReport:
    """Write one adapter that holds the weighted sum of `adapters`' updates, or their TIES or DARE merge."""
    destination = Destination(output, force, dry_run, jobs, distributed=distributed)
    goal, stored_as = goal_of(rank, keep), output_dtype(dtype)
    report = _start_report(chosen("--method", method, ("sum", "ties", "dare")), density, seed)
    sources = weighted(adapters)
    options = read_options(adapter_name, alpha, config, ignore_field)
    read = open_adapters([source for source, _ in sources], options, revision, Selection(include, exclude))
    read, weights = [usable(adapter, report) for adapter in read], [weight for _, weight in sources]
    report.adapters = [
        CombinedAdapter(adapter.label, weight, adapter.dialect.name, len(adapter.updates))
        for adapter, weight in zip(read, weights, strict=True)
    ]
    read = fuse_as_stored(read, to)
    result, terms = gather(read, weights, goal is not None, report)
    if not terms:
        raise InputError(
            "there is nothing to combine: no adapter with factors has a weight other than 0",
            code=Code.NO_CHANGE,
            hint="Check the weights.",
        )
    mixing = Method(report.method, report.density or 1.0, report.seed or 0)
    ReworkJob(read, mixing, goal, destination, stored_as, to).run(result, terms, report)
    if all(_cancels(module.norm, *terms[module.module][0]) for module in report.modules):
        report.warnings.append("the updates cancel out, so the result's factors change nothing")
    return report


def _cancels(norm: float, term: Update, weight: float) -> bool:
    """Whether a sum is mere rounding noise beside one of its terms."""
    return norm < 1e-5 * abs(weight) * (update_norm(term) or 0.0)


def _start_report(method: str, density: float | None, seed: int | None) -> CombineReport:
    if density is not None and method == "sum":
        raise UsageError("--density applies to ties and dare", hint="Add --method ties or --method dare.")
    if seed is not None and method != "dare":
        raise UsageError("--seed applies to dare, the only method that draws", hint="Add --method dare.")
    if density is not None and not 0 < density <= 1:
        raise UsageError(f"--density {density} is not a share", hint="Use a number above 0 and up to 1.")
    if seed is not None and seed < 0:
        raise UsageError(f"--seed {seed} is negative", hint="Use 0 or more.")
    return CombineReport(
        method=method,
        density=None if method == "sum" else density or _DENSITY,
        seed=(seed or 0) if method == "dare" else None,
    )
