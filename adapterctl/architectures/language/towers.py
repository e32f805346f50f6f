"""Which tensors of a multimodal model belong to its towers, its aligners and its language model."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from adapterctl.adapters.names import is_number, is_under, parents, unwrapped
from adapterctl.errors import Code, InputError

Section = Literal["language", "tower", "aligner"]

# Model types, towers, aligners. Each prefix also stands for itself after `model.`, where
# transformers 4.52 moved most of them.
_FAMILIES = (
    ("qwen2_vl qwen2_5_vl qwen3_5 qwen3_5_moe glm4v glm4v_moe", "visual", "visual.merger"),
    ("qwen3_vl qwen3_vl_moe", "visual", "visual.merger visual.deepstack_merger_list"),
    ("qwen2_5_omni_thinker", "visual audio_tower", "visual.merger audio_tower.proj"),
    (
        "qwen3_omni_moe_thinker",
        "visual audio_tower",
        "visual.merger visual.merger_list audio_tower.proj1 audio_tower.proj2",
    ),
    ("qwen", "transformer.visual", ""),
    (
        "llava_next llava_next_video llava_onevision vipllava paligemma gemma3 pixtral mistral3 internvl "
        "aya_vision kimi_vl",
        "vision_tower",
        "multi_modal_projector",
    ),
    # transformers and the original LLaVA code both call their model `llava`.
    ("llava llava_llama llava_mistral llava_qwen", "vision_tower", "multi_modal_projector mm_projector"),
    ("gemma3n gemma4", "vision_tower audio_tower", "embed_vision embed_audio"),
    ("mllama llama4", "vision_model", "multi_modal_projector"),
    ("internvl_chat", "vision_model", "mlp1"),
    ("minicpmv", "vpm", "resampler"),
    ("minicpmo", "vpm apm", "resampler"),
    ("chatglm", "transformer.vision", ""),
    ("multi_modality deepseek_vl janus", "vision_model", "aligner"),
    # DeepSeek-OCR's own code keeps the model type of DeepSeek-VL2.
    ("deepseek_vl_v2 deepseek_ocr deepseekocr", "vision sam_model vision_model", "projector"),
    ("phi3_v", "vision_embed_tokens.img_processor", "vision_embed_tokens.img_projection"),
    ("idefics2 idefics3 smolvlm", "vision_model", "connector"),
    ("ovis2_5", "visual_tokenizer.vit vte", "visual_tokenizer.head"),
    ("molmo", "vision_backbone", "vision_backbone.image_projector"),
)


_TOWER = re.compile(
    r"(vision|visual|image|video|audio|speech)_(tower|model|encoder|backbone|tokenizer)"
    r"|vision|visual|vpm|apm|vte|sam_model|img_processor"
)
_ALIGNER = re.compile(
    r"(\w+_)?(projector|merger|connector|resampler|aligner)(_list)?|(img|audio|visual|language)_projection"
    r"|embed_(vision|audio)|mlp1"
)
_TOP_MODULE = re.compile(r"(model|transformer|thinker)\.[^.]*(?=\.)|[^.]*")
_GRAFTS = ("mm_projector", "vision_tower", "vision_resampler", "image_newline")


@dataclass(frozen=True)
class Towers:
    """Prefixes, spelled as in the names that they were found in. Each holds at least one of them."""

    towers: tuple[str, ...]
    aligners: tuple[str, ...]
    source: Literal["flags", "model_type", "names"]

    def part_of(self, name: str) -> Section:
        """The part of a tensor or a module; wrappers are ignored. The longest prefix wins."""
        name = unwrapped(name)
        for prefix in (name, *parents(name)):
            if prefix in self.aligners:
                return "aligner"
            if prefix in self.towers:
                return "tower"
        return "language"

    def holds(self, name: str) -> bool:
        """Whether `name` is in a tower or an aligner."""
        return self.part_of(name) != "language"


def find_towers(
    names: Iterable[str],
    model_type: str | None = None,
    *,
    vision_prefixes: Sequence[str] = (),
    aligner_prefixes: Sequence[str] = (),
    label: str = "the model",
    known: Collection[str] = (),
) -> Towers:
    """The towers and aligners among tensor `names`: those given, or else `model_type`'s, or else by name.

    `known` are names that count as a tower's if none of these finds one.
    Raises if a given prefix holds no name, or if there is neither a tower nor an aligner.
    """
    plain = [unwrapped(name) for name in names]
    present = {prefix for name in plain for prefix in (name, *parents(name))}
    towers, aligners = (_spelled(own, present) for own in _list_prefixes((model_type or "").lower()))
    found = Towers(towers, aligners, "model_type") if towers or aligners else _by_names(plain)
    if vision_prefixes or aligner_prefixes:
        found = _apply_flags(found, (vision_prefixes, aligner_prefixes), plain, present, label)
    if not found.towers and not found.aligners:
        if not known:
            raise _not_found(f"no vision tower was found in {label}", Code.NO_TOWER, plain)
        return Towers(tuple(_top_modules(known)), (), "names")
    return found


def _list_prefixes(model_type: str) -> list[list[str]]:
    """List a type's towers and its aligners. An omni model has those of its thinker."""
    for name, root in ((model_type, ""), (f"{model_type}_thinker", "thinker.")):
        for _, *kinds in (family for family in _FAMILIES if name in family[0].split()):
            return [[root + prefix for prefix in kind.split()] for kind in kinds]
    return [[], []]


