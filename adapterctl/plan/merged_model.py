"""A base with its adapters folded in: what becomes of each tensor, and the config that is true to them."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from adapterctl.adapters.adapter import HEAD_TASKS, Adapter, SavedTensor
from adapterctl.adapters.names import is_under
from adapterctl.architectures.configs import get_stated_class, text_configs
from adapterctl.architectures.language.family import Outline
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import Binding, Placement, is_head
from adapterctl.binding.loaded_names import name_trained_class
from adapterctl.containers.checkpoint import Slot, find_main_dtype
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import doubt, note, warn
from adapterctl.plan.layouts import choose_dtype
from adapterctl.plan.plan import NEAREST, Merge, RoundingRule, Step, copy_step
from adapterctl.quantization import as_computed
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_number
from adapterctl.tensors import F32, F64, Array, DType, TensorRef, has_same_bytes, views
from adapterctl.tensors.floats import read_floats
from adapterctl.text import counted

LABEL_LAYERS = re.compile(r"(score|classifier|qa_outputs|(classifier|classification_head)\.out_proj)\.weight")
_LOGITS_BIAS = "final_logits_bias"
_Term = tuple[SavedTensor, float]


@dataclass
class MergedPart:
    """One part of a base, with the adapters folded in."""

    base: Part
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


def fold_bindings(
    bindings: Sequence[Binding], dtype: DType | None, rounding: RoundingRule = NEAREST
) -> MergedPart:
    base, effects = bindings[0].base, Effects(bindings)
    model = MergedPart(base, bindings, copy.deepcopy(base.config), added=effects.list_added())
    _settle_vocabulary(effects, model.config)
    if effects.untied:
        _untie(model)
    for binding in bindings if model.config else ():
        _set_task(model.config, binding)

    # A file saved without a head has no backbone prefix, and loaders read a head only beside one.
    moves = [move for binding in bindings for move in binding.moves if move.old and not move.new]
    prefix = f"{moves[0].old}." if moves and model.added and not base.origins else ""
    if prefix:
        note(Code.NAMES_MOVED, f"the base's names gain the prefix {prefix} so that the added head loads")
    usual = find_main_dtype(base.tensors.values()) or F32
    for name in (*base.tensors, *model.added):
        effect, full_name = effects.get(name), prefix + name if name in base.tensors else name
        model.steps.append(effect.plan_step(full_name, choose_dtype(effect.stored, usual, dtype), rounding))
    return model


@dataclass
class Effect:
    """What the adapters do to one tensor."""

    stored: TensorRef | None
    saved: SavedTensor | None = None
    placements: list[Placement] = field(default_factory=list)

    @property
    def source(self) -> TensorRef:
        """What the placements apply to."""
        source = self.saved.tensor if self.saved else self.stored
        assert source is not None
        return source

    def equals(self, tied: Effect) -> bool:
        """Whether it gives the same values as the effect on a tensor that was equal to its own."""
        return (
            len(self.placements) == len(tied.placements)
            and all(a.same_effect(b) for a, b in zip(self.placements, tied.placements, strict=True))
            and (not (self.saved or tied.saved) or has_same_bytes(self.source, tied.source))
        )

    def plan_step(self, name: str, dtype: DType, rounding: RoundingRule) -> Step:
        source = as_computed(self.source)
        if not (self.placements or (self.saved and source.dtype.is_float)):
            return copy_step(name, source, dtype)
        if dtype == F64:
            raise UnsupportedError(
                f"{name} is float64, but adapterctl merges in float32",
                code=Code.UNSUPPORTED_DTYPE,
                hint="Pass --dtype float32 to accept the loss of precision.",
            )
        rule = rounding if self.placements else NEAREST  # What was saved whole is rounded as a loader would.
        merge = Merge(source, tuple(self.placements), dtype, self.stored if self.saved else None, rule)
        return Step((Slot(name, dtype, source.shape),), source, merge)


class Effects:
    """What several adapters, taken in order, make of the tensors of the base that they are bound to."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.base, self._bindings = bindings[0].base, bindings
        self._placements = [
            [(name, replace(placement, adapter=index)) for name, placement in binding.placements]
            for index, binding in enumerate(bindings)
        ]
        self.predicts_tokens = any(map(_predicts_tokens, bindings))
        """False for a classifier or a bare backbone, which have no head over the vocabulary."""
        self.by_tensor: dict[str, Effect] = {}
        """By stored name. A name that the base's files lack is written as well."""
        saved = {name: self.touch(name) for binding in bindings for name in binding.saved}
        for name, placement in itertools.chain(*self._placements):
            self.touch(name).placements.append(placement)
        self._add_saved(saved)
        self.untied = self._follow_ties()
        """Whether the embedding and the head now differ."""
        for name, effect in self.by_tensor.items():
            effect.placements = [self._fit_to_table(name, placement) for placement in effect.placements]

    def get(self, name: str) -> Effect:
        return self.by_tensor.get(name) or Effect(self.base.all_tensors.get(name))

    def touch(self, name: str) -> Effect:
        return self.by_tensor.setdefault(name, self.get(name))

    def list_added(self) -> list[str]:
        """List the tensors that the base's files lack."""
        return [name for name in self.by_tensor if name not in self.base.tensors]

    def is_read(self, name: str) -> bool:
        """Whether the class that was trained reads a tensor that is of the vocabulary's size."""
        return self.predicts_tokens or not self.base.architecture.is_token_head(name)

    def _add_saved(self, effects: Mapping[str, Effect]) -> None:
        """Give each tensor what adapters save for it. A weight scales the difference from the base."""
        conflicts, unweighted, bindings = [], [], self._bindings
        for name, effect in effects.items():
            terms = [(one.saved[name], one.weight) for one in bindings if name in one.saved]
            effect.saved = terms[-1][0]
            if len(terms) == 1 and terms[0][1] == 1:
                continue
            changes = _list_changes(name, terms, self.base)
            if sum(weight == 1 for _, weight in changes) > 1:
                conflicts.append(effect.saved.source)
            elif not self._weigh_saved(effect, terms, changes):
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
                f"the weight of {labels} cannot reach {counted(len(unweighted), 'tensor')} saved whole, "
                "because the base lacks the values that training started from",
                "Use the weight 1, or leave those tensors out with --exclude. "
                "--scale weights the updates alone.",
                unweighted,
            )

    def _weigh_saved(self, effect: Effect, terms: Sequence[_Term], changes: Sequence[_Term]) -> bool:
        """Put the blend in the saved tensor's place. Returns whether the result is the weighted one."""
        saved, blend = (changes[0] if changes else terms[-1])[0], _blend(effect.stored, changes)
        effect.saved = replace(saved, tensor=blend or saved.tensor)
        if changes:
            rescaling = (self._bindings[p.adapter] for p in effect.placements if not p.update.is_additive)
            return blend is not None and all(binding.weight == 1 for binding in rescaling)
        # The base has the values of a trained copy only where they were merged into it.
        return blend is not None and not (saved.role == "module" and sum(weight for _, weight in terms) < 0)

    def _fit_to_table(self, name: str, placement: Placement) -> Placement:
        """Fit an update to the table as it now is. Another adapter may have replaced the one that it had."""
        effect, update = self.by_tensor[name], placement.update
        shape, label = effect.source.shape, self._bindings[placement.adapter].adapter.label
        is_replaced = effect.saved and self.base.is_table(name)
        if is_replaced and not update.fits(shape[::-1] if placement.transposed else shape):
            raise InputError(
                f"{label} updates {name}, to which another adapter gives {shape[0]:,} rows",
                code=Code.VOCABULARY_MISMATCH,
                hint="Merge only adapters that were trained with one vocabulary.",
            )
        if update.token_indices:
            return replace(placement, update=update.on_table(as_computed(effect.source)))
        return placement

    def _follow_ties(self) -> bool:
        """Returns whether a tie that the config's flag governs has come apart."""
        ties = [(list(filter(self.is_read, tie.members)), tie.flagged) for tie in self.base.ties]
        parted = [self._settle_tie(members) for members, _ in ties]
        untied = any(is_parted and flagged for (_, flagged), is_parted in zip(ties, parted, strict=True))
        for (members, flagged), is_parted in zip(ties, parted, strict=True):
            for name in members:
                if is_parted or (untied and flagged):  # With the flag off, all that it tied is written.
                    self.touch(name)
                elif name not in self.base.tensors:
                    self.by_tensor.pop(name, None)
        return untied

    def _settle_tie(self, members: list[str]) -> bool:
        """Give each member what reaches it through the tie. Returns whether they end up different."""
        if self.by_tensor.keys().isdisjoint(members):
            return False
        # transformers leaves stored members that differ untied, whatever the config says.
        stored = self.base.all_tensors
        own = {name: self.touch(name) for name in members if has_same_bytes(stored[name], stored[members[0]])}
        shared = next((e.saved for e in own.values() if e.saved and e.saved.role == "base"), None)
        for name, effect in own.items():
            if effect.saved is None or effect.saved.role == "base":
                effect.saved = effect.saved or shared
                effect.placements = [p for one in self._placements for p in _list_reaching(name, own, one)]
        first, *others = own.values()
        return not all(map(first.equals, others))


