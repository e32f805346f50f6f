"""The first step of `remap-keys`: a checkpoint seen through the user's rules."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from adapterctl.adapters.names import parents, unwrapped
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.diagnoses.faults import require_sound
from adapterctl.dialects.dialect import Dialect, WriteOptions
from adapterctl.dialects.diffusion.header_renaming import rename_in_header
from adapterctl.dialects.peft import reading as peft
from adapterctl.dialects.peft.companions import open_companions
from adapterctl.dialects.peft.config import PeftConfig
from adapterctl.dialects.peft.keys import Key, adapter_names
from adapterctl.dialects.peft.reading import PEFT
from adapterctl.dialects.peft.renaming import renamed_config, split_key
from adapterctl.dialects.peft.writing import HEADER_CONFIG
from adapterctl.dialects.registry import detect
from adapterctl.errors import Code, InputError, UsageError, counted
from adapterctl.operations.remap_keys.job import NOT_ABOUT_NAMES, RemapJob
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.tensors.ref import TensorRef


@dataclass
class Renaming:
    source: Checkpoint
    dialect: Dialect | None
    stated: PeftConfig | None
    """A PEFT adapter's config, written for the old keys."""
    companions: dict[str, Checkpoint]
    keys: dict[str, str] = field(default_factory=dict)
    """From each key that is kept, in the companions too, to its new one."""
    dropped: list[str] = field(default_factory=list)
    """Left out on request."""
    others: dict[str, str] = field(default_factory=dict)
    """Left out as no part of this adapter, each with the reason."""

    @property
    def method(self) -> str:
        return self.stated.method if self.stated else "LORA"

    def renamed(self, checkpoint: Checkpoint) -> Checkpoint:
        """`source` or a companion under the new keys."""
        keys = self.keys
        return replace(
            checkpoint,
            tensors={keys[key]: tensor for key, tensor in checkpoint.tensors.items() if key in keys},
            metadata=rename_in_header(checkpoint, keys, self.dropped),
            shards={name: [keys[k] for k in held if k in keys] for name, held in checkpoint.shards.items()},
        )

    def config(self, base_modules: Collection[str] | None = None) -> PeftConfig | None:
        """The config for the new keys."""
        if self.stated is None:
            return None
        own = self.source.tensors
        keys = {old: new for old, new in self.keys.items() if old in own}
        dropped = [key for key in self.dropped if key in own]
        return PeftConfig(renamed_config(self.stated, keys, dropped, base_modules), self.stated.label)

    def then(self, rename: Callable[[str], str]) -> None:
        self.keys = {old: rename(new) for old, new in self.keys.items()}
        for file in (self.source, *self.companions.values()):
            _require_distinct(file.label, {key: self.keys[key] for key in file.tensors if key in self.keys})


def renamed_by_hand(source: Checkpoint, job: RemapJob) -> Renaming:
    dialect = detect(source)
    stated = None
    if dialect is PEFT or (dialect is None and job.wrap):
        names = adapter_names(source.tensors)
        name = job.options.adapter_name or (names[0] if len(names) == 1 else None)
        stated = peft.find_config(source, job.options, name)
    renaming = Renaming(source, dialect, stated, open_companions(source) if dialect else {})
    for key in dict.fromkeys(key for file in (source, *renaming.companions.values()) for key in file.tensors):
        if job.selection.keeps(key):
            renaming.keys[key] = key
        else:
            renaming.dropped.append(key)
    kept = replace(source, tensors={key: t for key, t in source.tensors.items() if key in renaming.keys})
    if renaming.dropped and detect(kept) is None:  # A wrapped model without its adapter.
        renaming.dialect = None
    if job.by_hand and dialect is PEFT and job.options.adapter_name:
        drop_other_adapters(renaming, job.options.adapter_name)
    renaming.then(job.rules.apply)
    if job.wrap or job.unwrap:
        _change_wrapping(renaming, job.wrap)
    return renaming


def drop_other_adapters(renaming: Renaming, wanted: str | None) -> None:
    owners = {key: split_key(key, renaming.method).adapter for key in renaming.keys}
    peft.chosen_name(
        renaming.source, {k: Key("plain", k, adapter=name) for k, name in owners.items()}, wanted
    )
    for key, owner in owners.items():
        if wanted and owner not in (None, wanted):
            del renaming.keys[key]
            renaming.others[key] = f"belongs to the adapter {owner}"


def settle_scale(renaming: Renaming, job: RemapJob) -> None:
    """Where the output of a rename needs a scale folded in, or a config made, do that under the old keys."""
    single_file = job.destination.is_file
    has_alpha = renaming.stated is not None or job.options.alpha is not None
    if not (job.fold_scale or (single_file and has_alpha) or job.options.alpha is not None):
        return
    adapter = peft.read(renaming.source, job.options)
    if adapter.method not in ("LORA", "LOHA", "LOKR") and not job.fold_scale:
        return
    require_sound(adapter, allow=NOT_ABOUT_NAMES)
    spelled = PEFT.write(adapter, WriteOptions(single_file, job.fold_scale))
    origins = origins_of(spelled.tensors, renaming.source.tensors)
    folded = {old: spelled.tensors[new] for old, new in origins}
    config = spelled.metadata[HEADER_CONFIG] if single_file else spelled.side_files[ADAPTER_CONFIG]
    renaming.source = replace(
        renaming.source,
        tensors=renaming.source.tensors | folded,
        metadata={**renaming.source.metadata, **spelled.metadata},
    )
    renaming.stated = PeftConfig(json.loads(config), renaming.source.label)
    job.report.notes += spelled.notes


def origins_of(outputs: Mapping[str, TensorRef], inputs: Mapping[str, TensorRef]) -> list[tuple[str, str]]:
    """Each pair of an input key and an output key that is a view of it."""
    keys = {id(tensor): key for key, tensor in inputs.items()}

    def read_by(tensor: TensorRef) -> Iterator[str]:
        if id(tensor) in keys:
            yield keys[id(tensor)]
        else:
            for parent in tensor.parents():
                yield from read_by(parent)

    return list(dict.fromkeys((old, new) for new, tensor in outputs.items() for old in read_by(tensor)))


def _change_wrapping(renaming: Renaming, wrap: bool) -> None:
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

    def changed(key: str) -> str:
        segments = key.split(".")
        if parsed[key].adapts:  # peft tells its targeted parameters apart by these levels.
            return key
        if not wrap:
            return ".".join(segment for segment in segments if segment != "base_layer")
        if "base_layer" in segments:
            return key
        module = next((name for name in parents(key) if is_target(unwrapped(name))), None)
        return key if module is None else f"{module}.base_layer{key[len(module) :]}"

    before = dict(renaming.keys)
    renaming.then(changed)
    if renaming.keys == before:
        raise InputError(
            f"{renaming.source.label}: {'--wrap' if wrap else '--unwrap'} matches no tensor",
            code=Code.UNUSED_PATTERN,
            hint="`inspect --keys` lists the keys.",
        )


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
