"""Which of a float model's weights transformers quantizes, told from names and shapes alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from adapterctl.architectures.base import Base
from adapterctl.architectures.language.ties import head_module
from adapterctl.tensors.ref import Shape

_HEADS = ("lm_head", "score", "classifier", "qa_outputs")
_TABLE = re.compile(
    r"(^|_)(emb|embs|embed|embeds|embedder|embeddings?)(_|$)|^(wte|wpe|shared|relative_attention_bias)$"
)
_PROJECTION = re.compile(r"proj|mapping|linear|dense")
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+\.|\w+$)")
_ROUTER = re.compile(r"(.*)\.(gate|router)\.")
# Linear layers that transformers does not quantize, whatever the config says.
_EXEMPT = {
    "t5 mt5 umt5 pop2piano udop": r"\.wo$",
    "blip-2": r"^qformer\.",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4": r"\.indexer\.weights_proj$",
    "deepseek_v4": r"\.compressor\..*(kv|gate|weights)_proj$|\.o_a_proj$",
}


@dataclass
class Layers:
    linear: list[str] = field(default_factory=list)
    """The weights of plain linear layers."""
    experts: dict[str, list[str]] = field(default_factory=dict)
    """By the module that holds them. transformers fuses them on loading."""
    others: list[str] = field(default_factory=list)
    """The modules with a matrix that stays as it is: heads, embeddings and routers."""


def layers_of(base: Base, shapes: Mapping[str, Shape]) -> Layers:
    """`shapes` has the model's floating-point tensors."""
    layers = Layers()
    for name, shape in shapes.items():
        if (found := _EXPERT.match(name)) and len(shape) > 1:
            layers.experts.setdefault(found[1], []).append(name)
    mixtures = {module.rpartition(".")[0] for module in layers.experts}
    kept = {head_module(base), *_HEADS}
    exempt = [pattern for types, pattern in _EXEMPT.items() if base.model_types.intersection(types.split())]
    for name, shape in shapes.items():
        if len(shape) != 2 or not name.endswith(".weight") or _EXPERT.match(name):
            continue
        module = name.removesuffix(".weight")
        is_router = (found := _ROUTER.match(name)) and found[1] in mixtures
        is_head = module in kept or module.endswith((".lm_head", ".output_layer"))
        # MultiheadAttention reads its output layer's weight directly.
        is_exempt = module.removesuffix("out_proj") + "in_proj_weight" in shapes
        is_exempt = is_exempt or any(re.search(pattern, module) for pattern in exempt)
        if is_head or is_router or is_exempt or _is_table(module, shapes):
            layers.others.append(module)
        else:
            layers.linear.append(name)
    return layers


def _is_table(module: str, names: Collection[str]) -> bool:
    last = next((segment for segment in reversed(module.split(".")) if not segment.isdigit()), "")
    return bool(_TABLE.search(last)) and not _PROJECTION.search(last) and f"{module}.bias" not in names
