"""Coverage-guided fuzzing with atheris: `python -m tests.fuzz SECONDS [TARGET…]`, or `make fuzz`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz.targets import TARGETS, Target


def fuzz(name, seconds, folder):
    with atheris.instrument_imports(include=["adapterctl"]):
        target = Target(name, folder)
        assert target.accepts(target.seed)
    (corpus := folder / f"corpus-{name}").mkdir()
    (corpus / "seed").write_bytes(target.seed)
    limits = [
        f"-max_total_time={seconds}",
        "-timeout=20",
        "-rss_limit_mb=1500",
        "-max_len=8192",
        "-verbosity=0",
    ]
    saved_as = f"-artifact_prefix={tempfile.gettempdir()}/adapterctl-{name}-"
    atheris.Setup([name, str(corpus), *limits, saved_as, "-print_final_stats=1"], target.accepts)
    atheris.Fuzz()


if sys.argv[1] == "--one":
    fuzz(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
with tempfile.TemporaryDirectory() as seeds:
    subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", f"{seeds}/seeds"], check=True)
    failed = []
    for name in sys.argv[2:] or TARGETS:
        print(f"fuzzing {name}", flush=True)
        # A crash leaves its input in place, so each target gets a copy.
        shutil.copytree(f"{seeds}/seeds", f"{seeds}/{name}")
        if subprocess.run(
            [sys.executable, "-m", "tests.fuzz", "--one", name, sys.argv[1], f"{seeds}/{name}"]
        ).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