def _list_reaching(name: str, tied: Container[str], placed: list[tuple[str, Placement]]) -> list[Placement]:
    """List one adapter's placements on `name`, after those that it shares from a weight tied to it."""
    own = [placement for target, placement in placed if target == name]
    kinds = {placement.update.kind for placement in own}
    return [p for target, p in placed if p.shared and target in tied and p.update.kind not in kinds] + own


def _list_changes(name: str, terms: Sequence[_Term], base: Part) -> list[_Term]:
    """List the terms that differ from the base. What several adapters bring at full weight is there once."""
    changes: list[_Term] = []
    for saved, weight in terms:
        same = (weight == w == 1 and has_same_bytes(one.tensor, saved.tensor) for one, w in changes)
        if weight and not any(same) and not base.holds(name, saved.tensor):
            changes.append((saved, weight))
    return changes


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


def _predicts_tokens(binding: Binding) -> bool:
    """Whether the class that the adapter was trained on has a head over the vocabulary."""
    touched = (*binding.saved, *(name for name, _ in binding.placements))
    if any(map(binding.base.architecture.is_token_head, touched)):
        return True
    if task := binding.adapter.config.get("task_type"):
        return task not in HEAD_TASKS
    outline, name = binding.trained_class, name_trained_class(binding.base, binding.adapter) or ""
    is_headless = re.search(r"(?<!Head)(?<!Heads)Model$|Classification$|QuestionAnswering$", name)
    return bool(outline and outline.head) or not is_headless


