"""`merge` into a GGUF base beside llama.cpp's `llama-export-lora`, which gets a converted adapter."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target
from tests.support.programs import find_program

_LLAMA_CPP = "llama.cpp * cpu*"
_QUANTIZE = """
import os, subprocess, sys
program, base, folder = sys.argv[1:]
os.mkdir(folder)
subprocess.run([program, base, f"{folder}/model.gguf", "Q4_K_M"], check=True)
"""
_PEER = "llama-export-lora"


def run(bench: Bench) -> None:
    adapter, output = models.adapter(bench), str(bench.output / "model.gguf")
    float16 = bench.made("gguf-1.1B-f16", "-m", "benchmarks.gguf_models", "1.1B") / "model.gguf"
    quantizer = find_program("llama-quantize", _LLAMA_CPP)
    quantized = bench.made("gguf-1.1B-q4_k_m", "-c", _QUANTIZE, quantizer, float16) / "model.gguf"
    converted = bench.folder / "lora-1.1B.gguf"
    convert = [*ADAPTERCTL, "remap-keys", adapter, "--base", float16, "-o", converted, "--force"]
    subprocess.run(convert, check=True, capture_output=True)
    export = [str(find_program(_PEER, _LLAMA_CPP)), "-t", str(os.cpu_count()), "--lora", converted]
    for label, base, speedup in (("float16", float16, 10), ("Q4_K_M", quantized, 5)):
        commands: dict[str, Command] = {
            "cp of the float16 base": _in_new_folder(bench.output, "cp", float16, output),
            "adapterctl": _in_new_folder(
                bench.output, *ADAPTERCTL, "merge", adapter, "--base", base, "-o", output
            ),
            _PEER: _in_new_folder(bench.output, *export, "-m", base, "-o", output),
        }
        times = bench.compare(f"merge into GGUF: 1.1B {label} base, r=16", commands)
        target("their time over ours", times[_PEER].seconds / times["adapterctl"].seconds, at_least=speedup)
        target("peak MB", times["adapterctl"].megabytes, at_most=150)


def _in_new_folder(folder: Path, *command: str | Path) -> Command:
    return ["sh", "-c", 'mkdir "$0" && exec "$@"', str(folder), *command]
