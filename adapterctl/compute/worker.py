"""The worker that turns a step into its bytes, and the device that it computes on."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.levels import compute_packed_bytes
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import compute_merged_bytes, compute_quantized_bytes
from adapterctl.compute.rounding import Choice, choose_rounding
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.plan.plan import Step

_COPY_BYTES = 1 << 22


class Piece(NamedTuple):
    slot: int
    offset: int
    data: memoryview
    """Valid until the next piece."""


class Worker:
    """One thread's means of running steps."""

    def __init__(self, device: str = "cpu") -> None:
        self._device_name = device
        self.measures: dict[str, Measure] = {}
        self._device: Cpu | None = None

    @functools.cached_property
    def buffer(self) -> memoryview:
        return memoryview(bytearray(_COPY_BYTES))

    def compute_pieces(self, step: Step) -> Iterator[Piece]:
        keep_freed_memory()
        draws, through = Choice() if step.packing else choose_rounding(step)
        for source, start, length in (step.source.spans() or [])[:1]:
            source.announce(range(start, start + length))
        if step.merge is None:
            yield from self._copy_source(step)
            return
        device = self._device = self._device or open_device(self._device_name)
        measure = self.measures[step.name] = Measure(is_stochastic=draws is not None)
        if step.packing:
            yield from map(
                Piece._make, compute_packed_bytes(step.name, step.merge, step.packing, device, measure)
            )
        elif step.encoder is None:
            for offset, data in compute_merged_bytes(step.name, step.merge, device, measure, draws):
                yield Piece(0, offset, data)
        else:
            pieces = compute_quantized_bytes(
                step.name, step.merge, step.encoder, device, measure, draws, through
            )
            yield from map(Piece._make, pieces)
        measure.extend_to(step.source.numel)
        for index, slot in enumerate(step.slots):
            if slot.source:
                yield Piece(index, 0, memoryview(slot.source.read()))

    def _copy_source(self, step: Step) -> Iterator[Piece]:
        size = step.source.nbytes
        for offset in range(0, size, _COPY_BYTES):
            data = self.buffer[: size - offset]
            try:
                step.source.read_into(data, offset)
            except InputError as error:
                if error.code == Code.OVERFLOW:
                    error.message = f"{step.name}: {error.message}"
                raise
            yield Piece(0, offset, data)


@functools.cache
def keep_freed_memory() -> None:
    """Free one large block, after which glibc keeps smaller ones for reuse.

    Otherwise each tile's temporary arrays go back to the kernel, and page faults double the time to decode.
    """
    bytes(8 << 20)


def check_device(name: str) -> None:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise UsageError(f"--device {name} is not known", hint="Use cpu, cuda or cuda:N.")
    if name != "cpu":
        from adapterctl.compute.cuda import require_gpu

        require_gpu(name)


def open_device(name: str) -> Cpu:
    """A device for one worker thread."""
    if name != "cpu":
        from adapterctl.compute.cuda import TorchDevice

        return TorchDevice(name)
    return Cpu()
