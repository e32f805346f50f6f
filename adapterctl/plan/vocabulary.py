"""A vocabulary that training has grown or shrunk."""

from __future__ import annotations

from typing import Any

from adapterctl.adapters.adapter import SavedTensor
from adapterctl.architectures.configs import text_configs
from adapterctl.binding.effects import Effect, Effects
from adapterctl.binding.lookup import Lookup
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import note
from adapterctl.tensors import views

_LOGITS_BIAS = "final_logits_bias"


def settle_vocabulary(effects: Effects, lookup: Lookup, config: dict[str, Any]) -> None:
    """Put the new size in `config`, and check that every tensor of that size has it."""
    tables = lookup.base.architecture.embeddings
    if not tables:
        return
    old = lookup.tensors[tables[0]].rows
    head = [lookup.stored.get(f"{lookup.base.architecture.head}.{part}") for part in ("weight", "bias")]
    tied = [name for tie in lookup.ties for name in tie.members]
    sizes = {
        name: effects.by_tensor.get(name, Effect()).source(lookup.tensors[name]).rows
        for name in dict.fromkeys(filter(None, (tables[0], *head, *tied)))
        if lookup.tensors[name].rows == old and (name in lookup.base.tensors or name in effects.by_tensor)
        if effects.predicts_tokens or not lookup.base.architecture.is_token_head(name)
    }
    changed = set(sizes.values()) - {old}
    if not changed:
        return
    if len(set(sizes.values())) > 1:
        raise InputError(
            f"the adapter changes the vocabulary of {lookup.base.label} in only some of its tensors",
            code=Code.VOCABULARY_MISMATCH,
            details=[f"{name} has {rows} rows" for name, rows in sizes.items()],
            hint="Merge onto the resized base that training used, or train with both the embedding and the "
            "head in modules_to_save.",
        )
    new = changed.pop()
    if _LOGITS_BIAS in lookup.tensors and _LOGITS_BIAS not in effects.by_tensor:
        # transformers pads this buffer with zeros when it resizes.
        bias = lookup.tensors[_LOGITS_BIAS]
        parts = [views.window(bias, 0, (min(old, new),)), views.zeros(bias.dtype, (max(0, new - old),))]
        effects.by_tensor[_LOGITS_BIAS] = Effect(
            SavedTensor(views.reshape(views.join(parts), (1, new)), _LOGITS_BIAS)
        )
    for part in text_configs(config):
        for key in ("vocab_size", "padded_vocab_size", "decoder_vocab_size"):
            if str(part.get(key)) == str(old):
                part[key] = new
    note(Code.VOCABULARY_RESIZED, f"the vocabulary changes from {old:,} to {new:,} tokens")
