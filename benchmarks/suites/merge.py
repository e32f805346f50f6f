"""`merge` beside a file copy and peft."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target

PEERS = Path(__file__).parents[1] / "peers"


def contenders(bench: Bench, base: Path, adapter: Path) -> dict[str, Command]:
    return {
        "cp -r": ["cp", "-r", base, bench.output],
        "adapterctl": [*ADAPTERCTL, "merge", adapter, "--base", base, "-o", bench.output],
        "peft": [sys.executable, PEERS / "peft_merge.py", base, adapter, bench.output],
    }


def run(bench: Bench) -> None:
    commands = contenders(bench, models.base(bench), models.adapter(bench))
    times = bench.compare("merge: 1.1B base, r=16", commands)
    ours = times["adapterctl"]
    target("time over the copy's", ours.seconds / times["cp -r"].seconds, at_most=1.15)
    target("peft's time over ours", times["peft"].seconds / ours.seconds, at_least=5)
    target("peak MB", ours.megabytes, at_most=350)
