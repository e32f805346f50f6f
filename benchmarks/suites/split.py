"""`split-vit` beside a copy of the bytes that it writes."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, target

_TOWER_LAYERS, _TOWER_WIDTH = 32, 1280  # Qwen2-VL's.


def run(bench: Bench) -> None:
    whole = bench.made("multimodal-1.1B", "-m", __name__, models.base(bench), models.adapter(bench))
    for title, source in (("a 1.1B wrapped model", whole / "run"), ("a plain 1.1B model", whole / "model")):
        written = bench.made(f"split-of-{source.name}", "-m", "adapterctl", "split-vit", source, "-o")
        commands = {
            "cp -r of the output": ["cp", "-r", written, bench.output],
            "adapterctl": [*ADAPTERCTL, "split-vit", source, "-o", bench.output],
        }
        times = bench.compare(f"split-vit: {title} with a 630M tower", commands)
        ratio = times["adapterctl"].seconds / times["cp -r of the output"].seconds
        target("time over the copy's", ratio, at_most=1.3)


def _write_inputs(base: Path, adapter: Path, folder: Path) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    width = _TOWER_WIDTH
    layer = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
    modules = {f"blocks.{n}.{name}": sides for n in range(_TOWER_LAYERS) for name, sides in layer.items()}
    values = (torch.randn(4 * width * width) * 0.02).bfloat16()
    model = load_file(base / "model.safetensors")
    for name, (rows, columns) in (modules | {"merger.mlp.0": (1, 4)}).items():
        weight = values[: rows * columns * width * width].reshape(rows * width, -1)
        model |= {
            f"model.visual.{name}.weight": weight.clone(),
            f"model.visual.{name}.bias": weight[:, 0].clone(),
        }
    factors = load_file(adapter / "adapter_model.safetensors")
    wrapped = {key.replace(".weight", ".default.weight"): tensor for key, tensor in factors.items()}
    for name, tensor in model.items():
        module = f"base_model.model.{name.rpartition('.')[0]}"
        is_adapted = f"{module}.lora_A.weight" in factors
        wrapped[f"{module}.base_layer.weight" if is_adapted else f"base_model.model.{name}"] = tensor
    for name, tensors, config in (
        ("model", model, base / "config.json"),
        ("run", wrapped, adapter / "adapter_config.json"),
    ):
        (folder / name).mkdir(parents=True)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
        (folder / name / config.name).write_bytes(config.read_bytes())


if __name__ == "__main__":
    _write_inputs(*map(Path, sys.argv[1:]))
