"""The options of `remap-keys`."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Names, list_names
from adapterctl.containers.sources import Source
from adapterctl.dialects.registry import WRITABLE
from adapterctl.errors import UsageError

_BY_HAND = "Renaming by hand"


@dataclass(frozen=True)
class RemapKeysOptions(shared.WriterOptions, shared.ReaderOptions):
    source: Annotated[Source, Flag("An adapter, a folder of adapters, or any checkpoint.", "SOURCE")]
    _: KW_ONLY
    base: shared.BaseModel = None
    to: Annotated[str | None, Flag("Convert to this dialect.", choices=WRITABLE)] = None
    fold_scale: Annotated[
        bool, Flag("Multiply each module's scale into B, so that alpha equals the rank.")
    ] = False
    drop_frozen: Annotated[
        bool, Flag("Leave out the tensors that were saved whole and are equal to the base's.")
    ] = False
    experts: Annotated[
        str | None,
        Flag("Store the updates of a mixture of experts in this layout.", choices=("fused", "per-expert")),
    ] = None
    peft_version: Annotated[
        str | None, Flag("Write a config that this release of peft loads.", "VERSION")
    ] = None
    strip_prefix: Annotated[
        str | None, Flag("Remove these leading segments of each key.", "PREFIX", _BY_HAND)
    ] = None
    add_prefix: Annotated[
        str | None,
        Flag("Put these segments before every key, or in the place of --strip-prefix.", "PREFIX", _BY_HAND),
    ] = None
    rename: Annotated[
        Names | dict[str, str], Flag("Replace every match in each key.", "REGEX=TEXT", _BY_HAND, repeats=True)
    ] = ()
    rules: Annotated[Source | None, Flag("Apply the steps in this JSON or YAML file.", "FILE", _BY_HAND)] = (
        None
    )
    unwrap: Annotated[bool, Flag("Rename X.base_layer.weight to X.weight.", panel=_BY_HAND)] = False
    wrap: Annotated[
        bool, Flag("Rename X.weight to X.base_layer.weight, where X is a target.", panel=_BY_HAND)
    ] = False
    set_header: Annotated[
        Names | dict[str, str], Flag("Set this entry of the header.", "KEY=VALUE", _BY_HAND, repeats=True)
    ] = ()
    drop_header: Annotated[
        Names, Flag("Remove the header's entries that match.", "GLOB", _BY_HAND, repeats=True)
    ] = ()
    dtype: shared.Dtype = None
    max_shard_size: shared.MaxShardSize = None

    def validate(self) -> None:
        if self.wrap and self.unwrap:
            raise UsageError("--wrap and --unwrap undo each other", hint="Use one of them.")
        for key, text in parse_entries(self.set_header).items():
            if re.search(r"[\ud800-\udfff]", key + text):  # No loader would open such a header.
                raise UsageError(f"--set-header {key!a} is not UTF-8", hint="Pass the text in that encoding.")


def parse_entries(given: Names | dict[str, str]) -> dict[str, str]:
    if isinstance(given, dict):
        return {str(key): str(text) for key, text in given.items()}
    pairs = [entry.partition("=") for entry in list_names(given)]
    if odd := ["".join(pair) for pair in pairs if not (pair[0] and pair[1])]:
        raise UsageError(f"--set-header {odd[0]} is not an entry", hint="Write it as modelspec.title=Ink.")
    return {key: text for key, _, text in pairs}
