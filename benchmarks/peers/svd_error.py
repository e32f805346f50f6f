"""How far adapters are from the exact truncated SVD of what they approximate.

    svd_error.py models TUNED BASE RANK ADAPTER...    the difference of two models
    svd_error.py sum FIRST[,SECOND] LAYERS RANK ADAPTER...    the sum of adapters, in their first layers

Prints, for each adapter, its worst module's error over that module's least possible error.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def updates(folder):
    """Each layer module's B and A, with the scale in B."""
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    found = {}
    for key, a in tensors.items():
        if key.endswith(".lora_A.weight") and ".layers." in key:
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            alpha = config.get("alpha_pattern", {}).get(module, config["lora_alpha"])
            found[module] = tensors[key.replace("lora_A", "lora_B")].float() * alpha / len(a), a.float()
    return found


def differences(tuned, base):
    after, before = (load_file(Path(folder, "model.safetensors")) for folder in (tuned, base))
    for name, weight in after.items():
        if ".layers." in name and weight.ndim == 2:
            exact = weight.float() - before[name].float()
            yield name.removesuffix(".weight"), exact, torch.linalg.svdvals(exact)


def sums(folders, layers):
    parts = [updates(folder) for folder in folders.split(",")]
    for module in parts[0]:
        if int(module.split(".")[2]) < int(layers):
            b = torch.cat([part[module][0] for part in parts], 1)
            a = torch.cat([part[module][1] for part in parts])
            yield module, b @ a, torch.linalg.svdvals(torch.linalg.qr(b).R @ a)


kind, first, second, rank, *folders = sys.argv[1:]
adapters = [updates(folder) for folder in folders]
worst = [0.0] * len(adapters)
for module, exact, values in (differences if kind == "models" else sums)(first, second):
    least = values[int(rank) :].double().norm()
    for index, adapter in enumerate(adapters):
        b, a = adapter[module]
        worst[index] = max(worst[index], float((b @ a - exact).double().norm() / least))
print(*worst)
