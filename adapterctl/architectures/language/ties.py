"""Weights that a model shares in memory and its files hold once."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from adapterctl.architectures.base import Base, text_configs
from adapterctl.architectures.language.moves import side_of
from adapterctl.storage.text import as_flag

_HEADS = {
    "cls.predictions.decoder": "bert big_bird deberta deberta-v2 ernie fnet layoutlm megatron-bert "
    "mobilebert mra nomic_bert nystromformer roc_bert roformer squeezebert tapas yoso",
    "lm_head.decoder": "bert-generation camembert data2vec-text esm gte ibert jina_embeddings_v3 longformer "
    "mpnet roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
    "output_projection": "biogpt trocr",
    "generator_lm_head": "convbert electra",
    "output": "git",
    "embed_out": "gpt_neox_japanese",
    "decoder": "modernbert modernbert-decoder",
    "head": "rwkv",
    "proj_out": "whisper moonshine moonshine_streaming",
    "pred_layer.proj": "xlm flaubert",
    "lm_loss": "xlnet",
    "predictions.decoder": "albert",
    "vocab_projector": "distilbert",
    "lm_head.out_proj": "t5gemma t5gemma2",
}
HEAD_OF = {model_type: head for head, model_types in _HEADS.items() for model_type in model_types.split()}
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings?|shared|embed_in|tok_embeddings|tokens_embed|embeddings)\.weight$"
)


class Tie(NamedTuple):
    members: tuple[str, ...]
    """Names in the files' style. The first is stored; the others may be."""
    flagged: bool = True
    """Whether `tie_word_embeddings` governs it."""


def head_module(base: Base) -> str:
    return HEAD_OF.get(base.model_type, "lm_head")


def is_token_head(name: str, base: Base) -> bool:
    """Whether a stored tensor belongs to the head over the vocabulary."""
    head = head_module(base)
    modules = (head, head.removesuffix(".decoder"), *(["embed_out"] if base.model_type == "gpt_neox" else []))
    return name.rpartition(".")[0].endswith(modules)


def embeddings(base: Base) -> list[str]:
    """The token embedding tables, the main one first."""
    names = [
        n for n in base.tensors if n.endswith(".weight") and _EMBEDDING.search(n) and side_of(n) != "tower"
    ]
    return sorted(names, key=lambda name: ("shared" not in name, side_of(name) == "encoder", name.count(".")))


def is_input_embedding(name: str, base: Base) -> bool:
    """A base that stores only its head, as some tied ones do, lists no table."""
    return bool(_EMBEDDING.search(name)) and embeddings(base)[:1] in ([name], [])


def ties(base: Base, rename: Callable[[str], str]) -> list[Tie]:
    stored = {rename(name): name for name in base.tensors}
    head = f"{head_module(base)}.weight"
    head = stored.get(head, head)
    flags = [
        as_flag(c["tie_word_embeddings"]) for c in text_configs(base.config) if "tie_word_embeddings" in c
    ]
    # With no flag, a missing head means a tie; a stored one is compared when it matters.
    tied = (True in flags or not flags) and bool(base.config or head not in base.tensors)
    tables = embeddings(base)
    if not tables:
        only_head = tied and head in base.tensors and any(name.startswith("model.layers.") for name in stored)
        return [Tie((head, "model.embed_tokens.weight"))] if only_head else []
    members = tables[:1]
    if tables[0].split(".")[-2] == "shared":
        stem = tables[0].removesuffix("shared.weight")
        halves = [
            half for half in ("encoder", "decoder") if any(n.startswith(f"{stem}{half}.") for n in stored)
        ]
        members += [f"{stem}{half}.embed_tokens.weight" for half in halves]
    if not tied:
        return [Tie(tuple(members), flagged=False)] if len(members) > 1 else []
    found = [Tie((*members, head))]
    # BERT's head shares its bias with the module above it.
    twin = head.removesuffix("decoder.weight") + "bias"
    if head.endswith(".decoder.weight") and twin in base.tensors:
        found.append(Tie((twin, head.removesuffix("weight") + "bias")))
    return found
