"""Mistral's own layout, `consolidated.safetensors` with `params.json`, as rules to transformers' names."""

from collections.abc import Collection
from typing import Any

from adapterctl.architectures.language.conversions import Rule
from adapterctl.architectures.language.family import Outline
from adapterctl.storage.text import as_number

PARAMS = "params.json"

_RENAMED = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^norm\.": "model.norm.",
    r"^output\.": "lm_head.",
    r"^layers\.": "model.layers.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.": ".self_attn.",
    r"\.wv\.": ".v_proj.",
    r"\.wo\.": ".o_proj.",
    r"\.feed_forward\.": ".mlp.",
    r"\.mlp\.w1\.": ".mlp.gate_proj.",
    r"\.mlp\.w2\.": ".mlp.down_proj.",
    r"\.mlp\.w3\.": ".mlp.up_proj.",
}
ROTATED = {"wq": ("q_proj", "n_heads"), "wk": ("k_proj", "n_kv_heads")}
"""The layers whose rotary pairs lie side by side, each with its other name and its number of heads."""

RENAMINGS = [Rule({"pattern": f"(?P<g0>{old})", "targets": [new]}) for old, new in _RENAMED.items()]


def is_native(names: Collection[str]) -> bool:
    return "layers.0.attention.wq.weight" in names


def count_heads(params: dict[str, Any], field: str) -> int | None:
    heads = as_number(params.get(field) or params.get("n_heads"))
    return heads if isinstance(heads, int) and heads > 0 else None


def describe_native(params: dict[str, Any]) -> tuple[Outline, dict[str, Any]]:
    """The outline, and the config that its rules read."""
    rules = list(RENAMINGS)
    config: dict[str, Any] = {"tie_word_embeddings": False}
    for old, (new, field) in ROTATED.items():
        step = {"name": "PermuteForRope", "inverse": False, "subconfig_key": old, "permute_layer_names": []}
        rules.append(Rule({"pattern": rf"(?P<g0>\.{old}\.)", "targets": [f".{new}."], "operations": [step]}))
        config[old] = {"num_attention_heads": count_heads(params, field)}
    table = "model.embed_tokens"
    entry = {"layers": {"embedding": [table]}, "embedding": table, "head": "lm_head"}
    return Outline("Transformer", entry, rules), config
