"""Where transformers keeps a tensor in memory, when its name in the file or in an older release differs.

Each rule leads from an older name to a newer one and leaves newer names alone, so any two
generations meet once both have been through the rules.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from adapterctl.architectures.base import Base


class Rule(NamedTuple):
    old: str
    """A regular expression that matches whole segments."""
    new: str
    since: tuple[int, ...]
    """The transformers release that began to use `new` in memory."""


_ALWAYS = (
    Rule(r"LayerNorm\.gamma$", "LayerNorm.weight", (0,)),
    Rule(r"LayerNorm\.beta$", "LayerNorm.bias", (0,)),
)
_TOWER_LEVEL = Rule(r"(\w*tower|vision_model)\.vision_model", r"\1", (5, 6))
_QWEN_VL = (
    Rule(r"^visual", "model.visual", (4, 52)),
    Rule(r"^model\.(layers|embed_tokens|norm)", r"model.language_model.\1", (4, 52)),
)
_CLIP_HALF = (Rule(r"^(?:text|vision)_model\.(\w+)", r"\1", (5, 6)),)
_MLP = (
    Rule(r"intermediate\.dense", "mlp.fc1", (5, 9)),
    Rule(r"(\d+)\.output\.dense", r"\1.mlp.fc2", (5, 9)),
)
_BIAS_TABLE = Rule(r"self\.(relative_position_bias_table)", r"relative_position_bias.\1", (5, 9))


def _under_model(since: tuple[int, ...]) -> tuple[Rule, ...]:
    """All but the head moves under `model`, as in LLaVA."""
    parts = r"\w+_tower|vision_model|vision_embed_tokens|multi_modal_projector|image_newline"
    return (
        Rule(r"^(?:model\.)?language_model\.lm_head", "lm_head", since),
        Rule(r"^(?:model\.)?language_model\.model", "model.language_model", since),
        Rule(rf"^({parts})", r"model.\1", since),
        _TOWER_LEVEL,
    )


def _attention(since: tuple[int, ...]) -> tuple[Rule, ...]:
    inputs = (
        Rule(rf"attention\.(?:attention|self)\.{old}", f"attention.{old[0]}_proj", since)
        for old in ("query", "key", "value")
    )
    return (*inputs, Rule(r"attention\.output\.dense", "attention.o_proj", since))


_LLAVA = _under_model((4, 52))
_FAMILIES: tuple[tuple[str, tuple[Rule, ...]], ...] = (
    (
        "llava llava_next llava_next_video llava_onevision video_llava vipllava aria paligemma aya_vision "
        "got_ocr2 gemma3 internvl mistral3 mllama fuyu",
        _LLAVA,
    ),
    ("qwen2_audio voxtral", _under_model((5, 10))),
    ("qwen2_vl qwen2_5_vl", _QWEN_VL),
    ("qwen3_5_text qwen3_5_moe_text gemma3n_text", (Rule(r"^model\.language_model", "model", (0,)),)),
    ("clip_text_model clip_vision_model siglip_text_model siglip_vision_model", _CLIP_HALF),
    (
        "vit deit ijepa vit_mae vit_msn vivit audio-spectrogram-transformer",
        (Rule(r"encoder\.layer", "layers", (5, 9)), *_attention((5, 9)), *_MLP),
    ),
    ("dinov2 dinov2_with_registers", _attention((5, 18))),
    ("swin", (*_attention((5, 9)), *_MLP, _BIAS_TABLE)),
    ("gpt_neox", (Rule(r"^embed_out", "lm_head", (5, 14)),)),
    ("mixtral minimax minimax_m2", (Rule(r"block_sparse_moe", "mlp", (5, 0)),)),
    ("nemotron_h", (Rule(r"^backbone", "model", (5, 3)),)),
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
