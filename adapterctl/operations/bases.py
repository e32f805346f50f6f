"""From `--base`, or an adapter's config, to the models that the adapters apply to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.separation import base_tensors
from adapterctl.architectures.base import stored_base
from adapterctl.architectures.language.gguf import require_known
from adapterctl.binding.bind import Binding, bind
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.opening import Source, locate, open_in
from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.operations.pipelines import Bases, Target, split_by_component
from adapterctl.quantization import decode_base
from adapterctl.storage.files import Folder


def open_bases(base: Source | None, adapters: Sequence[Adapter], revision: str | None = None) -> Bases:
    try:
        folder, name = locate_base(base, adapters, revision)
    except AdapterctlError:
        if base is None and len(adapters) == 1 and adapters[0].holds_base:
            return _use_own_base(adapters[0])
        raise
    bases = split_by_component(folder, name, adapters)
    if bases is None:
        checkpoint = open_in(folder, name, prefer="model")
        bases = Bases(checkpoint.label, [Target(checkpoint, list(adapters))])
    bases.from_config = base is None
    return bases


def bind_everywhere(
    adapter: Adapter, base: Source | None, revision: str | None = None
) -> tuple[str, list[tuple[Lookup, Binding]]]:
    """The base's label, and how `adapter` binds to each model in it."""
    bases = open_bases(base, [adapter], revision)
    lookups = [make_lookup(target.checkpoint) for target in bases.targets]
    pairs = zip(lookups, bases.targets, strict=True)
    return bases.label, [(lookup, bind(target.adapters[0], lookup)) for lookup, target in pairs]


def make_lookup(checkpoint: Checkpoint) -> Lookup:
    """A model's tensors by their names in memory, with quantized weights decoded."""
    require_known(checkpoint)
    return Lookup(decode_base(stored_base(checkpoint)))


def locate_base(
    base: Source | None, adapters: Sequence[Adapter], revision: str | None
) -> tuple[Folder, str | None]:
    """`revision` is the positional argument's if that is on the Hub, and otherwise the base's."""
    if any(adapter.checkpoint.revision_applies for adapter in adapters):
        revision = None
    if base is not None:
        return locate(base, revision)
    stated = {adapter.base_model: adapter for adapter in adapters if adapter.base_model}
    if len(stated) != 1:
        raise UsageError(
            "the adapters name different bases" if stated else f"{adapters[0].label} does not name its base",
            code=Code.NO_BASE,
            details=stated,
            hint="Pass the base model with --base.",
        )
    name, adapter = stated.popitem()
    stated_revision = adapter.config.get("revision")
    if isinstance(stated_revision, str) and stated_revision != "unsloth":  # Unsloth signs its work there.
        revision = revision or stated_revision
    try:
        return locate(name, revision or None)
    except InputError as error:
        error.message += f" (it is the base that {adapter.label} names)"
        error.hint = "Pass the base with --base." if error.code == Code.NOT_FOUND else error.hint
        raise


def _use_own_base(adapter: Adapter) -> Bases:
    """A whole wrapped model is its own base."""
    copies = {name: saved for name, saved in adapter.saved.items() if saved.role != "base"}
    tensors = base_tensors(adapter)
    checkpoint = replace(
        adapter.checkpoint, tensors=tensors, shards={name: [] for name in adapter.checkpoint.shards}
    )
    return Bases(checkpoint.label, [Target(checkpoint, [replace(adapter, saved=copies)])])
