"""Loading an adapter with peft, strictly: peft itself only warns of keys that do not fit."""

import copy

import peft
import torch
from safetensors.torch import load_file, save_file


def load_strictly(model, folder):
    """A peft model on a copy of `model`, having checked that no key is missing and none is left over."""
    config = peft.PeftConfig.from_pretrained(folder)
    model_class = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)
    torch.manual_seed(99)  # Whatever is not loaded then differs from the trained values.
    wrapped = model_class(copy.deepcopy(model), config)
    result = wrapped.load_adapter(folder, "default")
    assert not result.missing_keys and not result.unexpected_keys, result
    return wrapped.eval()


def rewrite_keys(folder, rename, file_name="adapter_model.safetensors"):
    tensors = {rename(key): tensor.clone() for key, tensor in load_file(folder / file_name).items()}
    save_file(tensors, folder / file_name, {"format": "pt"})
    return folder


def delta_weights(wrapped):
    """Each module's update as peft computes it, by the module's name."""
    return {
        name.removeprefix("base_model.model."): module.get_delta_weight("default")
        for name, module in wrapped.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