def _settle_vocabulary(effects: Effects, config: dict[str, Any]) -> None:
    """Put the new size in `config`, and check that every tensor of that size has it."""
    base = effects.base
    if not base.embedding:
        return
    old = base.all_tensors[base.embedding].rows
    head = [base.stored.get(f"{base.architecture.head}.{part}") for part in ("weight", "bias")]
    names = filter(None, (base.embedding, *head, *(name for tie in base.ties for name in tie.members)))
    sizes = {
        name: effects.get(name).source.rows
        for name in names
        if base.all_tensors[name].rows == old and (name in base.tensors or name in effects.by_tensor)
        if effects.is_read(name)
    }
    new, *others = set(sizes.values()) or [old]
    if others:
        raise InputError(
            f"the adapter changes the vocabulary of {base.label} in only some of its tensors",
            code=Code.VOCABULARY_MISMATCH,
            details=[f"{name} has {rows} rows" for name, rows in sizes.items()],
            hint="Merge onto the resized base that training used, or train with both the embedding and the "
            "head in modules_to_save.",
        )
    if new == old:
        return
    if (bias := base.tensors.get(_LOGITS_BIAS)) and _LOGITS_BIAS not in effects.by_tensor:
        # transformers pads this buffer with zeros when it resizes.
        parts = [views.window(bias, 0, (min(old, new),)), views.zeros(bias.dtype, (max(0, new - old),))]
        padded = views.reshape(views.join(parts), (1, new))
        effects.touch(_LOGITS_BIAS).saved = SavedTensor(padded, _LOGITS_BIAS)
    for part in text_configs(config):
        for key in ("vocab_size", "padded_vocab_size", "decoder_vocab_size"):
            if str(part.get(key)) == str(old):
                part[key] = new
    note(Code.VOCABULARY_RESIZED, f"the vocabulary changes from {old:,} to {new:,} tokens")


