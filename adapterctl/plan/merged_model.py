"""The steps and the config of a base with its adapters folded in."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.binding.bind import Binding
from adapterctl.binding.effects import Effect, effects_of
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.checkpoint import find_main_dtype
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.plan import model_config
from adapterctl.plan.layouts import choose_dtype
from adapterctl.plan.model_config import settle_vocabulary
from adapterctl.plan.plan import Merge, Step, copy_step, merge_step
from adapterctl.quantization import as_computed
from adapterctl.tensors.dtypes import F32, F64, DType
from adapterctl.tensors.ref import TensorRef


@dataclass
class MergedPart:
    """One part of a base, with the adapters folded in."""

    lookup: Lookup
    bindings: Sequence[Binding]
    config: dict[str, Any]
    steps: list[Step] = field(default_factory=list)
    """One for each tensor, in floating point and under the name that transformers would store it by."""
    added: list[str] = field(default_factory=list)
    """The tensors that the base's files lack."""
    packed: list[Step] | None = None
    """What is written in place of `steps`, where the output keeps the base's quantized format."""

    @property
    def adapters(self) -> list[Adapter]:
        return [binding.adapter for binding in self.bindings]


def fold_bindings(bindings: Sequence[Binding], lookup: Lookup, dtype: DType | None) -> MergedPart:
    base = lookup.base
    model = MergedPart(lookup, bindings, copy.deepcopy(base.config))
    effects = effects_of(bindings, lookup)
    tensors = {name: lookup.tensors.get(name) for name in (*base.tensors, *effects.by_tensor)}
    model.added = [name for name in tensors if name not in base.tensors]
    settle_vocabulary(effects, lookup, model.config)
    if effects.untied:
        model_config.untie(model.config, lookup)
    for binding in bindings:
        model_config.set_task(model.config, binding, lookup)

    # A file saved without a head has no backbone prefix, and loaders read a head only beside one.
    moves = [move for binding in bindings for move in binding.moves if move.old and not move.new]
    prefix = f"{moves[0].old}." if moves and model.added and not base.origins else ""
    if prefix:
        note(Code.NAMES_MOVED, f"the base's names gain the prefix {prefix} so that the added head loads")
    usual = find_main_dtype(base.tensors.values()) or F32
    for name, stored in tensors.items():
        effect = effects.by_tensor.get(name, Effect())
        full_name = prefix + name if name in base.tensors else name
        model.steps.append(_plan_step(full_name, stored, effect, choose_dtype(stored, usual, dtype)))
    return model


def _plan_step(name: str, stored: TensorRef | None, effect: Effect, dtype: DType) -> Step:
    source = as_computed(effect.source(stored))
    if not (effect.saved or effect.placements) or not (source.dtype.is_float or effect.placements):
        return copy_step(name, source, dtype)
    if dtype == F64:
        raise UnsupportedError(
            f"{name} is float64, but adapterctl merges in float32",
            code=Code.UNSUPPORTED_DTYPE,
            hint="Pass --dtype float32 to accept the loss of precision.",
        )
    return merge_step(name, Merge(source, tuple(effect.placements), dtype, stored if effect.saved else None))
