"""What several bound adapters, taken in order, make of each tensor of the base."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import HEAD_TASKS, SavedTensor
from adapterctl.architectures.language.architecture import Tie
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.binding.placement import Placement
from adapterctl.dialects.diffusion.components import get_base_class
from adapterctl.errors import Code, InputError
from adapterctl.quantization import as_computed
from adapterctl.tensors.ref import TensorRef, has_same_bytes
from adapterctl.text import counted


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


def effects_of(bindings: Sequence[Binding], lookup: Lookup) -> Effects:
    bindings = [
        replace(one, placements=[(name, replace(p, adapter=index)) for name, p in one.placements])
        for index, one in enumerate(bindings)
    ]
    effects = Effects(predicts_tokens=any(_predicts_tokens(binding, lookup) for binding in bindings))
    conflicts = []
    for binding in bindings:
        for name, saved in binding.saved.items():
            effect = effects.by_tensor.setdefault(name, Effect())
            if effect.saved and not has_same_bytes(effect.saved.tensor, saved.tensor):
                conflicts.append(saved.source)
            effect.saved = saved
        for name, placement in binding.placements:
            effects.by_tensor.setdefault(name, Effect()).placements.append(placement)
    if conflicts:
        raise InputError(
            f"{' and '.join(b.adapter.label for b in bindings)} save different values for "
            f"{counted(len(conflicts), 'tensor')}",
            code=Code.CONFLICTING_TENSORS,
            details=conflicts,
            hint="Leave them out with --exclude.",
        )
    _follow_ties(bindings, effects, lookup)
    for name, effect in effects.by_tensor.items():
        for index, placement in enumerate(effect.placements):
            if placement.update.token_indices:
                table = as_computed(effect.source(lookup.tensors.get(name)))
                effect.placements[index] = replace(placement, update=placement.update.on_table(table))
    return effects


def _follow_ties(bindings: Sequence[Binding], effects: Effects, lookup: Lookup) -> None:
    ties = [
        tie._replace(members=members)
        for tie in lookup.ties
        if (members := _list_members(tie, effects, lookup))
    ]
    parted = [_settle(tie, bindings, effects, lookup) for tie in ties]
    effects.untied = any(is_parted and tie.flagged for tie, is_parted in zip(ties, parted, strict=True))
    for tie, is_parted in zip(ties, parted, strict=True):
        # Once the flag is off, every weight that it tied must be written.
        for name in tie.members:
            if is_parted or (effects.untied and tie.flagged):
                effects.by_tensor.setdefault(name, Effect())
            elif name not in lookup.base.tensors:
                effects.by_tensor.pop(name, None)


def _predicts_tokens(binding: Binding, lookup: Lookup) -> bool:
    """Whether the class that the adapter was trained on has a head over the vocabulary."""
    touched = (*binding.saved, *(name for name, _ in binding.placements))
    config = binding.adapter.config
    if any(lookup.base.architecture.is_token_head(name) for name in touched):
        return True
    if config.get("task_type"):
        return config["task_type"] not in HEAD_TASKS
    trained_as = get_base_class(binding.adapter)
    return not re.search(r"(?<!Head)(?<!Heads)Model$|Classification$|QuestionAnswering$", trained_as)


def _list_members(tie: Tie, effects: Effects, lookup: Lookup) -> tuple[str, ...]:
    is_head = lookup.base.architecture.is_token_head
    return tuple(name for name in tie.members if effects.predicts_tokens or not is_head(name))


def _settle(tie: Tie, bindings: Sequence[Binding], effects: Effects, lookup: Lookup) -> bool:
    """Give each member what reaches it through the tie. Returns whether they end up different."""
    if effects.by_tensor.keys().isdisjoint(tie.members):
        return False
    first = lookup.tensors[tie.members[0]]
    # transformers leaves stored members that differ untied, whatever the config says.
    members = [name for name in tie.members if has_same_bytes(lookup.tensors[name], first)]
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
