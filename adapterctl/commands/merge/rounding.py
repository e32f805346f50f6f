"""What rounding did to the updates in a merge's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.checks.contents import describe_loss
from adapterctl.compute.measure import total
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note, warn
from adapterctl.execution.runner import Outcome
from adapterctl.plan.plan import Plan
from adapterctl.quantization.codecs.gguf import SAME
from adapterctl.surgery.merge.settings import MergeSettings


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


class RoundingJudge:
    """Reads the measures that were taken while a merge was written."""

    def __init__(self, plan: Plan, adapters: Sequence[Adapter], base: str, settings: MergeSettings) -> None:
        self.adapters, self.base, self.settings = adapters, base, settings
        self.steps = {step.name: step for step in plan.steps() if step.merge}

    def describe(self, outcome: Outcome) -> Rounding | None:
        rounding = self._measure_rounding(outcome)
        if rounding and rounding.dtype == "float32" and self.settings.rounding.method == "stochastic":
            note(Code.KEPT_AS_IS, "--rounding stochastic has no effect on float32 weights")
        if loss := self._explain_loss(outcome):
            warn(loss.code, f"{loss.message}. {loss.hint}")
        return rounding

    def require_update(self, outcome: Outcome) -> None:
        """Refuse an output that lacks an adapter's update. `--rounding nearest` accepts a partial loss."""
        if not any(measure.changed for measure in outcome.measures.values()):
            raise self._explain_no_change(outcome)
        if self.settings.rounding.method != "nearest" and (loss := self._explain_loss(outcome)):
            raise loss

    def _explain_loss(self, outcome: Outcome) -> InputError | None:
        for index, share in total(outcome.measures.values()).shares.items():
            if share.is_lost:
                biases = {n: m.shares[index].bias for n, m in outcome.measures.items() if index in m.shares}
                worst, label = min(self.steps, key=lambda n: biases.get(n, 0.0)), self.adapters[index].label
                loss = f"rounding to {self._name_type(worst)} {describe_loss(share.survived)}"
                return self._suggest_remedy(f"{loss} the update of {label}", worst, outcome)
        return None

    def _explain_no_change(self, outcome: Outcome) -> InputError:
        labels = " and ".join(adapter.label for adapter in self.adapters)
        start = f"merging {labels} changes no value of {self.base}"
        if (rounding := self._measure_rounding(outcome)) and rounding.dtype != "float32":
            message = f"{start}: the whole update is lost in rounding to {rounding.dtype}"
            return self._suggest_remedy(message, rounding.worst_tensor, outcome)
        hint = "B is all zeros until training changes it. Use a trained checkpoint, at a weight other than 0."
        return InputError(f"{start}: the update is zero", code=Code.NO_CHANGE, hint=hint)

    def _measure_rounding(self, outcome: Outcome) -> Rounding | None:
        overall = total(outcome.measures.values())
        if not overall.update:
            return None
        worst, measure = max(outcome.measures.items(), key=lambda entry: entry[1].relative_error)
        return Rounding(
            dtype=self._name_type(worst),
            error=overall.relative_error,
            worst_tensor=worst,
            worst_error=measure.relative_error,
            survived=overall.survived,
            method="stochastic" if overall.is_stochastic else "nearest",
            seed=int(self.settings.rounding.seed) if overall.is_stochastic else None,
            stochastic=sum(measure.is_stochastic for measure in outcome.measures.values()),
        )

    def _name_type(self, name: str) -> str:
        step, format = self.steps[name], self.settings.quantize
        if step.packing:
            return step.packing.format
        return format if format and format != SAME else step.slots[0].dtype.name

    def _suggest_remedy(self, message: str, name: str, outcome: Outcome) -> InputError:
        step, is_nearest = self.steps[name], self.settings.rounding.method == "nearest"
        wider = "leave out --quantize" if step.encoder or step.packing else "use --dtype float32"
        drawn = "leave out --rounding" if is_nearest else "use --rounding stochastic"
        hint = f"To keep it, {wider if outcome.measures[name].is_stochastic else f'{drawn}, or {wider}'}."
        if step.encoder and not step.encoder.takes_draws:
            hint = (
                f"llama.cpp encodes {step.encoder.name}, and rounds each value back to the level that it "
                "had. Leave out --quantize, use --quantize q8_0, or merge into the floating-point model "
                "with --quantize."
            )
        return InputError(message, code=Code.UPDATE_LOST, hint=hint)
