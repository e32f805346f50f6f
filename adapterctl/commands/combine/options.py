"""The options of `combine`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands.options import Flag, Weighted
from adapterctl.commands.ranks import RankOptions, To
from adapterctl.errors import UsageError


@dataclass(frozen=True)
class CombineOptions(RankOptions):
    adapters: Annotated[
        Weighted | Sequence[Weighted],
        Flag("Adapters for the same base. PATH:0.5 halves an update.", "ADAPTER[:W]...", repeats=True),
    ]
    _: KW_ONLY
    method: Annotated[
        str,
        Flag(
            "Join the updates in this way. The default, sum, is exact. mean divides by the sum of the "
            "weights, and also averages whole tensors and whole models.",
            choices=("sum", "mean", "ties", "dare"),
        ),
    ] = "sum"
    last: Annotated[
        int | None, Flag("Take the last N checkpoints of a run folder. sum then becomes mean.", "N")
    ] = None
    density: Annotated[
        float | None, Flag("With ties or dare, keep this share of each update. The default is 0.5.", "SHARE")
    ] = None
    seed: Annotated[int | None, Flag("Seed the random draws of dare. The default is 0.", "N")] = None
    to: To = None

    def validate(self) -> None:
        super().validate()
        if self.last is not None and (self.last < 1 or self.checkpoint is not None):
            raise UsageError("--last needs a number from 1 up, and takes the place of --checkpoint")
        if self.density is not None and self.method in ("sum", "mean"):
            raise UsageError("--density applies to ties and dare", hint="Add --method ties or --method dare.")
        if self.seed is not None and self.method != "dare":
            raise UsageError("--seed applies to dare, the only random method", hint="Add --method dare.")
        if self.density is not None and not 0 < self.density <= 1:
            raise UsageError(
                f"--density {self.density} is not a share", hint="Use a number above 0 and up to 1."
            )
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"--seed {self.seed} is negative", hint="Use 0 or more.")
