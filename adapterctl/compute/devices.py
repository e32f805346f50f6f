"""`--device`: where tiles are computed."""

from __future__ import annotations

import re

from adapterctl.compute.cpu import Cpu
from adapterctl.errors import UsageError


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
