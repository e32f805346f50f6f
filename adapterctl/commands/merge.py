"""`merge`: fold adapters into their base."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any

import adapterctl
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.selection import Selection
from adapterctl.checks.adapter import describe_loss
from adapterctl.commands import options as shared
from adapterctl.commands.command import WriteReport, command
from adapterctl.commands.inputs import open_weighted
from adapterctl.commands.options import Flag, Option, Weighted, list_names
from adapterctl.commands.output import describe_output, make_destination
from adapterctl.compute.measure import total
from adapterctl.containers.checkpoint import Source
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import note, warn
from adapterctl.execution.runner import Outcome
from adapterctl.plan.plan import Plan
from adapterctl.plan.provenance import ReceiptMerge, add_provenance
from adapterctl.quantization import list_encoders, list_formats
from adapterctl.quantization.codecs import gguf
from adapterctl.quantization.codecs.gguf import SAME
from adapterctl.storage.registry import stream_from_hub
from adapterctl.surgery.merge import llama_cpp
from adapterctl.surgery.merge.plan import MergePlan, plan_merge
from adapterctl.surgery.merge.quantized import measure_base_error
from adapterctl.surgery.merge.settings import MergeSettings, choose_engine, open_tokenizer, require_layout
from adapterctl.surgery.receipts import name_base, name_path, record_changes, record_merge
from adapterctl.surgery.targets import open_merge_base
from adapterctl.tensors import kernel

# These say where the inputs are or how the work is done, and leave no trace in the output's values.
_NOT_RECORDED = (
    *("adapters", "base", "revision", "checkpoint", "output", "force", "dry_run", "again"),
    *("jobs", "distributed", "no_cache", "trust_remote_code", "modelfile"),
)
_OUTPUT_FORMATS = tuple(name for name, encoder in list_encoders().items() if encoder.is_for_output)
_TRAINING_FORMATS = tuple(name for name, encoder in list_encoders().items() if encoder.is_for_training)


@dataclass(frozen=True)
class MergeOptions(shared.WriterOptions, shared.ReaderOptions):
    adapters: Annotated[
        Weighted | Sequence[Weighted],
        Flag("The adapters, applied in order. PATH:0.5 halves an update.", "ADAPTER[:W]...", repeats=True),
    ]
    _: KW_ONLY
    base: shared.BaseModel = None
    quantize: Annotated[
        str | None,
        Flag(
            "Write a quantized model: nf4, int8 or fp8 for transformers, a type such as q8_0 or q4_k_m for a "
            ".gguf output, or same for the base's own format.",
            "FORMAT",
            choices=(*_OUTPUT_FORMATS, *gguf.FORMATS),
        ),
    ] = None
    modelfile: Annotated[
        Source | None,
        Flag("Also write a Modelfile, with which Ollama chats with a GGUF output.", "FILE", is_output=True),
    ] = None
    as_quantized: Annotated[
        str | None,
        Flag("Quantize and restore the base first, as QLoRA training saw it.", choices=_TRAINING_FORMATS),
    ] = None
    tokenizer: Annotated[
        Source | None, Flag("Give the output the tokenizer of this folder or Hub id.", "PATH")
    ] = None
    labels: Annotated[
        str | Sequence[str] | None,
        Flag("Name a classifier's outputs, in the order of their ids.", "NAME,NAME..."),
    ] = None
    again: Annotated[bool, Flag("Merge an adapter although the base's receipt lists it already.")] = False
    no_cache: Annotated[
        bool,
        Flag("Stream inputs from the Hub, and keep none of their weights on disk.", panel=shared.READING),
    ] = False
    residual_base: shared.ResidualBase = False
    engine: Annotated[
        str,
        Flag(
            "stream computes with adapterctl's own formulas, and model has peft compute one layer at a time. "
            "The default, auto, uses model only for a method that stream lacks.",
            choices=("auto", "stream", "model"),
        ),
    ] = "auto"
    trust_remote_code: shared.TrustRemoteCode = False
    dtype: shared.Dtype = None
    rounding: Annotated[
        str,
        Flag(
            "How updated weights are rounded. nearest drops most of a very small update. stochastic keeps "
            "all of it on average, and adds more noise. The default, auto, takes nearest for each weight "
            "whose update survives that, and stochastic for the others.",
            choices=("auto", "nearest", "stochastic"),
        ),
    ] = "auto"
    seed: Annotated[int | None, Flag("Vary the draws of stochastic rounding. The default is 0.", "N")] = None
    max_shard_size: shared.MaxShardSize = None
    device: shared.Device = "cpu"

    def validate(self) -> None:
        super().validate()
        if self.seed is not None and self.rounding == "nearest":
            raise UsageError("--seed applies to stochastic rounding", hint="Leave out --rounding nearest.")
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"--seed {self.seed} is negative", hint="Use 0 or more.")


@dataclass
class MergedAdapter:
    path: str
    """The adapter's path or Hub id."""
    weight: float
    """The factor that its update was multiplied by."""
    dialect: str
    """The dialect that it was read in."""
    tensors: int
    """The number of tensors in the input."""
    applied: int
    """How many of them went into updates."""
    saved: int
    """How many of them were saved whole, and replace or join the base's."""
    left_out: dict[str, str]
    """Each tensor that played no part, with the reason."""
    chosen_as: str | None = None
    """Why `--checkpoint` took it from its run folder."""


