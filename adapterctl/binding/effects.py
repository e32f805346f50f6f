"""What several bound adapters, taken in order, make of each tensor of the base."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from adapterctl.adapter.kinds.tokens import TokenRows
from adapterctl.adapter.model import SavedTensor
from adapterctl.adapter.tasks import HEAD_CLASSES
from adapterctl.binding.bind import Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.binding.placement import Placement
from adapterctl.binding.ties import Tie, is_token_head
from adapterctl.checkpoint.tensor import TensorRef, same_bytes
from adapterctl.errors import InputError, counted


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
    effects = Effects(predicts_tokens=any(_predicts_tokens(binding, lookup) for binding in bindings))
    conflicts = []
    for binding in bindings:
        for name, saved in binding.saved.items():
            effect = effects.by_tensor.setdefault(name, Effect())
            if effect.saved and not same_bytes(effect.saved.tensor, saved.tensor):
                conflicts.append(saved.source)
            effect.saved = saved
        for name, placement in binding.placements:
            effects.by_tensor.setdefault(name, Effect()).placements.append(placement)
    if conflicts:
        raise InputError(
            f"{' and '.join(b.adapter.label for b in bindings)} save different values for "
            f"{counted(len(conflicts), 'tensor')}",
            code="conflicting-tensors",
            details=conflicts,
            hint="Leave them out with --exclude.",
        )
    for tie in lookup.ties:
        members = [
            name for name in tie.members if effects.predicts_tokens or not is_token_head(name, lookup.base)
        ]
        if members:
            _settle(tie._replace(members=tuple(members)), effects, lookup)
    return effects


def _predicts_tokens(binding: Binding, lookup: Lookup) -> bool:
    """By the class that the adapter was trained on, as far as anything says."""
    touched = (*binding.saved, *(name for name, _ in binding.placements))
    config = binding.adapter.config
    if any(is_token_head(name, lookup.base) for name in touched):
        return True
    if config.get("task_type"):
        return config["task_type"] not in HEAD_CLASSES
    mapped = config.get("auto_mapping")
    trained_as = str(mapped.get("base_model_class")) if isinstance(mapped, dict) else ""
    return not re.search(r"(?<!Head)(?<!Heads)Model$|Classification$|QuestionAnswering$", trained_as)


def _settle(tie: Tie, effects: Effects, lookup: Lookup) -> None:
    """Keep the members tied if they all end up equal, and write each of them if not."""
    if effects.by_tensor.keys().isdisjoint(tie.members) and not (effects.untied and tie.flagged):
        return
    first = lookup.tensors[tie.members[0]]
    # transformers leaves stored members that differ untied, whatever the config says.
    members = [name for name in tie.members if same_bytes(lookup.tensors[name], first)]
    own = [effects.by_tensor.setdefault(name, Effect()) for name in members]
    shared = next((e.saved for e in own if e.saved and e.saved.role == "base"), None)
    tokens = next(
        (rows for e in own if (rows := [p for p in e.placements if isinstance(p.update, TokenRows)])), []
    )
    for effect in own:
        if effect.saved is None or effect.saved.role == "base":
            effect.saved = effect.saved or shared
            if not any(isinstance(placement.update, TokenRows) for placement in effect.placements):
                effect.placements[:0] = tokens
    equal = all(_same(own[0], effect, first) for effect in own[1:])
    effects.untied |= not equal and tie.flagged
    if equal and not (effects.untied and tie.flagged):
        for name in members:
            if name not in lookup.base.tensors:
                del effects.by_tensor[name]


def _same(first: Effect, second: Effect, stored: TensorRef) -> bool:
    return (
        len(first.placements) == len(second.placements)
        and all(a.same_effect(b) for a, b in zip(first.placements, second.placements, strict=True))
        and same_bytes(first.source(stored), second.source(stored))
    )
