"""A checkpoint under new keys, and the steps that give it the keys that the user asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.names import parents, unwrapped
from adapterctl.commands.remap_keys.job import RemapJob
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import Dialect
from adapterctl.dialects.diffusion.reader import rename_in_header
from adapterctl.dialects.peft import reader as peft
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import Key, adapter_names, split_key
from adapterctl.dialects.peft.targets import renamed_config
from adapterctl.dialects.registry import detect, find_unwanted
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted


@dataclass(frozen=True)
class Renaming:
    """Each step takes one of these and returns another. The tensors stay as they are."""

    source: Checkpoint
    folder: str
    """Its place in the output: empty, or ending in `/`."""
    dialect: Dialect | None
    stated: PeftConfig | None
    """A PEFT adapter's config, written for the old keys."""
    companions: dict[str, Checkpoint]
    keys: dict[str, str]
    """From each key that is kept, in the companions too, to its new one."""
    dropped: list[str]
    """Left out on request."""
    dropped_modules: Sequence[str] = ()
    """Left out on request, although their keys stay for the other parts of a fused weight."""
    others: dict[str, str] = field(default_factory=dict)
    """Left out as no part of this adapter, each with the reason."""
    restated: PeftConfig | None = None
    """Takes the place of `stated` once a step has settled the scales."""
    base: Checkpoint | None = None
    base_modules: frozenset[str] | None = None

    @property
    def method(self) -> str:
        return self.stated.method if self.stated else "LORA"

    def make_checkpoint(self, companion: Checkpoint | None = None) -> Checkpoint:
        """`source`, or one of its companions, under the new keys."""
        checkpoint, keys = companion or self.source, self.keys
        return replace(
            checkpoint,
            tensors={keys[key]: tensor for key, tensor in checkpoint.tensors.items() if key in keys},
            metadata=rename_in_header(checkpoint, keys, self.dropped),
            shards={name: [keys[k] for k in held if k in keys] for name, held in checkpoint.shards.items()},
        )

    def make_config(self) -> PeftConfig | None:
        """The config for the new keys."""
        stated, own = self.restated or self.stated, self.source.tensors
        if stated is None:
            return None
        keys = {old: new for old, new in self.keys.items() if old in own}
        dropped = [key for key in self.dropped if key in own]
        return PeftConfig(renamed_config(stated, keys, dropped, self.base_modules), stated.label)

    def rename_keys(self, rename: Callable[[str], str]) -> Renaming:
        keys = {old: rename(new) for old, new in self.keys.items()}
        for file in (self.source, *self.companions.values()):
            _require_distinct(file.label, {key: keys[key] for key in file.tensors if key in keys})
        return replace(self, keys=keys)

    def leave_out(self, reasons: dict[str, str]) -> Renaming:
        keys = {old: new for old, new in self.keys.items() if old not in reasons}
        return replace(self, keys=keys, others=self.others | reasons)

    def list_scales(self, adapter: Adapter) -> dict[str | None, float | None]:
        """The scales of `adapter`, which was read from the old keys, by new key."""
        return {self.keys.get(key): u.scale for u in adapter.updates.values() for key in u.sources}


def apply_rules(source: Checkpoint, folder: str, job: RemapJob) -> Renaming:
    dialect, wanted = detect(source), job.reading.adapter_name
    is_peft = dialect is not None and dialect.loaded_by_peft
    stated = None
    if is_peft or (dialect is None and job.options.wrap):
        names = adapter_names(source.tensors)
        stated = peft.find_config(source, job.reading, wanted or (names[0] if len(names) == 1 else None))
    companions = open_companions(source) if dialect else {}
    every = dict.fromkeys(key for file in (source, *companions.values()) for key in file.tensors)
    unwanted = find_unwanted(source, job.reading, job.selection)
    outside = {*unwanted.keys, *(k for k in every if k not in source.tensors and not job.selection.keeps(k))}
    keys = {key: key for key in every if key not in outside}
    dropped = [key for key in every if key not in keys]
    kept = replace(source, tensors={key: tensor for key, tensor in source.tensors.items() if key in keys})
    if dropped and detect(kept) is None:  # A wrapped model without its adapter.
        dialect = None
    renaming = Renaming(
        source, folder, dialect, stated, companions, keys, dropped, dropped_modules=unwanted.modules
    )
    if job.by_hand and is_peft and wanted:
        renaming = drop_other_adapters(renaming, wanted)
    renaming = renaming.rename_keys(job.rules.apply)
    return (
        _change_wrapping(renaming, job.options.wrap) if job.options.wrap or job.options.unwrap else renaming
    )


