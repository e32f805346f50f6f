"""Running a plan: it is checked, staged, written by all processes and threads, flushed and committed."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import platform
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapterctl.compute.measure import Measure
from adapterctl.compute.worker import Worker
from adapterctl.containers.torch_files import verify_archive
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import note, require_no_doubts
from adapterctl.execution.destination import Destination
from adapterctl.execution.journal import Journal, hash_samples, name_job, recall_finished
from adapterctl.execution.processes import Group, hold_signals, join_group, pass_point_of_no_return
from adapterctl.execution.tasks import Batch, Layout, Seat, Task, divide_tasks, find_batch, lay_out
from adapterctl.execution.threads import Progress, choose_job_count, run_on_threads, track_progress
from adapterctl.plan.local_paths import remove_local_paths
from adapterctl.plan.plan import Plan, Step
from adapterctl.plan.receipt import record_files
from adapterctl.storage.files import InputFile
from adapterctl.storage.store import Stage, Writer
from adapterctl.tensors.ref import Span
from adapterctl.text import human_size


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
    require_no_doubts()
    with join_group(destination.distributed) as group, destination.explain_failures():
        if group.is_first:
            return _lead(plan, destination, verify, group)
        return _follow(plan, destination, group)


def _lead(plan: Plan, destination: Destination, verify: Verify | None, group: Group) -> Outcome:
    inputs = plan.list_input_files()
    destination.require_apart_from(plan.inputs, inputs)
    layout = lay_out(plan, destination)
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
        require_same_work(group, layout, inputs)
        layout.job = name_job(destination.recipe, layout, _list_all_inputs(plan, inputs))
        outcome.measures = _write_files(layout, stage, destination, group)
        _verify_inputs(plan, inputs)
        if verify:
            verify(outcome)
            require_no_doubts()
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
        layout, inputs = lay_out(plan, destination), plan.list_input_files()
        _prefetch_files(inputs)
        require_same_work(group, layout, inputs)
        job, finished = group.broadcast(("", set[tuple[str, int]]()))
        layout = replace(layout, job=job, tasks=[task for task in layout.tasks if task.place not in finished])
        measures = follow_writing(group, layout, destination)
        _require_unchanged(plan, inputs)
        group.gather(measures)
        pass_point_of_no_return()  # Whether to commit is now for the first process alone to say.
        group.barrier()
    return group.broadcast(Outcome([], 0))


def _prefetch_files(files: list[InputFile]) -> None:
    for file in files:
        file.prefetch()


def _write_files(layout: Layout, stage: Stage, destination: Destination, group: Group) -> dict[str, Measure]:
    stage.is_kept = False
    entries = stage.resume(layout.job or "none", layout.sizes)
    finished = recall_finished(entries, layout, stage)
    rest = replace(layout, tasks=[task for task in layout.tasks if task.place not in finished])
    size = sum(task.size for task in rest.tasks)
    if entries:
        note(
            Code.RESUMED,
            f"an interrupted run had written {human_size(layout.total_size - size)}, which is kept",
        )
    try:
        destination.require_space(size)
        if not entries:
            stage.create_files(layout.sizes)
        group.broadcast((layout.job, set(finished)))
        with track_progress(f"writing {destination.label}", size) as progress:
            measures = lead_writing(group, rest, stage, destination, progress)
            stage.flush(layout.sizes)
    except BaseException as error:
        stage.is_kept = _may_go_on(error)
        raise
    # In the plan's order, so that their sums do not depend on which worker finished first.
    steps = ((task.work.name, task.place) for task in layout.tasks if isinstance(task.work, Step))
    return {name: found for name, place in steps if (found := measures.get(name) or finished.get(place))}


def _may_go_on(error: BaseException) -> bool:
    """Whether the run ended for an outside cause, such as a scheduler's SIGTERM. Ctrl-C means to give up."""
    if isinstance(error, AdapterctlError):
        return error.code in (Code.BUCKET_UNREACHABLE, Code.HUB_UNREACHABLE, Code.RANK_LOST, Code.INTERRUPTED)
    return not isinstance(error, (Exception, KeyboardInterrupt))


