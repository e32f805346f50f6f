"""How tasks are divided between ranks and machines."""

from hypothesis import given
from hypothesis import strategies as st

from adapterctl.execution.tasks import Seat, Task, divide_tasks
from adapterctl.plan.plan import copy_step
from adapterctl.tensors import U8
from adapterctl.tensors.views import zeros


def task(file, offset, size, computed=True):
    return Task(file, (offset,), copy_step("t", zeros(U8, (size,))) if computed else bytes(size), size)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 50), st.booleans())),
    st.lists(st.builds(Seat, st.sampled_from("xyz"), st.booleans()), max_size=5),
)
def test_each_task_has_one_rank_and_each_file_one_machine(specs, others):
    tasks = [task(file, offset, size, computed) for offset, (file, size, computed) in enumerate(specs)]
    seats = [Seat("x", True), *others]
    shares = divide_tasks(tasks, seats)
    assert sorted((t for share in shares for t in share), key=lambda t: t.offsets) == tasks
    writers = {
        (t.file, seat.machine if seat.sees_stage else "x")
        for seat, s in zip(seats, shares, strict=True)
        for t in s
    }
    assert len(writers) == len({t.file for t in tasks})
    assert not any(
        isinstance(t.work, bytes)
        for seat, s in zip(seats, shares, strict=True)
        if not seat.sees_stage
        for t in s
    )


def test_shards_spread_evenly_over_machines_and_their_ranks():
    tasks = [task(f"shard-{number}", offset, 10) for number in range(6) for offset in range(4)]
    shares = divide_tasks(tasks, [Seat(machine, True) for machine in "xxyyzz"])
    assert [len(share) for share in shares] == [4] * 6
