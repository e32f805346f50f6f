"""The options of `remap-keys`, checked and parsed."""

from __future__ import annotations

from dataclasses import dataclass

from adapterctl.adapters.selection import Selection
from adapterctl.commands.inputs import make_read_options
from adapterctl.commands.options import list_names
from adapterctl.commands.output import make_destination
from adapterctl.commands.remap_keys.options import RemapKeysOptions
from adapterctl.containers.sources import spell_path
from adapterctl.dialects.dialect import Dialect, ReadOptions, WriteOptions
from adapterctl.dialects.peft.versions import parse_version
from adapterctl.dialects.registry import DIALECTS
from adapterctl.dialects.rules import Rules
from adapterctl.errors import UsageError
from adapterctl.execution.destination import Destination
from adapterctl.plan.plan import parse_size
from adapterctl.storage.registry import open_file
from adapterctl.tensors.dtypes import DType, parse_output_dtype


@dataclass(frozen=True)
class RemapJob:
    options: RemapKeysOptions
    destination: Destination
    reading: ReadOptions
    rules: Rules
    selection: Selection
    to: Dialect | None
    peft_version: tuple[int, ...] | None
    dtype: DType | None
    max_shard_size: int | None

    @property
    def writing(self) -> WriteOptions:
        return WriteOptions(self.destination.is_file, self.options.fold_scale)

    @property
    def by_hand(self) -> bool:
        return bool(self.rules.rules) or self.options.wrap or self.options.unwrap

    @property
    def has_target(self) -> bool:
        """Whether the user named a dialect or a base that the output must suit."""
        return self.to is not None or self.options.base is not None


def make_job(options: RemapKeysOptions) -> RemapJob:
    destination, rules = make_destination(options), Rules()
    if options.rules is not None:
        rules.add_file(open_file(spell_path(options.rules)))
    rules.add_step(
        {
            "strip_prefix": options.strip_prefix,
            "add_prefix": options.add_prefix,
            "rename": options.rename if isinstance(options.rename, dict) else list_names(options.rename),
            "include": list_names(options.include),
            "exclude": list_names(options.exclude),
        }
    )
    job = RemapJob(
        options=options,
        destination=destination,
        reading=make_read_options(options),
        rules=rules,
        selection=Selection(rules.include, rules.exclude, options.layers),
        to=_choose_dialect(options.to, destination),
        peft_version=parse_version(options.peft_version),
        dtype=parse_output_dtype(options.dtype),
        max_shard_size=parse_size(options.max_shard_size),
    )
    if job.peft_version and (destination.is_file or (job.to and not job.to.loaded_by_peft)):
        raise UsageError(
            "--peft-version rewrites adapter_config.json, which only a PEFT folder has",
            hint="Drop it, or write a folder with --to peft.",
        )
    return job


def _choose_dialect(name: str | None, destination: Destination) -> Dialect | None:
    path = destination.label.lower()
    by_suffix = next((d for d in DIALECTS.values() if d.own_suffix and path.endswith(d.own_suffix)), None)
    to = DIALECTS[name] if name else None
    if to and destination.is_file and (to.needs_folder or by_suffix is not (to if to.own_suffix else None)):
        wanted = "a folder" if to.needs_folder else f"a folder or a {to.own_suffix or '.safetensors'} file"
        raise UsageError(
            f"{destination.label} cannot hold the dialect {name}", hint=f"Name {wanted} with -o."
        )
    return by_suffix or to
