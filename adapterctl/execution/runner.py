"""Running a plan: it is checked, staged, written by all processes and threads, flushed and committed."""

import contextlib
import functools
import hashlib
import os
import platform
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from adapterctl.compute.measure import Measure, Share
from adapterctl.compute.worker import Worker
from adapterctl.containers.torch_files import verify_archive
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.errors.findings import note, require_no_doubts
from adapterctl.execution.destination import Destination
from adapterctl.execution.processes import Group, hold_signals, join_group, pass_point_of_no_return
from adapterctl.execution.tasks import Layout, Seat, Task, TaskKey, divide_tasks, take_batches
from adapterctl.execution.threads import Progress, choose_job_count, run_on_threads, track_progress
from adapterctl.plan.local_paths import remove_local_paths
from adapterctl.plan.plan import Plan, Step
from adapterctl.plan.provenance import record_files
from adapterctl.storage.files import InputFile
from adapterctl.storage.store import Output, Writer
from adapterctl.tensors import Span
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
        run = _Run(plan, destination, group)
        return group.broadcast(run.lead(verify) if group.is_first else run.follow())


_Finished = dict[TaskKey, Measure | None]
_SMALL_TASK_BYTES = 1 << 16
_FEWEST_NETWORK_JOBS = 6


class _Run:
    """One process's part in writing a plan. The first process leads, and any others follow."""

    def __init__(self, plan: Plan, destination: Destination, group: Group) -> None:
        self._plan, self._destination, self._group = plan, destination, group
        self._inputs = plan.list_input_files()

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self._plan, self._destination)

    def lead(self, verify: Verify | None) -> Outcome:
        plan, destination = self._plan, self._destination
        destination.require_apart_from(plan.inputs, self._inputs)
        names = [destination.path.name] if destination.is_file else sorted(plan.files)
        outcome = Outcome(names, self._layout.total_size)
        if destination.dry_run:
            outcome.replaced = destination.spell(destination.require_free(plan))
            destination.require_space(outcome.size)
            return outcome
        with destination.claim_stage() as output:
            destination.require_free(plan)
            self._fetch_inputs()
            # They may now lie in a cache, which is an input too. So may an output that was just recovered.
            destination.require_apart_from(plan.inputs, self._inputs)
            outcome.measures = self._write_files(output)
            for content in plan.files.values():
                if isinstance(content, InputFile):
                    verify_archive(content)
            self._require_unchanged()
            if verify:
                verify(outcome)
                require_no_doubts()
            self._group.barrier()  # A process that has gone by now fails the run, before any commit.
            output.lock()
            pass_point_of_no_return()
            with hold_signals():
                replaced = destination.require_free(plan)
                output.commit(replaced)
                outcome.replaced = destination.spell(replaced)
        return outcome

    def follow(self) -> Outcome:
        if not self._destination.dry_run:
            self._fetch_inputs()
            job, skipped, invitation = self._group.broadcast((None, set[TaskKey](), None))
            output = self._destination.target if self._destination.target.join(invitation) else None
            finished = self._write_share(output, job, skipped, _FirstProcess(self._group))
            if output:
                output.flush({key[0] for key in finished})
            self._require_unchanged()
            self._group.gather(finished)
            pass_point_of_no_return()  # Whether to commit is now for the first process alone to say.
            self._group.barrier()
        return Outcome([], 0)

    def _fetch_inputs(self) -> None:
        """Fetch the inputs, and raise if the processes' copies differ. A mix of two would go unnoticed."""
        self._group.broadcast(None)  # Nothing is downloaded until the first process has its stage.
        for file in self._inputs:
            file.prefetch()
        if self._group.size == 1:
            return
        digests = self._group.exchange(self._layout.compute_digest(*sorted(map(_sample, self._inputs))))
        if self._group.is_first and len(set(digests)) > 1:
            raise InputError(
                "some processes read other inputs than process 0 does",
                code=Code.RANKS_DISAGREE,
                details=[f"process {index}" for index, digest in enumerate(digests) if digest != digests[0]],
                hint="Give every process the same arguments, and the same files at those paths.",
            )

    def _list_all_inputs(self) -> set[InputFile]:
        """Some values were read while planning, from files that no step names."""
        tensors = (tensor for checkpoint in self._plan.inputs for tensor in checkpoint.tensors.values())
        return {file for tensor in tensors for file in tensor.files()}.union(self._inputs)

    def _require_unchanged(self) -> None:
        for file in self._list_all_inputs():
            file.verify_unchanged()

    def _name_job(self) -> str | None:
        """Give a name that changes with all that decides the output's bytes. None if that is not known."""
        recipe, inputs = self._destination.recipe, self._list_all_inputs()
        if recipe is None or any(file.version is None for file in inputs):
            return None
        # Another local file may have the same size and time, as in an image or after `cp -p`.
        versions = sorted(repr((one.label, one.version, one.path and _sample(one))) for one in inputs)
        return self._layout.compute_digest(recipe, versions)

    def _write_files(self, output: Output) -> dict[str, Measure]:
        """Have all processes write what an interrupted run has not, and return the measures by tensor."""
        layout, group, job = self._layout, self._group, self._name_job()
        output.is_kept = False
        entries = output.resume(job or "none", layout.sizes)
        finished = _recall_finished(entries, layout, output)
        size = sum(task.size for task in layout.tasks if task.key not in finished)
        if entries:
            kept = human_size(layout.total_size - size)
            note(Code.RESUMED, f"an interrupted run had written {kept}, which is kept")

        def write(name: str, offset: int, data: bytes) -> None:
            with contextlib.closing(output.open_writer()) as writer:
                writer.write(name, offset, data)

        try:
            self._destination.require_space(size)
            if not entries:
                output.create_files(layout.sizes)
            with (
                track_progress(f"writing {self._destination.label}", size) as progress,
                group.serve(write=write, advance=progress.advance),
            ):
                group.broadcast((job, set(finished), output.invite() if group.size > 1 else None))
                for own in group.gather(self._write_share(output, job, finished, progress)):
                    finished |= own
                output.flush(layout.sizes)
        except BaseException as error:
            output.is_kept = _may_go_on(error)
            raise
        # In the plan's order, so that their sums do not depend on which worker finished first.
        steps = ((task.work.name, finished[task.key]) for task in layout.tasks if isinstance(task.work, Step))
        return {name: measure for name, measure in steps if measure}

    def _write_share(
        self, output: Output | None, job: str | None, skipped: Collection[TaskKey], progress: Progress
    ) -> _Finished:
        """Write this process's tasks. If it cannot reach the stage of `output`, the first writes for it."""
        layout, group = self._layout, self._group
        seat = Seat(_identify_machine(), output is not None, bool(output and output.is_remote))
        seats = group.exchange(seat)
        shares = divide_tasks([task for task in layout.tasks if task.key not in skipped], seats)
        neighbours = sum(other.machine == seat.machine for other in seats)  # They share its cores.
        jobs = self._destination.jobs or _count_useful_jobs(layout, neighbours, seat.uploads)
        open_writer = output.open_writer if output else lambda: _FirstProcess(group)
        finished: _Finished = {}

        def work(taken: Iterator[Task], stop: threading.Event) -> None:
            worker, writer, journal = Worker(self._destination.device), open_writer(), Journal()
            try:
                for task in taken:
                    measure = finished[task.key] = _run_task(task, worker, writer, progress, stop)
                    if output and job and not stop.is_set() and journal.add(task, measure):
                        writer.close()
                        journal.record(output, job)
                        writer = open_writer()
            finally:
                writer.close()

        for tasks in take_batches(shares, group.index):
            run_on_threads(work, tasks, jobs, any(isinstance(task.work, Step) for task in tasks))
        return finished


