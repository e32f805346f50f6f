"""A base with its tokenizer and a collator: alone, merged, with named adapters, or with a prefix."""

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

import torch
from transformers import PreTrainedTokenizerBase

from adapterctl.commands.command import operation
from adapterctl.commands.merge import merge
from adapterctl.commands.options import list_names
from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import open_checkpoint
from adapterctl.dialects.prompts import is_chatglm
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import as_error, keep_log
from adapterctl.integrations import prefixes
from adapterctl.integrations.adapters import attach
from adapterctl.integrations.pretrained import (
    Loading,
    has_tokenizer,
    load_config,
    load_for_task,
    load_model,
    load_tokenizer,
    make_collator,
    take_trained_tokenizer,
)
from adapterctl.surgery.prefixes import fit_prefix
from adapterctl.surgery.reader import Reader
from adapterctl.tensors import parse_output_dtype


class LoadOptions(TypedDict, total=False):
    """The keywords that every loader takes."""

    dtype: str | torch.dtype | None
    """`bfloat16`, `float16` or `float32`. By default, the base's own."""
    quantize: Literal["nf4", "int8"] | None
    """4 or 8 bits, with bitsandbytes."""
    device_map: str | Mapping[str, str | int] | None
    """As in transformers."""
    model_class: type | None
    """By default, the class that the base's config names, or that an adapter's trained head needs."""
    revision: str | None
    """Of a base on the Hub."""
    trust_remote_code: bool


class Loaded(NamedTuple):
    model: torch.nn.Module
    """In evaluation mode."""
    tokenizer: PreTrainedTokenizerBase
    """One without a padding token pads with its end token."""
    collator: Callable[[list[dict[str, Any]]], Mapping[str, torch.Tensor]]
    """Pads a batch; sequences of labels are padded with -100."""


@operation
def load_base(base: Source, **options: Unpack[LoadOptions]) -> Loaded:
    """A model from a folder or the Hub. A weight that its files lack is an error, not a random tensor."""

    loading = Loading(**options)
    return _add_tokenizer(load_model(base, load_config(base, loading), loading), base, (), loading)


@operation
def load_merged(base: Source, adapter: Source, **options: Unpack[LoadOptions]) -> Loaded:
    """A plain model with `adapter` folded in, exactly as `adapterctl.merge` writes it.

    The merged weights pass through a temporary folder, and are quantized only after the merge.
    """

    loading = Loading(**options)
    dtype = parse_output_dtype(loading.dtype)
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(prefix="adapterctl-", ignore_cleanup_errors=True) as folder:
        report = merge(
            (adapter, 1.0),
            base=base,
            output=folder,
            dtype=dtype.name if dtype else None,
            quantize=loading.quantize,
            revision=loading.revision,
            trust_remote_code=loading.trust_remote_code,
        )
        as_written = replace(loading, quantize=None, revision=None)
        model = load_model(folder, load_config(folder, as_written), as_written)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    model.name_or_path = model.config.name_or_path = ""  # An adapter trained on it has no base on disk.
    return _add_tokenizer(model, base, [adapter], loading)


@operation
def load_with_adapters(
    base: Source,
    adapters: Mapping[str, Source],
    *,
    active: str | Sequence[str],
    trainable: bool = False,
    **options: Unpack[LoadOptions],
) -> Loaded:
    """A peft model with each of `adapters` under its name. The `active` apply, and train if `trainable`."""

    loading, active = Loading(**options), tuple(dict.fromkeys(list_names(active)))
    if not active or not set(active) <= adapters.keys():
        raise UsageError(
            f"active={list(active)} must name one or more of the adapters",
            code=Code.ADAPTER_NAME,
            details=adapters,
        )
    if unusable := [name for name in adapters if not name or "." in name]:
        raise UsageError(f"peft cannot name an adapter {unusable[0]!r}", hint="Use a name without dots.")
    opened = {name: Reader().open_adapter(source) for name, source in adapters.items()}
    first = opened[active[0]]
    saved = {name: whole.tensor for name, whole in first.saved.items()}
    model = load_for_task(base, loading, first.config.get("task_type"), saved)
    return _add_tokenizer(
        attach(model, opened, active, trainable), base, [adapters[n] for n in active], loading
    )


@operation
def load_with_prefix(
    base: Source,
    prefix: Source | None = None,
    *,
    length: int | None = None,
    projection: bool = False,
    **options: Unpack[LoadOptions],
) -> Loaded:
    """A frozen base with a trainable prefix in float32: the saved `prefix`, or a new one of `length` tokens.

    ChatGLM gets its own prefix encoder, and any other model peft's. With `projection`, an MLP makes the keys
    and values. A saved prefix states both settings itself.
    """

    loading = Loading(**options)
    if prefix is None:
        if not isinstance(length, int) or length < 1:
            raise UsageError("name a saved prefix, or give a fresh one a length from 1 up")
        config = load_config(base, loading)
        if is_chatglm(config.to_dict()):
            model = prefixes.load_chatglm(base, config, loading, length, projection)
        else:
            model = prefixes.add_fresh_prefix(load_model(base, config, loading), length, projection)
        return _add_tokenizer(model, base, (), loading)
    if length is not None or projection:
        raise UsageError("a saved prefix has its own length and projection", hint="Leave both out.")
    with keep_log() as findings:
        checkpoint = open_checkpoint(prefix, revision=loading.revision)
        inputs = fit_prefix(checkpoint, Reader(revision=loading.revision, base=base))
    if doubts := [finding for finding in findings if finding.severity == "error"]:
        error = as_error(doubts)
        error.hint = "Pass the base that it was trained on, or the checkpoint itself as the base."
        raise error
    for finding in findings:
        if finding.severity == "warning":
            warnings.warn(str(finding), stacklevel=3)
    model = prefixes.load_saved(base, inputs.learned, loading)
    return _add_tokenizer(model, base, [prefix], loading)


def _add_tokenizer(
    model: torch.nn.Module, base: Source, trained: Sequence[Source], loading: Loading
) -> Loaded:
    """Add the tokenizer and the collator. One that was saved with what was `trained` wins over the base's."""

    newer = next(filter(has_tokenizer, trained), None)
    tokenizer = (
        take_trained_tokenizer(model, newer, base, loading) if newer else load_tokenizer(base, loading)
    )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return Loaded(model.eval(), tokenizer, make_collator(model, tokenizer))
