"""Times commands side by side: each in a fresh process, followed by `sync`, with its peak memory."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

Command = Sequence[str | Path]

ADAPTERCTL = (sys.executable, "-m", "adapterctl")
_LARGEST_CACHED = 10e9
TORCH = "torch==2.13.0"


@dataclass
class Timing:
    seconds: float
    """The median."""
    fastest: float
    slowest: float
    megabytes: float
    """The peak resident memory of the largest process."""
    cpu_seconds: float
    """The median of user and system time."""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float


@dataclass
class Bench:
    folder: Path
    """Holds the models and the peers' environments, which later runs reuse."""
    repeats: int = 3
    peers: bool = True
    """Whether to include the peers that need an environment of their own."""
    baseline: Path | None = None
    """Another checkout of adapterctl, to time beside this one."""
    ram_disk: Path | None = None
    rows: Sequence[str] = ()
    """The only rows of the suite `jobs` to run."""

    def versions(self, *arguments: str | Path) -> dict[str, Command]:
        """One command line for this checkout, and for the baseline if there is one."""
        commands: dict[str, Command] = {"adapterctl": [*ADAPTERCTL, *arguments]}
        if self.baseline:
            python = ["env", f"PYTHONPATH={self.baseline}", sys.executable, "-P"]
            commands["baseline"] = [*python, "-m", "adapterctl", *arguments]
        return commands

    @property
    def output(self) -> Path:
        """Where commands write. It is removed before each one."""
        return self.folder / "output"

    def compare(
        self, title: str, commands: dict[str, Command], once: Sequence[str] = ()
    ) -> dict[str, Timing]:
        """Run the commands in turns, and print a table. The slow ones named in `once` run a single time."""
        runs: dict[str, list[Run]] = {name: [] for name in commands}
        for turn in range(self.repeats):
            for name, command in commands.items():
                if turn == 0 or name not in once:
                    runs[name].append(self.time(command))
        print(f"\n### {title}\n\n| | Seconds | Range | CPU seconds | Peak MB |\n|---|--:|--:|--:|--:|")
        timings = {}
        for name, results in runs.items():
            seconds, megabytes, cpu = zip(*results, strict=True)
            timing = Timing(
                statistics.median(seconds), min(seconds), max(seconds), max(megabytes), statistics.median(cpu)
            )
            spread = f"{timing.fastest:.2f}–{timing.slowest:.2f}" if len(seconds) > 1 else "one run"
            figures = f"{timing.seconds:.2f} | {spread} | {timing.cpu_seconds:.2f} | {timing.megabytes:,.0f}"
            print(f"| {name} | {figures} |", flush=True)
            timings[name] = timing
        print()
        return timings

    def time(self, command: Command) -> Run:
        """The output stays until the next command."""
        shutil.rmtree(self.output, ignore_errors=True)
        _read_into_cache(command)
        os.sync()
        with tempfile.TemporaryFile() as log:
            started = time.perf_counter()
            process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            os.sync()
            seconds = time.perf_counter() - started
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                log.seek(0)
                raise SystemExit(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return Run(seconds, megabytes, usage.ru_utime + usage.ru_stime)

    def made(self, name: str, *command: str | Path) -> Path:
        """The folder `name`, built once by `python COMMAND… FOLDER`.

        A child starts with its parent's peak memory, so this process never imports torch itself.
        """
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            subprocess.run([sys.executable, *map(str, command), str(partial)], check=True, stdout=sys.stderr)
            partial.rename(path)
        return path

    def environment(self, name: str, *installs: str) -> Path:
        """The bin folder of a peer's own virtualenv. `installs` has one string per `pip install`."""
        root = self.folder / f"env-{name}"
        if not (root / ".ready").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", root], check=True)
            for arguments in (TORCH, *installs):
                subprocess.run([root / "bin/pip", "install", "--quiet", *arguments.split()], check=True)
            (root / ".ready").touch()
        return root / "bin"


def _read_into_cache(command: Command) -> None:
    """Every contender starts with its inputs in memory, whatever ran before it. The 11B base is read cold."""
    buffer = bytearray(1 << 20)
    for path in (word for word in command if isinstance(word, Path)):
        files = list(filter(Path.is_file, (path, *path.rglob("*"))))
        for file in files if sum(file.stat().st_size for file in files) < _LARGEST_CACHED else ():
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass


def target(text: str, value: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    goal = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}"
    print(f"- {text}: {value:.3g} (target: {goal}; {'met' if met else 'MISSED'})", flush=True)


def target_speedup(times: dict[str, Timing], at_least: float) -> None:
    if "baseline" in times:
        speedup = times["baseline"].seconds / times["adapterctl"].seconds
        target("the baseline's time over ours", speedup, at_least=at_least)


def target_copy_ratio(times: dict[str, Timing], at_most: float) -> None:
    target("time over the copy's", times["adapterctl"].seconds / times["cp -r"].seconds, at_most=at_most)
