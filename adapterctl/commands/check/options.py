"""The options of `check`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Source, Weighted
from adapterctl.errors import UsageError


@dataclass(frozen=True)
class CheckOptions(shared.SelectionOptions, shared.ReaderOptions):
    paths: Annotated[
        Weighted | Sequence[Weighted],
        Flag(
            "Adapters, whole models, or run folders that hold checkpoint-* folders.", "PATH...", repeats=True
        ),
    ]
    _: KW_ONLY
    base: shared.BaseModel = None
    merged: Annotated[
        Source | None,
        Flag("Verify that this model holds each adapter's update once, or W times for ADAPTER:W.", "PATH"),
    ] = None
    run: Annotated[
        bool, Flag("With --merged, also run the models, and compare the merged one's outputs with peft's.")
    ] = False
    prompts: Annotated[
        Source | None,
        Flag("With --run, use these prompts: one on each line, as text or as JSON Lines.", "FILE"),
    ] = None
    device: Annotated[str, Flag("With --run, use cpu (the default), cuda or cuda:N.", "DEVICE")] = "cpu"
    trust_remote_code: shared.TrustRemoteCode = False
    residual_base: shared.ResidualBase = False
    for_: Annotated[
        str | None,
        Flag(
            "Also check what this runtime requires.",
            choices=("peft", "vllm", "llama.cpp", "diffusers", "comfy"),
        ),
    ] = None
    allow: shared.Allow = ()
    strict: Annotated[bool, Flag("Fail on warnings too.")] = False
    headers_only: Annotated[bool, Flag("Check only names and shapes, and read no tensor values.")] = False
    jobs: shared.ReadingJobs = None

    def validate(self) -> None:
        if self.run and self.merged is None:
            raise UsageError("--run compares a merged model with its adapters", hint="Name it with --merged.")
        if not self.run and (self.prompts is not None or self.device != "cpu"):
            raise UsageError("--prompts and --device apply to --run", hint="Add --run.")
        if self.merged is not None and self.headers_only:
            raise UsageError("--merged reads values, which --headers-only forbids", hint="Drop one of them.")
