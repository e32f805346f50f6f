"""Where transformers keeps a tensor in memory, when its name in the file or in an older release differs.

Each rule leads from an older name to a newer one and leaves newer names alone, so any two
generations meet once both have been through the rules.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from adapterctl.binding.base import Base


class Rule(NamedTuple):
    old: str
    """A regular expression that matches whole segments."""
    new: str
    since: tuple[int, ...] = (5, 0)
    """The transformers release that began to use `new` in memory."""


_ALWAYS = (
    Rule(r"LayerNorm\.gamma$", "LayerNorm.weight", (0,)),
    Rule(r"LayerNorm\.beta$", "LayerNorm.bias", (0,)),
)
_TOWER_LEVEL = (Rule(r"(\w*tower|vision_model)\.vision_model", r"\1"),)
_LLAVA = (
    Rule(r"^(?:model\.)?language_model\.lm_head", "lm_head", (4, 52)),
    Rule(r"^(?:model\.)?language_model\.model", "model.language_model", (4, 52)),
    Rule(r"^(\w+_tower|vision_model|multi_modal_projector|image_newline)", r"model.\1", (4, 52)),
    *_TOWER_LEVEL,
)
_QWEN_VL = (
    Rule(r"^visual", "model.visual", (4, 52)),
    Rule(r"^model\.(layers|embed_tokens|norm)", r"model.language_model.\1", (4, 52)),
)
_CLIP_HALF = (Rule(r"^(?:text|vision)_model\.(\w+)", r"\1"),)
_ATTENTION = (
    *(
        Rule(rf"attention\.(?:attention|self)\.{old}", f"attention.{old[0]}_proj")
        for old in ("query", "key", "value")
    ),
    Rule(r"attention\.output\.dense", "attention.o_proj"),
)
_MLP = (Rule(r"intermediate\.dense", "mlp.fc1"), Rule(r"(\d+)\.output\.dense", r"\1.mlp.fc2"))
_VIT = (Rule(r"encoder\.layer", "layers"), *_ATTENTION, *_MLP)

_FAMILIES: tuple[tuple[str, tuple[Rule, ...]], ...] = (
    (
        "llava llava_next llava_next_video llava_onevision video_llava vipllava aria paligemma aya_vision "
        "got_ocr2 gemma3 internvl mistral3 mllama qwen2_audio voxtral",
        _LLAVA,
    ),
    ("qwen2_vl qwen2_5_vl", _QWEN_VL),
    ("qwen3_5_text gemma3n_text", (Rule(r"^model\.language_model", "model"),)),
    ("clip_text_model clip_vision_model siglip_vision_model", _CLIP_HALF),
    ("vit deit ijepa vit_mae vit_msn vivit audio-spectrogram-transformer", _VIT),
    ("dinov2", _ATTENTION),
    ("swin", (*_ATTENTION, *_MLP)),
    ("gpt_neox", (Rule(r"^embed_out", "lm_head"),)),
    ("mixtral minimax", (Rule(r"block_sparse_moe", "mlp"),)),
)
RULES = {model_type: rules for model_types, rules in _FAMILIES for model_type in model_types.split()}


def renamer(base: Base, version: tuple[int, ...] | None = None) -> Callable[[str], str]:
    """A function from any generation's name to the name in memory under `version`, the newest by default."""
    rules = (*_ALWAYS, *RULES.get(base.model_type, () if base.model_type else _by_names(base.tensors)))
    compiled = [
        (re.compile(rf"(?<![^.]){rule.old}(?![^.])"), rule.new)
        for rule in rules
        if version is None or rule.since <= version
    ]

    def rename(name: str) -> str:
        for pattern, new in compiled:
            name = pattern.sub(new, name)
        return name

    return rename


def _by_names(names: Collection[str]) -> tuple[Rule, ...]:
    """The rules for a base with no config."""
    roots = {name.removeprefix("model.").partition(".")[0] for name in names}
    return _QWEN_VL if "visual" in roots else _LLAVA if "vision_tower" in roots else ()
