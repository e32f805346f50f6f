"""Running one process's share of the tasks."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from adapterctl.compute.measure import Measure
from adapterctl.compute.worker import Worker
from adapterctl.execution.batches import Batch, find_batch
from adapterctl.execution.destination import Destination
from adapterctl.execution.layout import Task
from adapterctl.execution.progress import Progress
from adapterctl.execution.threads import run_on_threads
from adapterctl.plan.plan import Step
from adapterctl.storage.output import Writer
from adapterctl.tensors.ref import Span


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
