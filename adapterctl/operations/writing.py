"""The last step of every command that writes."""

from __future__ import annotations

from collections.abc import Callable

from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import Outcome, execute
from adapterctl.operations.report import WriteReport
from adapterctl.plan.plan import Plan
from adapterctl.storage.files import LocalFile


def write(
    plan: Plan, destination: Destination, report: WriteReport, verify: Callable[[Outcome], None] | None = None
) -> None:
    """Run `plan`, and enter what it wrote in `report`."""

    def before_commit(outcome: Outcome) -> None:
        # Some values were read while planning, from files that no step names.
        for file in {file for c in plan.inputs for tensor in c.tensors.values() for file in tensor.files()}:
            if isinstance(file, LocalFile):
                file.verify_unchanged()
        if verify:
            verify(outcome)

    outcome = execute(plan, destination, before_commit)
    report.output, report.dry_run = destination.label, destination.dry_run
    report.files, report.bytes_written = outcome.files, outcome.size
    report.replaced_paths += outcome.replaced
    report.copied_files += plan.carried
    report.left_out_files |= plan.left_out_files
    report.left_out_header |= plan.left_out_header
    caveats = [checkpoint.folder.caveat for checkpoint in plan.inputs if checkpoint.folder]
    report.warnings += dict.fromkeys(filter(None, caveats))
