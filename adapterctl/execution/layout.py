"""From a plan to tasks: where each byte of each file goes. Workers can then write in any order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from adapterctl.containers.registry import find_by_name
from adapterctl.containers.safetensors import Safetensors
from adapterctl.errors import Code, OutputError
from adapterctl.plan.plan import Plan, Step, TensorFile
from adapterctl.storage.files import stays_inside
from adapterctl.tensors.ref import Span

_COPY_TASK_BYTES = 32 << 20


class Task(NamedTuple):
    file: str
    offsets: tuple[int, ...]
    """Where the work's bytes go; for a step, one offset per slot."""
    work: bytes | Span | Step
    size: int


@dataclass
class Layout:
    sizes: dict[str, int] = field(default_factory=dict)
    tasks: list[Task] = field(default_factory=list)

    @property
    def total_size(self) -> int:
        return sum(self.sizes.values())

    def add_bytes(self, name: str, offset: int, data: bytes) -> None:
        if data:
            self.tasks.append(Task(name, (offset,), data, len(data)))

    def add_tensors(self, name: str, file: TensorFile, final_name: str) -> None:
        container = find_by_name(final_name) or Safetensors()
        offsets, position = {}, 0
        for part in container.lay_out([slot for step in file.steps for slot in step.slots], file.metadata):
            if isinstance(part, bytes):
                self.add_bytes(name, position, part)
                position += len(part)
            else:
                offsets[part.name] = position
                position += part.nbytes
        self.sizes[name] = position
        for step in file.steps:
            self.add_step(name, tuple(offsets[slot.name] for slot in step.slots), step)

    def add_step(self, name: str, offsets: tuple[int, ...], step: Step) -> None:
        spans = None if step.merge else step.source.spans()
        if spans is None or any(span.file.is_checked_in_order for span in spans):
            self.tasks.append(Task(name, offsets, step, step.nbytes))
            return
        position = offsets[0]
        for span in spans:
            self.add_copy(name, position, span)
            position += span.length

    def add_copy(self, name: str, offset: int, span: Span) -> None:
        """Neighbouring ranges become one task, and long ones several."""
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


def lay_out(plan: Plan, lone_name: str | None = None) -> Layout:
    """`lone_name` is what the user calls an output that is one file."""
    if outside := [name for name in plan.files if not stays_inside(name)]:
        raise OutputError(
            "a file's name would lead out of the output folder", code=Code.UNSAFE_NAME, details=outside
        )
    layout = Layout()
    for name, content in plan.files.items():
        if isinstance(content, TensorFile):
            layout.add_tensors(name, content, lone_name or name)
        elif isinstance(content, bytes):
            layout.sizes[name] = len(content)
            layout.add_bytes(name, 0, content)
        else:
            layout.sizes[name] = content.size
            layout.add_copy(name, 0, Span(content, 0, content.size))
    return layout
