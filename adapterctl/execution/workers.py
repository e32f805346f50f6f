"""Running tasks on a few threads. numpy and file calls release the interpreter's lock."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from adapterctl.compute.cpu import one_blas_thread
from adapterctl.compute.measure import Measure
from adapterctl.compute.recipes import Worker
from adapterctl.execution.batches import Batch, batch_of
from adapterctl.execution.destination import Destination
from adapterctl.execution.layout import Task
from adapterctl.execution.progress import Progress
from adapterctl.execution.writer import Writer
from adapterctl.plan.steps import Step
from adapterctl.storage.files import close_thread_files
from adapterctl.tensors.ref import Span

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_JOBS = 8  # More threads than this only wait for the disk.


def default_jobs(processes: int = 1) -> int:
    """For one of `processes` that share this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // processes, _MOST_JOBS))


def run_share(
    shares: Sequence[Sequence[Task]],
    rank: int,
    open_writer: Callable[[], Writer],
    destination: Destination,
    progress: Progress,
) -> dict[str, Measure]:
    """Run `shares[rank]`. Batches go in rounds of one per rank, as all ranks help to fetch each."""
    batched: list[dict[Batch | None, list[Task]]] = [defaultdict(list) for _ in shares]
    for tasks, share in zip(batched, shares, strict=True):
        for task in share:
            tasks[batch_of(task.work)].append(task)
    own = batched[rank]
    measures: dict[str, Measure] = {}
    for batches in itertools.zip_longest(*(filter(None, tasks) for tasks in batched)):
        for owner, batch in enumerate(batches):
            if batch:
                batch.fetch(keep=owner == rank)
        if batch := batches[rank]:
            batch.compute()
            measures |= _run_tasks(own[batch], open_writer, destination, progress)
            batch.release()
    return measures | _run_tasks(own[None], open_writer, destination, progress)


def _run_tasks(
    tasks: Sequence[Task], open_writer: Callable[[], Writer], destination: Destination, progress: Progress
) -> dict[str, Measure]:
    pending, lock = iter(tasks), threading.Lock()
    measures: dict[str, Measure] = {}

    def work(stop: threading.Event) -> None:
        worker = Worker(destination.device)
        with contextlib.closing(open_writer()) as writer:
            while not stop.is_set():
                with lock:
                    task = next(pending, None)
                if task is None:
                    break
                _run(task, worker, writer, progress, stop)
        measures.update(worker.measures)

    _on_threads(
        work,
        min(destination.jobs or default_jobs(), len(tasks)),
        any(isinstance(t.work, Step) for t in tasks),
    )
    return measures


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None = None
) -> list[Result]:
    """For numeric work: each thread's matrix products use that thread alone."""
    pending, lock = iter(enumerate(items)), threading.Lock()
    results: dict[int, Result] = {}

    def work(stop: threading.Event) -> None:
        while not stop.is_set():
            with lock:
                entry = next(pending, None)
            if entry is None:
                break
            results[entry[0]] = function(entry[1])

    _on_threads(work, min(jobs or default_jobs(), len(items)), numeric=True)
    return [results[index] for index in range(len(items))]


def _run(task: Task, worker: Worker, writer: Writer, progress: Progress, stop: threading.Event) -> None:
    if isinstance(task.work, Step):
        for piece in worker.pieces(task.work):
            writer.write(task.file, task.offsets[piece.slot] + piece.offset, piece.data)
            progress.advance(len(piece.data))
            if stop.is_set():
                break
        return
    if isinstance(task.work, Span):
        writer.copy(task.file, task.offsets[0], task.work, worker.buffer)
    else:
        writer.write(task.file, task.offsets[0], task.work)
    progress.advance(task.size)


def _on_threads(work: Callable[[threading.Event], None], count: int, numeric: bool) -> None:
    """The first failure stops the others and is raised once all have ended."""
    stop = threading.Event()
    failures: list[BaseException] = []
    # Thread.join forgets a thread when a signal interrupts it, so each one reports its own end.
    ended: list[threading.Event] = []

    def guarded(done: threading.Event) -> None:
        try:
            work(stop)
        except BaseException as error:
            failures.append(error)
            stop.set()
        finally:
            close_thread_files()
            done.set()

    with contextlib.ExitStack() as stack:
        if numeric:
            stack.enter_context(one_blas_thread())
        try:
            for _ in range(count):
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
