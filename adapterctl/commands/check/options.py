"""The options of `check`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Weighted
from adapterctl.containers.checkpoint import Source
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
        bool, Flag("Run the models. Compare the one of --merged with peft's, or else score each checkpoint.")
    ] = False
    prompts: Annotated[
        Source | None,
        Flag("With --run, use these prompts: one on each line, as text or as JSON Lines.", "FILE"),
    ] = None
    max_loss: Annotated[
        float | None, Flag("With --run, fail if the loss on the reference answers is above this.", "X")
    ] = None
    device: Annotated[str, Flag("With --run, use cpu (the default), cuda or cuda:N.", "DEVICE")] = "cpu"
    trust_remote_code: shared.TrustRemoteCode = False
    residual_base: shared.ResidualBase = False
    for_: Annotated[
        str | None,
        Flag(
            "Also check what this runtime requires.",
            choices=("peft", "vllm", "sglang", "llama.cpp", "mlx", "diffusers", "comfy"),
        ),
    ] = None
    allow: shared.Allow = ()
    strict: Annotated[bool, Flag("Fail on warnings too.")] = False
    headers_only: Annotated[bool, Flag("Check only names and shapes, and read no tensor values.")] = False
    jobs: shared.ReadingJobs = None

    def validate(self) -> None:
        if not self.run and (self.prompts is not None or self.max_loss is not None or self.device != "cpu"):
            raise UsageError("--prompts, --max-loss and --device apply to --run", hint="Add --run.")
        if self.max_loss is not None and not self.max_loss >= 0:
            raise UsageError(f"--max-loss {self.max_loss} is not a loss", hint="Use 0 or more.")
        if (self.merged is not None or self.run) and self.headers_only:
            raise UsageError(
                "--merged and --run read values, which --headers-only forbids", hint="Drop one of them."
            )