def _verify_inputs(plan: Plan, inputs: list[InputFile]) -> None:
    for content in plan.files.values():
        if isinstance(content, InputFile):
            verify_archive(content)
    _require_unchanged(plan, inputs)


def _require_unchanged(plan: Plan, inputs: list[InputFile]) -> None:
    for file in _list_all_inputs(plan, inputs):
        file.verify_unchanged()


def _list_all_inputs(plan: Plan, inputs: list[InputFile]) -> set[InputFile]:
    """Some values were read while planning, from files that no step names."""
    planned = {file for one in plan.inputs for tensor in one.tensors.values() for file in tensor.files()}
    return planned.union(inputs)


def run_share(
    shares: Sequence[Sequence[Task]],
    process: int,
    open_writer: Callable[[], Writer],
    destination: Destination,
    progress: Progress,
    open_journal: Callable[[], Journal | None],
) -> dict[str, Measure]:
    """Run `shares[process]`. Batches go in rounds of one per process, because all help to fetch each."""
    batched: list[dict[Batch | None, list[Task]]] = [defaultdict(list) for _ in shares]
    for tasks, share in zip(batched, shares, strict=True):
        for task in share:
            tasks[find_batch(task.work)].append(task)
    own = batched[process]
    measures: dict[str, Measure] = {}
    for batches in itertools.zip_longest(*(filter(None, tasks) for tasks in batched)):
        for owner, batch in enumerate(batches):
            if batch:
                batch.fetch(keep=owner == process)
        if batch := batches[process]:
            batch.compute()
            measures |= _run_tasks(own[batch], open_writer, destination, progress, open_journal)
            batch.release()
    return measures | _run_tasks(own[None], open_writer, destination, progress, open_journal)


def _run_tasks(
    tasks: Sequence[Task],
    open_writer: Callable[[], Writer],
    destination: Destination,
    progress: Progress,
    open_journal: Callable[[], Journal | None],
) -> dict[str, Measure]:
    measures: dict[str, Measure] = {}

    def work(taken: Iterator[Task], stop: threading.Event) -> None:
        worker, writer, journal = Worker(destination.device), open_writer(), open_journal()
        try:
            for task in taken:
                _run_task(task, worker, writer, progress, stop)
                measure = worker.measures.get(task.work.name) if isinstance(task.work, Step) else None
                if journal and not stop.is_set() and journal.add(task, measure):
                    writer.close()
                    journal.record()
                    writer = open_writer()
        finally:
            writer.close()
        measures.update(worker.measures)

    run_on_threads(work, tasks, destination.jobs, any(isinstance(task.work, Step) for task in tasks))
    return measures


def _run_task(task: Task, worker: Worker, writer: Writer, progress: Progress, stop: threading.Event) -> None:
    if isinstance(task.work, Step):
        for piece in worker.compute_pieces(task.work):
            writer.write(task.file, task.offsets[piece.slot] + piece.offset, piece.data)
            progress.advance(len(piece.data))
            if stop.is_set():
                break
        return
    if isinstance(task.work, Span):
        source, start, length = task.work
        source.announce(range(start, start + length))
        writer.copy(task.file, task.offsets[0], source, range(start, start + length), worker.buffer)
    else:
        writer.write(task.file, task.offsets[0], task.work)
    progress.advance(task.size)


_PROGRESS_SECONDS = 0.25
_SMALL_TASK_BYTES = 1 << 16
_FEWEST_NETWORK_JOBS = 6


