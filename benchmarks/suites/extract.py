"""`extract` beside DeepSpeed's zero_to_fp32.py and mergekit-extract-lora."""

from __future__ import annotations

import socket
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target

PEERS = Path(__file__).parents[1] / "peers"
MERGEKIT = "mergekit==0.1.5"
RANK = "32"


def run(bench: Bench) -> None:
    _from_shards(bench)
    _from_two_models(bench)


def svd_errors(*arguments: str | Path) -> list[float]:
    """See `peers/svd_error.py`."""
    command = [sys.executable, PEERS / "svd_error.py", *arguments]
    return [
        float(word) for word in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    ]


def _from_shards(bench: Bench) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        launcher = (
            f"-m deepspeed.launcher.runner --master_addr 127.0.0.1 --master_port {probe.getsockname()[1]}"
        )
    training = f"{launcher} --num_gpus 2 --module benchmarks.zero_run".split()
    shards = bench.made("zero3-110M", *training, models.base(bench, "110M"))
    script = [sys.executable, shards / "zero_to_fp32.py", shards, bench.output, "--safe_serialization"]
    commands: dict[str, Command] = {
        "adapterctl": [*ADAPTERCTL, "extract", shards, "-o", bench.output],
        "zero_to_fp32.py": script,
        "zero_to_fp32.py --exclude_frozen_parameters": [*script, "--exclude_frozen_parameters"],
    }
    times = bench.compare("extract: ZeRO-3 on 2 ranks, 110M frozen parameters, r=16", commands)
    ours = times.pop("adapterctl")
    fastest = min(timing.seconds for timing in times.values())
    target("the faster script's time over ours", fastest / ours.seconds, at_least=5)
    target("peak MB", ours.megabytes, at_most=100)


def _from_two_models(bench: Bench) -> None:
    base, tuned = (
        snapshot_download(f"HuggingFaceTB/SmolLM2-135M{name}", allow_patterns=["*.json", "model.safetensors"])
        for name in ("", "-Instruct")
    )
    commands: dict[str, Command] = {}
    if bench.peers:
        program = bench.environment("mergekit", MERGEKIT) / "mergekit-extract-lora"
        flags = ["--model", tuned, "--base-model", base, "--max-rank", RANK]
        commands["mergekit-extract-lora"] = [program, *flags, "--out-path", bench.output]
    # Ours runs last, so that its output is the one left to measure.
    commands["adapterctl"] = [
        *ADAPTERCTL,
        "extract",
        tuned,
        "--base",
        base,
        "--rank",
        RANK,
        "-o",
        bench.output,
    ]
    title = f"extract: SmolLM2-135M-Instruct minus SmolLM2-135M, r={RANK}"
    times = bench.compare(title, commands, once=["mergekit-extract-lora"])
    if bench.peers:
        speedup = times["mergekit-extract-lora"].seconds / times["adapterctl"].seconds
        target("mergekit's time over ours", speedup, at_least=3)
    (ratio,) = svd_errors("models", tuned, base, RANK, bench.output)
    target("error above the exact SVD's in the worst module, in %", 100 * (ratio - 1), at_most=1)
