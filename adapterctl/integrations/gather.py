"""Whole values of parameters that ZeRO-3 may have partitioned. Plain tensors pass through untouched.

Gathering is collective: every process must make the same calls, with the same parameters in the same order.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping

import torch

from adapterctl.errors import missing_extra

GROUP_BYTES = 256 << 20


def start_deepspeed() -> None:
    """Have DeepSpeed join the process group, or create the launcher's. Needs no compiler."""
    try:
        import deepspeed
    except ImportError:
        raise missing_extra("deepspeed", "partitioning a model between processes") from None

    # On a CPU, DeepSpeed would compile a shared-memory all-reduce that only inference uses.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(verbose=False)


def is_partitioned(tensor: torch.Tensor) -> bool:
    """Whether ZeRO-3 manages `tensor`, even if it is gathered just now."""
    return hasattr(tensor, "ds_id")


def full_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)


@contextlib.contextmanager
def gathered(tensors: Iterable[torch.Tensor], modifier_rank: int | None = None) -> Iterator[None]:
    """Inside the block, `tensors` hold their whole values.

    Changes to a partitioned parameter are lost at the end, unless `modifier_rank` names the process whose
    values to keep. Parameters that an outer block has gathered are left to it.
    """
    pending = [t for t in tensors if is_partitioned(t) and not getattr(t, "_adapterctl_gathered", False)]
    with contextlib.ExitStack() as stack:
        # One collective carries one type.
        for dtype in dict.fromkeys(parameter.dtype for parameter in pending):
            from deepspeed import zero

            alike = [parameter for parameter in pending if parameter.dtype == dtype]
            stack.enter_context(zero.GatheredParameters(alike, modifier_rank=modifier_rank))
        try:
            for parameter in pending:
                parameter._adapterctl_gathered = True
            yield
        finally:
            for parameter in pending:
                parameter._adapterctl_gathered = False


def group_by_size(
    tensors: Mapping[str, torch.Tensor], limit: int = GROUP_BYTES
) -> list[dict[str, torch.Tensor]]:
    """`tensors` in order, cut into groups of at most `limit` bytes when whole. A larger tensor is alone."""
    groups: list[dict[str, torch.Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        own = math.prod(full_shape(tensor)) * tensor.element_size()
        if not groups or size + own > limit:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += own
    return groups


def whole_copies(
    tensors: Mapping[str, torch.Tensor], keep: bool = True, limit: int = GROUP_BYTES
) -> dict[str, torch.Tensor]:
    """A copy of each tensor on the CPU. A process that passes `keep=False` takes part and gets nothing."""
    copies = {}
    for group in group_by_size(tensors, limit):
        with gathered(group.values()):
            for name, tensor in group.items() if keep else ():
                copies[name] = tensor.detach().to("cpu", copy=True).contiguous()
    return copies
