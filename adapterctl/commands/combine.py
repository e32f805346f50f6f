"""`combine`: one adapter from several, without a base."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from adapterctl.architectures.part import Part
from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_reader, open_weighted, split_weights
from adapterctl.commands.options import ADAPTER_FLAGS, Flag, Weighted
from adapterctl.commands.output import make_destination, refuse_gguf, write_output
from adapterctl.commands.ranks import ReworkOptions, ReworkReport, require_share, write_reworked
from adapterctl.compute.mixing import Method
from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import Located, list_steps, locate
from adapterctl.dialects.registry import is_plain_model
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.models.model import Model
from adapterctl.surgery.combine import average_set_values, divide_weights, gather_terms, plan_mean
from adapterctl.surgery.factorise import fuse_as_stored, take_factors
from adapterctl.surgery.verdict import Bases
from adapterctl.text import counted


@dataclass(frozen=True)
class CombineOptions(ReworkOptions):
    adapters: Annotated[
        Weighted | Sequence[Weighted],
        Flag("Adapters for the same base. PATH:0.5 halves an update.", "ADAPTER[:W]...", repeats=True),
    ]
    _: KW_ONLY
    method: Annotated[
        str,
        Flag(
            "Join the updates in this way. The default, sum, is exact. mean divides by the sum of the "
            "weights, and also averages whole tensors and whole models.",
            choices=("sum", "mean", "ties", "dare"),
        ),
    ] = "sum"
    last: Annotated[
        int | None, Flag("Take the last N checkpoints of a run folder. sum then becomes mean.", "N")
    ] = None
    density: Annotated[
        float | None, Flag("With ties or dare, keep this share of each update. The default is 0.5.", "SHARE")
    ] = None
    seed: Annotated[int | None, Flag("Seed the random draws of dare. The default is 0.", "N")] = None

    def validate(self) -> None:
        super().validate()
        if self.last is not None and (self.last < 1 or self.checkpoint is not None):
            raise UsageError("--last needs a number from 1 up, and takes the place of --checkpoint")
        if self.density is not None and self.method in ("sum", "mean"):
            raise UsageError("--density applies to ties and dare", hint="Add --method ties or --method dare.")
        if self.seed is not None and self.method != "dare":
            raise UsageError("--seed applies to dare, the only random method", hint="Add --method dare.")
        require_share("--density", self.density)
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"--seed {self.seed} is negative", hint="Use 0 or more.")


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
    destination, sources = make_destination(options), _list_sources(options)
    report = _start_report(options)
    if is_mean := report.method == "mean":
        sources = divide_weights(sources)
    if is_mean and (models := _open_models(sources, options)):
        shares = [share for _, share in sources]
        refuse_gguf(destination, "Name a folder with -o, then convert that.")
        destination.check_early([model.checkpoint for model in models])
        report.content, report.saved_whole = "model", list(models[0].checkpoint.tensors)
        report.adapters = [CombinedAdapter(m.label, w, "", 0) for m, w in zip(models, shares, strict=True)]
        return write_output(report, plan_mean(models, shares, destination), destination)
    bases: Bases = {}
    read = [take_factors(adapter, bases) for adapter in open_weighted(sources, options)]
    for one in read:
        report.adapters.append(CombinedAdapter(one.label, one.weight, one.dialect.name, len(one.updates)))
        report.left_out |= one.skipped
    inputs = fuse_as_stored(read, options.to)
    used = average_set_values([one for one in inputs if one.weight], destination.dtype) if is_mean else inputs
    result, terms = gather_terms(used, options.goal is not None, is_mean)
    if not terms:
        options.refuse_flags(["rank", "keep"], "the adapters have no rank")
    method = Method("sum" if is_mean else report.method, report.density or 1.0, report.seed or 0)
    return write_reworked(report, result, terms, inputs, options, method)


def _start_report(options: CombineOptions) -> CombineReport:
    return CombineReport(
        method="mean" if options.last and options.method == "sum" else options.method,
        density=options.density or _DENSITY if options.method in ("ties", "dare") else None,
        seed=(options.seed or 0) if options.method == "dare" else None,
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
    reader = make_reader(options, one_of_several=len(sources) > 1)
    first = reader.open_checkpoint(sources[0][0])
    if not is_plain_model(first):
        return []
    models = [first, *(reader.open_checkpoint(source) for source, _ in sources[1:])]
    reader.require_run(models)
    flags = (*ADAPTER_FLAGS, "adapter_name", "config", "rank", "keep", "to", "include", "exclude", "layers")
    options.refuse_flags(flags, f"{first.label} is a whole model")
    return [Model.of(checkpoint).stored for checkpoint in models]
