"""`merge` beside a file copy, peft, axolotl and mergekit."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target
from benchmarks.suites.extract import MERGEKIT

PEERS = Path(__file__).parents[1] / "peers"
# The merge needs few of axolotl's dependencies; these are the versions that it pins.
_AXOLOTL = ("peft==0.20.0 transformers==5.16.1 click colorama pydantic requests", "--no-deps axolotl==0.19.0")


def contenders(bench: Bench, base: Path, adapter: Path) -> dict[str, Command]:
    commands: dict[str, Command] = {
        "cp -r": ["cp", "-r", base, bench.output],
        "adapterctl": [*ADAPTERCTL, "merge", adapter, "--base", base, "-o", bench.output],
        "peft": [sys.executable, PEERS / "peft_merge.py", base, adapter, bench.output],
    }
    if bench.peers:
        python = bench.environment("axolotl", *_AXOLOTL) / "python"
        commands["axolotl"] = [python, PEERS / "axolotl_merge.py", base, adapter, bench.output]
    return commands


def run(bench: Bench) -> None:
    base, adapter = models.base(bench), models.adapter(bench)
    commands = contenders(bench, base, adapter)
    if bench.peers:
        commands["mergekit"] = _mergekit(bench, base, adapter)
    times = bench.compare("merge: 1.1B base, r=16", commands, once=["peft", "axolotl", "mergekit"])
    ours = times["adapterctl"]
    target("time over the copy's", ours.seconds / times["cp -r"].seconds, at_most=1.15)
    target("peft's time over ours", times["peft"].seconds / ours.seconds, at_least=5)
    target("peak MB", ours.megabytes, at_most=350)

    dora = contenders(bench, base, models.adapter(bench, rank=128, dora=True))
    dora.pop("axolotl", None)
    bench.compare("merge: 1.1B base, r=128 DoRA", dora, once=list(dora))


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
