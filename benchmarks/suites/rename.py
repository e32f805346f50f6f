"""`remap-keys` on a whole model, beside a file copy and the usual load, rename and save."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target

PEER = Path(__file__).parents[1] / "peers" / "safetensors_rename.py"


def run(bench: Bench) -> None:
    base = models.base(bench)
    commands: dict[str, Command] = {
        "cp -r": ["cp", "-r", base, bench.output],
        "adapterctl": [*ADAPTERCTL, "remap-keys", base, "--rename", r"\.mlp\.=.ffn.", "-o", bench.output],
        "safetensors script": [sys.executable, PEER, base, bench.output],
    }
    times = bench.compare("remap-keys: rename in the 1.1B base", commands)
    target("time over the copy's", times["adapterctl"].seconds / times["cp -r"].seconds, at_most=1.3)
