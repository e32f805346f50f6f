"""The commands that only read, beside what any Python program of their kind costs."""

from __future__ import annotations

import sys
from dataclasses import replace

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target, target_speedup
from benchmarks.suites.merge import PEERS


def run(bench: Bench) -> None:
    base, adapter = models.base(bench), models.adapter(bench)
    check = [*ADAPTERCTL, "check", adapter, "--base", base]
    commands: dict[str, Command] = {
        "minimal typer program": [sys.executable, PEERS / "minimal_typer.py"],
        "--help": [*ADAPTERCTL, "--help"],
        "inspect BASE": [*ADAPTERCTL, "inspect", base],
        "inspect --base": [*ADAPTERCTL, "inspect", adapter, "--base", base],
        "check --base --headers-only": [*check, "--headers-only"],
        "check --base": check,
        "import torch": [sys.executable, "-c", "import torch"],
    }
    timings = replace(bench, repeats=2 * bench.repeats).compare("start-up and checks: 1.1B base", commands)
    times = {name: timing.seconds for name, timing in timings.items()}
    for name in ("--help", "inspect BASE"):
        target(
            f"{name}, seconds over the minimal program",
            times[name] - times["minimal typer program"],
            at_most=0.15,
        )
    target("check's time over torch's import", times["check --base"] / times["import torch"], at_most=2)
    target(
        "--headers-only over inspect",
        times["check --base --headers-only"] / times["inspect --base"],
        at_most=1,
    )

    merged = bench.made("merged-1.1B", "-m", "adapterctl", "merge", adapter, "--base", base, "-o")
    commands = bench.versions("check", adapter, "--base", base, "--merged", merged)
    target_speedup(bench.compare("check --merged: 1.1B base", commands), at_least=3)
    commands = bench.versions("diff", base, merged, "--atol", "1")
    target_speedup(bench.compare("diff: 1.1B base and its merge", commands), at_least=2)
