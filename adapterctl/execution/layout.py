"""From a plan to tasks: where each byte of each file goes. Workers can then write in any order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from adapterctl.containers.safetensors import encode_header
from adapterctl.errors import Code, OutputError
from adapterctl.plan.plan import Generated, Plan, TensorFile
from adapterctl.plan.steps import Copy, Step, copy_step
from adapterctl.storage.files import stays_inside
from adapterctl.tensors.dtypes import U8
from adapterctl.tensors.ref import Span, StoredTensor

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
    generated: dict[str, Generated] = field(default_factory=dict)

    @property
    def total_size(self) -> int:
        return sum(self.sizes.values()) + sum(file.size for file in self.generated.values())


def lay_out(plan: Plan) -> Layout:
    if outside := [name for name in plan.files if not stays_inside(name)]:
        raise OutputError(
            "a name would lead out of the output folder", code=Code.UNSAFE_NAME, details=outside
        )
    layout = Layout()
    for name, content in plan.files.items():
        if isinstance(content, Generated):
            layout.generated[name] = content
        elif isinstance(content, TensorFile):
            _add_tensors(layout, name, content)
        elif isinstance(content, bytes):
            layout.sizes[name] = len(content)
            layout.tasks.append(Task(name, (0,), content, len(content)))
        elif not content.allows_kernel_copy:
            layout.sizes[name] = content.size
            step = copy_step(name, StoredTensor(U8, (content.size,), content, 0))
            layout.tasks.append(Task(name, (0,), step, content.size))
        else:
            layout.sizes[name] = content.size
            _add_copy(layout, name, 0, Span(content, 0, content.size))
    return layout


def _add_tensors(layout: Layout, name: str, file: TensorFile) -> None:
    # Wider elements come first, so that every tensor is aligned for memory mapping.
    slots = sorted((slot for step in file.steps for slot in step.slots), key=lambda slot: -slot.dtype.bits)
    header = encode_header(slots, file.metadata)
    layout.tasks.append(Task(name, (0,), header, len(header)))
    offsets, position = {}, len(header)
    for slot in slots:
        offsets[slot.name] = position
        position += slot.nbytes
    layout.sizes[name] = position
    for step in file.steps:
        spans = step.recipe.tensor.spans() if isinstance(step.recipe, Copy) else None
        if spans and not all(span.file.allows_kernel_copy for span in spans):
            spans = None
        if spans is None:
            layout.tasks.append(
                Task(name, tuple(offsets[slot.name] for slot in step.slots), step, step.nbytes)
            )
        position = offsets[step.name]
        for span in spans or ():
            _add_copy(layout, name, position, span)
            position += span.length


def _add_copy(layout: Layout, name: str, offset: int, span: Span) -> None:
    """Neighbouring ranges become one task, and long ones several."""
    last = layout.tasks[-1] if layout.tasks else None
    if (
        last is not None
        and isinstance(last.work, Span)
        and (last.file, last.offsets[0] + last.size) == (name, offset)
        and (last.work.file, last.work.offset + last.size) == (span.file, span.offset)
    ):
        layout.tasks.pop()
        offset, span = last.offsets[0], Span(span.file, last.work.offset, last.size + span.length)
    for done in range(0, span.length, _COPY_TASK_BYTES):
        size = min(_COPY_TASK_BYTES, span.length - done)
        layout.tasks.append(Task(name, (offset + done,), Span(span.file, span.offset + done, size), size))