@dataclass
class BaseError:
    error: float
    """The distance between the quantized and the original base over the size of the update, from a sample."""
    estimated: bool
    """True where it comes from the format's step sizes, because the original is not at hand."""


@dataclass
class Rounding:
    dtype: str
    """The type or quantized format that the weights were rounded to."""
    error: float
    """The size of the rounding error over the size of the update, from a sample of each weight's rows."""
    worst_tensor: str
    """The weight in which that ratio is largest."""
    worst_error: float
    """The ratio in that weight."""
    survived: float = 1.0
    """The least share of any adapter's update that the stored weights hold, along its own direction."""
    method: str = "nearest"
    """`stochastic` if any weight was rounded so, and otherwise `nearest`."""
    seed: int | None = None
    """The seed of stochastic rounding."""
    stochastic: int = 0
    """The number of weights that were rounded stochastically."""


@dataclass(kw_only=True)
class MergeReport(WriteReport):
    base: str = ""
    """The base's path or Hub id."""
    base_from_config: bool = False
    """True if the adapter's config named the base."""
    base_commit: str | None = None
    """The commit that was read, if the base is on the Hub."""
    engine: str = "stream"
    """The engine that ran: `stream` or `model`."""
    kernel: str = "numpy"
    """What computes on the CPU: `numpy`, or the compiled kernel as `avx512`, `avx2`, `neon` or `portable`."""
    adapters: list[MergedAdapter] = field(default_factory=list)
    """The adapters, in the order in which they were applied."""
    updated: int = 0
    """The number of base tensors that received an update."""
    replaced: int = 0
    """The number of base tensors that a saved tensor took the place of."""
    added: list[str] = field(default_factory=list)
    """The output's tensors that the base's files lack."""
    copied: int = 0
    """The number of tensors that were copied from the base."""
    changed: int | None = None
    """The number of tensors whose values differ from the base's. It is null after a dry run."""
    rounding: Rounding | None = None
    """What rounding did to the update. It is null after a dry run."""
    base_quantization: str | None = None
    """The format that the base was decoded from, or sent through by `--as-quantized`."""
    as_quantized: bool = False
    """True if the base was quantized and restored before the update was added."""
    base_error: BaseError | None = None
    """How far quantization has moved the base, where that was measured."""
    quantization: str | None = None
    """The output's quantized format, if it has one."""
    receipt: list[ReceiptMerge] = field(default_factory=list)
    """The merges in the output's receipt, ending with this one. A dry run may leave the hashes as zeros."""
    card: bool = False
    """True if the output has a model card, which a lone file does not."""
    modelfile: str | None = None
    """The path of the Modelfile for Ollama, if one was asked for."""


