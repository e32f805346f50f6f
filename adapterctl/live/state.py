"""The state of a live model's adapters, and of its base without them."""

from collections.abc import Iterator, Mapping
from typing import Literal

from torch import Tensor
from torch.nn import Module, Parameter

from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.integrations.adapters import choose_adapter, collect_adapter_tensors
from adapterctl.integrations.tensors import (
    gather_whole,
    is_first_process,
    is_partitioned,
    require_fit,
    require_tied_alike,
    require_writable,
    set_values,
    whole_copies,
)
from adapterctl.integrations.wrappers import find_engine, make_plain_view, require_unmerged, state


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

    if bias not in (None, "none", "all", "lora_only"):
        raise UsageError(f"bias={bias!r} is not known", hint="Use 'none', 'all' or 'lora_only'.")
    tensors = collect_adapter_tensors(model, choose_adapter(model, adapter_name), bias)
    return whole_copies(tensors, keep=is_first_process() or not rank0_only)


def base_named_parameters(model: Module) -> Iterator[tuple[str, Parameter]]:
    """The base's own parameters, named as without peft. Partitioned ones are not gathered."""

    yield from make_plain_view(model, keep_peft=False).named_parameters()


def base_named_buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    """The base's own buffers, named as without peft."""

    yield from make_plain_view(model, keep_peft=False).named_buffers()


def base_state_dict(model: Module, *, rank0_only: bool = False) -> dict[str, Tensor]:
    """The state dict that the base would have without peft.

    As in torch, the values share memory with the model, but partitioned ones are whole copies on the CPU.
    With `rank0_only`, other processes take part and get an empty dict.
    """

    require_unmerged(model)
    return gather_whole(state(model, keep_peft=False), keep=is_first_process() or not rank0_only)


def load_base_state_dict(model: Module, state_dict: Mapping[str, Tensor], *, assign: bool = False) -> None:
    """Load the base's tensors by their plain names, and leave the adapters as they are.

    Every tensor must be given and must fit, or nothing changes; tied weights need only one of their names.
    `assign` takes the given tensors in place of copying from them, as in torch, and keeps ties. Tensors that
    DeepSpeed manages cannot be replaced, so they are always copied.
    """

    require_unmerged(model)
    view = make_plain_view(model, keep_peft=False)
    targets = view.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*view.parameters(), *view.buffers())}
    if derived := [name for name, tensor in targets.items() if id(tensor) not in own]:
        raise UnsupportedError(
            "the base's state holds more than parameters and buffers, as a quantized model's does",
            code=Code.QUANTIZED_BASE,
            details=derived,
            hint="Load the base from its files again.",
        )
    require_fit(
        "the state dict", {name: tuple(value.shape) for name, value in state_dict.items()}, targets, targets
    )
    require_tied_alike("the state dict", state_dict, targets)
    in_engine = find_engine(model) is not None
    replaced = {
        id(old): Parameter(new.detach(), old.requires_grad) if isinstance(old, Parameter) else new
        for old, new in ((targets[name], state_dict[name]) for name in state_dict if assign and not in_engine)
        if not is_partitioned(old) and not hasattr(old, "_hp_mapping")
    }
    copied = {
        name: targets[name] for name in targets if name in state_dict and id(targets[name]) not in replaced
    }
    require_writable(model, copied)
    set_values(model, copied, state_dict)
    for name, old in targets.items():
        if id(old) in replaced:
            owner, _, attribute = name.rpartition(".")
            setattr(view.get_submodule(owner), attribute, replaced[id(old)])
