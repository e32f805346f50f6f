"""Running a plan: check, stage, write, flush, commit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from adapterctl.compute.measure import Measure
from adapterctl.containers.torch_files import verify_archive
from adapterctl.errors import UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.processes import Group, join_group
from adapterctl.execution.progress import track_progress
from adapterctl.execution.signals import hold_signals, pass_point_of_no_return
from adapterctl.execution.tasks import Layout, lay_out
from adapterctl.execution.workers import follow_writing, lead_writing, require_same_work
from adapterctl.plan.local_paths import remove_local_paths
from adapterctl.plan.plan import Plan, Step
from adapterctl.plan.receipt import record_files
from adapterctl.storage.files import InputFile
from adapterctl.storage.store import Stage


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
            f"{destination.label} names one file, but this output consists of {len(plan.files)}",
            details=plan.files,
            hint="Name a folder with -o.",
        )
    remove_local_paths(plan)
    record_files(plan)
    with join_group(destination.distributed) as group, destination.explain_failures():
        if group.is_first:
            return _lead(plan, destination, verify, group)
        return _follow(plan, destination, group)


def _lead(plan: Plan, destination: Destination, verify: Verify | None, group: Group) -> Outcome:
    inputs = plan.list_input_files()
    destination.require_apart_from(plan.inputs, inputs)
    layout = _lay_out_for(plan, destination)
    names = [destination.path.name] if destination.is_file else sorted(plan.files)
    outcome = Outcome(names, layout.total_size)
    if destination.dry_run:
        outcome.replaced = destination.spell(destination.require_free(plan))
        destination.require_space(outcome.size)
        return group.broadcast(outcome)
    with destination.claim_stage() as stage:
        destination.require_free(plan)
        group.broadcast(None)
        _prefetch_files(inputs)
        # They may now lie in a cache, which is an input too. So may an output that was just recovered.
        destination.require_apart_from(plan.inputs, inputs)
        destination.require_space(outcome.size)
        require_same_work(group, layout, inputs)
        outcome.measures = _write_files(layout, stage, destination, group)
        _verify_inputs(plan, inputs)
        if verify:
            verify(outcome)
        group.barrier()  # A process that has gone by now fails the run, so nothing may be committed.
        stage.lock()
        pass_point_of_no_return()
        with hold_signals():
            replaced = destination.require_free(plan)
            stage.commit(replaced)
            outcome.replaced = destination.spell(replaced)
    return group.broadcast(outcome)


def _follow(plan: Plan, destination: Destination, group: Group) -> Outcome:
    if not destination.dry_run:
        group.broadcast(None)  # Nothing is downloaded until the first process has its stage.
        layout, inputs = _lay_out_for(plan, destination), plan.list_input_files()
        _prefetch_files(inputs)
        require_same_work(group, layout, inputs)
        measures = follow_writing(group, layout, destination)
        _require_unchanged(plan, inputs)
        group.gather(measures)
        pass_point_of_no_return()  # Whether to commit is now for the first process alone to say.
        group.barrier()
    return group.broadcast(Outcome([], 0))


def _lay_out_for(plan: Plan, destination: Destination) -> Layout:
    return lay_out(plan, destination.label if destination.is_file else None)


def _prefetch_files(files: list[InputFile]) -> None:
    for file in files:
        file.prefetch()


def _write_files(layout: Layout, stage: Stage, destination: Destination, group: Group) -> dict[str, Measure]:
    stage.create_files(layout.sizes)
    with track_progress(f"writing {destination.label}", layout.total_size) as progress:
        measures = lead_writing(group, layout, stage, destination, progress)
        stage.flush(layout.sizes)
    # In the plan's order, so that their sums do not depend on which worker finished first.
    steps = (task.work for task in layout.tasks if isinstance(task.work, Step))
    return {step.name: measures[step.name] for step in steps if step.name in measures}


def _verify_inputs(plan: Plan, inputs: list[InputFile]) -> None:
    for content in plan.files.values():
        if isinstance(content, InputFile):
            verify_archive(content)
    _require_unchanged(plan, inputs)


def _require_unchanged(plan: Plan, inputs: list[InputFile]) -> None:
    # Some values were read while planning, from files that no step names.
    planned = {file for one in plan.inputs for tensor in one.tensors.values() for file in tensor.files()}
    for file in planned.union(inputs):
        file.verify_unchanged()
