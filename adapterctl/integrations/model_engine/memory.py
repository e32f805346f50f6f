"""Where the model engine keeps the base's weights until a layer needs them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping

import torch

from adapterctl.execution.distributed.group import Group
from adapterctl.integrations.gather import gathered, start_deepspeed
from adapterctl.integrations.tensors import to_torch
from adapterctl.tensors.ref import TensorRef

Values = dict[str, torch.Tensor]


class LayerMemory:
    """Leaves them in their files."""

    def read(self, tensors: Mapping[str, TensorRef], keep: bool = True) -> Values:
        """Float32 copies, for a caller that wants to `keep` them."""
        _return_free_memory()
        return {name: to_torch(tensor).float() for name, tensor in tensors.items() if keep}


class PartitionedMemory(LayerMemory):
    """ZeRO-3: process 0 reads a weight once, when it is first needed, and each process holds a slice of it.

    All processes must read the same tensors in the same order.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._parameters: dict[TensorRef, torch.nn.Parameter] = {}
        group.barrier()
        start_deepspeed()

    def read(self, tensors: Mapping[str, TensorRef], keep: bool = True) -> Values:
        _return_free_memory()
        self._partition([t for t in dict.fromkeys(tensors.values()) if t not in self._parameters])
        # A wait inside DeepSpeed cannot be interrupted, so no process goes in until all are about to.
        self._group.barrier()
        parameters = {name: self._parameters[tensor] for name, tensor in tensors.items()}
        with gathered(parameters.values()):
            return {
                name: parameter.detach().to("cpu", torch.float32, copy=True)
                for name, parameter in parameters.items()
                if keep
            }

    def _partition(self, tensors: list[TensorRef]) -> None:
        if not tensors:
            return
        from deepspeed import zero

        layer = torch.nn.ParameterList(
            torch.nn.Parameter(self._on_first_rank(tensor), requires_grad=False) for tensor in tensors
        )
        self._group.barrier()
        zero.Init(module=layer, mem_efficient_linear=False)
        self._parameters.update(zip(tensors, layer, strict=True))

    def _on_first_rank(self, tensor: TensorRef) -> torch.Tensor:
        """DeepSpeed broadcasts process 0's values."""
        if not self._group.is_first:
            return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name))
        return to_torch(tensor)


def _return_free_memory() -> None:
    """glibc keeps the hole that each freed layer leaves between the adapter's small tensors."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
