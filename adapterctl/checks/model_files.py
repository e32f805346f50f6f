"""A whole model's other files against its weights: the index, the tokenizer and the special ids."""

from __future__ import annotations

from collections.abc import Iterator

from adapterctl.architectures.configs import text_configs
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sidecars import list_model_sidecars
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.plan.tokenizer import (
    END_ID,
    GENERATION_CONFIG,
    SPECIAL_IDS,
    Tokenizer,
    find_stated_ids,
    list_ids,
)
from adapterctl.storage.text import read_json_object
from adapterctl.text import counted


def check_empty_tensors(model: Checkpoint) -> Iterator[Finding]:
    if empty := [name for name, tensor in model.tensors.items() if tensor.shape == (0,)]:
        message = f"{len(empty):,} of {len(model.tensors):,} tensors are empty"
        hint = "It was saved under ZeRO-3 without gathering. Only the run's shards hold the values."
        yield Finding(Code.EMPTY_TENSOR, model.label, message, empty, hint)


def check_index(model: Checkpoint) -> Iterator[Finding]:
    """Opening has refused an index that lists what is not there. It reads past these faults."""
    folder = model.folder
    if folder is None or not model.owns_folder or model.is_sharded:
        return
    index = next(
        (
            name
            for name in ("model.safetensors.index.json", "pytorch_model.bin.index.json")
            if folder.has(name)
        ),
        None,
    )
    held = {key: shard for shard, keys in model.shards.items() for key in keys}
    if index is None:
        if len(model.shards) > 1 and not any(".index." in name for name in folder.files()):
            message = f"its {len(model.shards)} shards have no index, so transformers does not find them"
            yield Finding(
                Code.BAD_INDEX, model.label, message, hint="`adapterctl remap-keys` writes a copy with one."
            )
        return
    listed = read_json_object(folder.file(index)).get("weight_map")
    if not isinstance(listed, dict) or set(map(str, listed.values())) != model.shards.keys():
        if model.format == "safetensors" and index.startswith(
            "pytorch"
        ):  # That of another copy of the weights.
            return
        message = f"{index} lists other files than {', '.join(model.shards)}, which transformers loads"
        hint = "One of them is left from an earlier save. Delete it, because other loaders may prefer it."
        yield Finding(Code.BAD_INDEX, model.label, message, hint=hint).with_severity("warning")
    elif wrong := [f"{key} is in {shard}" for key, shard in held.items() if listed.get(key) != shard]:
        message = f"{index} omits or misplaces {counted(len(wrong), 'tensor')}"
        hint = "`adapterctl remap-keys` writes a copy with a true index."
        yield Finding(Code.BAD_INDEX, model.label, message, wrong, hint)


def check_tokenizer(lookup: Lookup) -> Iterator[Finding]:
    base = lookup.base
    if not base.architecture.embeddings:
        return
    rows = lookup.tensors[base.architecture.embeddings[0]].rows
    tokenizer = Tokenizer(list_model_sidecars(base.checkpoint).files)
    if tokenizer.size > rows:
        yield Finding(
            Code.VOCABULARY_MISMATCH,
            base.label,
            f"its tokenizer has {tokenizer.size:,} tokens, and its embedding has {rows:,} rows",
            [f"{text} is token {number}" for text, number in tokenizer.ids.items() if number >= rows],
            "A text with one of these tokens makes the model fail. Use the tokenizer of its training.",
        )
    generation = tokenizer.read_json(GENERATION_CONFIG)
    stated = [
        (field, number)
        for part in (*text_configs(base.config), generation)
        for field in SPECIAL_IDS
        for number in list_ids(part.get(field))
    ]
    if outside := [f"{field} is {number}" for field, number in dict.fromkeys(stated) if number >= rows]:
        message = f"its configs name special tokens that its {rows:,} rows do not include"
        yield Finding(Code.STALE_TOKEN_ID, base.label, message, outside, "Set them to the tokenizer's ids.")
    outline = base.architecture.outline
    if outline is None or outline.head:
        yield from _check_end_token(base.label, tokenizer, find_stated_ids(END_ID, base.config, generation))


def _check_end_token(label: str, tokenizer: Tokenizer, stops: list[int]) -> Iterator[Finding]:
    end = tokenizer.special_ids.get(END_ID)
    if end is None or end in stops or not (stops or tokenizer.has_template):
        return
    finding = Finding(
        Code.STALE_TOKEN_ID,
        label,
        f"it does not stop at its tokenizer's {tokenizer.special_tokens[END_ID]} (id {end}), "
        f"because {END_ID} is {stops}",
        hint=f"Add {end} to {END_ID} in {GENERATION_CONFIG}.",
    )
    # Without a chat template, nothing shows that the model was taught to write that token.
    yield finding if tokenizer.has_template else finding.with_severity("warning")
