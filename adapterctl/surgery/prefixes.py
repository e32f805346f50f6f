"""A learned prefix or prompt, together with the base that it must fit."""

from dataclasses import dataclass, replace
from typing import Any

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import unwrapped
from adapterctl.architectures.configs import text_configs
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import Located
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.prompts import (
    MLP,
    CacheShape,
    Prompt,
    cache_shape,
    encoder_name,
    is_chatglm,
    read_prompt,
    stated_size,
)
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import doubt, note
from adapterctl.models.model import Model, open_base
from adapterctl.quantization import is_codec_tensor
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import as_flag
from adapterctl.surgery.reader import Reader
from adapterctl.tensors import TensorRef
from adapterctl.text import counted

# Older code saved the first, and the second is tied.
_MADE_BY_LOADING = (".inv_freq", "lm_head.weight")
_SAMPLE_BYTES = 1 << 12
PAIRED_BASE = "base"
"""How the adapter of a written pair names the folder beside its own."""


@dataclass
class FittedPrefix:
    checkpoint: Checkpoint
    learned: Prompt
    base: Part
    base_from_config: bool
    left_out: dict[str, str]


def fit_prefix(checkpoint: Checkpoint, reader: Reader) -> FittedPrefix:
    """Read a prefix and open its base. Raises unless the two fit and every other tensor is accounted for."""
    left_out = {key: "left out on request" for key in checkpoint.tensors if not reader.selection.keeps(key)}
    reader.selection.require_all_used()
    kept = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in left_out}
    checkpoint = replace(checkpoint, tensors=kept)
    if (learned := read_prompt(checkpoint, reader.options_for(checkpoint))) is None:
        raise InputError(
            f"{checkpoint.label} holds no prefix: no prefix_encoder tensors, and no prompt_embeddings",
            code=Code.NOT_A_PREFIX,
            hint="It is an adapter of another kind; `adapterctl merge` folds it into its base."
            if detect(checkpoint)
            else "Name the checkpoint of the prefix-tuning run, and give the model with --base.",
        )
    # ChatGLM's trainers save the encoder alone, or the whole model with it, and that model's config.
    others = {key: t for key, t in kept.items() if learned.encoder and encoder_name(key) is None}
    trained = (checkpoint.read_side_json(MODEL_CONFIG) if learned.encoder else None) or {}
    is_own_base = reader.base is None and any(key.endswith("word_embeddings.weight") for key in others)
    if is_own_base:
        note(Code.INPUT_CHOSEN, f"{checkpoint.label} holds the whole model, so it is its own base")
        model = Model.of(replace(checkpoint, tensors={unwrapped(key): t for key, t in others.items()})).stored
    else:
        stated = {"base_model_name_or_path": trained.get("_name_or_path")} if trained else learned.config
        model = _open_paired_base(Adapter(checkpoint, PEFT, config=stated), reader)
    _compare_with_base(learned, trained, model)
    left_out |= {} if is_own_base else _leave_out_frozen(checkpoint.label, others, model)
    return FittedPrefix(checkpoint, learned, model, reader.base is None and not is_own_base, left_out)


def _compare_with_base(learned: Prompt, trained: dict[str, object], base: Part) -> None:
    """`trained` is the config of the model that the prefix was trained on, where that was saved."""
    if not _check_prompt(learned, base):
        note(Code.NOT_CHECKED, f"the config of {base.label} gives no prefix width, so it was not checked")
    if not learned.encoder and (stated := learned.config.get("num_virtual_tokens")) != learned.length:
        note(Code.CONFIG_UPDATED, f"num_virtual_tokens is corrected from {stated} to {learned.length}")
    bits, own = (stated_size(config, "quantization_bit") for config in (trained, base.config))
    if bits and bits != own:
        note(Code.BASE_DIFFERS, f"the prefix was trained on a {bits}-bit model, which {base.label} is not")


def _open_paired_base(adapter: Adapter, reader: Reader) -> Part:
    base, around = reader.base, adapter.checkpoint.folder and adapter.checkpoint.folder.parent
    if base is None and adapter.base_model == PAIRED_BASE and around and PAIRED_BASE in around.folders():
        base = Located(PAIRED_BASE, around.sub(PAIRED_BASE), None)
    # A config is enough to check a prefix and to convert it.
    return open_base(base, [adapter], reader.revision, needs_weights=False).stored


def _leave_out_frozen(label: str, others: dict[str, TensorRef], base: Part) -> dict[str, str]:
    """Leave out what was saved with the prefix. It should be the base's own, which training left alone."""
    if not base.tensors:
        return dict.fromkeys(others, "not part of the prefix")
    twins = {key: base.tensors.get(unwrapped(key)) for key in others}
    lone = [key for key, twin in twins.items() if twin is None]
    if strays := [key for key in lone if not key.endswith(_MADE_BY_LOADING) and not is_codec_tensor(key)]:
        raise InputError(
            f"{label} holds {counted(len(strays), 'tensor')} of neither the prefix nor {base.label}",
            code=Code.UNMATCHED,
            details=strays,
            hint="If the prefix does not need them, leave them out with --exclude.",
        )
    if changed := [key for key, twin in twins.items() if twin is not None and _differ(others[key], twin)]:
        doubt(
            Code.BASE_DIFFERS,
            f"{label} and {base.label} differ in {counted(len(changed), 'tensor')}, such as {changed[0]}",
            "Leave out --base to keep the checkpoint's own.",
        )
    return dict.fromkeys(others, "the base has its own")


def _differ(first: TensorRef, second: TensorRef) -> bool:
    """Whether two tensors start differently. One in another type was cast for training, and says nothing."""
    length = min(first.nbytes, _SAMPLE_BYTES)
    if first.dtype != second.dtype or not first.dtype.is_float:
        return False
    return first.shape != second.shape or first.read(0, length) != second.read(0, length)


_HIDDEN = ("hidden_size", "n_embd", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
# With these, layers differ in their keys and values, or keep them compressed.
_IRREGULAR = ("global_head_dim", "per_layer_config", "kv_lora_rank")


def _check_prompt(prompt: Prompt, base: Part) -> bool:
    """Raise if `prompt` cannot be `base`'s. Returns whether the base says enough of itself to tell."""
    config = [*text_configs(base.config)][-1]
    width = prompt.width
    if prompt.fills_cache:
        has_encoder = prompt.encoder or is_chatglm(config)
        cache = cache_shape(config, base.label) if has_encoder else _find_cache_shape(config)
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


def _find_cache_shape(config: dict[str, Any]) -> CacheShape | None:
    layers = stated_size(config, "num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers")
    heads, hidden = stated_size(config, *_HEADS), stated_size(config, *_HIDDEN)
    if not (layers and heads and hidden) or any(map(config.get, _IRREGULAR)):
        return None
    key_heads = stated_size(config, "num_key_value_heads")
    if key_heads is None and (as_flag(config.get("multi_query")) or "num_kv_heads" in config):
        return None  # Falcon and its kin spread the number of key heads over several flags.
    return CacheShape(layers, key_heads or heads, stated_size(config, "head_dim", "d_kv") or hidden // heads)
