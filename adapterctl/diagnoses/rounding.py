"""Whether an update would survive a merge in the base's dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from adapterctl.compute.audit import sample_rounding
from adapterctl.compute.measure import MOSTLY_KEPT, MOSTLY_LOST, total
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.steps import Step

_SAMPLED_WEIGHTS = 48


def check_rounding(label: str, steps: Sequence[Step]) -> Iterator[Finding]:
    merges = [step.merge for step in steps if step.merge and step.merge.placements]
    sample = (
        [merges[index * len(merges) // _SAMPLED_WEIGHTS] for index in range(_SAMPLED_WEIGHTS)]
        if len(merges) > _SAMPLED_WEIGHTS
        else merges
    )
    overall = total(map(sample_rounding, sample))
    if overall.relative_error >= MOSTLY_LOST:
        dtype = sample[0].dtype
        helps = dtype.bits == 16 and overall.survived < MOSTLY_KEPT
        flags = "--rounding stochastic or --dtype float32" if helps else "--dtype float32"
        yield Finding(
            Code.UPDATE_LOST,
            label,
            f"a merge in {dtype.name} {describe_loss(overall.survived)} the update: "
            f"its rounding error is {overall.relative_error:.0%} of the update's size",
            hint=f"Merge with {flags}, or serve it as an adapter.",
        )


def describe_loss(survived: float) -> str:
    """What a coarse rounding does, as the words before "the update"."""
    if survived >= MOSTLY_KEPT:
        return "adds much noise to"
    return "loses most of" if survived < 0.5 else f"loses {1 - survived:.0%} of"
