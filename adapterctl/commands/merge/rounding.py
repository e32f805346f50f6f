"""What rounding did to the updates in a merge's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.checks.contents import describe_loss
from adapterctl.commands.merge.options import MergeOptions
from adapterctl.compute.measure import total
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note, warn
from adapterctl.execution.runner import Outcome
from adapterctl.plan.plan import Plan, Step
from adapterctl.quantization.codecs.gguf import SAME


@dataclass
class Rounding:
    dtype: str
    """The type or quantized format that the weights were rounded to."""
    error: float
    """The size of the rounding error over the size of the update, from a sample of each weight's rows."""
    worst_tensor: str
    """The weight in which that ratio is largest."""
    worst_error: float
    """The ratio in that weight."""
    survived: float = 1.0
    """The least share of any adapter's update that the stored weights hold, along its own direction."""
    method: str = "nearest"
    """`stochastic` if any weight was rounded so, and otherwise `nearest`."""
    seed: int | None = None
    """The seed of stochastic rounding."""
    stochastic: int = 0
    """The number of weights that were rounded stochastically."""


@dataclass
class RoundingJudge:
    """Reads the measures that were taken while `plan` was written."""

    plan: Plan
    adapters: Sequence[Adapter]
    base: str
    options: MergeOptions

    def describe(self, outcome: Outcome) -> Rounding | None:
        rounding = self._measure_rounding(outcome)
        if rounding and rounding.dtype == "float32" and self.options.rounding == "stochastic":
            note(Code.KEPT_AS_IS, "--rounding stochastic has no effect on float32 weights")
        if loss := self._explain_loss(outcome):
            warn(loss.code, f"{loss.message}. {loss.hint}")
        return rounding

    def require_update(self, outcome: Outcome) -> None:
        """Refuse an output that lacks an adapter's update. `--rounding nearest` accepts a partial loss."""
        if not any(measure.changed for measure in outcome.measures.values()):
            raise self._explain_no_change(outcome)
        if self.options.rounding != "nearest" and (loss := self._explain_loss(outcome)):
            raise loss

    def _explain_loss(self, outcome: Outcome) -> InputError | None:
        for index, share in total(outcome.measures.values()).shares.items():
            if share.is_lost:
                steps = [step for step in self.plan.steps() if step.merge and step.merge.placements]
                biases = {
                    name: m.shares[index].bias for name, m in outcome.measures.items() if index in m.shares
                }
                worst = min(steps, key=lambda step: biases.get(step.name, 0.0))
                return InputError(
                    f"rounding to {self._name_type(worst)} {describe_loss(share.survived)} the update of "
                    f"{self.adapters[index].label}",
                    code=Code.UPDATE_LOST,
                    hint=self._suggest_remedy(worst, outcome),
                )
        return None

    def _explain_no_change(self, outcome: Outcome) -> InputError:
        labels = " and ".join(adapter.label for adapter in self.adapters)
        start = f"merging {labels} changes no value of {self.base}"
        rounding = self._measure_rounding(outcome)
        if rounding and rounding.dtype != "float32":
            worst = next(step for step in self.plan.steps() if step.name == rounding.worst_tensor)
            return InputError(
                f"{start}: the whole update is lost in rounding to {rounding.dtype}",
                code=Code.UPDATE_LOST,
                hint=self._suggest_remedy(worst, outcome),
            )
        return InputError(
            f"{start}: the update is zero",
            code=Code.NO_CHANGE,
            hint="B is all zeros until training changes it. "
            "Use a trained checkpoint, at a weight other than 0.",
        )

    def _measure_rounding(self, outcome: Outcome) -> Rounding | None:
        overall = total(outcome.measures.values())
        if not overall.update:
            return None
        worst, measure = max(outcome.measures.items(), key=lambda entry: entry[1].relative_error)
        return Rounding(
            dtype=self._name_type(next(step for step in self.plan.steps() if step.name == worst)),
            error=overall.relative_error,
            worst_tensor=worst,
            worst_error=measure.relative_error,
            survived=overall.survived,
            method="stochastic" if overall.is_stochastic else "nearest",
            seed=(self.options.seed or 0) if overall.is_stochastic else None,
            stochastic=sum(measure.is_stochastic for measure in outcome.measures.values()),
        )

    def _name_type(self, step: Step) -> str:
        if step.packing:
            return step.packing.format
        return (
            step.slots[0].dtype.name if self.options.quantize in (None, SAME) else str(self.options.quantize)
        )

    def _suggest_remedy(self, step: Step, outcome: Outcome) -> str:
        if step.encoder and not step.encoder.takes_draws:
            return (
                f"llama.cpp encodes {step.encoder.name}, and rounds each value back to the level that it "
                "had. Leave out --quantize, use --quantize q8_0, or merge into the floating-point model "
                "with --quantize."
            )
        wider = "leave out --quantize" if step.encoder or step.packing else "use --dtype float32"
        if outcome.measures[step.name].is_stochastic:
            return f"To keep it, {wider}."
        drawn = "leave out --rounding" if self.options.rounding == "nearest" else "use --rounding stochastic"
        return f"To keep it, {drawn}, or {wider}."
