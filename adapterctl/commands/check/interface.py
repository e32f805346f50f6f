"""The options and the report of `check`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.command import Report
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


@dataclass
class Checked:
    path: str
    """The adapter's or the model's path or Hub id."""
    name: str | None = None
    """The adapter's name, where its keys carry one."""
    modules: int = 0
    """The number of modules that it updates."""
    bound: int | None = None
    """How many of them the loader would find in the base. It is null if no base was used."""
    max_lora_rank: int | None = None
    """With `--for vllm`, the least value of vLLM's `--max-lora-rank` that admits it."""
    content: str = "adapter"
    """What it was checked as: `adapter` or `model`."""
    tensors: int | None = None
    """The number of a model's tensors."""
    loss: float | None = None
    """With `--run` and without `--merged`, its mean loss on the reference answers."""
    best: bool = False
    """Whether that loss is the lowest."""


@dataclass
class WeightAudit:
    tensor: str
    """The name of the weight."""
    verdict: str
    """How the update is in it: `once`, `absent`, `twice`, `scaled`, `altered`, `lost` or `undecided`."""
    times: float | None
    """The multiple of the update that the weight holds."""


@dataclass
class Answers:
    prompt: str
    """The last message of the prompt."""
    trained: str
    """The answer of the base with its adapters."""
    trained_ends: bool
    """Whether it came to an end token."""
    merged: str | None = None
    """The merged model's answer."""
    merged_ends: bool | None = None
    """Whether that one came to an end token."""


@dataclass
class RunComparison:
    prompts: int
    """The number of prompts."""
    dtype: str
    """The type in which transformers computed."""
    device: str
    """Where the models ran."""
    answers: list[Answers]
    """The answers to each prompt. It is empty for a model that writes no text."""
    base_loss: float | None
    """The base's mean loss for each token of the reference answers, if the prompts have any."""
    trained_loss: float | None
    """The same for the base with its adapters. Of several checkpoints, it is the best one's."""
    loss: float | None = None
    """The same for the merged model. This field and those below are null without `--merged`."""
    kl: float | None = None
    """The merged model's KL divergence from the base with its adapters, in nats, as a mean over positions."""
    base_kl: float | None = None
    """The same for the base, which is the size of what was learned."""
    kept: float | None = None
    """The share of what was learned that the merged model keeps. It is null if the prompts cannot tell."""
    top1: float | None = None
    """The share of positions at which the merged model has the same best token or label."""
    base_top1: float | None = None
    """The same for the base."""
    positions: int | None = None
    """The number of positions that were compared, in the prompts and in their answers."""
    same_stops: int | None = None
    """The number of prompts on which it stops as the trained model does. It is null for labels."""


@dataclass(kw_only=True)
class CheckReport(Report):
    strict: bool = False
    """True if warnings count as failures, because of `--strict`."""
    checked: list[Checked] = field(default_factory=list)
    """Every adapter or model that was checked."""
    weights: list[WeightAudit] | None = None
    """With `--merged`, the verdict on each weight that should hold an update."""
    run: RunComparison | None = None
    """With `--run`, what the models answer, and how their outputs compare."""

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(
            finding.severity in failing and finding.code not in self.allowed for finding in self.findings
        )
