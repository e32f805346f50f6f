"""The memory of `extract` as tensors grow, and of `combine --method ties` as adapters are added."""

from __future__ import annotations

from dataclasses import replace

from benchmarks import models
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    bench = replace(bench, repeats=1)
    for size in ("1.1B-layer", "11B-layer"):
        base, adapter = models.base(bench, size), models.adapter(bench, size)
        tuned = bench.made(f"merged-{size}", "-m", "adapterctl", "merge", adapter, "--base", base, "-o")
        commands = bench.versions("extract", tuned, "--base", base, "--rank", "16", "-o", bench.output)
        bench.compare(f"extract: {size}, r=16", commands)
    for count in (2, 12):
        adapters = [models.adapter(bench, "1.1B-layer", seed=seed) for seed in range(1, count + 1)]
        flags = ("--method", "ties", "--density", "0.5", "--rank", "16")
        commands = bench.versions("combine", *adapters, *flags, "-o", bench.output)
        bench.compare(f"combine --method ties: {count} adapters of 1.1B-layer, r=16", commands)
