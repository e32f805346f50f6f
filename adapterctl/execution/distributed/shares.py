"""Dividing a layout's tasks between processes. Every process works out the same division."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from adapterctl.execution.batches import find_batch
from adapterctl.execution.layout import Task
from adapterctl.plan.plan import Step


class Seat(NamedTuple):
    machine: str
    sees_stage: bool
    uploads: bool = False
    """Whether it sends its files to a store by itself, so that no neighbour can help with them."""


def divide_tasks(tasks: Sequence[Task], seats: Sequence[Seat]) -> list[list[Task]]:
    """Each process's tasks, in order and of about equal size.

    One machine writes all of a file: clients of a network file system cache whole pages, and would
    overwrite each other where two tensors meet. A process that cannot see the stage writes through process 0,
    and gets no plain copies, which would only add a trip over the network. In a bucket, one process writes
    all of a file.
    """
    crews: dict[str | int, list[int]] = defaultdict(list)
    for process, seat in enumerate(seats):
        writer = process if seat.sees_stage else 0
        crews[writer if seats[writer].uploads else seats[writer].machine].append(process)
    files: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        files[task.file].append(task)

    shares: list[list[Task]] = [[] for _ in seats]
    loads = [0] * len(seats)
    for file_tasks in files.values():
        crew = min(crews.values(), key=lambda crew: sum(loads[process] for process in crew) / len(crew))
        together: dict[object, list[Task]] = defaultdict(list)
        for index, task in enumerate(file_tasks):
            together[find_batch(task.work) or index].append(task)
        for group in together.values():
            able = (
                process for process in crew if seats[process].sees_stage or isinstance(group[0].work, Step)
            )
            process = min(able, key=loads.__getitem__)
            shares[process] += group
            loads[process] += sum(task.size for task in group)
    return shares
