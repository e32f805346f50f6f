"""Edits that keep a model's config.json true to its weights."""

from __future__ import annotations

import re
from typing import Any

from adapterctl.architectures.configs import nested_configs, text_configs
from adapterctl.binding.bind import HEADS, Binding
from adapterctl.binding.lookup import Lookup, name_trained_class
from adapterctl.errors import Code
from adapterctl.errors.findings import note, warn
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_number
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
    trained = binding.adapter.checkpoint.read_side_json(MODEL_CONFIG) or {}
    known = (source.get("id2label") for source in (trained, config))
    labels = next((names for names in known if isinstance(names, dict) and len(names) == head.rows), None)
    if not name.startswith("qa_outputs") and (labels is None or labels is not config.get("id2label")):
        config["id2label"] = labels or {str(index): f"LABEL_{index}" for index in range(head.rows)}
        config["label2id"] = {str(label): as_number(index) for index, label in config["id2label"].items()}
        config.pop("num_labels", None)
        note(Code.CONFIG_UPDATED, f"the head has {head.rows} labels")
