"""The worker that turns a step into its bytes, and the device that it computes on."""

import functools
import re
from collections.abc import Iterator

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import Merger, Pieces
from adapterctl.compute.rounding import Choice, choose_rounding, store_on_levels
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.plan.plan import Merge, Step
from adapterctl.tensors import np

_COPY_BYTES = 1 << 22


class Worker:
    """One thread's means of running steps."""

    def __init__(self, device: str = "cpu") -> None:
        self._device_name = device
        self.measures: dict[str, Measure] = {}

    @functools.cached_property
    def buffer(self) -> memoryview:
        return memoryview(bytearray(_COPY_BYTES))

    @functools.cached_property
    def _device(self) -> Cpu:
        return open_device(self._device_name)

    def compute_pieces(self, step: Step) -> Iterator[tuple[int, int, memoryview]]:
        """Yield the slot, the offset and the bytes of each piece. They are valid until the next."""
        keep_freed_memory()
        choice, offsets = choose_rounding(step), [0] * len(step.slots)
        for source, start, length in (step.source.spans() or [])[:1]:
            source.announce(range(start, start + length))
        for slot, data in self._merge(step, step.merge, choice) if step.merge else self._copy(step):
            if data:
                yield slot, offsets[slot], data
                offsets[slot] += len(data)

    def _merge(self, step: Step, merge: Merge, choice: Choice) -> Pieces:
        """Yield the merged bytes, and then those of the slots that are constants."""
        self.measures[step.name] = Measure(is_stochastic=choice.draws is not None)
        merger = Merger(merge, self._device, self.measures[step.name])
        with np.errstate(all="ignore"):
            if step.packing:
                yield from store_on_levels(step.name, merger, step.packing)
            elif step.encoder:
                yield from merger.store_encoded(step.name, step.encoder, *choice)
            else:
                yield from merger.store_floats(step.name, choice.draws)
        merger.measure.extend_to(step.source.numel)
        yield from ((n, memoryview(slot.source.read())) for n, slot in enumerate(step.slots) if slot.source)

    def _copy(self, step: Step) -> Pieces:
        size = step.source.nbytes
        for offset in range(0, size, _COPY_BYTES):
            data = self.buffer[: size - offset]
            try:
                step.source.read_into(data, offset)
            except InputError as error:
                if error.code == Code.OVERFLOW:
                    error.message = f"{step.name}: {error.message}"
                raise
            yield 0, data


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