@command(MergeOptions)
def merge(options: MergeOptions) -> MergeReport:
    """Fold `adapters` into `base`, in order, and write a complete model to `output`."""
    destination = make_destination(options, options.device)
    settings = MergeSettings.parse(vars(options), destination)
    with stream_from_hub(options.no_cache):
        adapters = open_weighted(options.adapters, options)
        engine = choose_engine(adapters, options.engine, options.residual_base)
        base = open_merge_base(options.base, adapters, options.revision, options.trust_remote_code)
        tokenizer = None if options.tokenizer is None else open_tokenizer(options.tokenizer)
    # These decide the bytes, besides the input files and the receipt, which the plan holds.
    configs = [one.config for one in adapters], [one.config for one in base.parts]
    recipe = repr((adapterctl.__version__, (kernel.choose_path(), options.device), *configs))
    destination = replace(destination, recipe=recipe)
    settings = replace(settings, destination=destination, engine=engine, tokenizer=tokenizer)
    converts = destination.is_gguf and not base.parts[0].checkpoint.header
    planned = llama_cpp.prepare_conversion(settings, base) if converts else settings
    require_layout(planned, base)
    modelfile = llama_cpp.require_modelfile_place(settings)
    destination.check_early([one.checkpoint for own in (adapters, base.parts) for one in own])
    this = ReceiptMerge(adapterctl.__version__, *name_base(base), [], _list_options(options, settings))
    receipt = record_merge(adapters, base, this, options.again, destination)
    with plan_merge(adapters, base, planned.with_draws(receipt)) as whole:
        plan, parts = whole
        record_changes(receipt, parts, options.dry_run)
        add_provenance(plan, adapters, base, receipt)
        judge = _RoundingJudge(plan, adapters, base.label, planned)
        if converts:
            outcome = llama_cpp.write_converted(whole, receipt, settings, judge.require_update)
        else:
            outcome = llama_cpp.write_with_modelfile(plan, settings, judge.require_update)
    in_peft = parts[0].adapters if engine == "model" else [None for _ in adapters]
    report = MergeReport(
        base=base.label,
        base_from_config=base.from_config,
        base_commit=base.folder.commit if base.folder else None,
        engine=engine,
        kernel=kernel.choose_path(),
        adapters=[_describe_adapter(*pair) for pair in zip(adapters, in_peft, strict=True)],
        as_quantized=bool(options.as_quantized),
        quantization=options.quantize or (SAME if any(part.packed for part in parts) else None),
        receipt=receipt,
        card=not destination.is_file,
        modelfile=str(modelfile) if modelfile else None,
    )
    _add_figures(report, whole, judge, outcome)
    return describe_output(report, plan, destination, outcome)


class _RoundingJudge:
    """Reads the measures that were taken while a merge was written."""

    def __init__(self, plan: Plan, adapters: Sequence[Adapter], base: str, settings: MergeSettings) -> None:
        self.adapters, self.base, self.settings = adapters, base, settings
        self.steps = {step.name: step for step in plan.steps() if step.merge}

    def describe(self, outcome: Outcome) -> Rounding | None:
        rounding = self._measure_rounding(outcome)
        if rounding and rounding.dtype == "float32" and self.settings.rounding.method == "stochastic":
            note(Code.KEPT_AS_IS, "--rounding stochastic has no effect on float32 weights")
        if loss := self._explain_loss(outcome):
            warn(loss.code, f"{loss.message}. {loss.hint}")
        return rounding

    def require_update(self, outcome: Outcome) -> None:
        """Refuse an output that lacks an adapter's update. `--rounding nearest` accepts a partial loss."""
        if not any(measure.changed for measure in outcome.measures.values()):
            raise self._explain_no_change(outcome)
        if self.settings.rounding.method != "nearest" and (loss := self._explain_loss(outcome)):
            raise loss

    def _explain_loss(self, outcome: Outcome) -> InputError | None:
        for index, share in total(outcome.measures.values()).shares.items():
            if share.is_lost:
                biases = {n: m.shares[index].bias for n, m in outcome.measures.items() if index in m.shares}
                worst, label = min(self.steps, key=lambda n: biases.get(n, 0.0)), self.adapters[index].label
                loss = f"rounding to {self._name_type(worst)} {describe_loss(share.survived)}"
                return self._suggest_remedy(f"{loss} the update of {label}", worst, outcome)
        return None

    def _explain_no_change(self, outcome: Outcome) -> InputError:
        labels = " and ".join(adapter.label for adapter in self.adapters)
        start = f"merging {labels} changes no value of {self.base}"
        if (rounding := self._measure_rounding(outcome)) and rounding.dtype != "float32":
            message = f"{start}: the whole update is lost in rounding to {rounding.dtype}"
            return self._suggest_remedy(message, rounding.worst_tensor, outcome)
        hint = "B is all zeros until training changes it. Use a trained checkpoint, at a weight other than 0."
        return InputError(f"{start}: the update is zero", code=Code.NO_CHANGE, hint=hint)

    def _measure_rounding(self, outcome: Outcome) -> Rounding | None:
        overall = total(outcome.measures.values())
        if not overall.update:
            return None
        worst, measure = max(outcome.measures.items(), key=lambda entry: entry[1].relative_error)
        return Rounding(
            dtype=self._name_type(worst),
            error=overall.relative_error,
            worst_tensor=worst,
            worst_error=measure.relative_error,
            survived=overall.survived,
            method="stochastic" if overall.is_stochastic else "nearest",
            seed=int(self.settings.rounding.seed) if overall.is_stochastic else None,
            stochastic=sum(measure.is_stochastic for measure in outcome.measures.values()),
        )

    def _name_type(self, name: str) -> str:
        step, format = self.steps[name], self.settings.quantize
        if step.packing:
            return step.packing.format
        return format if format and format != SAME else step.slots[0].dtype.name

    def _suggest_remedy(self, message: str, name: str, outcome: Outcome) -> InputError:
        step, is_nearest = self.steps[name], self.settings.rounding.method == "nearest"
        wider = "leave out --quantize" if step.encoder or step.packing else "use --dtype float32"
        drawn = "leave out --rounding" if is_nearest else "use --rounding stochastic"
        hint = f"To keep it, {wider if outcome.measures[name].is_stochastic else f'{drawn}, or {wider}'}."
        if step.encoder and not step.encoder.takes_draws:
            hint = (
                f"llama.cpp encodes {step.encoder.name}, and rounds each value back to the level that it "
                "had. Leave out --quantize, use --quantize q8_0, or merge into the floating-point model "
                "with --quantize."
            )
        return InputError(message, code=Code.UPDATE_LOST, hint=hint)


