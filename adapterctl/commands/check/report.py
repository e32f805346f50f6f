"""What `check` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.report import Report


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


@dataclass
class WeightAudit:
    tensor: str
    """The name of the weight."""
    verdict: str
    """How the update is in it: `once`, `absent`, `twice`, `scaled`, `altered`, `lost` or `undecided`."""
    times: float | None
    """The multiple of the update that the weight holds."""


@dataclass
class RunComparison:
    kl: float
    """The merged model's KL divergence from the base with its adapters, in nats, as a mean over positions."""
    base_kl: float
    """The same for the base, which is the size of what was learned."""
    kept: float | None
    """1 − `kl` / `base_kl`, and at least 0. It is null if the adapters change no output."""
    top1: float
    """The share of positions at which the merged model has the same best token or label."""
    base_top1: float
    """The same for the base."""
    positions: int
    """The number of positions that were compared, in the prompts and in their answers."""
    prompts: int
    """The number of prompts."""
    same_stops: int | None
    """The number of prompts on which it stops, or goes on, as the trained model does. Null for labels."""
    dtype: str
    """The type in which the models computed."""
    device: str
    """Where they ran."""


@dataclass(kw_only=True)
class CheckReport(Report):
    strict: bool = False
    """True if warnings count as failures, because of `--strict`."""
    checked: list[Checked] = field(default_factory=list)
    """Every adapter or model that was checked."""
    weights: list[WeightAudit] | None = None
    """With `--merged`, the verdict on each weight that should hold an update."""
    run: RunComparison | None = None
    """With `--run`, how the merged model's outputs compare."""

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(
            finding.severity in failing and finding.code not in self.allowed for finding in self.findings
        )
