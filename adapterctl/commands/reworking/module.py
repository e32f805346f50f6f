"""One module's new update in `combine` and `resize`: stacked exactly, or brought to a lower rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from adapterctl.adapters.kinds.extras import with_extras_of
from adapterctl.adapters.update import Difference, Lora, ParameterLora, Update
from adapterctl.commands.reworking.reduction import as_lora
from adapterctl.commands.reworking.report import ModuleFit, describe_fit
from adapterctl.compute.lowrank import Factors, Goal, approximate, truncate
from adapterctl.compute.mixing import Method, mix_tiles
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.execution.spill import Spill
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import TensorRef

Term = tuple[Update, float]
"""An update and its weight."""


@dataclass(frozen=True)
class Rework:
    method: Method
    goal: Goal | None
    """None keeps the sum of the ranks."""
    spill: Spill
    dtype: DType
    """Of the factors."""

    def module(self, name: str, terms: Sequence[Term]) -> tuple[Update, ModuleFit]:
        """The terms are of one shape. Every result is at scale 1, which all loaders read alike."""
        parts = [(update.core, weight) for update, weight in terms if update.core]
        core, fitted = (
            self._rework_weight(name, parts) if parts else (None, describe_fit(name, None, 0.0, 0.0))
        )
        return with_extras_of(core, [update for update, _ in terms], _sum_biases(terms)), fitted

    def _stored(self, factor: TensorRef) -> TensorRef:
        return factor if self.dtype == F32 else views.cast(factor, self.dtype)

    def _rework_weight(self, name: str, terms: Sequence[Term]) -> tuple[Update, ModuleFit]:
        first = terms[0][0]
        if fused := first.as_parameter():
            return self._rework_experts(name, terms, fused)
        if all(update.as_dense() for update, _ in terms):
            kept = [self.spill.keep(tile) for tile in mix_tiles(terms, self.method, name)()]
            squares = sum(float(np.vdot(tile, tile)) for tile in map(read_floats, kept))
            delta = views.reshape(views.join(kept), first.shape)
            return Difference(delta=delta), describe_fit(name, None, squares, 0.0)
        stacked = self._stack_factors(terms)
        if stacked and (self.goal is None or stacked.rank <= (self.goal.rank or 0)):
            lora, fitted = (
                stacked,
                describe_fit(name, stacked.rank, (measure_update_norm(stacked) or 0.0) ** 2, 0.0),
            )
        else:
            factors = self._compute_factors(name, terms)
            lora = as_lora(factors, first.shape, self.spill)
            fitted = describe_fit(name, lora.rank, factors.total, factors.lost)
        if like := first.as_lora():
            lora = replace(lora, embedding=like.embedding, magnitude=like.magnitude)
        return replace(lora, a=self._stored(lora.a), b=self._stored(lora.b)), fitted

    def _stack_factors(self, terms: Sequence[Term]) -> Lora | None:
        """The exact sum, with the factors side by side. None unless the terms are LoRAs to be summed."""
        loras = [(lora, weight) for update, weight in terms if (lora := update.as_lora())]
        if self.method.name != "sum" or len(loras) < len(terms):
            return None
        a = views.join([views.as_matrix(lora.a) for lora, _ in loras])
        b = views.join([views.scaled(views.as_matrix(lora.b), lora.scale * w) for lora, w in loras], axis=1)
        like = loras[0][0]
        return Lora(
            a=views.reshape(a, (a.rows, *like.a.shape[1:])),
            b=views.reshape(b, (*b.shape, *like.b.shape[2:])),
            scale=1.0,
            alpha=a.rows,
        )

    def _compute_factors(self, name: str, terms: Sequence[Term]) -> Factors:
        goal = self.goal or Goal(sum(update.rank or 0 for update, _ in terms))
        if stacked := self._stack_factors(terms):
            left, right = map(read_floats, stacked.factors())
            return truncate(left, right, goal)
        shape = terms[0][0].shape
        with self.spill.keep_tiles(mix_tiles(terms, self.method, name)()) as tiles:
            return approximate(tiles, (shape[0], math.prod(shape[1:])), goal)

    def _rework_experts(
        self, name: str, terms: Sequence[Term], like: ParameterLora
    ) -> tuple[Update, ModuleFit]:
        """Each expert by itself; peft gives them all one rank."""
        fused = [(found, weight) for update, weight in terms if (found := update.as_parameter())]
        parts = [
            self._compute_factors(
                f"{name}.{index}", [(update.expert(index), weight) for update, weight in fused]
            )
            for index in range(like.experts)
        ]
        rank = max(len(part.right) for part in parts)
        parts = [part.pad_to(rank) for part in parts]
        a = self.spill.keep(np.concatenate([part.right for part in parts]))
        b = self.spill.keep(np.stack([part.left for part in parts], axis=2).reshape(like.b.rows, -1))
        fitted = describe_fit(name, rank, sum(part.total for part in parts), sum(part.lost for part in parts))
        return replace(like, a=self._stored(a), b=self._stored(b), rank=rank, scale=1.0, alpha=rank), fitted


def _sum_biases(terms: Sequence[Term]) -> TensorRef | None:
    changes = [(change, weight) for update, weight in terms if (change := update.on_bias())]
    biases = [dense for change, weight in changes if (dense := change.as_dense(weight))]
    return (
        views.computed(biases[0].shape, lambda *values: np.sum(values, axis=0), *biases) if biases else None
    )
