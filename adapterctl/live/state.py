"""A model without its wrappers, and the state of its adapters and its base."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from adapterctl.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module, Parameter


def unwrap(model: Module, *, keep_peft: bool = True) -> Module:
    """The model inside any nesting of DDP, DataParallel, DeepSpeed, FSDP and torch.compile.

    With `keep_peft=False`, peft's model is taken off too. The base still runs its adapter layers.
    """
    from adapterctl.integrations import wrappers

    return wrappers.unwrap(model, keep_peft)


def adapter_state_dict(
    model: Module,
    adapter_name: str | None = None,
    *,
    bias: Literal["none", "all", "lora_only"] | None = None,
    rank0_only: bool = False,
) -> dict[str, Tensor]:
    """Whole copies, on the CPU, of one adapter's tensors under the keys that peft saves.

    `adapter_name` is needed where the model has several. `bias` says which of the base's biases to add, and
    defaults to the adapter's config. With `rank0_only`, other processes take part and get an empty dict.
    """
    from adapterctl.integrations.adapters import chosen_name, collect_adapter_tensors
    from adapterctl.integrations.gather import whole_copies
    from adapterctl.integrations.training.saving import is_first_process

    if bias not in (None, "none", "all", "lora_only"):
        raise UsageError(f"bias={bias!r} is not known", hint="Use 'none', 'all' or 'lora_only'.")
    tensors = collect_adapter_tensors(model, chosen_name(model, adapter_name), bias)
    return whole_copies(tensors, keep=is_first_process() or not rank0_only)


def base_named_parameters(model: Module) -> Iterator[tuple[str, Parameter]]:
    """The base's own parameters, named as without peft. Partitioned ones are not gathered."""
    from adapterctl.integrations.wrappers import make_plain_view

    yield from make_plain_view(model, keep_peft=False).named_parameters()


def base_named_buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    """The base's own buffers, named as without peft."""
    from adapterctl.integrations.wrappers import make_plain_view

    yield from make_plain_view(model, keep_peft=False).named_buffers()


def base_state_dict(model: Module, *, rank0_only: bool = False) -> dict[str, Tensor]:
    """The state dict that the base would have without peft.

    As in torch, the values share memory with the model, but partitioned ones are whole copies on the CPU.
    With `rank0_only`, other processes take part and get an empty dict.
    """
    from adapterctl.integrations.training.saving import gather_whole, is_first_process
    from adapterctl.integrations.wrappers import require_unmerged, state

    require_unmerged(model)
    return gather_whole(state(model, keep_peft=False), keep=is_first_process() or not rank0_only)


def load_base_state_dict(model: Module, state_dict: Mapping[str, Tensor], *, assign: bool = False) -> None:
    """Load the base's tensors by their plain names, and leave the adapters as they are.

    Every tensor must be given and must fit, or nothing changes; tied weights need only one of their names.
    `assign` takes the given tensors in place of copying from them, as in torch, and keeps ties. Tensors that
    DeepSpeed manages cannot be replaced, so they are always copied.
    """
    from adapterctl.integrations.training.assigning import load_base_state

    load_base_state(model, state_dict, assign)