def require_same_work(group: Group, layout: Layout, inputs: Sequence[InputFile]) -> None:
    """Raise if the processes' own copies of the inputs differ. A mix of two versions would go unnoticed."""

    def describe_work() -> object:
        digest = hashlib.sha256()
        for _, offsets, work, size in layout.tasks:
            digest.update(work if isinstance(work, bytes) else repr((offsets, size)).encode())
        return digest.digest(), sorted(map(hash_samples, inputs))

    if (dissenters := group.find_dissenters(describe_work)) and group.is_first:
        raise InputError(
            "some processes read other inputs than process 0 does",
            code=Code.RANKS_DISAGREE,
            details=[f"process {index}" for index in dissenters],
            hint="Give every process the same arguments, and the same files at those paths.",
        )


def lead_writing(
    group: Group, layout: Layout, stage: Stage, destination: Destination, progress: Progress
) -> dict[str, Measure]:
    """The first process's part, once the stage's files exist. Returns the measures of all processes."""

    def write(name: str, offset: int, data: bytes) -> None:
        with contextlib.closing(stage.open_writer()) as writer:
            writer.write(name, offset, data)

    with group.serve(write=write, advance=progress.advance):
        group.broadcast(stage.invite() if group.size > 1 else None)
        own, _ = _write_share(group, layout, stage, destination, progress)
        return {name: measure for measures in group.gather(own) for name, measure in measures.items()}


def follow_writing(group: Group, layout: Layout, destination: Destination) -> dict[str, Measure]:
    """The part of every other process. The first is waiting to gather the measures that this returns."""
    stage = destination.target.join_stage(group.broadcast(""))
    measures, names = _write_share(group, layout, stage, destination, _RemoteProgress(group))
    if stage:
        stage.flush(names)
    return measures


def _write_share(
    group: Group, layout: Layout, stage: Stage | None, destination: Destination, progress: Progress
) -> tuple[dict[str, Measure], set[str]]:
    """Write this process's share, and return its measures and the names of its files."""
    seat = Seat(_identify_machine(), sees_stage=stage is not None, uploads=bool(stage and stage.is_remote))
    seats = group.exchange(seat)
    shares = divide_tasks(layout.tasks, seats)
    neighbours = sum(other.machine == seat.machine for other in seats)  # They share its cores.
    jobs = destination.jobs or _count_useful_jobs(layout, neighbours, seat.uploads)
    destination = replace(destination, jobs=jobs)
    open_writer = stage.open_writer if stage else lambda: _RemoteWriter(group)

    def open_journal() -> Journal | None:
        return Journal(stage, layout.job) if stage and layout.job else None

    measures = run_share(shares, group.index, open_writer, destination, progress, open_journal)
    return measures, {task.file for task in shares[group.index]}


def _count_useful_jobs(layout: Layout, neighbours: int, uploads: bool) -> int:
    """The number of threads that pays. Over a network, threads hide the waits.

    Otherwise, threads that pass the interpreter back and forth for each small task are slower than one alone.
    """
    first = next((task.work for task in layout.tasks if isinstance(task.work, Step)), None)
    if uploads or (first and not all(file.path for file in first.source.files())):
        return max(_FEWEST_NETWORK_JOBS, choose_job_count(neighbours))
    if first and layout.total_size < _SMALL_TASK_BYTES * len(layout.tasks):
        return 1
    return choose_job_count(neighbours)


class _RemoteWriter(Writer):
    def __init__(self, group: Group) -> None:
        self._group = group

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self._group.call(0, "write", name, offset, bytes(data))


class _RemoteProgress(Progress):
    def __init__(self, group: Group) -> None:
        self._group, self._lock = group, threading.Lock()
        self._unsent, self._sent_at = 0, time.monotonic()

    def advance(self, byte_count: int) -> None:
        with self._lock:
            self._unsent += byte_count
            if time.monotonic() - self._sent_at >= _PROGRESS_SECONDS:
                self._group.call(0, "advance", self._unsent)
                self._unsent, self._sent_at = 0, time.monotonic()


def _identify_machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")  # Host names alone are not always unique.
    return platform.node() + (boot.read_text() if os.access(boot, os.R_OK) else "")
