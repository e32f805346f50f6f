"""The options of `split-vit`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import WRITING, Flag, Names, Source


@dataclass(frozen=True)
class SplitVitOptions(shared.WriterOptions, shared.ReaderOptions):
    source: Annotated[Source, Flag("A training checkpoint, its shards, an adapter or a model.", "SOURCE")]
    _: KW_ONLY
    output: Annotated[Source, Flag("Write this folder.", "PATH", WRITING, "-o", is_output=True)]
    join: Annotated[bool, Flag("Do the reverse, and write one PEFT adapter that holds the tower.")] = False
    vision_prefix: Annotated[Names, Flag("Treat this module as a vision tower.", "PREFIX", repeats=True)] = ()
    aligner_prefix: Annotated[
        Names, Flag("Treat this module as the aligner (projector) of a tower.", "PREFIX", repeats=True)
    ] = ()
    base: shared.BaseModel = None
    tag: shared.Tag = None
    dtype: shared.Dtype = None
    max_shard_size: shared.MaxShardSize = None
