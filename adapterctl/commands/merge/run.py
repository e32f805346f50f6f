"""`merge`: fold adapters into their base."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import adapterctl
from adapterctl.adapters.adapter import Adapter
from adapterctl.commands.command import WriteReport, command
from adapterctl.commands.inputs import make_selection, open_weighted
from adapterctl.commands.merge.gguf import (
    add_modelfile,
    needs_conversion,
    prepare_conversion,
    require_modelfile_place,
    write_converted,
)
from adapterctl.commands.merge.options import MergeOptions
from adapterctl.commands.merge.provenance import add_provenance, record_merge
from adapterctl.commands.merge.rounding import Rounding, RoundingJudge
from adapterctl.commands.output import describe_output, make_destination
from adapterctl.execution.runner import Outcome, execute
from adapterctl.models.model import Model
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.receipt import ReceiptMerge
from adapterctl.quantization import list_formats
from adapterctl.quantization.codecs.gguf import SAME
from adapterctl.storage.registry import stream_from_hub
from adapterctl.surgery.merge.history import record_changes
from adapterctl.surgery.merge.plan import plan_merge
from adapterctl.surgery.merge.quantized import measure_base_error
from adapterctl.surgery.merge.settings import MergeSettings, choose_engine, open_tokenizer, require_layout
from adapterctl.surgery.targets import open_merge_base
from adapterctl.tensors import kernel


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
    destination, selection = make_destination(options, options.device), make_selection(options)
    settings = MergeSettings.parse(vars(options), destination)
    with stream_from_hub(options.no_cache):
        adapters, weights = open_weighted(options.adapters, options, selection)
        engine = choose_engine(adapters, options.engine, options.residual_base)
        base = open_merge_base(options.base, adapters, options.revision, options.trust_remote_code)
        tokenizer = None if options.tokenizer is None else open_tokenizer(options.tokenizer)
    destination = replace(destination, recipe=_write_recipe(options, adapters, base))
    settings = replace(settings, destination=destination, engine=engine, tokenizer=tokenizer)
    converts = needs_conversion(destination, base)
    planned = prepare_conversion(settings, base) if converts else settings
    require_layout(planned, base)
    modelfile = require_modelfile_place(destination, options)
    destination.check_early(
        [*(one.checkpoint for one in adapters), *(part.checkpoint for part in base.parts)]
    )
    receipt = record_merge(adapters, weights, base, options, settings)
    with plan_merge(adapters, weights, base, planned.with_draws(receipt)) as (plan, parts):
        record_changes(receipt, parts, options.dry_run)
        add_provenance(plan, adapters, base, receipt)
        judge = RoundingJudge(plan, adapters, base.label, replace(options, quantize=planned.quantize))
        if converts:
            outcome = write_converted(plan, parts[0], receipt, settings, options, judge.require_update)
        else:
            with add_modelfile(plan, destination, options):
                outcome = execute(plan, destination, judge.require_update)
    merges = [step.merge for step in plan.steps() if step.merge]
    report = MergeReport(
        base=base.label,
        base_from_config=base.from_config,
        base_commit=base.folder.commit if base.folder else None,
        engine=engine,
        kernel=kernel.choose_path(),
        adapters=[
            _describe_adapter(adapter, weight, parts[0].adapters[place] if engine == "model" else None)
            for place, (adapter, weight) in enumerate(zip(adapters, weights, strict=True))
        ],
        updated=sum(bool(merge.placements) for merge in merges),
        replaced=sum(merge.original is not None for merge in merges),
        added=[name for part in parts for name in part.added],
        copied=sum(step.merge is None for step in plan.steps()),
        as_quantized=bool(options.as_quantized),
        quantization=options.quantize or (SAME if any(part.packed for part in parts) else None),
        receipt=receipt,
        card=not destination.is_file,
        modelfile=str(modelfile) if modelfile else None,
    )
    _add_figures(report, parts, judge, outcome)
    return describe_output(report, plan, destination, outcome)


def _add_figures(
    report: MergeReport, parts: list[MergedPart], judge: RoundingJudge, outcome: Outcome
) -> None:
    quantized = [part for part in parts if list_formats(part.base)]
    report.base_quantization = ", ".join(list_formats(quantized[0].base)) if quantized else None
    if judge.options.dry_run:
        return
    report.changed = sum(measure.changed for measure in outcome.measures.values())
    report.rounding = judge.describe(outcome)
    # The model engine's results exist only while they are being written.
    if quantized and report.engine == "stream":
        error = measure_base_error(quantized[0], judge.options.jobs)
        report.base_error = None if error is None else BaseError(error, estimated=not report.as_quantized)


def _describe_adapter(adapter: Adapter, weight: float, in_peft: Adapter | None) -> MergedAdapter:
    """`in_peft` is the adapter as the model engine bound it, with the tensors that no reader knows."""
    frozen = [
        name
        for name, one in adapter.saved.items()
        if adapter.originals.get(name, one.tensor) is not one.tensor
    ]
    left_out = adapter.skipped | dict.fromkeys(frozen, "the frozen original of a saved module")
    left_out |= dict.fromkeys(adapter.bundled, "a bundled embedding")
    used, saved = adapter.tensor_count, len((in_peft or adapter).saved)
    if in_peft:
        beside = sum(bool(one.companion) for one in in_peft.saved.values())
        used = len(in_peft.checkpoint.tensors.keys() - in_peft.skipped.keys()) + beside
    counts = used + len(left_out), used - saved, saved
    return MergedAdapter(
        adapter.label, weight, adapter.dialect.name, *counts, left_out, adapter.checkpoint.chosen_as
    )


def _write_recipe(options: MergeOptions, adapters: list[Adapter], base: Model) -> str:
    """Spell what decides the bytes besides the input files and the receipt, which the plan holds."""
    device = kernel.choose_path(), options.device
    return repr(
        (adapterctl.__version__, device, [one.config for one in adapters], [one.config for one in base.parts])
    )
