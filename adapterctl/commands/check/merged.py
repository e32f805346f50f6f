"""`check --merged`: hold a merge that any tool made against the plan that `merge` would run."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import adapterctl
from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.part import Part
from adapterctl.checks.adapter import find_working_dtype
from adapterctl.checks.audit import MergeAudit, Replay, check_merged_config, check_side_files, judge_replayed
from adapterctl.commands.check.interface import CheckOptions, CheckReport, WeightAudit
from adapterctl.commands.check.outputs import compare_encodings, compare_outputs, read_examples
from adapterctl.commands.inputs import open_weighted
from adapterctl.commands.options import match_choice
from adapterctl.compute.audit import Audit
from adapterctl.containers.sources import STEP_NAME
from adapterctl.errors import AdapterctlError, Code, InputError, UnsupportedError
from adapterctl.errors.findings import convert_error, is_allowed, keep_log, list_logged, log, note, warn
from adapterctl.execution.destination import Destination
from adapterctl.execution.tasks import take_batches
from adapterctl.execution.threads import parallel_map, track_progress
from adapterctl.models.model import Model
from adapterctl.plan.layouts import GGUF_FILE
from adapterctl.plan.local_paths import remove_local_paths
from adapterctl.plan.merged_model import MergedPart
from adapterctl.plan.plan import Step, parse_size
from adapterctl.plan.provenance import ReceiptMerge, read_history
from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.quantization import decode_base, list_encoders
from adapterctl.quantization.codecs.gguf import FORMATS, PLAIN_TYPES
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.surgery.merge.plan import MergePlan, plan_merge
from adapterctl.surgery.merge.settings import MergeSettings, choose_engine
from adapterctl.surgery.receipts import hash_adapter
from adapterctl.surgery.targets import open_merge_base
from adapterctl.tensors import parse_output_dtype

Result = TypeVar("Result")
_READING = (
    *("adapter_name", "alpha", "ignore_field", "scale", "family", "component"),
    *("include", "exclude", "layers", "residual_base", "allow"),
)


class Claim(NamedTuple):
    """What the merged model should hold."""

    adapters: list[Adapter]
    options: CheckOptions
    receipt: list[ReceiptMerge]
    """Empty unless its last entry is the merge of these adapters."""


def open_claim(options: CheckOptions, merged: Model) -> Claim:
    """Open the adapters as the merge did, if its receipt lists them. A flag wins over the receipt."""
    claim, receipt = None, []
    try:
        receipt = read_history(merged)
    except InputError as error:
        warn(Code.BAD_RECEIPT, f"{error.message}, so the audit does without it")
    with contextlib.suppress(AdapterctlError), keep_log() as findings:
        claim = _follow_receipt(options, receipt) if receipt else None
    log(findings if claim else ())
    return claim or Claim(open_weighted(options.paths, options), options, [])


def _follow_receipt(options: CheckOptions, receipt: list[ReceiptMerge]) -> Claim | None:
    recorded = receipt[-1].options
    parse_output_dtype(recorded.get("dtype"))  # A later release may have written what this one cannot.
    for name in recorded.keys() & {"quantize", "as_quantized"}:
        match_choice(name, recorded[name], [*list_encoders(), *FORMATS])
    given = {name for name in (*_READING, "config") if _is_given(getattr(options, name))}
    own = replace(options, **{name: recorded[name] for name in recorded.keys() & set(_READING) - given})
    followed = {name: value for name, value in recorded.items() if name not in (*given, "config")}
    try:
        adapters = open_weighted(own.paths, own)
    except InputError as error:  # A run that has no adapter of its own means the step that was merged.
        steps = {found[1] for one in receipt[-1].adapters if (found := STEP_NAME.search(one.name))}
        if error.code != Code.NO_WEIGHTS or own.checkpoint is not None or len(steps) != 1:
            raise
        own = replace(own, checkpoint=followed.setdefault("checkpoint", steps.pop()))
        adapters = open_weighted(own.paths, own)
    if [hash_adapter(adapter) for adapter in adapters] != [one.hash for one in receipt[-1].adapters]:
        return None
    if followed:
        settings = ", ".join(f"{name}={value}" for name, value in followed.items())
        note(Code.FROM_RECEIPT, f"the merge's settings are those of its receipt: {settings}")
    if "config" in recorded.keys() - given:
        message = f"the merge had --config {recorded['config']}, and its receipt has only that name"
        note(Code.FROM_RECEIPT, f"{message}; if the audit fails, pass that file again")
    return Claim(adapters, own, receipt)


def _is_given(value: object) -> bool:
    """Whether a flag has a value. An alpha of 0 is one."""
    return value is not False and bool(value or value == 0)


def audit_merge(merged: Model, claim: Claim) -> CheckReport:
    """Compare `merged` with the plan. Call it once the findings about the adapters themselves are logged."""
    adapters, options, _ = claim
    if any(one.severity == "error" and not one.command for one in list_logged()):
        warn(Code.NOT_CHECKED, f"{merged.label} was not audited, because of the errors in the adapter")
        return CheckReport()
    base = open_merge_base(options.base, adapters, options.revision, options.trust_remote_code)
    if base.from_config:
        note(Code.INPUT_CHOSEN, f"the base is {adapters[0].base_model}, which the adapter's config names")
    examples = read_examples(options, base, merged) if options.run else []
    settings, report = _recall_settings(claim, base, merged), CheckReport(weights=[])
    with contextlib.ExitStack() as stack:
        try:
            with keep_log():  # No merge is made, so what one would decide is not said.
                planned = stack.enter_context(plan_merge(adapters, base, settings))
        except (InputError, UnsupportedError) as error:
            if is_allowed(error.code):  # As a finding, it would pass a model that was never looked at.
                raise
            if all(finding.code != error.code for finding in list_logged() if finding.severity == "error"):
                log([convert_error(base.label, error)])
            return report
        report.weights = _compare_with_plan(planned, merged, settings)
    if options.run:
        part = planned.parts[0]
        part.bindings = [replace(one, adapter=own) for one, own in zip(part.bindings, adapters, strict=True)]
        if not settings.tokenizer:
            compare_encodings(part, merged, examples)
        report.run = compare_outputs(part, merged, examples, options)
    return report


def _recall_settings(claim: Claim, base: Model, merged: Model) -> MergeSettings:
    """Give the merge's settings. They are those of a replay if they should give the model's very bytes."""
    adapters, options, receipt = claim
    is_gguf, became_gguf = (bool(model.parts[0].checkpoint.header) for model in (base, merged))
    last = receipt[-1] if receipt and is_gguf == became_gguf else None
    recorded = dict(last.options) if last else {}
    is_replay = last is not None and last.adapterctl == adapterctl.__version__ and _is_encoded_by_us(merged)
    if not is_replay:
        recorded["quantize"] = None
    if dtype := next(filter(None, map(find_working_dtype, base.parts)), None):
        recorded.setdefault("dtype", dtype.name)
    is_file = bool(receipt) and not (merged.is_pipeline or merged.stored.checkpoint.owns_folder)
    if is_file and became_gguf:  # It was converted from a folder, whose tokenizer it must hold.
        is_file = "tokenizer" in receipt[-1].options
    name = GGUF_FILE if is_gguf else "model.safetensors" if is_file else "model"
    given = {"residual_base": options.residual_base, "ignore_field": options.ignore_field}
    dtype, size = parse_output_dtype(recorded.get("dtype")), parse_size(recorded.get("max_shard_size"))
    destination = Destination(name, dry_run=True, jobs=options.jobs, dtype=dtype, max_shard_size=size)
    settings = MergeSettings.parse(recorded | given, destination).with_draws(receipt)
    with keep_log():
        engine = choose_engine(adapters, settings.engine, options.residual_base)
    # The receipt has only the name of a tokenizer that a flag gave, so the model's own stands in for it.
    tokenizer = merged.folder if "tokenizer" in recorded and not is_gguf else None
    return replace(settings, engine=engine, tokenizer=tokenizer, is_replay=is_replay)


def _compare_with_plan(planned: MergePlan, merged: Model, settings: MergeSettings) -> list[WeightAudit]:
    replay, jobs = Replay(planned.output, merged), settings.destination.jobs
    results = replay.results = (
        _map_steps(merged, replay.compare, replay.steps, jobs) if settings.is_replay else []
    )
    if {result.match for result in results} == {"same"} and not replay.list_added():
        measures = [(one.name, one.measure) for one in results if one.measure and one.measure.update]
        log(lost := list(judge_replayed(merged.label, measures)))
        weights = [WeightAudit(n, "lost" if lost and m.is_lost else "once", m.survived) for n, m in measures]
    else:
        with keep_log() as findings:
            weights = [one for part in planned.parts for one in _audit_tensors(part, merged, jobs)]
        log(findings)
        if any(finding.code == Code.HEAD_DROPPED for finding in findings):
            replay.results = []  # A class that does not build the head has saved it again.
        if all(finding.severity != "error" for finding in findings):
            log(replay.explain())
    _compare_files(planned, merged, replay.is_as_written)
    log(replay.check_files() if replay.is_as_written else ())
    return weights


def _map_steps(
    merged: Model, judge: Callable[[Step], Result], steps: list[Step], jobs: int | None
) -> list[Result]:
    """Judge the steps batch by batch, because the model engine's values exist only while theirs is loaded."""
    results: dict[int, Result] = {}

    def run(step: Step) -> None:
        results[id(step)] = judge(step)
        progress.advance(step.nbytes)

    with track_progress(f"auditing {merged.label}", sum(step.nbytes for step in steps)) as progress:
        for own in take_batches([steps], 0):
            parallel_map(run, own, jobs)
    return [results[id(step)] for step in steps]