def _add_figures(report: MergeReport, planned: MergePlan, judge: _RoundingJudge, outcome: Outcome) -> None:
    merges, destination = [step.merge for step in planned.output.steps()], judge.settings.destination
    report.updated = sum(bool(merge and merge.placements) for merge in merges)
    report.replaced = sum(bool(merge and merge.original) for merge in merges)
    report.added, report.copied = [name for part in planned.parts for name in part.added], merges.count(None)
    quantized = [part for part in planned.parts if list_formats(part.base)]
    report.base_quantization = ", ".join(list_formats(quantized[0].base)) if quantized else None
    if destination.dry_run:
        return
    report.changed = sum(measure.changed for measure in outcome.measures.values())
    report.rounding = judge.describe(outcome)
    # The model engine's results exist only while they are being written.
    if quantized and report.engine == "stream":
        error = measure_base_error(quantized[0], destination.jobs)
        report.base_error = None if error is None else BaseError(error, estimated=not report.as_quantized)


def _describe_adapter(adapter: Adapter, in_peft: Adapter | None) -> MergedAdapter:
    """Count an adapter's tensors. `in_peft` is it as the model engine bound it, with those of any kind."""
    frozen = (n for n, one in adapter.saved.items() if adapter.originals.get(n, one.tensor) is not one.tensor)
    left_out = adapter.skipped | dict.fromkeys(frozen, "the frozen original of a saved module")
    left_out |= dict.fromkeys(adapter.bundled, "a bundled embedding")
    used, saved = adapter.tensor_count, len((in_peft or adapter).saved)
    if in_peft:
        beside = sum(bool(one.companion) for one in in_peft.saved.values())
        used = len(in_peft.checkpoint.tensors.keys() - in_peft.skipped.keys()) + beside
    counts = used + len(left_out), used - saved, saved
    return MergedAdapter(
        adapter.label, adapter.weight, adapter.dialect.name, *counts, left_out, adapter.checkpoint.chosen_as
    )


def _list_options(options: MergeOptions, settings: MergeSettings) -> dict[str, Any]:
    """List the options for the receipt, spelled alike from the command line and from Python."""
    values = {
        option.name: _spell_value(option, getattr(options, option.name))
        for option in options.describe()
        if option.name not in (*_NOT_RECORDED, "layers")
    } | {
        "dtype": settings.destination.dtype.name if settings.destination.dtype else None,
        "max_shard_size": settings.destination.max_shard_size,
        "engine": "model" if settings.engine == "model" else None,
        "labels": list(settings.labels) or None,
        "layers": ",".join(Selection(layers=options.layers).layers) or None,
    }
    return {name: value for name, value in sorted(values.items()) if value is not None}


def _spell_value(option: Option, value: Any) -> Any:
    if value is None or value == option.default or option.flag is None:
        return None
    if option.flag.metavar in ("PATH", "FILE", "DIR"):
        return name_path(value)
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()] or None
    return (list(map(str, list_names(value))) or None) if option.flag.repeats else value
