"""Whether a model will fit in memory, found out before it is loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import AdapterctlError, Code
from adapterctl.text import human_size

_HEADROOM = 1.25
"""For activations, and for the tensors that are being converted while a model loads."""


def choose_precision(groups: Sequence[Sequence[Checkpoint]], device: str) -> str:
    """float32 if it fits, so that stored values alone tell models apart. A group is loaded together."""
    free = count_free_bytes(device)
    for dtype, width in (("float32", 4), ("bfloat16", 2)):
        need, label = max((_count_bytes(group, width), group[0].label) for group in groups)
        if need <= free:
            return dtype
    raise AdapterctlError(
        f"{label} needs about {human_size(need)} to run, and {device} has {human_size(free)} free",
        code=Code.OUT_OF_MEMORY,
        hint="Choose a larger --device, or leave out --run: the audit of the weights needs little memory.",
    )


def count_free_bytes(device: str) -> int:
    if device != "cpu":
        return int(torch.cuda.mem_get_info(device)[0])
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    return max(free, 0)


def _count_bytes(group: Sequence[Checkpoint], width: int) -> float:
    tensors = (tensor for checkpoint in group for tensor in checkpoint.tensors.values())
    return _HEADROOM * sum(t.numel * width if t.dtype.is_float else t.nbytes for t in tensors)
