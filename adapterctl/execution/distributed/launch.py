"""What a launcher (`deepspeed`, `torchrun`) tells a process through its environment."""

from __future__ import annotations

import os
from typing import NamedTuple

from adapterctl.errors import AdapterctlError, Code


class Launch(NamedTuple):
    rank: int
    size: int


def find_launch() -> Launch | None:
    """None unless this process is one of several ranks."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if not (rank.isdecimal() and size.isdecimal() and os.environ.get("MASTER_ADDR")):
        return None
    return Launch(int(rank), int(size)) if int(size) > max(1, int(rank)) else None


def interrupted(signal_number: int) -> AdapterctlError:
    error = AdapterctlError(Code.INTERRUPTED, code=Code.INTERRUPTED)
    error.exit_code = 128 + signal_number
    return error
