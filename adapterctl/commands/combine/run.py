"""`combine`: one adapter from several, without a base."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.architectures.part import Part
from adapterctl.commands.combine.options import CombineOptions
from adapterctl.commands.command import command
from adapterctl.commands.inputs import (
    make_read_options,
    make_selection,
    open_named,
    open_weighted,
    require_diffusion,
    require_run,
    split_weights,
)
from adapterctl.commands.options import ADAPTER_FLAGS
from adapterctl.commands.output import make_destination, refuse_gguf, write_output
from adapterctl.commands.ranks import ReworkReport
from adapterctl.compute.mixing import Method
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.containers.sources import Located, Source, list_steps, locate
from adapterctl.dialects.registry import is_plain_model
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import warn
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model
from adapterctl.surgery.average import average_set_values, divide_weights, plan_mean
from adapterctl.surgery.combine import gather_terms
from adapterctl.surgery.factorise import (
    FactorSettings,
    choose_factor_dtype,
    choose_output_dialect,
    factorise,
    fuse_as_stored,
    plan_factors,
    take_factors,
)
from adapterctl.surgery.verdict import Bases
from adapterctl.tensors.dtypes import F32, parse_output_dtype
from adapterctl.text import counted

_DENSITY = 0.5


@dataclass
class CombinedAdapter:
    path: str
    """The adapter's path or Hub id."""
    weight: float
    """The factor that its update was multiplied by."""
    dialect: str
    """The dialect that it was read in. It is empty for a whole model."""
    modules: int
    """The number of modules that it updates."""


@dataclass(kw_only=True)
class CombineReport(ReworkReport):
    method: str
    """How the updates were joined: `sum`, `mean`, `ties` or `dare`."""
    content: str = "adapter"
    """What the inputs and the output are: `adapter` or `model`."""
    density: float | None = None
    """The share of each update's entries that `ties` or `dare` kept."""
    seed: int | None = None
    """The seed of the random draws of `dare`."""
    adapters: list[CombinedAdapter] = field(default_factory=list)
    """The inputs, in the order given."""


@command(CombineOptions)
def combine(options: CombineOptions) -> CombineReport:
    """Write the weighted sum of `adapters`, their TIES or DARE merge, or the mean of adapters or models."""
    destination, dtype = make_destination(options), parse_output_dtype(options.dtype)
    sources = _list_sources(options)
    report = CombineReport(method="mean" if options.last and options.method == "sum" else options.method)
    report.density = options.density or _DENSITY if report.method in ("ties", "dare") else None
    report.seed = (options.seed or 0) if report.method == "dare" else None
    if report.method == "mean":
        shares = divide_weights([weight for _, weight in sources])
        sources = list(zip([source for source, _ in sources], shares, strict=True))
        if models := _open_models(sources, options):
            refuse_gguf(destination, "Name a folder with -o, then convert that.")
            destination.check_early([model.checkpoint for model in models])
            report.content, report.saved_whole = "model", list(models[0].checkpoint.tensors)
            report.adapters = [
                CombinedAdapter(m.label, w, "", 0) for m, w in zip(models, shares, strict=True)
            ]
            return write_output(report, plan_mean(models, shares, dtype, destination.is_file), destination)
    opened, weights = open_weighted(sources, options, make_selection(options))
    bases: Bases = {}
    read = [take_factors(adapter, bases) for adapter in opened]
    for adapter, weight in zip(read, weights, strict=True):
        report.adapters.append(
            CombinedAdapter(adapter.label, weight, adapter.dialect.name, len(adapter.updates))
        )
        report.left_out |= adapter.skipped
    return _combine_adapters(report, fuse_as_stored(read, options.to), weights, options, destination)


def _combine_adapters(
    report: CombineReport,
    inputs: list[Adapter],
    weights: list[float],
    options: CombineOptions,
    destination: Destination,
) -> CombineReport:
    used, is_mean, dtype = inputs, report.method == "mean", parse_output_dtype(options.dtype)
    if is_mean:
        weights, used = [w for w in weights if w], [a for a, w in zip(inputs, weights, strict=True) if w]
        used = average_set_values(used, weights, dtype)
    result, terms = gather_terms(used, weights, options.goal is not None, is_mean)
    refuse_gguf(destination)
    if not terms:
        options.refuse_flags(["rank", "keep"], "the adapters have no rank")
    destination.check_early([adapter.checkpoint for adapter in inputs])
    report.dialect, report.saved_whole = choose_output_dialect(result, options.to), list(result.saved)
    require_diffusion(options, inputs)
    method = Method("sum" if is_mean else report.method, report.density or 1.0, report.seed or 0)
    is_exact = options.goal is None and method.name == "sum"  # It needs float32 to stay so.
    settings = FactorSettings(
        options.goal, method, dtype or (F32 if is_exact else choose_factor_dtype(inputs))
    )
    with factorise(result, terms, settings, destination) as fits:
        report.add_fits(fits)
        if terms and all(_cancels(fit.norm, *terms[fit.module][0]) for fit in fits):
            warn(Code.ZERO_UPDATE, "the updates cancel out, so the result's factors change nothing")
        return write_output(
            report, plan_factors(result, inputs, options.to, dtype, destination.is_file), destination
        )


def _list_sources(options: CombineOptions) -> list[tuple[Source, float]]:
    """List the inputs and their weights. With `--last`, each run folder stands for its last checkpoints."""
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


def _open_models(sources: Sequence[tuple[Source, float]], options: CombineOptions) -> list[Part]:
    """Open the inputs as whole models, or none of them if the first is no plain model."""
    reading = make_read_options(options, one_of_several=len(sources) > 1)
    first = open_named(sources[0][0], reading, options.revision)[0]
    if not is_plain_model(first):
        return []
    models = [first, *(open_named(source, reading, options.revision)[0] for source, _ in sources[1:])]
    require_run(reading, models)
    flags = (*ADAPTER_FLAGS, "adapter_name", "config", "rank", "keep", "to", "include", "exclude", "layers")
    options.refuse_flags(flags, f"{first.label} is a whole model")
    return [Model.of(checkpoint).stored for checkpoint in models]


def _cancels(norm: float, term: Update, weight: float) -> bool:
    """Whether a sum is mere rounding noise beside one of its terms."""
    return norm < 1e-5 * abs(weight) * (measure_update_norm(term) or 0.0)
