"""Whether a prompt fits a base: as embeddings of its width, or as keys and values of its layers."""

from __future__ import annotations

from typing import Any

from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.part import Part
from adapterctl.dialects.prompts import MLP, CacheShape, Prompt, cache_shape, is_chatglm, stated_size
from adapterctl.errors import Code, InputError
from adapterctl.storage.text import as_flag

_HIDDEN = ("hidden_size", "n_embd", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
# With these, layers differ in their keys and values, or keep them compressed.
_IRREGULAR = ("global_head_dim", "per_layer_config", "kv_lora_rank")


def check_prompt(prompt: Prompt, base: Part) -> bool:
    """Raise if `prompt` cannot be `base`'s. Returns whether the base says enough of itself to tell."""
    config = [*text_configs(base.config)][-1]
    width = prompt.width
    if prompt.fills_cache:
        has_encoder = prompt.encoder or is_chatglm(config)
        cache = cache_shape(config, base.label) if has_encoder else _cache_shape(config)
        if cache is None:
            return False
        flaws = [f"its rows hold {width:,} values, and the base's {cache}"] * (width != cache.width)
        if prompt.projection and not flaws:
            flaws = _check_projection(prompt, config)
        fields = cache.peft_fields
    else:
        tables = map(base.tensors.__getitem__, base.architecture.embeddings)
        hidden = next((one.columns for one in tables if one.dtype.is_float), stated_size(config, *_HIDDEN))
        if hidden is None:
            return False
        flaws = [f"its tokens have {width:,} values, and the base's {hidden:,}"] * (width != hidden)
        fields = {"token_dim": hidden}
    flaws += [
        f"its {field} is {prompt.config[field]}, and {size} in the base"
        for field, size in fields.items()
        if prompt.config.get(field) not in (None, size)
    ]
    if flaws:
        raise InputError(
            f"{prompt.label} does not fit {base.label}",
            code=Code.SHAPE_MISMATCH,
            details=flaws,
            hint="Pass the model that it was trained on with --base.",
        )
    return True


def _check_projection(prompt: Prompt, config: dict[str, Any]) -> list[str]:
    name, hidden = MLP[0], stated_size(config, "hidden_size")
    found, wanted = prompt.encoder[name].shape, (hidden, prompt.width if "kv_channels" in config else hidden)
    return [f"{name} is {list(found)}, and {list(wanted)} in the base"] if found != wanted else []


def _cache_shape(config: dict[str, Any]) -> CacheShape | None:
    layers = stated_size(config, "num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers")
    heads, hidden = stated_size(config, *_HEADS), stated_size(config, *_HIDDEN)
    if not (layers and heads and hidden) or any(map(config.get, _IRREGULAR)):
        return None
    key_heads = stated_size(config, "num_key_value_heads")
    if key_heads is None and (as_flag(config.get("multi_query")) or "num_kv_heads" in config):
        return None  # Falcon and its kin spread the number of key heads over several flags.
    return CacheShape(layers, key_heads or heads, stated_size(config, "head_dim", "d_kv") or hidden // heads)
