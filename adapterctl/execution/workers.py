"""Running tasks on a few threads. numpy and file calls release the interpreter's lock."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from adapterctl.checkpoint.files import close_thread_files
from adapterctl.checkpoint.tensor import Span
from adapterctl.compute.measure import Measure
from adapterctl.compute.recipes import Worker
from adapterctl.execution.destination import Destination
from adapterctl.execution.layout import Task
from adapterctl.execution.progress import Progress
from adapterctl.execution.writer import Writer
from adapterctl.plan.steps import Step

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_JOBS = 8  # More threads than this only wait for the disk.


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_JOBS)


def run_tasks(
    tasks: Sequence[Task], folder: Path, destination: Destination, progress: Progress
) -> dict[str, Measure]:
    pending, lock = iter(tasks), threading.Lock()
    measures: dict[str, Measure] = {}

    def work(stop: threading.Event) -> None:
        worker = Worker(destination.device)
        with contextlib.closing(Writer(folder)) as writer:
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
            from adapterctl.compute.cpu import one_blas_thread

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
