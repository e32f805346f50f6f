"""What several bound adapters, taken in order, make of each tensor of the base."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import HEAD_TASKS, SavedTensor
from adapterctl.architectures.language.architecture import Tie
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding
from adapterctl.binding.placement import Placement
from adapterctl.dialects.diffusion.names import get_base_class
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import doubt
from adapterctl.quantization import as_computed
from adapterctl.tensors import views
from adapterctl.tensors.arrays import Array
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import Shape, TensorRef, has_same_bytes
from adapterctl.text import counted

_Term = tuple[SavedTensor, float]


@dataclass
class Effect:
    saved: SavedTensor | None = None
    placements: list[Placement] = field(default_factory=list)

    def source(self, stored: TensorRef | None) -> TensorRef:
        """What the placements apply to."""
        source = self.saved.tensor if self.saved else stored
        assert source is not None
        return source


@dataclass
class Effects:
    by_tensor: dict[str, Effect] = field(default_factory=dict)
    """By stored name. A name that the base's files lack is written as well."""
    untied: bool = False
    """Whether the embedding and the head now differ."""
    predicts_tokens: bool = True
    """False for a classifier or a bare backbone, which have no head over the vocabulary."""


def effects_of(bindings: Sequence[Binding], base: Part) -> Effects:
    bindings = [
        replace(one, placements=[(name, replace(p, adapter=index)) for name, p in one.placements])
        for index, one in enumerate(bindings)
    ]
    effects = Effects(predicts_tokens=any(_predicts_tokens(binding, base) for binding in bindings))
    effects.by_tensor = {name: Effect() for binding in bindings for name in binding.saved}
    for binding in bindings:
        for name, placement in binding.placements:
            effects.by_tensor.setdefault(name, Effect()).placements.append(placement)
    _add_saved(bindings, effects, base)
    _follow_ties(bindings, effects, base)
    for name, effect in effects.by_tensor.items():
        for index, placement in enumerate(effect.placements):
            if effect.saved and base.is_table(name):
                _require_fit(name, effect.saved.tensor.shape, placement, bindings[placement.adapter])
            if placement.update.token_indices:
                table = as_computed(effect.source(base.all_tensors.get(name)))
                effect.placements[index] = replace(placement, update=placement.update.on_table(table))
    return effects


def _add_saved(bindings: Sequence[Binding], effects: Effects, base: Part) -> None:
    """Give each tensor what adapters save for it. A weight scales the difference from the base."""
    conflicts, unweighted = [], []
    for name, effect in effects.by_tensor.items():
        terms = [(one.saved[name], one.weight) for one in bindings if name in one.saved]
        if not terms:
            continue
        effect.saved = terms[-1][0]
        if len(terms) == 1 and terms[0][1] == 1:
            continue
        changes = _list_changes(name, terms, base)
        if sum(weight == 1 for _, weight in changes) > 1:
            conflicts.append(effect.saved.source)
        elif not _weigh_saved(effect, changes, base.all_tensors.get(name), bindings) or (
            # The base has the values of a trained copy only where they were merged into it.
            not changes and effect.saved.role == "module" and sum(weight for _, weight in terms) < 0
        ):
            unweighted.append(effect.saved.source)
    labels = " and ".join(binding.adapter.label for binding in bindings)
    if conflicts:
        raise InputError(
            f"{labels} save different values for {counted(len(conflicts), 'tensor')}",
            code=Code.CONFLICTING_TENSORS,
            details=conflicts,
            hint="Leave them out with --exclude, or blend them with weights, as in ADAPTER:0.5.",
        )
    if unweighted:
        doubt(
            Code.NOT_WEIGHTED,
            f"the weight of {labels} cannot reach {counted(len(unweighted), 'tensor')} saved whole, because "
            "the base lacks the values that training started from",
            "Use the weight 1, or leave those tensors out with --exclude. --scale weights the updates alone.",
            unweighted,
        )


def _list_changes(name: str, terms: Sequence[_Term], base: Part) -> list[_Term]:
    """List the terms that differ from the base. What several adapters bring at full weight is there once."""
    changes: list[_Term] = []
    for saved, weight in terms:
        is_repeat = weight == 1 and any(
            w == 1 and has_same_bytes(one.tensor, saved.tensor) for one, w in changes
        )
        if weight and not is_repeat and not base.holds(name, saved.tensor):
            changes.append((saved, weight))
    return changes


def _weigh_saved(
    effect: Effect, changes: Sequence[_Term], base: TensorRef | None, bindings: Sequence[Binding]
) -> bool:
    """Put the blend in the saved tensor's place. Returns whether the result is the weighted one."""
    saved, blend = changes[0][0] if changes else effect.saved, _blend(base, changes)
    assert saved is not None
    effect.saved = replace(saved, tensor=blend or saved.tensor)
    rescaled = (bindings[p.adapter].weight != 1 for p in effect.placements if not p.update.is_additive)
    return blend is not None and not (changes and any(rescaled))


