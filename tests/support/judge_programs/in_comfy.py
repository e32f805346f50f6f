"""What ComfyUI makes of a LoRA for a small Flux."""

import importlib.util
import sys
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file

for package in ("torchvision", "torchaudio", "torchsde", "av"):  # Only sampling and media need these.
    if importlib.util.find_spec(package) is None:
        sys.modules[package] = MagicMock(__spec__=importlib.util.spec_from_loader(package, None))

import comfy.cli_args  # noqa: E402

comfy.cli_args.args.cpu = True

import comfy.lora  # noqa: E402
import comfy.lora_convert  # noqa: E402
import comfy.model_patcher  # noqa: E402
import comfy.supported_models  # noqa: E402


def patch(base, sizes, lora, output):
    """Does what the Load LoRA node does, and saves the weights."""
    weights, cpu = load_file(base), torch.device("cpu")
    config = comfy.supported_models.Flux({"image_model": "flux", **sizes})
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model(weights)
    model.diffusion_model.load_state_dict(weights)
    patcher = comfy.model_patcher.ModelPatcher(model, cpu, cpu)
    names = comfy.lora.model_lora_keys_unet(model, {})
    patcher.add_patches(comfy.lora.load_lora(comfy.lora_convert.convert_lora(load_file(lora)), names))
    for key in patcher.patches:
        patcher.patch_weight_to_device(key)
    save_file({k: v.contiguous() for k, v in model.diffusion_model.state_dict().items()}, output)
