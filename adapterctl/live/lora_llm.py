"""A multimodal fine-tune: LoRA on the language model, with the tower and the aligner trained whole."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from adapterctl.adapter.names import PEFT_PREFIX
from adapterctl.dialects.common import ReadOptions
from adapterctl.dialects.companions import VIT_NAME
from adapterctl.errors import InputError, UsageError
from adapterctl.execution.destination import Destination
from adapterctl.operations.inputs import listed, open_adapter
from adapterctl.operations.report import operation

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel
    from torch.nn import Module


def prepare_lora_llm(
    model: Module,
    config: LoraConfig | None = None,
    *,
    vision_prefixes: Sequence[str] = (),
    aligner_prefixes: Sequence[str] = (),
) -> PeftModel:
    """Put LoRA on the language model's linear layers, and make the towers and aligners trainable.

    `config.target_modules` chooses among those layers; by default it is all but the output head. The prefixes
    are needed only where the family is not recognised. As with peft, `model` is changed in place. The result
    is not in DDP or compiled, even if `model` was: wrap it afterwards.
    """
    from adapterctl.runtime.multimodal import add_language_lora, bare_base

    return add_language_lora(bare_base(model), config, listed(vision_prefixes), listed(aligner_prefixes))


@operation
def save_lora_llm(model: Module, output: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a PEFT folder, with the parameters that are trained whole in `vit.safetensors`.

    Rank 0 writes it, whole or not at all. `force` replaces an earlier save, but never a folder that holds
    optimizer state.
    """
    from adapterctl.runtime import adapters, multimodal, saving

    destination = Destination(output, force)
    name = adapters.chosen_name(model, None)
    whole = multimodal.with_buffers(model, multimodal.trained_whole(model, name))
    if not whole:
        raise UsageError(
            f"the model trains nothing but its adapter, so there is no {VIT_NAME} to write",
            code="no-tower",
            hint="Make the model with prepare_lora_llm, or save it with peft.",
        )
    writes = saving.is_first_rank()
    files = adapters.as_peft_files(
        saving.to_write(adapters.resumable_tensors(model, name), writes), adapters.config_values(model, name)
    )
    files.companions[VIT_NAME] = saving.to_write({PEFT_PREFIX + n: t for n, t in whole.items()}, writes)
    with saving.in_step([model]):
        if writes:
            saving.write_folder(destination, {"": files})


@operation
def load_lora_llm(model: Module, source: str | os.PathLike[str], *, revision: str | None = None) -> Module:
    """Load an adapter and its `vit.safetensors`, ready to train on.

    A prepared model, wrapped or not, is loaded in place and returned; DeepSpeed's float32 master weights are
    set too. A plain base gets the adapter of the saved config, and the result is as from `prepare_lora_llm`.
    """
    from adapterctl.runtime import adapters, multimodal, restoring, saving

    with saving.in_step([model]):
        adapter = open_adapter(source, ReadOptions(), revision)
        name = adapters.chosen_name(model, None) if adapters.configs(model) else None
        stored = restoring.stored_for(model, adapter, name)
        if not stored.beside:
            raise InputError(
                f"{adapter.label} has no {VIT_NAME}, so the tower would keep the values it has",
                code="no-tower",
                hint="`adapterctl split-vit` makes one from a full checkpoint of the run.",
            )
    if name is None:
        name = "default"
        model = adapters.add_layers(
            multimodal.bare_base(model), name, stored.config.values, stored.label, True
        )
    with saving.in_step([model]):
        load = restoring.restoration(model, name, stored, also=multimodal.trained_whole(model, name))
        whole = stored.beside.intersection(load.in_base)
        multimodal.require_trainable(model, whole)
    load.apply()
    multimodal.train_whole(model, whole)
    return model
