"""One random LoRA as each trainer would save it, and what it must do to a tiny denoiser."""

import functools
import re

import torch
from safetensors.torch import save_file

from tests.support import denoisers

_KOHYA, _PEFT = ("lora_down.weight", "lora_up.weight"), ("lora_A.weight", "lora_B.weight")
_DIFFSYNTH = ("lora_A.default.weight", "lora_B.default.weight")
RANK, ALPHA = 2, 1.0
SPELLINGS = {
    # Whether the names are native, the prefix, and the endings. kohya's endings come with an alpha.
    "sd-scripts": (True, "lora_unet_", _KOHYA),
    "ai-toolkit": (True, "diffusion_model.", _PEFT),
    "comfy": (True, "diffusion_model.", _KOHYA),
    "diffsynth": (True, "", _DIFFSYNTH),
    "behind-peft": (True, "base_model.model.diffusion_model.", _PEFT),
    "diffusers": (False, "transformer.", _PEFT),
    "onetrainer": (False, "lora_transformer_", _KOHYA),
    "lycoris": (False, "lycoris_", _KOHYA),
}
_NOT_LINEAR = re.compile(r"ff_i\.gate|_indicator")
_IN_BLOCKS = re.compile(r"(blocks|layers|refiner)\.[a-z_.]*\d")


@functools.cache
def train(name, is_native, seed=0, only_blocks=False):
    """A and B by module, and the tensors of the denoiser in diffusers once the LoRA is merged."""
    state = denoisers.pipeline(name).transformer.state_dict()
    weights = denoisers.single_file(name) if is_native else state
    only_blocks |= bool(denoisers.FAMILIES[name].lora_converter)
    generator = torch.Generator().manual_seed(seed)
    factors, tuned = {}, dict(weights)
    for key, weight in weights.items():
        is_linear = weight.ndim == 2 and key.endswith(".weight") and not _NOT_LINEAR.search(key)
        if is_linear and (not only_blocks or _IN_BLOCKS.search(key)):
            a, b = (
                torch.randn(shape, generator=generator)
                for shape in ((RANK, weight.shape[1]), (len(weight), RANK))
            )
            factors[key.removesuffix(".weight")] = a, b
            tuned[key] = weight + b @ a
    return factors, state | (denoisers.convert(name, tuned) if is_native else tuned)


def save_lora(name, spelling, folder, seed=0, only_blocks=False, header=None):
    """The file, and the denoiser's tensors in diffusers once it is merged."""
    is_native, prefix, (down, up) = SPELLINGS[spelling]
    factors, tuned = train(name, is_native, seed, only_blocks)
    tensors = {}
    for module, (a, b) in factors.items():
        stem = prefix + (module.replace(".", "_") if prefix.endswith("_") else module)
        tensors |= {f"{stem}.{down}": a, f"{stem}.{up}": b}
        if (down, up) == _KOHYA:
            tensors |= {f"{stem}.{up}": b * RANK / ALPHA, f"{stem}.alpha": torch.tensor(ALPHA)}
    path = folder / f"{spelling}-{seed}.safetensors"
    save_file(tensors, path, header)
    return path, tuned
