"""`check --run` beside a plain peft script: choosing among ten checkpoints, and gating a merge."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks.harness import ADAPTERCTL, Bench, Command, target

PEERS = Path(__file__).parents[1] / "peers"


def run(bench: Bench) -> None:
    folder = bench.made("gate", PEERS.parent / "gate_run.py")
    prompts, last, merged = folder / "eval.jsonl", folder / "run/checkpoint-10", folder / "merged"
    jobs: dict[str, tuple[Command, Command]] = {
        "the best of 10 checkpoints": ([folder / "run"], [folder / "run"]),
        "the gate on a merged model": ([last, "--merged", merged], [last, merged]),
    }
    for title, (ours, theirs) in jobs.items():
        commands: dict[str, Command] = {
            "adapterctl": [*ADAPTERCTL, "check", *ours, "--run", "--prompts", prompts],
            "peft": [sys.executable, PEERS / "peft_gate.py", prompts, *theirs],
        }
        times = bench.compare(f"{title}: SmolLM2-135M-Instruct, 32 chats", commands, once=["peft"])
        target("peft's time over ours", times["peft"].seconds / times["adapterctl"].seconds, at_least=2)
