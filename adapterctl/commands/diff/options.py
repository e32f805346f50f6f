"""The options of `diff`."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Source
from adapterctl.errors import UsageError


@dataclass(frozen=True)
class DiffOptions(shared.SelectionOptions, shared.ReaderOptions):
    a: Annotated[Source, Flag("A model or an adapter, in any supported form.", "A")]
    b: Annotated[Source, Flag("The model or adapter to compare it with.", "B")]
    _: KW_ONLY
    atol: Annotated[float, Flag("Allow this absolute difference. The default is 0.", "X")] = 0.0
    rtol: Annotated[
        float | None,
        Flag("Allow this difference relative to B. The default is 0 for models and 1e-6 for adapters.", "X"),
    ] = None
    jobs: shared.ReadingJobs = None

    def validate(self) -> None:
        if not all(0 <= tolerance < math.inf for tolerance in (self.atol, self.rtol or 0)):
            raise UsageError("--atol and --rtol must be finite and not negative")
