"""Running tasks on a few threads. numpy and file calls release the interpreter's lock."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from adapterctl.compute.cpu import limit_blas_threads
from adapterctl.compute.measure import Measure
from adapterctl.compute.worker import Worker
from adapterctl.execution.batches import Batch, find_batch
from adapterctl.execution.destination import Destination
from adapterctl.execution.layout import Task
from adapterctl.execution.progress import Progress
from adapterctl.plan.steps import Step
from adapterctl.storage.files import close_thread_files
from adapterctl.storage.output import Writer
from adapterctl.tensors.ref import Span

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_JOBS = 8  # More threads than this only wait for the disk.


def choose_job_count(processes: int = 1) -> int:
    """For one of `processes` that share this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // processes, _MOST_JOBS))


def run_share(
    shares: Sequence[Sequence[Task]],
    process: int,
    open_writer: Callable[[], Writer],
    destination: Destination,
    progress: Progress,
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
            measures |= _run_tasks(own[batch], open_writer, destination, progress)
            batch.release()
    return measures | _run_tasks(own[None], open_writer, destination, progress)


def _run_tasks(
    tasks: Sequence[Task], open_writer: Callable[[], Writer], destination: Destination, progress: Progress
) -> dict[str, Measure]:
    measures: dict[str, Measure] = {}

    def work(taken: Iterator[Task], stop: threading.Event) -> None:
        worker = Worker(destination.device)
        with contextlib.closing(open_writer()) as writer:
            for task in taken:
                _run_task(task, worker, writer, progress, stop)
        measures.update(worker.measures)

    _run_on_threads(work, tasks, destination.jobs, any(isinstance(task.work, Step) for task in tasks))
    return measures


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None = None
) -> list[Result]:
    """For numeric work: each thread's matrix products use that thread alone."""
    results: dict[int, Result] = {}

    def work(taken: Iterator[int], _: threading.Event) -> None:
        for index in taken:
            results[index] = function(items[index])

    _run_on_threads(work, range(len(items)), jobs, numeric=True)
    return [results[index] for index in range(len(items))]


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
        writer.copy(task.file, task.offsets[0], source, range(start, start + length), worker.buffer)
    else:
        writer.write(task.file, task.offsets[0], task.work)
    progress.advance(task.size)


def _run_on_threads(
    work: Callable[[Iterator[Item], threading.Event], None],
    items: Sequence[Item],
    jobs: int | None,
    numeric: bool,
) -> None:
    """Each thread takes items as it is ready. The first failure stops all, and is raised at the end."""
    stop, pending = threading.Event(), deque(items)
    failures: list[BaseException] = []
    # Thread.join forgets a thread when a signal interrupts it, so each one reports its own end.
    ended: list[threading.Event] = []

    def take_items() -> Iterator[Item]:
        with contextlib.suppress(IndexError):
            while not stop.is_set():
                yield pending.popleft()

    def guarded(done: threading.Event) -> None:
        try:
            work(take_items(), stop)
        except BaseException as error:
            failures.append(error)
            stop.set()
        finally:
            close_thread_files()
            done.set()

    with contextlib.ExitStack() as stack:
        if numeric:
            stack.enter_context(limit_blas_threads())
        try:
            for _ in range(min(jobs or choose_job_count(), len(items))):
                done = threading.Event()
                threading.Thread(target=guarded, args=(done,), daemon=True).start()
                ended.append(done)
            for done in ended:
                while not done.wait(0.2):  # On Windows a wait with no timeout ignores Ctrl-C.
                    pass
        finally:
            stop.set()
            for done in ended:
                done.wait()
    if failures:
        raise failures[0]
