"""What `extract`, `combine` and `resize` share: the rank to aim for, and the LoRA that results."""

from __future__ import annotations

from adapterctl.adapters.update import Lora
from adapterctl.commands.reworking.options import RankOptions
from adapterctl.compute.lowrank import Factors, Goal
from adapterctl.execution.spill import Spill
from adapterctl.tensors.ref import Shape


def make_goal(options: RankOptions) -> Goal | None:
    return Goal(options.rank, options.keep) if options.limits_rank else None


def as_lora(factors: Factors, shape: Shape, spill: Spill, embedding: bool = False) -> Lora:
    """At scale 1, so that alpha equals the rank. `shape` is [out, in, *kernel]."""
    rank, kernel = len(factors.right), shape[2:]
    return Lora(
        a=spill.keep(factors.right.reshape(rank, *shape[1:])),
        b=spill.keep(factors.left.reshape(shape[0], rank, *(1 for _ in kernel))),
        scale=1.0,
        alpha=rank,
        embedding=embedding,
    )
