"""Several ranks writing one stage, which is rank 0's."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from adapterctl.compute.measure import Measure
from adapterctl.errors import Code, InputError
from adapterctl.execution.destination import Destination
from adapterctl.execution.distributed.processes import Ranks
from adapterctl.execution.distributed.shares import Seat, divide
from adapterctl.execution.layout import Layout
from adapterctl.execution.progress import Progress
from adapterctl.execution.staging import flush
from adapterctl.execution.workers import default_jobs, run_share
from adapterctl.execution.writer import Writer
from adapterctl.storage.files import LocalFile

_SAMPLES, _SAMPLE_BYTES = 16, 4096
_PROGRESS_SECONDS = 0.25


def require_same_work(ranks: Ranks, layout: Layout, inputs: Sequence[LocalFile]) -> None:
    """Ranks read their own copies of the inputs, and a mix of two versions would go unnoticed."""
    digest = hashlib.sha256()
    for task in layout.tasks:
        digest.update(task.work if isinstance(task.work, bytes) else repr((task.offsets, task.size)).encode())
    digests = ranks.gather((digest.digest(), sorted(map(_sampled, inputs))))
    if odd := [f"rank {rank}" for rank, other in enumerate(digests) if other != digests[0]]:
        raise InputError(
            "some ranks read other inputs than rank 0 does",
            code=Code.RANKS_DISAGREE,
            details=odd,
            hint="Give every rank the same arguments, and the same files at those paths.",
        )


def lead(
    ranks: Ranks, layout: Layout, folder: Path, destination: Destination, progress: Progress
) -> dict[str, Measure]:
    """Rank 0's part, once the files exist in `folder`. Returns the measures of all ranks."""

    def write(name: str, offset: int, data: bytes) -> None:
        with contextlib.closing(Writer(folder)) as writer:
            writer.write(name, offset, data)

    token = folder / f".token-{os.urandom(16).hex()}"
    token.touch()
    with ranks.serving(write=write, advance=progress.advance):
        ranks.broadcast(os.path.relpath(token, destination.path.parent))
        seats = ranks.exchange(Seat(_machine(), sees_stage=True))
        token.unlink()
        shares = divide(layout.tasks, seats)
        own = run_share(shares, 0, lambda: Writer(folder), _with_jobs(destination, seats, 0), progress)
        return {name: measure for measures in ranks.gather(own) for name, measure in measures.items()}


def follow(ranks: Ranks, layout: Layout, inputs: Sequence[LocalFile], destination: Destination) -> None:
    """The part of every other rank."""
    token = destination.path.parent / ranks.broadcast("")
    sees_stage = os.path.exists(token)
    seats = ranks.exchange(Seat(_machine(), sees_stage))
    shares = divide(layout.tasks, seats)
    measures = run_share(
        shares,
        ranks.rank,
        lambda: Writer(token.parent) if sees_stage else _RemoteWriter(ranks),
        _with_jobs(destination, seats, ranks.rank),
        _RemoteProgress(ranks),
    )
    for name in {task.file for task in shares[ranks.rank] if sees_stage}:
        flush(token.parent / name)
    for file in inputs:
        file.verify_unchanged()
    ranks.gather(measures)


class _RemoteWriter(Writer):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__(Path())
        self._ranks = ranks

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        self._ranks.call(0, "write", name, offset, bytes(data))


class _RemoteProgress(Progress):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._lock = ranks, threading.Lock()
        self._unsent, self._sent_at = 0, time.monotonic()

    def advance(self, byte_count: int) -> None:
        with self._lock:
            self._unsent += byte_count
            if time.monotonic() - self._sent_at >= _PROGRESS_SECONDS:
                self._ranks.call(0, "advance", self._unsent)
                self._unsent, self._sent_at = 0, time.monotonic()


def _with_jobs(destination: Destination, seats: Sequence[Seat], rank: int) -> Destination:
    """The ranks of a machine share its cores."""
    neighbours = sum(seat.machine == seats[rank].machine for seat in seats)
    return replace(destination, jobs=destination.jobs or default_jobs(neighbours))


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")  # Host names alone are not always unique.
    return platform.node() + (boot.read_text() if os.access(boot, os.R_OK) else "")


def _sampled(file: LocalFile) -> bytes:
    digest = hashlib.sha256(str(file.size).encode())
    for offset in range(0, file.size, max(_SAMPLE_BYTES, file.size // _SAMPLES)):
        digest.update(file.read(offset, _SAMPLE_BYTES))
    return digest.digest()
