"""accelerate checkpoints that hold the adapters and not the models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from adapterctl.commands.options import list_names

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.nn import Module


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
    from adapterctl.integrations.training.checkpoints import Checkpoints

    names = None if adapter_names is None else list_names(adapter_names)
    return AdapterHooks(Checkpoints(accelerator, models, names, layout).register())
