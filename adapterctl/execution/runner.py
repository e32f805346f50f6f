"""Running a plan: check, stage, write, flush, commit."""

from __future__ import annotations

import errno
from collections.abc import Callable
from dataclasses import dataclass, field

from adapterctl.checkpoint.files import LocalFile
from adapterctl.compute.measure import Measure
from adapterctl.errors import OutputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.layout import Layout, lay_out
from adapterctl.execution.progress import tracking
from adapterctl.execution.staging import Stage, flush
from adapterctl.execution.workers import run_tasks
from adapterctl.plan.plan import Plan


@dataclass
class Outcome:
    files: list[str]
    size: int
    measures: dict[str, Measure] = field(default_factory=dict)
    """By tensor, for the steps that computed something. Empty after a dry run."""


def execute(plan: Plan, destination: Destination, verify: Callable[[Outcome], None] | None = None) -> Outcome:
    """Write the whole output or nothing. `verify` may raise once the bytes are staged, to stop the commit."""
    if destination.is_file and len(plan.files) != 1:
        raise UsageError(
            f"{destination.label} names one file, and this output has {len(plan.files)}",
            details=plan.files,
            hint="Name a folder with -o.",
        )
    inputs = plan.input_files()
    try:
        destination.require_apart_from(
            [path for checkpoint in plan.inputs for path in checkpoint.local_paths()]
            + [file.path for file in inputs if isinstance(file, LocalFile)]
        )
        layout = lay_out(plan)
        outcome = Outcome(
            [destination.path.name] if destination.is_file else sorted(plan.files), layout.total_size
        )
        if destination.dry_run:
            destination.require_free()
            destination.require_space(outcome.size)
            return outcome
        with Stage(destination) as stage:
            local_inputs = [file.local() for file in sorted(inputs, key=lambda file: file.label)]
            destination.require_space(outcome.size)
            _write(layout, stage, destination, outcome)
            if verify:
                verify(outcome)
            for file in local_inputs:
                file.verify_unchanged()
            stage.commit()
    except OSError as error:
        raise _explained(error, destination) from error
    return outcome


def _write(layout: Layout, stage: Stage, destination: Destination, outcome: Outcome) -> None:
    paths = {name: stage.folder / name for name in (*layout.sizes, *layout.generated)}
    for name, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.truncate(layout.sizes.get(name, 0))
    with tracking(f"writing {destination.label}", outcome.size) as progress:
        outcome.measures = run_tasks(layout.tasks, stage.folder, destination, progress)
        for name, generated in layout.generated.items():
            generated.write(paths[name])
            progress.advance(generated.size)
        for path in paths.values():
            flush(path)
    outcome.size = sum(path.stat().st_size for path in paths.values())


def _explained(error: OSError, destination: Destination) -> OutputError:
    full = error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None))
    return OutputError(
        f"{destination.label} cannot be written: {error.strerror or error}",
        code="disk-full" if full else "cannot-write",
        hint="Free some space, or write to another disk."
        if full
        else "Write to a folder that you can change.",
    )
