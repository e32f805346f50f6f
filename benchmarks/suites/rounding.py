"""How much of a trained adapter's effect each way of rounding keeps. See `benchmarks/rounding_study.py`."""

from __future__ import annotations

import subprocess
import sys

from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.rounding_study", bench.output], check=True)
