"""`load-prefix`: put a learned prefix together with its base."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_read_options, make_selection, parse_checkpoint
from adapterctl.commands.load_prefix.inputs import PrefixInputs, open_inputs
from adapterctl.commands.load_prefix.options import LoadPrefixOptions
from adapterctl.commands.load_prefix.planning import plan_output
from adapterctl.commands.load_prefix.report import LoadPrefixReport
from adapterctl.commands.writing import make_destination, run_plan
from adapterctl.compute.statistics import is_finite
from adapterctl.compute.worker import check_device
from adapterctl.dialects.chatglm import Prefix
from adapterctl.dialects.peft.prompts import Prompt
from adapterctl.errors import Code, InputError
from adapterctl.plan.plan import parse_size
from adapterctl.text import counted


@command(LoadPrefixOptions)
def load_prefix(options: LoadPrefixOptions) -> LoadPrefixReport:
    """Check a prefix against `base`; write both to `output`, or generate from `prompt`, or both."""
    check_device(options.device)
    destination = None if options.output is None else make_destination(options)
    shard_size, reading = parse_size(options.max_shard_size), make_read_options(options)
    reading = replace(reading, checkpoint=parse_checkpoint(options.checkpoint_))
    inputs = open_inputs(options.checkpoint, options.base, reading, options.revision, make_selection(options))
    report = _describe_inputs(inputs)
    if not options.dry_run:
        _require_finite(inputs.learned)
    prompt = None if options.dry_run else options.prompt
    if destination is None:
        return replace(report, generation=prompt and _generate_text(inputs, prompt, options))

    plan, planned = plan_output(inputs, options, shard_size, destination)
    if prompt:
        run_plan(plan, replace(destination, dry_run=True))  # Its refusals come first.
        report.generation = _generate_text(inputs, prompt, options)
    return report.including(planned, run_plan(plan, destination))


def _describe_inputs(inputs: PrefixInputs) -> LoadPrefixReport:
    learned = inputs.learned
    return LoadPrefixReport(
        dialect=learned.dialect,
        method=learned.method,
        base=inputs.base.label,
        base_from_config=inputs.base_from_config,
        length=learned.length,
        width=learned.width,
        projection=learned.projection,
        left_out=inputs.left_out,
    )


def _generate_text(inputs: PrefixInputs, prompt: str, options: LoadPrefixOptions) -> str:
    from adapterctl.integrations.generation import generate_with_prefix
    from adapterctl.integrations.loading import Loading

    # A revision belongs to the checkpoint if that is on the Hub.
    revision = None if inputs.checkpoint.revision_applies else options.revision
    loading = Loading(options.dtype, revision=revision, trust_remote_code=options.trust_remote_code)
    folder = inputs.base.checkpoint.folder
    base = folder.label if folder else inputs.base.label
    return generate_with_prefix(base, inputs.learned, loading, prompt, options.max_new_tokens, options.device)


def _require_finite(learned: Prefix | Prompt) -> None:
    if broken := [name for name, t in learned.tensors.items() if t.dtype.is_float and not is_finite(t)]:
        raise InputError(
            f"{learned.label}: NaN or infinite values in {counted(len(broken), 'tensor')}",
            code=Code.NOT_FINITE,
            details=broken,
            hint="Training diverged before this save. Use an earlier checkpoint.",
        )
