"""A model without its wrappers, and the state of its adapters and its base, also in checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from adapterctl.commands.options import list_names
from adapterctl.errors import UsageError

if TYPE_CHECKING:
    from accelerate import Accelerator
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
    from adapterctl.integrations.adapters import choose_adapter, collect_adapter_tensors
    from adapterctl.integrations.tensors import is_first_process, whole_copies

    if bias not in (None, "none", "all", "lora_only"):
        raise UsageError(f"bias={bias!r} is not known", hint="Use 'none', 'all' or 'lora_only'.")
    tensors = collect_adapter_tensors(model, choose_adapter(model, adapter_name), bias)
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
    from adapterctl.integrations.tensors import gather_whole, is_first_process
    from adapterctl.integrations.wrappers import require_unmerged, state

    require_unmerged(model)
    return gather_whole(state(model, keep_peft=False), keep=is_first_process() or not rank0_only)


def load_base_state_dict(model: Module, state_dict: Mapping[str, Tensor], *, assign: bool = False) -> None:
    """Load the base's tensors by their plain names, and leave the adapters as they are.

    Every tensor must be given and must fit, or nothing changes; tied weights need only one of their names.
    `assign` takes the given tensors in place of copying from them, as in torch, and keeps ties. Tensors that
    DeepSpeed manages cannot be replaced, so they are always copied.
    """
    from adapterctl.integrations.tensors import load_base_state

    load_base_state(model, state_dict, assign)


class AdapterHooks:
    """What `register_adapter_hooks` returns."""

    def __init__(self, undo: Sequence[Callable[[], object]]) -> None:
        self._undo = list(undo)

    def remove(self) -> None:
        """Have the accelerator save and load whole models again."""
        while self._undo:
            self._undo.pop()()


def register_adapter_hooks(
    accelerator: Accelerator,
    models: Module | Mapping[str, Module],
    *,
    adapter_names: Sequence[str] | None = None,
    layout: Literal["peft", "diffusers"] = "peft",
) -> AdapterHooks:
    """Make `save_state` and `load_state` keep each adapter in a subfolder of its name, and no whole model.

    `models` is one model, or a pipeline's by component, as in `{"unet": …, "text_encoder": …}`. Saving or
    loading raises if the accelerator has prepared any other. `adapter_names` defaults to all adapters.
    Under fp16, trainable parameters are raised to float32, so call this before `accelerator.prepare`.
    """
    from adapterctl.integrations.checkpoints import Checkpoints

    names = None if adapter_names is None else list_names(adapter_names)
    return AdapterHooks(Checkpoints(accelerator, models, names, layout).register())
