"""`python -m benchmarks [SUITE…]` prints each suite's tables as Markdown. A suite is a module in `suites`."""

from __future__ import annotations

import argparse
import compileall
import importlib
import pkgutil
import shutil
import tempfile
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import Bench


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)}; all by default"
    )
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "adapterctl-benchmark"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out peers that need their own virtualenv"
    )
    parser.add_argument(
        "--baseline", type=Path, help="another checkout of adapterctl, to time beside this one"
    )
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--rows", nargs="+", default=(), help="only these rows of the suite jobs")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no such suite: {', '.join(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # An installed package has its bytecode, as the peers do; a checkout may not.
    baseline = arguments.baseline and arguments.baseline.resolve()
    for checkout in filter(None, (Path(__file__).parents[1], baseline)):
        compileall.compile_dir(checkout / "adapterctl", quiet=1)
    ram_disk = arguments.ram_disk if arguments.ram_disk.is_dir() else None
    bench = Bench(
        arguments.folder.resolve(),
        arguments.repeats,
        not arguments.no_peers,
        baseline,
        ram_disk,
        arguments.rows,
    )
    for name in arguments.suites or names:
        importlib.import_module(f"benchmarks.suites.{name}").run(bench)
    shutil.rmtree(bench.output, ignore_errors=True)


main()
