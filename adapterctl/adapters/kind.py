"""A kind of adapter, as files store it: its keys, its config fields, and how its tensors become an update."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from adapterctl.adapters.update import Update
from adapterctl.errors import Code
from adapterctl.tensors import TensorRef

Tensors = Mapping[str, TensorRef]
"""One module's tensors, by role."""


class Settings(Protocol):
    """What a kind may ask of adapter_config.json."""

    values: dict[str, Any]
    method: str

    def rank(self, module: str) -> int: ...

    def alpha(self, module: str) -> float: ...

    def scale(self, module: str, rank: int) -> float: ...

    def matches(self, field: str, module: str) -> bool: ...

    def token_indices(self, module: str) -> tuple[int, ...] | None: ...


class ModuleFault(Exception):
    """A module's tensors are of the kind, but give no update. The reader records it, and goes on."""

    def __init__(self, code: Code, cause: str) -> None:
        self.code, self.cause = code, cause


@dataclass(frozen=True)
class Kind:
    method: str
    """peft's `peft_type`."""
    roles: tuple[str, ...]
    """The segments of a key that follow the module's name."""
    read: Callable[[str, Tensors, Settings], Update | None]
    """From a module's name and tensors. None if they are not of this kind."""
    read_kohya: Callable[[Tensors], Update | None] | None = None
    """The same at scale 1, for kohya's and LyCORIS's files, which have no config."""
    alpha_field: str | None = None
    config_fields: tuple[str, ...] = ()
    """Its own fields of the config. A field that is set and that no kind knows is refused."""
    shape_fields: tuple[str, ...] = ()
    """Those from which peft derives its tensors' shapes, so that no writer can make them up."""
    occurs_in_lora: bool = False
    """Whether files of the method LORA hold its roles."""
