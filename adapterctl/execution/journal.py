"""The journal of finished tasks, from which the same command goes on after a kill."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Collection, Sequence
from typing import Any

from adapterctl.compute.measure import Measure, Share
from adapterctl.execution.tasks import Layout, Task
from adapterctl.storage.files import InputFile
from adapterctl.storage.store import Stage

_LEAST_SECONDS, _MOST_SECONDS = 0.5, 60.0
_SHARE_OF_TIME = 0.02
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def hash_samples(file: InputFile) -> bytes:
    digest = hashlib.sha256(str(file.size).encode())
    for offset in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
        digest.update(file.read(offset, _SAMPLE_BYTES))
    return digest.digest()


def name_job(recipe: str | None, layout: Layout, inputs: Collection[InputFile]) -> str | None:
    """Give a name that changes with all that decides the output's bytes. None if that is not known."""
    if recipe is None or any(file.version is None for file in inputs):
        return None
    # Another local file may have the same size and time, as in an image or after `cp -p`.
    versions = sorted(repr((one.label, one.version, one.path and hash_samples(one))) for one in inputs)
    digest = hashlib.sha256(repr((recipe, layout.sizes, versions)).encode())
    for task in layout.tasks:
        digest.update(task.work if isinstance(task.work, bytes) else repr(task.offsets).encode())
    return digest.hexdigest()[:24]


def recall_finished(
    entries: Sequence[Any], layout: Layout, stage: Stage
) -> dict[tuple[str, int], Measure | None]:
    """Find the tasks that need not run again, by their file and offset, each with its measure."""
    recorded = {(name, offset): fields for name, offset, fields in entries}
    return {
        task.place: fields
        and Measure(**fields | {"shares": {int(k): Share(**v) for k, v in fields["shares"].items()}})
        for task in layout.tasks
        if task.place in recorded and all(stage.holds(task.file, span) for span in task.list_spans())
        for fields in [recorded[task.place]]
    }


class Journal:
    """One thread's finished tasks. They are recorded at most once in a fiftieth of the time so far."""

    def __init__(self, stage: Stage, key: str) -> None:
        self._stage, self._key = stage, key
        self._entries: list[Any] = []
        self._started = self._recorded = time.monotonic()

    def add(self, task: Task, measure: Measure | None) -> bool:
        """Note a finished task, and say whether `record` is due."""
        self._entries.append([*task.place, measure])
        pause = min(max(_LEAST_SECONDS, _SHARE_OF_TIME * (self._recorded - self._started)), _MOST_SECONDS)
        return time.monotonic() - self._recorded >= pause

    def record(self) -> None:
        entries = [
            [name, offset, measure and dataclasses.asdict(measure)] for name, offset, measure in self._entries
        ]
        self._stage.record(self._key, entries, {name for name, _, _ in self._entries})
        self._entries, self._recorded = [], time.monotonic()
