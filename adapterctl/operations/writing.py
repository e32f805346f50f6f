"""The last step of every command that writes."""

from __future__ import annotations

from collections.abc import Callable

from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import Outcome, execute
from adapterctl.operations.report import WriteReport
from adapterctl.plan.plan import Plan


def write(
    plan: Plan, destination: Destination, report: WriteReport, verify: Callable[[Outcome], None] | None = None
) -> None:
    """Run `plan`, and enter what it wrote in `report`."""
    outcome = execute(plan, destination, verify)
    report.output, report.dry_run = destination.label, destination.dry_run
    report.files, report.bytes_written = outcome.files, outcome.size
