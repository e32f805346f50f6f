"""Work that comes before or in place of a plan, such as comparing or factorising."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from adapterctl.execution.progress import track_progress
from adapterctl.execution.threads import parallel_map

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_progress(
    description: str,
    work: Callable[[Item], Result],
    items: Sequence[Item],
    sizes: Sequence[int],
    jobs: int | None,
) -> list[Result]:
    """`sizes` are the bytes that each item counts for."""

    def work_and_advance(place: int) -> Result:
        result = work(items[place])
        progress.advance(sizes[place])
        return result

    with track_progress(description, sum(sizes)) as progress:
        return parallel_map(work_and_advance, range(len(items)), jobs)
