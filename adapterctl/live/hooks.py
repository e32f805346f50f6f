"""The hooks by which accelerate saves and loads named adapters in place of whole models."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from adapterctl.adapters.adapter import Adapter
from adapterctl.checks.faults import require_sound
from adapterctl.commands.options import list_names
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import open_checkpoint
from adapterctl.dialects.dialect import ReadOptions, Spelled, WriteOptions
from adapterctl.dialects.diffusion import diffusers
from adapterctl.dialects.diffusion import names as standard_names
from adapterctl.dialects.peft.reader import PEFT
from adapterctl.dialects.registry import read_adapter
from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.integrations.adapters import (
    Restoration,
    collect_resumable_tensors,
    configs,
    export_config,
    make_peft_files,
    prepare_restoration,
    read_stored,
    write_adapters,
)
from adapterctl.integrations.tensors import full_shape, gather_for_writing, keep_in_step
from adapterctl.integrations.wrappers import is_bound_to_training, state, unwrap
from adapterctl.storage.files import close_thread_files
from adapterctl.storage.names import ADAPTER_CONFIG
from adapterctl.tensors import F32, TensorRef, views
from adapterctl.text import counted

if TYPE_CHECKING:
    from accelerate import Accelerator

# DeepSpeed writes its own checkpoint before any hook runs. These keep the frozen weights out of it.
_LEAN_DEEPSPEED = {
    "save_state": {"exclude_frozen_parameters": True},
    "load_state": {"load_module_strict": False},
}


def register_adapter_hooks(
    accelerator: Accelerator,
    models: torch.nn.Module | Mapping[str, torch.nn.Module],
    *,
    adapter_names: Sequence[str] | None = None,
    layout: Literal["peft", "diffusers"] = "peft",
) -> AdapterHooks:
    """Make `save_state` and `load_state` keep each adapter in a subfolder of its name, and no whole model.

    `models` is one model, or a pipeline's by component, as in `{"unet": …, "text_encoder": …}`. Saving or
    loading raises if the accelerator has prepared any other. `adapter_names` defaults to all adapters.
    Under fp16, trainable parameters are raised to float32, so call this before `accelerator.prepare`.
    """

    return AdapterHooks(accelerator, models, adapter_names, layout)


class AdapterHooks:
    """What `register_adapter_hooks` returns."""

    def __init__(
        self,
        accelerator: Any,
        models: torch.nn.Module | Mapping[str, torch.nn.Module],
        names: Sequence[str] | None,
        layout: str,
    ) -> None:
        self._accelerator, self._layout = accelerator, layout
        self._backend = accelerator.distributed_type.value
        self._models = _name_models(models, layout)
        self._asked = None if names is None else list_names(names)
        if self._backend in ("FSDP", "MEGATRON_LM"):
            raise UnsupportedError(
                f"under {self._backend}, accelerate saves the whole model before any hook runs",
                code=Code.UNSUPPORTED_SHARDING,
                hint="Run `adapterctl extract` on its checkpoints.",
            )
        # Fail now on what would fail at the first checkpoint.
        self._spell_adapters(lambda tensors: {k: views.zeros(F32, full_shape(t)) for k, t in tensors.items()})

        self._raise_to_float32()
        self._undo = [
            accelerator.register_save_state_pre_hook(self._save).remove,
            accelerator.register_load_state_pre_hook(self._load).remove,
        ]
        for method, defaults in _LEAN_DEEPSPEED.items() if self._backend == "DEEPSPEED" else ():
            original = getattr(accelerator, method)
            setattr(accelerator, method, functools.partial(original, **defaults))
            self._undo.append(functools.partial(setattr, accelerator, method, original))

    def remove(self) -> None:
        """Have the accelerator save and load whole models again."""
        while self._undo:
            self._undo.pop()()

    def _save(self, prepared: list[torch.nn.Module], weights: list[Any], folder: str) -> None:
        self._require_expected(prepared)
        accelerator = self._accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        spelled = self._spell_adapters(functools.partial(gather_for_writing, writes=writes), spell=writes)
        with keep_in_step(self._models.values()):
            for name, files in spelled.items():
                write_adapters(Destination(Path(folder, name), force=True), files)
        weights.clear()

    def _load(self, prepared: list[torch.nn.Module], folder: str) -> None:
        self._require_expected(prepared)
        try:
            with keep_in_step(self._models.values()):
                loads = [
                    load
                    for name in self._list_names()
                    for load in self._prepare_loads(name, Path(folder, name))
                ]
            for load in loads:
                load.apply()
        finally:
            close_thread_files()
        prepared.clear()

    def _prepare_loads(self, name: str, folder: Path) -> list[Restoration]:
        if not folder.is_dir():
            raise InputError(
                f"{folder.parent} has no subfolder for the adapter {name}",
                code=Code.NOT_FOUND,
                hint="The save did not finish, or was made with other adapters.",
            )
        holders = self._find_holders(name)
        parts = _read_folder(folder, list(holders), self._layout)
        return [
            prepare_restoration(model, name, read_stored(model, parts[component], name))
            for component, model in holders.items()
        ]

    def _spell_adapters(
        self, take: Callable[[dict[str, torch.Tensor]], dict[str, TensorRef]], spell: bool = True
    ) -> dict[str, dict[str, Spelled]]:
        """Each adapter's files. A process that does not `spell` them still has to `take` their tensors."""
        held = {
            name: {c: collect_resumable_tensors(model, name) for c, model in self._find_holders(name).items()}
            for name in self._list_names()
        }
        self._require_all_saved(
            {id(t) for parts in held.values() for p in parts.values() for t in p.values()}
        )
        taken = {
            name: {
                c: make_peft_files(take(tensors), export_config(self._models[c], name))
                for c, tensors in parts.items()
            }
            for name, parts in held.items()
        }
        return {name: _spell_folder(name, parts, self._layout) for name, parts in taken.items() if spell}

    def _list_names(self) -> list[str]:
        present = list(dict.fromkeys(name for model in self._models.values() for name in configs(model)))
        names = present if self._asked is None else list(self._asked)
        if not names or not set(names) <= set(present):
            raise UsageError(
                f"no model has an adapter{''.join(f' named {n}' for n in names if n not in present)}",
                code=Code.ADAPTER_NAME,
                details=present,
                hint="Add the adapters before registering the hooks.",
            )
        if unusable := [name for name in names if Path(name).name != name]:
            raise UsageError(f"the adapter name {unusable[0]} cannot name a folder", code=Code.ADAPTER_NAME)
        return names

    def _find_holders(self, name: str) -> dict[str, torch.nn.Module]:
        return {component: model for component, model in self._models.items() if name in configs(model)}

    def _require_expected(self, prepared: Sequence[torch.nn.Module]) -> None:
        expected = {id(unwrap(model, keep_peft=False)) for model in self._models.values()}
        bases = [unwrap(model, keep_peft=False) for model in prepared]
        if others := [type(base).__name__ for base in bases if id(base) not in expected]:
            raise UsageError(
                f"the accelerator has prepared {counted(len(others), 'model')} that the hooks do not know",
                code=Code.UNEXPECTED_MODEL,
                details=others,
                hint="Pass every prepared model to register_adapter_hooks, by component.",
            )

    def _require_all_saved(self, saved: set[int]) -> None:
        if lost := [
            name
            for model in self._models.values()
            for name, tensor in state(model, keep_peft=True).items()
            if tensor.requires_grad and id(tensor) not in saved
        ]:
            raise UsageError(
                f"the checkpoint would lack {counted(len(lost), 'trainable parameter')} outside its adapters",
                code=Code.UNSAVED_PARAMETERS,
                details=lost,
                hint="Freeze them, or list them in modules_to_save. For a tower, use save_lora_llm.",
            )

    def _raise_to_float32(self) -> None:
        """Widen the adapters, as torch's gradient scaler refuses float16. DeepSpeed has float32 copies."""
        if self._accelerator.mixed_precision != "fp16" or self._backend == "DEEPSPEED":
            return
        for name in self._list_names():
            for model in self._find_holders(name).values():
                # Adapters that are frozen now may take turns with the others.
                tensors = collect_resumable_tensors(model, name).values()
                narrow = [t for t in tensors if isinstance(t, torch.nn.Parameter) and t.element_size() == 2]
                if narrow and any(map(is_bound_to_training, self._accelerator._models)):
                    raise UsageError(
                        "DDP has taken the adapters in half precision, so they cannot be raised to float32",
                        hint="Register the hooks before accelerator.prepare.",
                    )
                for parameter in narrow:
                    parameter.data = parameter.data.float()


