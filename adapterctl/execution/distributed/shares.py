"""Dividing a layout's tasks between ranks. Every rank works out the same division."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from adapterctl.execution.batches import batch_of
from adapterctl.execution.layout import Task
from adapterctl.plan.steps import Step


class Seat(NamedTuple):
    machine: str
    sees_stage: bool


def divide(tasks: Sequence[Task], seats: Sequence[Seat]) -> list[list[Task]]:
    """Each rank's tasks, in order and of about equal size.

    One machine writes all of a file: clients of a network file system cache whole pages, and would
    overwrite each other where two tensors meet. A rank that cannot see the stage writes through rank 0,
    and gets no plain copies, which would only add a trip over the network.
    """
    crews: dict[str, list[int]] = defaultdict(list)
    for rank, seat in enumerate(seats):
        crews[seat.machine if seat.sees_stage else seats[0].machine].append(rank)
    files: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        files[task.file].append(task)

    shares: list[list[Task]] = [[] for _ in seats]
    loads = [0] * len(seats)
    for file_tasks in files.values():
        crew = min(crews.values(), key=lambda crew: sum(loads[rank] for rank in crew) / len(crew))
        together: dict[object, list[Task]] = defaultdict(list)
        for index, task in enumerate(file_tasks):
            together[batch_of(task.work) or index].append(task)
        for group in together.values():
            able = (rank for rank in crew if seats[rank].sees_stage or isinstance(group[0].work, Step))
            rank = min(able, key=loads.__getitem__)
            shares[rank] += group
            loads[rank] += sum(task.size for task in group)
    return shares
