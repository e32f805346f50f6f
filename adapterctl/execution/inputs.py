"""The inputs of a run, which its output must not replace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.peft.writer import HEADER_CONFIG
from adapterctl.errors import InputError
from adapterctl.execution.inventory import open_files, read_leniently, take_inventory
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.storage.output import Place
from adapterctl.storage.registry import find_in_store_of, open_file
from adapterctl.storage.text import parse_json, read_json_object

_BASE_FIELDS = ("base_model_name_or_path", "model")  # peft's and mlx-lm's.


def list_stated_bases(checkpoints: Iterable[Checkpoint], config: str | None) -> Iterator[str]:
    """The bases that adapters' configs name, whether or not the run opens them. `config` is `--config`."""
    configs: list[Any] = []
    for checkpoint in checkpoints:
        if checkpoint.folder:
            configs.append(read_leniently(checkpoint.folder, ADAPTER_CONFIG))
        with contextlib.suppress(InputError):
            configs.append(parse_json(checkpoint.metadata.get(HEADER_CONFIG, "{}"), checkpoint.label))
    if config is not None:
        configs.append(read_json_object(open_file(config, ADAPTER_CONFIG)))
    for values in configs:
        if isinstance(values, dict):
            yield from (name for name in map(values.get, _BASE_FIELDS) if isinstance(name, str))


def find_places(addresses: Iterable[str], output: str) -> Iterator[Place]:
    """What lies at these addresses in the store of `output`. A folder comes with the files of its model."""
    for found in filter(None, (find_in_store_of(output, address) for address in set(addresses))):
        if found.file:
            yield from open_files(found.folder, [found.file])
        else:
            yield found.folder
            with contextlib.suppress(OSError):  # A base that is only named need not be readable.
                yield from open_files(found.folder, take_inventory(found.folder).own)
