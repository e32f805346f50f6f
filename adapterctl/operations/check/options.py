"""The options of `check`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.errors import UsageError
from adapterctl.operations import options as shared
from adapterctl.operations.options import Flag, Source, Weighted


@dataclass(frozen=True)
class CheckOptions(shared.ReaderOptions):
    paths: Annotated[
        Weighted | Sequence[Weighted],
        Flag("The adapters, or run folders that hold checkpoint-* folders.", "PATH...", repeats=True),
    ]
    _: KW_ONLY
    base: shared.BaseModel = None
    merged: Annotated[
        Source | None,
        Flag("Verify that this model holds each adapter's update once, or W times for ADAPTER:W.", "PATH"),
    ] = None
    residual_base: shared.ResidualBase = False
    for_: Annotated[
        str | None, Flag("Also check what this runtime requires.", choices=("peft", "vllm", "llama.cpp"))
    ] = None
    strict: Annotated[bool, Flag("Fail on warnings too.")] = False
    headers_only: Annotated[bool, Flag("Check only names and shapes, and read no tensor values.")] = False
    jobs: shared.ReadingJobs = None

    def validate(self) -> None:
        if self.merged is not None and self.headers_only:
            raise UsageError("--merged reads values, which --headers-only forbids", hint="Drop one of them.")
