"""Edits that keep a model's config.json true to its weights."""

from __future__ import annotations

import re
from typing import Any

from adapterctl.adapters.adapter import SavedTensor
from adapterctl.architectures.configs import nested_configs, text_configs
from adapterctl.binding.bind import HEADS, Binding
from adapterctl.binding.effects import Effect, Effects
from adapterctl.binding.lookup import Lookup, name_trained_class
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note, warn
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import DType

LABEL_LAYERS = re.compile(r"(score|classifier|qa_outputs|(classifier|classification_head)\.out_proj)\.weight")


def set_dtype(config: dict[str, Any], dtype: DType) -> None:
    for part in nested_configs(config):
        stated = [key for key in ("dtype", "torch_dtype") if key in part]
        is_transformers_root = part is config and "model_type" in config  # diffusers warns of unknown keys.
        part.update(dict.fromkeys(stated or ["dtype"] * is_transformers_root, dtype.name))


def untie(config: dict[str, Any], lookup: Lookup) -> None:
    note(Code.UNTIED, "the embedding and the head now differ, so both are written")
    outline = lookup.base.architecture.outline
    if outline and outline.keeps_tie_flag:
        warn(
            Code.TIE_FLAG_KEPT,
            "tie_word_embeddings stays true, because this family's computation depends on that flag; "
            "load the result with transformers 5 or later, which keeps differing weights apart",
        )
    elif config:
        for part in text_configs(config):
            part["tie_word_embeddings"] = False


def set_task(config: dict[str, Any], binding: Binding, lookup: Lookup) -> None:
    """Name the class and the labels of a trained head."""
    trained_as = name_trained_class(lookup, binding.adapter)
    outline = lookup.base.architecture.family.describe(trained_as) if trained_as else None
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
            n
            for n in lookup.base.tensors
            if n.partition(".")[0] in (*HEADS, "cls") and n not in binding.saved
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


def settle_vocabulary(effects: Effects, lookup: Lookup, config: dict[str, Any]) -> None:
    """Put the new size in `config`, and check that every tensor of that size has it."""
    tables = lookup.base.architecture.embeddings
    if not tables:
        return
    old = lookup.tensors[tables[0]].rows
    head = [lookup.stored.get(f"{lookup.base.architecture.head}.{part}") for part in ("weight", "bias")]
    tied = [name for tie in lookup.ties for name in tie.members]
    sizes = {
        name: effects.by_tensor.get(name, Effect()).source(lookup.tensors[name]).rows
        for name in dict.fromkeys(filter(None, (tables[0], *head, *tied)))
        if lookup.tensors[name].rows == old and (name in lookup.base.tensors or name in effects.by_tensor)
        if effects.predicts_tokens or not lookup.base.architecture.is_token_head(name)
    }
    changed = set(sizes.values()) - {old}
    if not changed:
        return
    if len(set(sizes.values())) > 1:
        raise InputError(
            f"the adapter changes the vocabulary of {lookup.base.label} in only some of its tensors",
            code=Code.VOCABULARY_MISMATCH,
            details=[f"{name} has {rows} rows" for name, rows in sizes.items()],
            hint="Merge onto the resized base that training used, or train with both the embedding and the "
            "head in modules_to_save.",
        )
    new = changed.pop()
    if _LOGITS_BIAS in lookup.tensors and _LOGITS_BIAS not in effects.by_tensor:
        # transformers pads this buffer with zeros when it resizes.
        bias = lookup.tensors[_LOGITS_BIAS]
        parts = [views.window(bias, 0, (min(old, new),)), views.zeros(bias.dtype, (max(0, new - old),))]
        effects.by_tensor[_LOGITS_BIAS] = Effect(
            SavedTensor(views.reshape(views.join(parts), (1, new)), _LOGITS_BIAS)
        )
    for part in text_configs(config):
        for key in ("vocab_size", "padded_vocab_size", "decoder_vocab_size"):
            if str(part.get(key)) == str(old):
                part[key] = new
    note(Code.VOCABULARY_RESIZED, f"the vocabulary changes from {old:,} to {new:,} tokens")
