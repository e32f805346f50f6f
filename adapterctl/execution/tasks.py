"""From a plan to tasks: where each byte of each file goes, and which process writes it."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from adapterctl.containers.registry import find_by_name
from adapterctl.containers.safetensors import Safetensors
from adapterctl.errors import Code, OutputError
from adapterctl.execution.destination import Destination
from adapterctl.plan.plan import Plan, Step, TensorFile
from adapterctl.storage.files import InputFile, stays_inside
from adapterctl.tensors import DType, Shape, Span, TensorRef


class Batch(ABC):
    """Tensors that exist only in memory. A process fetches, computes, reads and releases them once."""

    @abstractmethod
    def files(self) -> Iterator[InputFile]:
        """What its values come from."""

    @abstractmethod
    def fetch(self, keep: bool) -> None:
        """Get the inputs, in every process at once, as they may be spread. Those that `keep` them go on."""

    @abstractmethod
    def compute(self) -> None: ...

    @abstractmethod
    def values(self, name: str) -> memoryview: ...

    @abstractmethod
    def release(self) -> None: ...


class BatchTensor(TensorRef):
    def __init__(self, dtype: DType, shape: Shape, batch: Batch, name: str) -> None:
        super().__init__(dtype, shape)
        self.batch, self.name = batch, name

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.batch.values(self.name)[offset : offset + len(buffer)]

    def files(self) -> Iterator[InputFile]:
        return self.batch.files()


_COPY_TASK_BYTES = 32 << 20

TaskKey = tuple[str, int, int]
"""A task's file, its first offset there, and its size: an empty tensor starts where the next one does."""


class Task(NamedTuple):
    file: str
    offsets: tuple[int, ...]
    """Where the work's bytes go; for a step, one offset per slot."""
    work: bytes | Span | Step
    size: int

    @property
    def key(self) -> TaskKey:
        return self.file, self.offsets[0], self.size

    def list_spans(self) -> list[range]:
        sizes = [slot.nbytes for slot in self.work.slots] if isinstance(self.work, Step) else [self.size]
        return [range(offset, offset + size) for offset, size in zip(self.offsets, sizes, strict=True)]


Work = TypeVar("Work", Task, Step)


def find_batch(item: Task | Step) -> Batch | None:
    work = item.work if isinstance(item, Task) else item
    inputs = work.inputs() if isinstance(work, Step) else ()
    return next((tensor.batch for tensor in inputs if isinstance(tensor, BatchTensor)), None)


class Layout:
    """The size of each file of a plan, and the tasks that write all its bytes."""

    def __init__(self, plan: Plan, destination: Destination) -> None:
        if outside := [name for name in plan.files if not stays_inside(name)]:
            message = "a file's name would lead out of the output folder"
            raise OutputError(message, code=Code.UNSAFE_NAME, details=outside)
        self.sizes = dict.fromkeys(plan.files, 0)
        self.tasks: list[Task] = []
        for name, content in plan.files.items():
            if isinstance(content, TensorFile):
                self._add_tensors(name, content, destination.label if destination.is_file else name)
            elif isinstance(content, bytes):
                self._add_bytes(name, content)
            else:
                self.sizes[name] = content.size
                self._add_copy(name, 0, Span(content, 0, content.size))
        self.total_size = sum(self.sizes.values())

    def compute_digest(self, *facts: object) -> str:
        """A hash of the headers, of the place of every other byte, and of `facts`."""
        digest = hashlib.sha256(repr((self.sizes, facts)).encode())
        for _, offsets, work, size in self.tasks:
            digest.update(work if isinstance(work, bytes) else repr((offsets, size)).encode())
        return digest.hexdigest()[:24]

    def _add_bytes(self, name: str, data: bytes) -> None:
        if data:
            self.tasks.append(Task(name, (self.sizes[name],), data, len(data)))
            self.sizes[name] += len(data)

    def _add_tensors(self, name: str, file: TensorFile, final_name: str) -> None:
        container, starts = find_by_name(final_name) or Safetensors(), {}
        for part in container.lay_out([slot for step in file.steps for slot in step.slots], file.metadata):
            if isinstance(part, bytes):
                self._add_bytes(name, part)
            else:
                starts[part.name] = self.sizes[name]
                self.sizes[name] += part.nbytes
        for step in file.steps:
            spans, position = None if step.merge else step.source.spans(), starts[step.name]
            if spans is None or any(span.file.is_checked_in_order for span in spans):
                offsets = tuple(starts[slot.name] for slot in step.slots)
                self.tasks.append(Task(name, offsets, step, step.nbytes))
                continue
            for span in spans:
                self._add_copy(name, position, span)
                position += span.length

    def _add_copy(self, name: str, offset: int, span: Span) -> None:
        """Add a copy. Neighbouring ranges become one task, and long ones several."""
        last = self.tasks[-1] if self.tasks else None
        if (
            last is not None
            and isinstance(last.work, Span)
            and (last.file, last.offsets[0] + last.size) == (name, offset)
            and (last.work.file, last.work.offset + last.size) == (span.file, span.offset)
        ):
            self.tasks.pop()
            offset, span = last.offsets[0], Span(span.file, last.work.offset, last.size + span.length)
        for done in range(0, span.length, _COPY_TASK_BYTES):
            size = min(_COPY_TASK_BYTES, span.length - done)
            self.tasks.append(Task(name, (offset + done,), Span(span.file, span.offset + done, size), size))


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
            together[find_batch(task) or index].append(task)
        for group in together.values():
            able = [member for member in crew if seats[member].sees_stage or isinstance(group[0].work, Step)]
            process = min(able, key=loads.__getitem__)
            shares[process] += group
            loads[process] += sum(task.size for task in group)
    return shares


def take_batches(shares: Sequence[Sequence[Work]], process: int) -> Iterator[list[Work]]:
    """Yield the tasks of `process`, each batch's while it is in memory, and then those that need none.

    Batches go in rounds of one per process, because all help to fetch each.
    """
    batched: list[dict[Batch | None, list[Work]]] = [defaultdict(list) for _ in shares]
    for tasks, share in zip(batched, shares, strict=True):
        for task in share:
            tasks[find_batch(task)].append(task)
    for batches in itertools.zip_longest(*(filter(None, tasks) for tasks in batched)):
        for owner, batch in enumerate(batches):
            if batch:
                batch.fetch(keep=owner == process)
        if batch := batches[process]:
            batch.compute()
            yield batched[process][batch]
            batch.release()
    yield batched[process][None]
