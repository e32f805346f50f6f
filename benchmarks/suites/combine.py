"""`combine` and `resize` beside peft's `add_weighted_adapter` with `svd`.

peft needs many minutes for all 22 layers, so it does only the first few, and we do them all.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target
from benchmarks.suites.extract import svd_errors
from benchmarks.suites.merge import PEERS

PEFT_LAYERS = "2"


def run(bench: Bench) -> None:
    first, second = (models.adapter(bench, seed=seed) for seed in (1, 2))
    _compare(bench, "combine", "two r=16 adapters of the 1.1B base to r=16", [first, second], "16")
    _compare(bench, "resize", "an r=16 adapter of the 1.1B base to r=8", [first], "8")


def _compare(bench: Bench, command: str, title: str, adapters: list[Path], rank: str) -> None:
    theirs, peft = bench.folder / "peft-output", f"peft, {PEFT_LAYERS} of 22 layers"
    peer = [sys.executable, PEERS / "peft_combine.py", models.base(bench), PEFT_LAYERS, rank, theirs]
    commands: dict[str, Command] = {
        peft: [*peer, *adapters],
        "adapterctl": [*ADAPTERCTL, command, *adapters, "--rank", rank, "-o", bench.output],
    }
    times = bench.compare(f"{command}: {title}", commands, once=[peft])
    speedup = times[peft].seconds / times["adapterctl"].seconds
    target(f"peft's time for {PEFT_LAYERS} layers over ours for 22", speedup, at_least=10)
    ours, pefts = svd_errors("sum", ",".join(map(str, adapters)), PEFT_LAYERS, rank, bench.output, theirs)
    print(f"- error over the least possible, in the worst module: ours {ours:.6f}, peft's {pefts:.6f}")
    target("our error over peft's, to five decimals", round(ours / pefts, 5), at_most=1)
    shutil.rmtree(theirs)