def _require_fit(name: str, shape: Shape, placement: Placement, binding: Binding) -> None:
    """An update was bound to the table that its own adapter had, and another may have resized that."""
    if not placement.update.fits(shape[::-1] if placement.transposed else shape):
        raise InputError(
            f"{binding.adapter.label} updates {name}, to which another adapter gives {shape[0]:,} rows",
            code=Code.VOCABULARY_MISMATCH,
            hint="Merge only adapters that were trained with one vocabulary.",
        )


def _blend(base: TensorRef | None, changes: Sequence[_Term]) -> TensorRef | None:
    """`base + Σ weight·(saved − base)`. None where that needs values that the base lacks."""
    terms = [(saved.tensor, weight) for saved, weight in changes]
    if rest := round(1 - sum(weight for _, weight in terms), 9):
        if base is None:
            return None
        terms.append((as_computed(base), rest))
    first, *others = (tensor for tensor, _ in terms)
    if not others:
        return first
    if not all(tensor.shape == first.shape and tensor.dtype.is_float for tensor, _ in terms):
        return None
    flats = [(views.reshape(tensor, (tensor.numel,)), weight) for tensor, weight in terms]

    def read_blend(start: int, stop: int) -> Array:
        return functools.reduce(operator.add, (read_floats(flat, start, stop) * w for flat, w in flats))

    return views.reshape(views.RowsOf(read_blend, F32, (first.numel,), first, *others), first.shape)


def _follow_ties(bindings: Sequence[Binding], effects: Effects, base: Part) -> None:
    ties = [
        tie._replace(members=members) for tie in base.ties if (members := _list_members(tie, effects, base))
    ]
    parted = [_settle(tie, bindings, effects, base) for tie in ties]
    effects.untied = any(is_parted and tie.flagged for tie, is_parted in zip(ties, parted, strict=True))
    for tie, is_parted in zip(ties, parted, strict=True):
        # Once the flag is off, every weight that it tied must be written.
        for name in tie.members:
            if is_parted or (effects.untied and tie.flagged):
                effects.by_tensor.setdefault(name, Effect())
            elif name not in base.tensors:
                effects.by_tensor.pop(name, None)


def _predicts_tokens(binding: Binding, base: Part) -> bool:
    """Whether the class that the adapter was trained on has a head over the vocabulary."""
    touched = (*binding.saved, *(name for name, _ in binding.placements))
    config = binding.adapter.config
    if any(base.architecture.is_token_head(name) for name in touched):
        return True
    if config.get("task_type"):
        return config["task_type"] not in HEAD_TASKS
    trained_as = get_base_class(binding.adapter)
    if trained_as and (outline := base.architecture.family.describe(trained_as)) and outline.head:
        return True
    return not re.search(r"(?<!Head)(?<!Heads)Model$|Classification$|QuestionAnswering$", trained_as)


def _list_members(tie: Tie, effects: Effects, base: Part) -> tuple[str, ...]:
    is_head = base.architecture.is_token_head
    return tuple(name for name in tie.members if effects.predicts_tokens or not is_head(name))


def _settle(tie: Tie, bindings: Sequence[Binding], effects: Effects, base: Part) -> bool:
    """Give each member what reaches it through the tie. Returns whether they end up different."""
    if effects.by_tensor.keys().isdisjoint(tie.members):
        return False
    first = base.all_tensors[tie.members[0]]
    # transformers leaves stored members that differ untied, whatever the config says.
    members = [name for name in tie.members if has_same_bytes(base.all_tensors[name], first)]
    own = [effects.by_tensor.setdefault(name, Effect()) for name in members]
    shared = next((e.saved for e in own if e.saved and e.saved.role == "base"), None)
    for name, effect in zip(members, own, strict=True):
        if effect.saved is None or effect.saved.role == "base":
            effect.saved = effect.saved or shared
            effect.placements = [p for binding in bindings for p in _reaching(name, members, binding)]
    return not all(_same(own[0], effect, first) for effect in own[1:])


def _reaching(name: str, members: Sequence[str], binding: Binding) -> list[Placement]:
    """An adapter's placements on `name`, after those that it shares from a weight tied to it."""
    own = [placement for target, placement in binding.placements if target == name]
    kinds = {placement.update.kind for placement in own}
    shared = [p for target, p in binding.placements if p.shared and target in members]
    return [placement for placement in shared if placement.update.kind not in kinds] + own


def _same(first: Effect, second: Effect, stored: TensorRef) -> bool:
    return (
        len(first.placements) == len(second.placements)
        and all(a.same_effect(b) for a, b in zip(first.placements, second.placements, strict=True))
        and has_same_bytes(first.source(stored), second.source(stored))
    )
