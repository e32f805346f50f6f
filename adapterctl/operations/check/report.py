"""What `check` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.diagnoses.finding import Finding
from adapterctl.operations.report import Report


@dataclass
class Checked:
    path: str
    """The adapter's path or Hub id."""
    name: str | None = None
    """The adapter's name, where its keys carry one."""
    modules: int = 0
    """The number of modules that it updates."""
    bound: int | None = None
    """How many of them the loader would find in the base. It is null without `--base`."""
    max_lora_rank: int | None = None
    """With `--for vllm`, the least value of vLLM's `--max-lora-rank` that admits it."""


@dataclass
class WeightAudit:
    tensor: str
    """The name of the weight."""
    verdict: str
    """How the update is in it: `once`, `absent`, `twice`, `scaled`, `altered` or `undecided`."""
    times: float | None
    """The multiple of the update that the weight holds."""


@dataclass(kw_only=True)
class CheckReport(Report):
    strict: bool = False
    """True if warnings count as failures, because of `--strict`."""
    checked: list[Checked] = field(default_factory=list)
    """Every adapter that was checked."""
    findings: list[Finding] = field(default_factory=list)
    """Everything that was found, in all of them."""
    weights: list[WeightAudit] | None = None
    """With `--merged`, the verdict on each weight that should hold an update."""

    @property
    def ok(self) -> bool:
        failing = ("error", "warning") if self.strict else ("error",)
        return not any(finding.severity in failing for finding in self.findings)
