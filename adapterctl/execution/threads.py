"""Work on a few threads, and its progress. The kernel, numpy and file calls let other threads run."""

import contextlib
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

from adapterctl.compute.cpu import limit_blas_threads
from adapterctl.storage.files import close_thread_files


class Progress:
    """A display of progress, which shows nothing. `advance` is called from worker threads."""

    def watch(self) -> contextlib.AbstractContextManager[None]:
        """Follow a whole command, also between the parts of it that are counted."""
        return contextlib.nullcontext()

    def start(self, description: str, total_bytes: int) -> None:
        pass

    def advance(self, byte_count: int) -> None:
        pass

    def stop(self) -> None:
        pass


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def report_progress_to(progress: Progress) -> Iterator[None]:
    token = _current.set(progress)
    try:
        with progress.watch():
            yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def track_progress(description: str, total_bytes: int) -> Iterator[Progress]:
    progress = _current.get() or Progress()
    progress.start(description, total_bytes)
    try:
        yield progress
    finally:
        progress.stop()


Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_JOBS = 8  # More threads than this only wait for the disk.


def choose_job_count(processes: int = 1) -> int:
    """The number of threads for one of `processes` that share this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // processes, _MOST_JOBS))


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None = None
) -> list[Result]:
    """Map numeric work over threads. Each thread's matrix products use that thread alone."""
    results: dict[int, Result] = {}

    def work(taken: Iterator[int], _: threading.Event) -> None:
        for index in taken:
            results[index] = function(items[index])

    run_on_threads(work, range(len(items)), jobs, numeric=bool(items))
    return [results[index] for index in range(len(items))]


def run_on_threads(
    work: Callable[[Iterator[Item], threading.Event], None],
    items: Sequence[Item],
    jobs: int | None,
    numeric: bool,
) -> None:
    """Run `work` on threads that take items as they are ready. The first failure stops all, and is raised."""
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
                threading.Thread(
                    target=contextvars.copy_context().run, args=(guarded, done), daemon=True
                ).start()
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


def map_with_progress(
    description: str,
    work: Callable[[Item], Result],
    items: Sequence[Item],
    sizes: Sequence[int],
    jobs: int | None,
) -> list[Result]:
    """Map as `parallel_map` does, and show progress. `sizes` are the bytes that each item counts for."""

    def work_and_advance(place: int) -> Result:
        result = work(items[place])
        progress.advance(sizes[place])
        return result

    with track_progress(description, sum(sizes)) as progress:
        return parallel_map(work_and_advance, range(len(items)), jobs)
