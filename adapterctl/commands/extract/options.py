"""The options of `extract`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Source
from adapterctl.commands.ranks import RankOptions
from adapterctl.dialects.registry import READABLE
from adapterctl.errors import UsageError

_FOR_ADAPTERS = ("bias", "base_out", "adapter_name", "alpha", "config")


@dataclass(frozen=True)
class ExtractOptions(RankOptions):
    source: Annotated[
        Source, Flag("A training checkpoint, a ZeRO or DCP folder, or a tuned model.", "SOURCE")
    ]
    _: KW_ONLY
    tag: shared.Tag = None
    bias: Annotated[
        str | None,
        Flag(
            "Take these biases of the base. The default is the trained ones.",
            choices=("none", "all", "lora_only"),
        ),
    ] = None
    base_out: Annotated[
        Source | None, Flag("Also write the unwrapped base model here.", "DIR", is_output=True)
    ] = None
    base: shared.BaseModel = None
    embeddings: Annotated[
        str,
        Flag(
            "Store a changed embedding and head as lora factors, or whole. "
            "The default, auto, stores them whole if they are tied.",
            choices=("auto", "lora", "whole"),
        ),
    ] = "auto"
    to: Annotated[
        str | None,
        Flag("Write this dialect. The default is peft, and diffusers for a pipeline.", choices=READABLE),
    ] = None
    factors_only: Annotated[bool, Flag("Leave out the changes of norms, biases and other whole tensors.")] = (
        False
    )
    max_shard_size: shared.MaxShardSize = None

    def validate(self) -> None:
        super().validate()
        if not self.goal:
            if self.to not in (None, "peft") or self.factors_only:
                raise UsageError(
                    "--to and --factors-only apply to two full models",
                    hint="Add --base, and --rank or --keep. `adapterctl remap-keys` converts an adapter.",
                )
            if self.embeddings != "auto":
                raise UsageError(
                    "--embeddings applies to two full models", hint="Add --base, and --rank or --keep."
                )
        elif self.base is None:
            raise UsageError(
                "--rank and --keep factorise the difference between two models",
                hint="Pass the untuned model with --base. `adapterctl resize` lowers an adapter's rank.",
            )
        elif given := [name.replace("_", "-") for name in _FOR_ADAPTERS if getattr(self, name) is not None]:
            raise UsageError(
                f"--{given[0]} is for a checkpoint that holds an adapter, "
                "and --rank and --keep are for two plain models",
                hint="Drop one or the other.",
            )
