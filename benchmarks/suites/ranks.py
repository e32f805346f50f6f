"""The model engine's peak memory per rank, under the deepspeed launcher."""

from __future__ import annotations

import hashlib
import resource
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    merge = ["merge", models.adapter(bench), "--base", models.base(bench), "--engine", "model"]
    print("\n### merge --engine model: 1.1B base, r=16\n")
    print("| Ranks | Seconds | Peak MB of each rank |\n|--:|--:|---|")
    digests = set()
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as peaks:
            seconds, *_ = bench.time([*_launcher(ranks), __name__, peaks, *merge, "-o", bench.output])
            each = [Path(peaks, str(rank)).read_text() for rank in range(ranks)]
        print(f"| {ranks} | {seconds:.0f} | {' / '.join(each)} |", flush=True)
        digests.add(_digest(bench.output / "model.safetensors"))
    print(f"\n- the outputs are {'identical' if len(digests) == 1 else 'DIFFERENT'}")


def _launcher(ranks: int) -> list[str | Path]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--master_addr 127.0.0.1 --master_port {port} --num_gpus {ranks} --no_local_rank --module"
    return [Path(sys.executable).with_name("deepspeed"), *flags.split()]


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _peak_megabytes() -> float:
    """On Linux, ru_maxrss starts from the launcher's own peak, and VmHWM does not."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


if __name__ == "__main__":  # One rank.
    import os

    from adapterctl.cli.main import run as run_command

    status = run_command(sys.argv[2:])
    Path(sys.argv[1], os.environ["RANK"]).write_text(f"{_peak_megabytes():,.0f}")
    sys.exit(status)