def drop_other_adapters(renaming: Renaming, wanted: str | None) -> Renaming:
    owners = {key: split_key(key, renaming.method).adapter for key in renaming.keys}
    peft.chosen_name(
        renaming.source, {k: Key("plain", k, adapter=name) for k, name in owners.items()}, wanted
    )
    others = {key: owner for key, owner in owners.items() if wanted and owner not in (None, wanted)}
    return renaming.leave_out({key: f"belongs to the adapter {owner}" for key, owner in others.items()})


def trace_origins(outputs: Mapping[str, TensorRef], inputs: Mapping[str, TensorRef]) -> list[tuple[str, str]]:
    """Each pair of an input key and an output key that is a view of it."""
    keys = {id(tensor): key for key, tensor in inputs.items()}

    def find_sources(tensor: TensorRef) -> Iterator[str]:
        if id(tensor) in keys:
            yield keys[id(tensor)]
        else:
            for parent in tensor.parents:
                yield from find_sources(parent)

    return list(dict.fromkeys((old, new) for new, tensor in outputs.items() for old in find_sources(tensor)))


def _change_wrapping(renaming: Renaming, wrap: bool) -> Renaming:
    parsed = {key: split_key(key, renaming.method) for key in renaming.keys.values()}
    adapted = {key.owner for key in parsed.values() if key.adapts}
    stated = renaming.stated
    if wrap and not adapted and not (stated and stated.values.get("target_modules")):
        raise UsageError(
            f"{renaming.source.label} has no adapter tensors to show which modules --wrap is for",
            hint="Pass an adapter_config.json with --config; its target_modules are wrapped.",
        )

    def is_target(module: str) -> bool:
        if adapted or stated is None:
            return module in adapted
        if stated.values["target_modules"] == "all-linear":
            raise UsageError(
                f"{stated.label}: all-linear does not say which modules --wrap is for",
                hint="List them in target_modules, as peft does when it saves.",
            )
        return stated.targets(module)

    def change_key(key: str) -> str:
        segments = key.split(".")
        if parsed[key].adapts:  # peft tells its targeted parameters apart by these levels.
            return key
        if not wrap:
            return ".".join(segment for segment in segments if segment != "base_layer")
        if "base_layer" in segments:
            return key
        module = next((name for name in parents(key) if is_target(unwrapped(name))), None)
        return key if module is None else f"{module}.base_layer{key[len(module) :]}"

    changed = renaming.rename_keys(change_key)
    if changed.keys == renaming.keys:
        raise InputError(
            f"{renaming.source.label}: {'--wrap' if wrap else '--unwrap'} matches no tensor",
            code=Code.UNUSED_PATTERN,
            hint="`inspect --keys` lists the keys.",
        )
    return changed


def _require_distinct(label: str, keys: Mapping[str, str]) -> None:
    sources = defaultdict(list)
    for old, new in keys.items():
        sources[new].append(old)
    if clashes := [f"{' and '.join(old)} → {new}" for new, old in sources.items() if len(old) > 1]:
        raise InputError(
            f"{label}: {counted(len(clashes), 'new key')} would stand for several tensors",
            code=Code.COLLISION,
            details=clashes,
            hint="Narrow the rule, or leave one of each pair out with --exclude.",
        )
