"""A base's names as the installed transformers has them in memory, where peft looks for them."""

from __future__ import annotations

import importlib.metadata
import re

from adapterctl.adapters.names import parents, unwrapped
from adapterctl.architectures.language.renames import renamer
from adapterctl.binding.bind import HEADS
from adapterctl.binding.lookup import Lookup
from adapterctl.storage.text import as_release

_PREFIXES = {
    "transformer": "bloom codegen falcon gpt2 gpt_bigcode gpt_neo gptj mpt openai-gpt xlnet",
    "roberta": "camembert roberta xlm-roberta",
    "deberta": "deberta deberta-v2",
    "model": "bart gemma gemma2 gemma3_text llama mistral modernbert opt phi phi3 qwen2 qwen3 whisper",
    **{name: name for name in ("albert", "bert", "distilbert", "electra", "esm", "gpt_neox", "mpnet")},
    **{name: name for name in ("deit", "dinov2", "resnet", "swin", "vit", "wav2vec2")},
}
BACKBONE_OF = {model_type: prefix for prefix, types in _PREFIXES.items() for model_type in types.split()}
"""The attribute under which a class with a head keeps its backbone. A bare backbone's file lacks it."""

_WITH_HEAD = re.compile(r"For[A-Z]|Heads?Model$")


def installed_transformers() -> tuple[int, ...] | None:
    try:
        return as_release(importlib.metadata.version("transformers"))
    except importlib.metadata.PackageNotFoundError:
        return None


class LoadedNames:
    def __init__(self, lookup: Lookup, task_type: str | None = None) -> None:
        """The class is the one that the base's config names, or one with a head if `task_type` needs that."""
        base = lookup.base
        self._lookup = lookup
        classes = base.config.get("architectures")
        self.model_class = str(classes[0]) if isinstance(classes, list) and classes else None
        # CLIP's halves lost their `text_model` or `vision_model` level, but for these classes.
        is_unchanged = (self.model_class or "").endswith("WithProjection")
        self._rename = renamer(base, (0,) if is_unchanged else installed_transformers())
        has_head = task_type not in (None, "FEATURE_EXTRACTION") or _WITH_HEAD.search(self.model_class or "")
        backbone = BACKBONE_OF.get(base.model_type)
        is_bare = not any(name.partition(".")[0] == backbone for name in lookup.stored)
        self._prefix = f"{backbone}." if backbone and has_head and is_bare else ""
        self.modules = frozenset(
            module for name in (*lookup.stored, *lookup.aliases) for module in parents(self.tensor(name))
        )

    def tensor(self, name: str) -> str:
        """From a tensor's name in a `Lookup`. A head that the base lacks keeps its name."""
        lookup = self._lookup
        stored = lookup.stored.get(name)
        in_backbone = name in lookup.aliases or stored in lookup.base.tensors
        # Going by the stored name leaves out the renames of releases later than the installed one.
        if stored is not None:
            name = self._rename(unwrapped(stored).replace(".base_layer.", "."))
        is_head = name.partition(".")[0] in HEADS - {"pooler"}
        return self._prefix + name if in_backbone and not is_head else name

    def module(self, name: str) -> str:
        """For a targeted parameter too."""
        if self._lookup.shape(name) is not None:
            return self.tensor(name)
        return self.tensor(f"{name}.weight").removesuffix(".weight")
