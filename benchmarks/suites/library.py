"""`inspect` on a folder of 200 SDXL LoRAs, beside a script that lists their shapes."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks.harness import ADAPTERCTL, Bench, Command, target

HERE = Path(__file__).parents[1]


def run(bench: Bench) -> None:
    folder = str(bench.made("library", HERE / "lora_library.py"))  # As text, so that its holes are not read.
    commands: dict[str, Command] = {
        "adapterctl": [*ADAPTERCTL, "inspect", folder],
        "safetensors": [sys.executable, HERE / "peers/list_shapes.py", folder],
    }
    times = bench.compare("inspect: 200 LoRAs of SDXL's size", commands)
    target("time over the script's", times["adapterctl"].seconds / times["safetensors"].seconds, at_most=5)
