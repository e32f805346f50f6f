"""The steps and the config of a base with its adapters folded in."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from adapterctl.adapters.adapter import Adapter, SavedTensor
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.part import Part
from adapterctl.binding.bind import HEADS, Binding
from adapterctl.binding.effects import Effect, Effects, effects_of
from adapterctl.binding.loaded_names import name_trained_class
from adapterctl.containers.checkpoint import find_main_dtype
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.errors.findings import note, warn
from adapterctl.plan.layouts import choose_dtype
from adapterctl.plan.plan import Merge, Step, copy_step, merge_step
from adapterctl.quantization import as_computed
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32, F64, DType
from adapterctl.tensors.ref import TensorRef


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


def fold_bindings(bindings: Sequence[Binding], base: Part, dtype: DType | None) -> MergedPart:
    model = MergedPart(base, bindings, copy.deepcopy(base.config))
    effects = effects_of(bindings, base)
    tensors = {name: base.all_tensors.get(name) for name in (*base.tensors, *effects.by_tensor)}
    model.added = [name for name in tensors if name not in base.tensors]
    settle_vocabulary(effects, base, model.config)
    if effects.untied:
        untie(model.config, base)
    for binding in bindings:
        set_task(model.config, binding, base)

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


LABEL_LAYERS = re.compile(r"(score|classifier|qa_outputs|(classifier|classification_head)\.out_proj)\.weight")


def untie(config: dict[str, Any], base: Part) -> None:
    note(Code.UNTIED, "the embedding and the head now differ, so both are written")
    outline = base.outline
    if outline and outline.keeps_tie_flag:
        warn(
            Code.TIE_FLAG_KEPT,
            "tie_word_embeddings stays true, because this family's computation depends on that flag; "
            "load the result with transformers 5 or later, which keeps differing weights apart",
        )
    elif config:
        for part in text_configs(config):
            part["tie_word_embeddings"] = False


def set_task(config: dict[str, Any], binding: Binding, base: Part) -> None:
    """Name the class and the labels of a trained head."""
    trained_as = name_trained_class(base, binding.adapter)
    outline = base.architecture.family.describe(trained_as) if trained_as else None
    heads = {
        name: saved.tensor
        for name, saved in binding.saved.items()
        if (
            name == f"{outline.labels}.weight" if outline and outline.labels else LABEL_LAYERS.fullmatch(name)
        )
    }
    if not heads or not config:
        return
    name, head = next(iter(heads.items()))
    classes = config.get("architectures")
    if trained_as and [trained_as] != classes:
        config["architectures"] = [trained_as]
        note(Code.CONFIG_UPDATED, f"the model becomes a {trained_as}")
        if unused := [
            n for n in base.tensors if n.partition(".")[0] in (*HEADS, "cls") and n not in binding.saved
        ]:
            note(
                Code.HEAD_COPIED,
                f"the base's own head is copied, though that class may not use it: {', '.join(unused[:3])}",
            )
    if not name.startswith("qa_outputs"):
        _name_labels(config, binding.adapter.checkpoint.read_side_json(MODEL_CONFIG) or {}, head.rows)


def _name_labels(config: dict[str, Any], trained: dict[str, Any], count: int) -> None:
    known = (source.get("id2label") for source in (trained, config))
    labels = next((names for names in known if isinstance(names, dict) and len(names) == count), None)
    if labels is None or labels is not config.get("id2label"):
        config["id2label"] = labels or {str(index): f"LABEL_{index}" for index in range(count)}
        config["label2id"] = {str(label): as_number(index) for index, label in config["id2label"].items()}
        config.pop("num_labels", None)
        note(Code.CONFIG_UPDATED, f"the head has {count} labels")


_LOGITS_BIAS = "final_logits_bias"


def settle_vocabulary(effects: Effects, base: Part, config: dict[str, Any]) -> None:
    """Put the new size in `config`, and check that every tensor of that size has it."""
    tables = base.architecture.embeddings
    if not tables:
        return
    old = base.all_tensors[tables[0]].rows
    head = [base.stored.get(f"{base.architecture.head}.{part}") for part in ("weight", "bias")]
    tied = [name for tie in base.ties for name in tie.members]
    sizes = {
        name: effects.by_tensor.get(name, Effect()).source(base.all_tensors[name]).rows
        for name in dict.fromkeys(filter(None, (tables[0], *head, *tied)))
        if base.all_tensors[name].rows == old and (name in base.tensors or name in effects.by_tensor)
        if effects.predicts_tokens or not base.architecture.is_token_head(name)
    }
    changed = set(sizes.values()) - {old}
    if not changed:
        return
    if len(set(sizes.values())) > 1:
        raise InputError(
            f"the adapter changes the vocabulary of {base.label} in only some of its tensors",
            code=Code.VOCABULARY_MISMATCH,
            details=[f"{name} has {rows} rows" for name, rows in sizes.items()],
            hint="Merge onto the resized base that training used, or train with both the embedding and the "
            "head in modules_to_save.",
        )
    new = changed.pop()
    if _LOGITS_BIAS in base.all_tensors and _LOGITS_BIAS not in effects.by_tensor:
        # transformers pads this buffer with zeros when it resizes.
        bias = base.all_tensors[_LOGITS_BIAS]
        parts = [views.window(bias, 0, (min(old, new),)), views.zeros(bias.dtype, (max(0, new - old),))]
        effects.by_tensor[_LOGITS_BIAS] = Effect(
            SavedTensor(views.reshape(views.join(parts), (1, new)), _LOGITS_BIAS)
        )
    for part in text_configs(config):
        for key in ("vocab_size", "padded_vocab_size", "decoder_vocab_size"):
            if str(part.get(key)) == str(old):
                part[key] = new
    note(Code.VOCABULARY_RESIZED, f"the vocabulary changes from {old:,} to {new:,} tokens")