def _apply_flags(
    found: Towers, flagged: Iterable[Sequence[str]], plain: list[str], present: set[str], label: str
) -> Towers:
    """Put the user's towers and aligners in the place of those that were found."""
    given = [[unwrapped(p.strip(".")) for p in flags] for flags in flagged]
    if unused := [prefix for prefix in (*given[0], *given[1]) if not _spelled([prefix], present)]:
        raise _not_found(f"{label} has no tensor under {' or '.join(unused)}", Code.UNUSED_PATTERN, plain)
    towers, aligners = (_spelled(prefixes, present) for prefixes in given)
    return Towers(
        towers or tuple(prefix for prefix in found.towers if prefix not in aligners),
        aligners or tuple(prefix for prefix in found.aligners if prefix not in towers),
        "flags",
    )


def is_grafted(name: str, base_names: Iterable[str]) -> bool:
    """Whether `name` is in a module that LLaVA adds to a text-only model, and that this base is without."""
    module = name.removeprefix("model.").partition(".")[0]
    present = (f".{module}.", ".multi_modal_projector.")
    return module in _GRAFTS and not any(part in f".{other}." for other in base_names for part in present)


def _top_modules(names: Iterable[str]) -> list[str]:
    """The top-level modules, with those of a backbone in place of the backbone."""
    return sorted({found[0] for found in map(_TOP_MODULE.match, names) if found})


def _spelled(prefixes: Iterable[str], present: Collection[str]) -> tuple[str, ...]:
    """`prefixes` as they occur, with or without a leading `model.`."""
    bare = (prefix.removeprefix("model.") for prefix in prefixes)
    return tuple(dict.fromkeys(p for prefix in bare for p in (prefix, f"model.{prefix}") if p in present))


def _by_names(names: Iterable[str]) -> Towers:
    towers: dict[str, None] = {}
    aligners: dict[str, None] = {}
    for name in names:
        segments = name.split(".")[:-1]
        for index, segment in enumerate(segments):
            # A layer's own modules follow its number, and an adapter's name follows peft's layers.
            if is_number(segment) or segment.startswith(("lora_", "modules_to_save")):
                break
            prefix = ".".join(segments[: index + 1])
            if _ALIGNER.fullmatch(segment):
                aligners[prefix] = None
                break
            if _TOWER.fullmatch(segment) and not any(is_under(prefix, tower) for tower in towers):
                towers[prefix] = None
    return Towers(tuple(towers), tuple(aligners), "names")


def _not_found(message: str, code: Code, names: Iterable[str]) -> InputError:
    return InputError(
        f"{message}; these are its top-level modules",
        code=code,
        details=_top_modules(names),
        hint="Name the tower with --vision-prefix, and the aligner with --aligner-prefix.",
    )
