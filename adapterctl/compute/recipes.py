"""From a step to its bytes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.devices import open_device
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import merged_bytes
from adapterctl.compute.quantized.merging import quantized_bytes
from adapterctl.errors import Code, InputError
from adapterctl.plan.quantizing import Quantize
from adapterctl.plan.steps import Copy, Merge, Step

_COPY_BYTES = 1 << 22


class Piece(NamedTuple):
    slot: int
    offset: int
    data: memoryview
    """Valid until the next piece."""


class Worker:
    """One thread's means of running recipes. numpy is imported when the first step needs it."""

    def __init__(self, device: str = "cpu") -> None:
        self._device_name = device
        self._device: Cpu | None = None
        self._buffer: memoryview | None = None
        self.measures: dict[str, Measure] = {}

    @property
    def device(self) -> Cpu:
        self._device = self._device or open_device(self._device_name)
        return self._device

    @property
    def buffer(self) -> memoryview:
        self._buffer = self._buffer or memoryview(bytearray(_COPY_BYTES))
        return self._buffer

    def pieces(self, step: Step) -> Iterator[Piece]:
        _keep_freed_memory()
        recipe = step.recipe
        if isinstance(recipe, Copy):
            yield from self._copied(step, recipe)
            return
        measure = self.measures[step.name] = Measure()
        if isinstance(recipe, Merge):
            for offset, data in merged_bytes(step.name, recipe, self.device, measure):
                yield Piece(0, offset, data)
        elif isinstance(recipe, Quantize):
            for piece in quantized_bytes(step.name, recipe, self.device, measure):
                yield Piece(*piece)
        else:
            raise TypeError(f"no arithmetic for {recipe!r}")

    def _copied(self, step: Step, recipe: Copy) -> Iterator[Piece]:
        size = recipe.tensor.nbytes
        for offset in range(0, size, _COPY_BYTES):
            data = self.buffer[: size - offset]
            try:
                recipe.tensor.read_into(data, offset)
            except InputError as error:
                if error.code == Code.OVERFLOW:
                    error.message = f"{step.name}: {error.message}"
                raise
            yield Piece(0, offset, data)


@functools.cache
def _keep_freed_memory() -> None:
    """Free one large block, after which glibc keeps smaller ones for reuse.

    Otherwise each tile's temporary arrays go back to the kernel, and page faults double the time to decode.
    """
    bytes(8 << 20)