def _find_part(merged: Model, part: MergedPart) -> Part:
    if not (folder := part.base.folder):
        return merged.stored
    if found := next((own for own in merged.parts if own.folder == folder), None):
        return found
    raise InputError(
        f"{merged.label} has no weights in {folder}, which the adapter changes",
        code=Code.MISSING_COMPONENT,
        hint="Name the whole merged pipeline with --merged.",
    )


def _audit_tensors(part: MergedPart, merged: Model, jobs: int | None) -> list[WeightAudit]:
    auditor = MergeAudit(part.steps, part.base, decode_base(_find_part(merged, part)))
    judged = _map_steps(merged, auditor.judge, auditor.steps, jobs)
    results = {step.name: result for step, result in zip(auditor.steps, judged, strict=True)}
    log(auditor.list_findings(results))
    return [WeightAudit(n, one.verdict, one.times) for n, one in results.items() if isinstance(one, Audit)]


def _compare_files(planned: MergePlan, merged: Model, is_ours: bool) -> None:
    with keep_log():
        remove_local_paths(planned.output)
    for part in planned.parts:
        base, found = part.base, _find_part(merged, part)
        config = Tokenizer(planned.output.files).read_json(base.folder + MODEL_CONFIG)
        log(check_merged_config(config, part, found, is_ours))
        said = () if base.folder else check_side_files(planned.output, base, found)
        log(one for one in said if not (is_ours and one.code == Code.SIDE_FILE_LOST))


def _is_encoded_by_us(model: Model) -> bool:
    """Whether no tensor has a GGUF type whose codes llama.cpp chooses. That need not be at hand."""
    stored = (t for part in model.parts if part.checkpoint.header for t in part.checkpoint.stored.values())
    return all(tensor.dtype.is_float or tensor.dtype.name in PLAIN_TYPES for tensor in stored)