def _name_models(
    models: torch.nn.Module | Mapping[str, torch.nn.Module], layout: str
) -> dict[str, torch.nn.Module]:
    """The models by component. A lone one is "" in PEFT's layout, and the denoiser in diffusers'."""
    if layout not in ("peft", "diffusers"):
        raise UsageError(f"layout={layout!r} is not known", hint="Use 'peft' or 'diffusers'.")
    if isinstance(models, Mapping):
        if unusable := [name for name in models if not name.isidentifier()]:
            raise UsageError(f"{unusable[0]!r} is not a component's name", hint="Use one such as 'unet'.")
        return dict(models)
    if layout == "peft":
        return {"": models}
    kind = type(unwrap(models, keep_peft=False)).__name__
    component = "unet" if "UNet" in kind else "transformer" if "Transformer" in kind else None
    if component is None:
        raise UsageError(
            f"it is not known which component of a pipeline a {kind} is",
            hint="Pass it by name, as in {'text_encoder': model}.",
        )
    return {component: models}


def _spell_folder(name: str, parts: Mapping[str, Spelled], layout: str) -> dict[str, Spelled]:
    """The files of the adapter `name`, by their places in its folder."""
    if layout == "peft":
        return {f"{c}/" if c else "": part for c, part in parts.items()}
    adapters = {
        component: PEFT.read(
            Checkpoint(f"the adapter {name}", "memory", part.tensors), ReadOptions(config=part.config)
        )
        for component, part in parts.items()
    }
    whole = standard_names.join_components(adapters)
    require_sound(whole)
    return {"": diffusers.DIALECT.write(whole, WriteOptions())}


def _read_folder(folder: Path, names: Sequence[str], layout: str) -> dict[str, Adapter]:
    """The adapter's part for each of the components in `names`."""
    if layout == "peft":
        parts = {name: read_adapter(open_checkpoint(folder / name), ReadOptions()) for name in names}
        found = {
            inner.name for inner in folder.iterdir() if (inner / ADAPTER_CONFIG).is_file()
        } | parts.keys()
    else:
        whole = read_adapter(open_checkpoint(folder), ReadOptions())
        require_sound(whole)
        parts = whole.split_components()
        found = set(parts)
    if found != set(names):
        raise InputError(
            f"{folder} holds an adapter for {sorted(found)}, and the hooks have it on {sorted(names)}",
            code=Code.UNMATCHED,
            hint="Register the models and the layout of the run that saved it.",
        )
    return parts
