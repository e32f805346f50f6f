"""What a launcher (`deepspeed`, `torchrun`) tells a process through its environment."""

from __future__ import annotations

import os
from typing import NamedTuple

from adapterctl.errors import AdapterctlError, Code


class Launch(NamedTuple):
    process: int
    size: int


def find_launch() -> Launch | None:
    """None unless this process is one of several."""
    process, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if not (process.isdecimal() and size.isdecimal() and os.environ.get("MASTER_ADDR")):
        return None
    return Launch(int(process), int(size)) if int(size) > max(1, int(process)) else None


def interrupted(signal_number: int) -> AdapterctlError:
    error = AdapterctlError("interrupted", code=Code.INTERRUPTED)
    error.exit_code = 128 + signal_number
    return error
