"""Writing live tensors from one process, and keeping the processes of a partitioned model in step."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

import torch

from adapterctl.dialects.dialect import Spelled
from adapterctl.errors import AdapterctlError, OutputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import execute
from adapterctl.integrations.gather import is_partitioned, whole_copies
from adapterctl.integrations.tensors import TorchTensor
from adapterctl.plan.plan import Plan
from adapterctl.tensors.ref import TensorRef


def is_first_process() -> bool:
    return not (_has_peers() and torch.distributed.get_rank())


def gather_whole(tensors: Mapping[str, torch.Tensor], keep: bool) -> dict[str, torch.Tensor]:
    """CPU copies of the partitioned tensors, and the others as they are. Empty without `keep`."""
    copies = whole_copies({name: t for name, t in tensors.items() if is_partitioned(t)}, keep)
    return {name: copies.get(name, tensor).detach() for name, tensor in tensors.items()} if keep else {}


def gather_for_writing(tensors: Mapping[str, torch.Tensor], writes: bool) -> dict[str, TensorRef]:
    return {name: TorchTensor(tensor) for name, tensor in gather_whole(tensors, writes).items()}


def write_folder(destination: Destination, adapters: Mapping[str, Spelled]) -> None:
    """`adapters` are by their places in the folder: empty, or ending in `/`."""
    plan = Plan([])
    for folder, files in adapters.items():
        plan.add_adapter(files, folder=folder)
    try:
        execute(plan, destination)
    except OutputError as error:
        error.hint = error.hint and error.hint.replace("--force", "force=True")
        raise


def replace_file(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write one safetensors file into a folder that another library is saving to."""
    if partitioned := [name for name, tensor in tensors.items() if is_partitioned(tensor)]:
        raise UsageError(
            f"{path} cannot be written by one process, because ZeRO-3 has partitioned its tensors",
            details=partitioned,
            hint="Pass the gathered state_dict, or call live.save_lora_llm in every process.",
        )
    plan = Plan([])
    plan.add_adapter(Spelled(os.path.basename(path), gather_for_writing(tensors, writes=True)))
    execute(plan, Destination(path, force=True))


@contextlib.contextmanager
def keep_in_step(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """If a model is partitioned, all processes leave the block together, and one's failure is raised on all.

    A process that failed alone would leave the others waiting in their next gather.
    """
    if not _has_peers() or not any(is_partitioned(p) for model in models for p in model.parameters()):
        yield
        return
    failures: list[AdapterctlError | None] = [None] * torch.distributed.get_world_size()
    try:
        yield
    except Exception as error:
        told = error if isinstance(error, AdapterctlError) else AdapterctlError(repr(error))
        torch.distributed.all_gather_object(failures, told)
        raise
    torch.distributed.all_gather_object(failures, None)
    for rank, failure in enumerate(failures):
        if failure:
            failure.message += f" (on rank {rank})"
            raise failure


def _has_peers() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())