def _untie(model: MergedPart) -> None:
    note(Code.UNTIED, "the embedding and the head now differ, so both are written")
    if model.base.outline and model.base.outline.keeps_tie_flag:
        warn(
            Code.TIE_FLAG_KEPT,
            "tie_word_embeddings stays true, because this family's computation depends on that flag; "
            "load the result with transformers 5 or later, which keeps differing weights apart",
        )
    elif model.config:
        for part in text_configs(model.config):
            part["tie_word_embeddings"] = False


def _find_label_layer(outline: Outline | None, names: Iterable[str]) -> str | None:
    """Find the weight with one row for each label."""
    own = outline and outline.labels
    return next((n for n in names if (n == f"{own}.weight" if own else LABEL_LAYERS.fullmatch(n))), None)


def _set_task(config: dict[str, Any], binding: Binding) -> None:
    """Name the class and the labels of a trained head."""
    if not (head := _find_label_layer(binding.trained_class, binding.saved)):
        return
    base, count = binding.base, binding.saved[head].tensor.rows
    trained_as = name_trained_class(base, binding.adapter)
    if trained_as and [trained_as] != config.get("architectures"):
        config["architectures"] = [trained_as]
        note(Code.CONFIG_UPDATED, f"the model becomes a {trained_as}")
        heads = (name for name in base.tensors if is_head(name) or is_under(name, "cls"))
        if own := ", ".join([name for name in heads if name not in binding.saved][:3]):
            note(Code.HEAD_COPIED, f"the base's own head is copied, though that class may not use it: {own}")
    if head.startswith("qa_outputs"):
        return
    trained = binding.adapter.checkpoint.read_side_json(MODEL_CONFIG) or {}
    known = (trained.get("id2label"), config.get("id2label"))
    labels = next((names for names in known if isinstance(names, dict) and len(names) == count), None)
    if labels is None or labels is not config.get("id2label"):
        _state_labels(config, labels or {str(index): f"LABEL_{index}" for index in range(count)})
        note(Code.CONFIG_UPDATED, f"the head has {count} labels")


def set_labels(model: MergedPart, labels: Sequence[str]) -> None:
    """Give a classifier's outputs the names of `--labels`."""
    sources = {step.name: step.source for step in model.steps}
    head = _find_label_layer(model.base.describe(get_stated_class(model.config)), sources)
    if not head or not model.config:
        raise InputError(
            f"--labels names the outputs of a classifier, and merging into {model.base.label} gives "
            + ("no config.json to hold them" if head else "no such head"),
            code=Code.CONFIG_MISMATCH,
            hint="Leave out --labels.",
        )
    if (rows := sources[head].rows) != len(labels):
        raise InputError(
            f"--labels gives {counted(len(labels), 'name')}, and the head has {counted(rows, 'output')}",
            code=Code.CONFIG_MISMATCH,
            hint="Give one name for each output, in the order of their ids.",
        )
    _state_labels(model.config, {str(number): name for number, name in enumerate(labels)})


def _state_labels(config: dict[str, Any], labels: dict[str, Any]) -> None:
    config |= {"id2label": labels, "label2id": {str(name): as_number(n) for n, name in labels.items()}}
    config.pop("num_labels", None)