def _run_task(
    task: Task, worker: Worker, writer: Writer, progress: Progress, stop: threading.Event
) -> Measure | None:
    if isinstance(task.work, Step):
        for slot, offset, data in worker.compute_pieces(task.work):
            writer.write(task.file, task.offsets[slot] + offset, data)
            progress.advance(len(data))
            if stop.is_set():
                break
        return worker.measures.pop(task.work.name, None)
    if isinstance(task.work, Span):
        source, start, length = task.work
        source.announce(range(start, start + length))
        writer.copy(task.file, task.offsets[0], source, range(start, start + length), worker.buffer)
    else:
        writer.write(task.file, task.offsets[0], task.work)
    progress.advance(task.size)
    return None


def _may_go_on(error: BaseException) -> bool:
    """Whether the run ended for an outside cause, such as a scheduler's SIGTERM. Ctrl-C means to give up."""
    if isinstance(error, AdapterctlError):
        return error.code in (Code.BUCKET_UNREACHABLE, Code.HUB_UNREACHABLE, Code.RANK_LOST, Code.INTERRUPTED)
    return not isinstance(error, (Exception, KeyboardInterrupt))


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


def _identify_machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")  # Host names alone are not always unique.
    return platform.node() + (boot.read_text() if os.access(boot, os.R_OK) else "")


_PROGRESS_SECONDS = 0.25


class _FirstProcess(Writer, Progress):
    """The first process's writer and display, as another process uses them."""

    def __init__(self, group: Group) -> None:
        self._group, self._lock = group, threading.Lock()
        self._unsent, self._sent_at = 0, time.monotonic()

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self._group.call(0, "write", name, offset, bytes(data))

    def advance(self, byte_count: int) -> None:
        with self._lock:
            self._unsent += byte_count
            if time.monotonic() - self._sent_at >= _PROGRESS_SECONDS:
                self._group.call(0, "advance", self._unsent)
                self._unsent, self._sent_at = 0, time.monotonic()


_LEAST_SECONDS, _MOST_SECONDS = 0.5, 60.0
_SHARE_OF_TIME = 0.02
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Journal:
    """One thread's finished tasks. They are recorded at most once in a fiftieth of the time so far."""

    def __init__(self) -> None:
        self._finished: _Finished = {}
        self._started = self._recorded = time.monotonic()

    def add(self, task: Task, measure: Measure | None) -> bool:
        """Note a finished task, and say whether `record` is due."""
        self._finished[task.key] = measure
        pause = min(max(_LEAST_SECONDS, _SHARE_OF_TIME * (self._recorded - self._started)), _MOST_SECONDS)
        return time.monotonic() - self._recorded >= pause

    def record(self, output: Output, job: str) -> None:
        entries = [[*key, measure and asdict(measure)] for key, measure in self._finished.items()]
        output.record(job, entries, {key[0] for key in self._finished})
        self._finished, self._recorded = {}, time.monotonic()


def _recall_finished(entries: Sequence[Any], layout: Layout, output: Output) -> _Finished:
    """Find the recorded tasks whose bytes have all arrived."""
    recorded: _Finished = {}
    for name, offset, size, fields in entries:
        shares = {int(adapter): Share(**one) for adapter, one in fields["shares"].items()} if fields else {}
        recorded[name, offset, size] = fields and Measure(**fields | {"shares": shares})
    return {
        task.key: recorded[task.key]
        for task in layout.tasks
        if task.key in recorded and all(output.holds(task.file, span) for span in task.list_spans())
    }


def _sample(file: InputFile) -> bytes:
    """A hash of a few places all over a file."""
    digest = hashlib.sha256(str(file.size).encode())
    for offset in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
        digest.update(file.read(offset, _SAMPLE_BYTES))
    return digest.digest()
