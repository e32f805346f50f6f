"""`merge`: fold adapters into their base."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_selection, open_weighted
from adapterctl.commands.merge.options import MergeOptions
from adapterctl.commands.merge.provenance import add_provenance, record_merge
from adapterctl.commands.merge.report import BaseError, MergedAdapter, MergeReport
from adapterctl.commands.merge.rounding import RoundingJudge
from adapterctl.commands.writing import describe_output, make_destination
from adapterctl.execution.runner import Outcome, execute
from adapterctl.plan.merged_model import MergedPart
from adapterctl.quantization import list_formats
from adapterctl.storage.hub.store import stream_from_hub
from adapterctl.surgery.merge.forgotten import open_tokenizer
from adapterctl.surgery.merge.plan import plan_merge
from adapterctl.surgery.merge.quantized import measure_base_error
from adapterctl.surgery.merge.settings import MergeSettings, choose_engine, require_layout
from adapterctl.surgery.targets import open_merge_base
from adapterctl.tensors import kernel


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
    settings = replace(settings, engine=engine, tokenizer=tokenizer)
    require_layout(settings, adapters, base)
    destination.check_early(
        [*(one.checkpoint for one in adapters), *(part.checkpoint for part in base.parts)]
    )
    receipt = record_merge(adapters, weights, base, options, settings)
    with plan_merge(adapters, weights, base, settings.with_draws(receipt)) as (plan, parts):
        add_provenance(plan, adapters, base, receipt)
        judge = RoundingJudge(plan, adapters, base.label, options)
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
        quantization=options.quantize,
        receipt=receipt,
        card=not plan.single_file,
    )
    _add_figures(report, parts, judge, outcome)
    return describe_output(report, plan, destination, outcome)


def _add_figures(
    report: MergeReport, parts: list[MergedPart], judge: RoundingJudge, outcome: Outcome
) -> None:
    quantized = [part for part in parts if list_formats(part.lookup.base)]
    report.base_quantization = ", ".join(list_formats(quantized[0].lookup.base)) if quantized else None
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
    used, saved = adapter.tensor_count, len((in_peft or adapter).saved)
    if in_peft:
        beside = sum(bool(one.companion) for one in in_peft.saved.values())
        used = len(in_peft.checkpoint.tensors.keys() - in_peft.skipped.keys()) + beside
    counts = used + len(left_out), used - saved, saved
    return MergedAdapter(
        adapter.label, weight, adapter.dialect.name, *counts, left_out, adapter.checkpoint.chosen_as
    )
