"""The options of `inspect`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Source


@dataclass(frozen=True)
class InspectOptions(shared.ReaderOptions):
    path: Annotated[Source, Flag("An adapter, a model, a run or a folder of LoRA files.", "PATH")]
    _: KW_ONLY
    base: shared.BaseModel = None
    keys: Annotated[bool, Flag("List every tensor.")] = False
    stats: Annotated[bool, Flag("Read the values, and show the size of each module's update.")] = False
