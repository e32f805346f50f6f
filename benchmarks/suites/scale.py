"""`merge` of a small model, and of one with very many tensors."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import Bench, target, target_speedup
from benchmarks.suites.merge import beside_copy

_COUNT, _WIDTH, _RANK = 200_000, 64, 4


def run(bench: Bench) -> None:
    base, adapter = models.base(bench, "110M"), models.adapter(bench, "110M")
    bench.compare("merge: 110M base, r=16", beside_copy(bench, base, adapter))
    folder = bench.made(f"tensors-{_COUNT}", "-m", __name__, str(_COUNT))
    title = f"merge: {_COUNT:,} small tensors, and an adapter of {_COUNT // 4:,}"
    times = bench.compare(title, beside_copy(bench, folder / "base", folder / "adapter"))
    target_speedup(times, at_least=4)
    if bench.baseline:
        target("peak MB", times["adapterctl"].megabytes, at_most=round(times["baseline"].megabytes))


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
