"""The containers that adapterctl knows. Every list of suffixes comes from here."""

from adapterctl.containers.checkpoint import Container
from adapterctl.containers.gguf import Gguf
from adapterctl.containers.safetensors import Safetensors
from adapterctl.containers.torch_files import Torch

CONTAINERS: list[Container] = [Safetensors(), Torch(), Gguf()]
"""A folder that holds its weights in several of these is read in the first."""


def register(container: Container) -> None:
    CONTAINERS.append(container)


def find_by_name(file_name: str) -> Container | None:
    """The container in which a file of this name is written."""
    return next((one for one in CONTAINERS if file_name.lower().endswith(one.suffixes[0])), None)


def list_suffixes(with_exports: bool = False) -> tuple[str, ...]:
    """The suffixes of weight files. Only `with_exports` do they include files that hold their own config."""
    chosen = [container for container in CONTAINERS if with_exports or not container.is_self_contained]
    return tuple(suffix for container in chosen for suffix in container.suffixes + container.loose_suffixes)


def is_export(name: str) -> bool:
    """Whether a file of this name holds its own config."""
    return any(one.is_self_contained and name.lower().endswith(one.suffixes) for one in CONTAINERS)


def list_standard_names(stems: tuple[str, ...]) -> list[str]:
    """The weight files and indexes that loaders look for, in the order in which they do."""
    suffixes = [suffix for one in CONTAINERS if not one.is_self_contained for suffix in one.suffixes]
    return [stem + suffix + index for stem in stems for suffix in suffixes for index in ("", ".index.json")]
