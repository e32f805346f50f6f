"""`merge` beside a file copy, peft, axolotl and mergekit."""

from __future__ import annotations

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import models
from benchmarks.harness import Bench, Command, target, target_copy_ratio
from benchmarks.suites.extract import MERGEKIT

PEERS = Path(__file__).parents[1] / "peers"
# The merge needs few of axolotl's dependencies; these are the versions that it pins.
_AXOLOTL = ("peft==0.20.0 transformers==5.16.1 click colorama pydantic requests", "--no-deps axolotl==0.19.0")


def beside_copy(bench: Bench, base: Path, adapter: Path) -> dict[str, Command]:
    copy: Command = ["cp", "-r", base, bench.output]
    return {"cp -r": copy, **bench.versions("merge", adapter, "--base", base, "-o", bench.output)}


def run(bench: Bench) -> None:
    base, adapter = models.base(bench), models.adapter(bench)
    commands = beside_copy(bench, base, adapter)
    for method in ("nearest", "stochastic"):
        commands[f"--rounding {method}"] = [*commands["adapterctl"], "--rounding", method]
    commands["without the kernel"] = ["env", "ADAPTERCTL_KERNEL=numpy", *commands["adapterctl"]]
    commands["peft"] = [sys.executable, PEERS / "peft_merge.py", base, adapter, bench.output]
    if bench.peers:
        python = bench.environment("axolotl", *_AXOLOTL) / "python"
        commands["axolotl"] = [python, PEERS / "axolotl_merge.py", base, adapter, bench.output]
        commands["mergekit"] = _mergekit(bench, base, adapter)
    times = bench.compare("merge: 1.1B base, r=16", commands, once=["peft", "axolotl", "mergekit"])
    ours = times["adapterctl"]
    target_copy_ratio(times, at_most=1)
    target("peft's time over ours", times["peft"].seconds / ours.seconds, at_least=5)
    target("peak MB", ours.megabytes, at_most=100)

    if bench.ram_disk:
        with tempfile.TemporaryDirectory(dir=bench.ram_disk) as folder:
            in_memory = replace(bench, folder=Path(folder))
            times = in_memory.compare("the same into a RAM disk", beside_copy(in_memory, base, adapter))
        target_copy_ratio(times, at_most=1.5)

    commands = beside_copy(bench, base, models.adapter(bench, rank=128, dora=True))
    target_copy_ratio(bench.compare("merge: 1.1B base, r=128 DoRA", commands), at_most=1.25)


def _mergekit(bench: Bench, base: Path, adapter: Path) -> Command:
    """Its cache of merged adapters lies in the output, so each run starts with an empty one."""
    recipe = bench.folder / "mergekit.json"
    model = {"model": f"{base}+{adapter}"}
    recipe.write_text(json.dumps({"merge_method": "passthrough", "dtype": "bfloat16", "models": [model]}))
    program = bench.environment("mergekit", MERGEKIT) / "mergekit-yaml"
    return [
        program,
        recipe,
        bench.output,
        "--lora-merge-cache",
        bench.output / "cache",
        "--no-copy-tokenizer",
    ]
