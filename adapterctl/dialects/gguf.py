"""llama.cpp's LoRA files. They are written, not read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.kinds.lora import Lora
from adapterctl.dialects.dialect import Dialect, Spelled, WriteOptions
from adapterctl.dialects.plain_lora import base_config, is_tied, plain_loras
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import BF16, F16, F32
from adapterctl.tensors.ref import TensorRef

FILE_NAME = "adapter.gguf"
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma", "gemma2", "gemma3")},
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
"""From `model_type` to llama.cpp's name. A wrong row order loads without complaint, so others are refused."""

_IN_BLOCK = {
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
}
_OUTSIDE = {"model.embed_tokens": "token_embd", "lm_head": "output"}
_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.*)")


def write(adapter: Adapter, options: WriteOptions) -> Spelled:
    config = base_config(options.base)
    base = options.base.label if options.base else "the base"
    architecture = ARCHITECTURES.get(str(config.get("model_type")).lower())
    if options.base is None or architecture is None:
        raise UnsupportedError(
            f"GGUF adapters are not written for {base}, whose model_type is {config.get('model_type')}",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            hint=f"Pass a base whose config.json names one of: {', '.join(ARCHITECTURES)}. For other "
            "models, `adapterctl merge` and convert the result.",
        )
    tied = is_tied(options.base)

    def obstacle(module: str, lora: Lora) -> str | None:
        if lora.magnitude is not None:
            return "is DoRA, which llama.cpp does not apply"
        if (name := _gguf_name(module)) is None:
            return "is not one of the attention, MLP, embedding and head weights of a language model"
        if tied and name in _OUTSIDE.values():
            return "is tied to its twin, and llama.cpp keeps one tensor for both embedding and head"
        return None

    loras = plain_loras(adapter, "GGUF", obstacle)
    # llama.cpp divides its one alpha by each tensor's own rank, and takes an alpha of 0 for none.
    alpha = Counter(float(f"{lora.scale * lora.rank:.7g}") for lora in loras.values()).most_common(1)[0][0]
    if options.fold_scale or alpha <= 0:
        alpha = Counter(lora.rank for lora in loras.values()).most_common(1)[0][0]
    spelled = Spelled(FILE_NAME)
    for module, lora in loras.items():
        name = _gguf_name(module) or ""
        if abs(lora.scale * lora.rank - alpha) > 1e-6 * alpha:
            lora = lora.with_scale(alpha / lora.rank)
            spelled.notes = [
                f"GGUF has one alpha, {alpha:g}; what differs from it is folded into the factors"
            ]
        a, b = views.transpose(lora.a) if name == "token_embd" else lora.a, lora.b
        if architecture == "llama" and name.endswith(("attn_q", "attn_k")):
            b = _interleaved(b, _heads(config, name.endswith("attn_k"), b.rows, base))
        for role, factor in (("a", a), ("b", b)):
            stored = factor if factor.dtype in (F16, BF16) else views.cast(factor, F32)
            spelled.tensors[f"{name}.weight.lora_{role}"] = stored
    spelled.metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    return spelled


def _gguf_name(module: str) -> str | None:
    module = module.replace("model.language_model.", "model.", 1)
    block = _BLOCK.fullmatch(module)
    if block and block[2] in _IN_BLOCK:
        return f"blk.{block[1]}.{_IN_BLOCK[block[2]]}"
    return _OUTSIDE.get(module)


def _heads(config: Mapping[str, Any], of_keys: bool, rows: int, base: str) -> int:
    stated = (of_keys and config.get("num_key_value_heads")) or config.get("num_attention_heads")
    heads = as_number(stated)
    if not isinstance(heads, int) or heads < 1 or rows % (2 * heads):
        raise InputError(
            f"the config of {base} gives {stated!r:.40} attention heads, which do not divide {rows} rows",
            code=Code.BAD_CONFIG,
            hint="Check num_attention_heads and num_key_value_heads in its config.json.",
        )
    return heads


def _interleaved(b: TensorRef, heads: int) -> TensorRef:
    """transformers keeps the two halves of each rotary pair apart, and llama.cpp's Llama side by side."""
    by_half = views.reshape(b, (heads, 2, b.rows // heads // 2, b.columns))
    return views.reshape(views.permute(by_half, (0, 2, 1, 3)), b.shape)


DIALECT = Dialect("gguf", writer=write, needs_base=True, own_suffix=".gguf")
