"""`merge` at a tenth and at ten times the usual size. It needs 46 GB of disk."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target

_WIDTH, _RANK = 64, 4


def run(bench: Bench) -> None:
    for size in models.SHAPES:
        base, adapter = models.base(bench, size), models.adapter(bench, size)
        title, once = f"merge: {size} base, r=16", ["cp -r", "adapterctl"] * (size == "11B")
        times = bench.compare(title, _commands(bench, base, adapter), once)
        target("peak MB", times["adapterctl"].megabytes, at_most=350)
    for count in (20_000, 200_000):
        folder = bench.made(f"tensors-{count}", "-m", __name__, str(count))
        title = f"merge: {count:,} small tensors, and an adapter of {count // 4:,}"
        times = bench.compare(title, _commands(bench, folder / "base", folder / "adapter"))
        target("peak MB", times["adapterctl"].megabytes, at_most=1000)


def _commands(bench: Bench, base: Path, adapter: Path) -> dict[str, Command]:
    return {
        "cp -r": ["cp", "-r", base, bench.output],
        "adapterctl": [*ADAPTERCTL, "merge", adapter, "--base", base, "-o", bench.output],
    }


def _write_many_tensors(count: int, folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    weight, a, b = (
        random.normal(0, 0.05, shape) for shape in ((_WIDTH, _WIDTH), (_RANK, _WIDTH), (_WIDTH, _RANK))
    )
    modules = [f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.up_proj" for n in range(count)]
    factors = {"lora_A": a.astype("f4"), "lora_B": b.astype("f4")}
    adapter = {f"base_model.model.{m}.{role}.weight": f for m in modules[::8] for role, f in factors.items()}
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 8, "target_modules": ["up_proj"]}
    for name in ("base", "adapter"):
        (folder / name).mkdir(parents=True)
    save_file(
        dict.fromkeys((f"{m}.weight" for m in modules), weight.astype("f2")),
        folder / "base/model.safetensors",
    )
    save_file(adapter, folder / "adapter/adapter_model.safetensors")
    (folder / "base/config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    _write_many_tensors(int(sys.argv[1]), Path(sys.argv[2]))
