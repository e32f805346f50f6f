"""Running a plan: check, stage, write, flush, commit."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from adapterctl.compute.measure import Measure
from adapterctl.containers.pickled.zip_members import verify_archive
from adapterctl.errors import Code, OutputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.distributed.joining import joined
from adapterctl.execution.distributed.processes import Ranks
from adapterctl.execution.distributed.writing import follow, lead, require_same_work
from adapterctl.execution.layout import Layout, lay_out
from adapterctl.execution.progress import tracking
from adapterctl.execution.signals import pass_point_of_no_return
from adapterctl.execution.staging import Stage, flush
from adapterctl.execution.workers import run_share
from adapterctl.execution.writer import Writer
from adapterctl.plan.plan import Plan
from adapterctl.plan.steps import Step
from adapterctl.storage.files import InputFile, LocalFile


@dataclass
class Outcome:
    files: list[str]
    size: int
    measures: dict[str, Measure] = field(default_factory=dict)
    """By tensor, for the steps that computed something. Empty after a dry run."""
    replaced: list[str] = field(default_factory=list)


Verify = Callable[[Outcome], None]


def execute(plan: Plan, destination: Destination, verify: Verify | None = None) -> Outcome:
    """Write the whole output or nothing. `verify` may raise once the bytes are staged, to stop the commit."""
    if destination.is_file and len(plan.files) != 1:
        raise UsageError(
            f"{destination.label} names one file, and this output has {len(plan.files)}",
            details=plan.files,
            hint="Name a folder with -o.",
        )
    with joined(destination.distributed) as ranks:
        try:
            if ranks and ranks.rank:
                return _follow(plan, destination, verify, ranks)
            return _lead(plan, destination, verify, ranks)
        except OSError as error:
            raise _explained(error, destination) from error


def _lead(plan: Plan, destination: Destination, verify: Verify | None, ranks: Ranks | None) -> Outcome:
    inputs = plan.input_files()
    destination.require_apart_from(
        [path for checkpoint in plan.inputs for path in checkpoint.local_paths()]
        + [file.path for file in inputs if isinstance(file, LocalFile)]
    )
    layout = lay_out(plan)
    outcome = Outcome(
        [destination.path.name] if destination.is_file else sorted(plan.files), layout.total_size
    )
    if destination.dry_run:
        outcome.replaced = destination.require_free(plan.files)
        destination.require_space(outcome.size)
        return ranks.broadcast(outcome) if ranks else outcome
    with Stage(destination, plan.files) as stage:
        if ranks:
            ranks.broadcast(None)
        local_inputs = _fetched(inputs)
        destination.require_apart_from(file.path for file in local_inputs)  # The Hub's cache is one too.
        destination.require_space(outcome.size)
        if ranks:
            require_same_work(ranks, layout, local_inputs)
        _write(layout, stage, destination, outcome, ranks)
        for content in plan.files.values():
            if isinstance(content, InputFile):
                verify_archive(content)
        if verify:
            verify(outcome)
        for file in local_inputs:
            file.verify_unchanged()
        if ranks:
            ranks.barrier()  # A rank that has gone by now fails the run, so nothing may be committed.
        outcome.replaced = stage.commit()
    return ranks.broadcast(outcome) if ranks else outcome


def _follow(plan: Plan, destination: Destination, verify: Verify | None, ranks: Ranks) -> Outcome:
    if not destination.dry_run:
        ranks.broadcast(None)  # Nothing is downloaded until rank 0 has its stage.
        layout, inputs = lay_out(plan), _fetched(plan.input_files())
        require_same_work(ranks, layout, inputs)
        follow(ranks, layout, inputs, destination)
        pass_point_of_no_return()  # Whether to commit is now for rank 0 alone to say.
        ranks.barrier()
    outcome = ranks.broadcast(Outcome([], 0))
    if verify and not destination.dry_run:
        verify(outcome)  # It completes this rank's report.
    return outcome


def _fetched(inputs: Iterable[InputFile]) -> list[LocalFile]:
    return [file.local() for file in sorted(inputs, key=lambda file: file.label)]


def _write(
    layout: Layout, stage: Stage, destination: Destination, outcome: Outcome, ranks: Ranks | None
) -> None:
    paths = {name: stage.folder / name for name in (*layout.sizes, *layout.generated)}
    for name, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.truncate(layout.sizes.get(name, 0))
    with tracking(f"writing {destination.label}", outcome.size) as progress:
        if ranks:
            measures = lead(ranks, layout, stage.folder, destination, progress)
        else:
            measures = run_share([layout.tasks], 0, lambda: Writer(stage.folder), destination, progress)
        for name, generated in layout.generated.items():
            generated.write(paths[name])
            progress.advance(generated.size)
        for path in paths.values():
            flush(path)
    # In the plan's order, so that their sums do not depend on which worker finished first.
    steps = (task.work for task in layout.tasks if isinstance(task.work, Step))
    outcome.measures = {step.name: measures[step.name] for step in steps if step.name in measures}
    outcome.size = sum(path.stat().st_size for path in paths.values())


def _explained(error: OSError, destination: Destination) -> OutputError:
    full = error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None))
    return OutputError(
        f"{destination.label} cannot be written: {error.strerror or error}",
        code=Code.DISK_FULL if full else Code.CANNOT_WRITE,
        hint="Free some space, or write to another disk."
        if full
        else "Write to a folder that you can change.",
    )
