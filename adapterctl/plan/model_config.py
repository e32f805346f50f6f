"""Edits that keep a model's config.json true to its weights."""

from __future__ import annotations

import re
from typing import Any

from adapterctl.adapters.tasks import HEAD_CLASSES, head_class
from adapterctl.architectures.base import nested_configs, text_configs
from adapterctl.binding.bind import HEADS, Binding
from adapterctl.binding.lookup import Lookup
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_number
from adapterctl.tensors.dtypes import DType

# In these, `tie_word_embeddings` also decides whether the decoder's output is scaled.
_SCALED_WHEN_TIED = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano", "udop")
LABEL_LAYERS = re.compile(r"(score|classifier|qa_outputs|(classifier|classification_head)\.out_proj)\.weight")


def set_dtype(config: dict[str, Any], dtype: DType) -> None:
    for part in nested_configs(config):
        stated = [key for key in ("dtype", "torch_dtype") if key in part]
        is_transformers_root = part is config and "model_type" in config  # diffusers warns of unknown keys.
        part.update(dict.fromkeys(stated or ["dtype"] * is_transformers_root, dtype.name))


def untie(config: dict[str, Any], notes: list[str], warnings: list[str]) -> None:
    notes.append("the embedding and the head now differ, so both are written")
    if config.get("model_type") in _SCALED_WHEN_TIED:
        warnings.append(
            "tie_word_embeddings stays true, because this family scales its output by that flag; "
            "load the result with transformers 5 or later, which keeps differing weights apart"
        )
    elif config:
        for part in text_configs(config):
            part["tie_word_embeddings"] = False


def set_task(config: dict[str, Any], binding: Binding, lookup: Lookup) -> list[str]:
    """Name the class and the labels of a trained head. Returns notes."""
    heads = {name: saved.tensor for name, saved in binding.saved.items() if LABEL_LAYERS.fullmatch(name)}
    if not heads or not config:
        return []
    name, head = next(iter(heads.items()))
    notes = []
    task = binding.adapter.config.get("task_type") or ""
    mapped = binding.adapter.config.get("auto_mapping")
    trained_as = mapped.get("base_model_class") if isinstance(mapped, dict) else None
    classes = config.get("architectures")
    if task in HEAD_CLASSES and not trained_as and isinstance(classes, list) and classes:
        trained_as = head_class(lookup.base.model_type, str(classes[0]), task)
    if isinstance(trained_as, str) and [trained_as] != classes:
        config["architectures"] = [trained_as]
        notes.append(f"the model becomes a {trained_as}")
        if unused := [
            n
            for n in lookup.base.tensors
            if n.partition(".")[0] in (*HEADS, "cls") and n not in binding.saved
        ]:
            notes.append(
                f"the base's own head is copied, though that class may not use it: {', '.join(unused[:3])}"
            )
    trained = binding.adapter.checkpoint.read_side_json(MODEL_CONFIG) or {}
    known = (source.get("id2label") for source in (trained, config))
    labels = next((names for names in known if isinstance(names, dict) and len(names) == head.rows), None)
    if not name.startswith("qa_outputs") and (labels is None or labels is not config.get("id2label")):
        config["id2label"] = labels or {str(index): f"LABEL_{index}" for index in range(head.rows)}
        config["label2id"] = {str(label): as_number(index) for index, label in config["id2label"].items()}
        config.pop("num_labels", None)
        notes.append(f"the head has {head.rows} labels")
    return notes
