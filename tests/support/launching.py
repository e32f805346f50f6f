"""Starts a real launcher once for many command lines, and tells what each rank did."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Launched(NamedTuple):
    status: int
    out: str
    err: str
    ended: float


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(launcher, ranks, module, *arguments, folder):
    """With no compiler on the path."""
    port = free_port()
    flags = {
        "deepspeed": f"deepspeed --master_addr 127.0.0.1 --master_port {port} --num_gpus {ranks} --module",
        "torchrun": f"torchrun --master-addr 127.0.0.1 --master-port {port} --nproc-per-node {ranks} -m",
    }[launcher]
    settings = {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": str(ROOT)}
    settings |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    process = subprocess.Popen(
        [*flags.split(), module, *map(str, arguments)],
        cwd=folder,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        out, err = process.communicate(timeout=600)
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    return Launched(process.returncode, out, err, time.time())


class Cases:
    """Runs `cases` through `tests.support.rank_cases`, which describes them."""

    def __init__(self, launcher, ranks, cases, folder):
        self.cases, self.ranks, self.folder = cases, ranks, folder
        (folder / "cases.json").write_text(json.dumps(cases))
        self.launched = launch(launcher, ranks, "tests.support.rank_cases", folder=folder)

    def __getitem__(self, name):
        """Each rank's record of a case."""
        paths = [self.folder / f"records/{name}-{rank}.json" for rank in range(self.ranks)]
        assert all(path.exists() for path in paths), self.launched.err
        return [json.loads(path.read_text()) for path in paths]
