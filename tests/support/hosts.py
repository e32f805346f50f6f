"""Two test hosts: network namespaces with their own names, joined by one link. Needs root and iproute2."""

import contextlib
import ctypes
import json
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support import buckets
from tests.support.launching import ROOT

_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples. The namespaces have no other route.
_CLONE_NEWNET = 0x40000000
_NAME_AND_RUN = (
    "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])"
)


def _ip(line):
    subprocess.run(["ip", *line.split()], check=True)


class Hosts(contextlib.ExitStack):
    """Each host reaches the bucket through a proxy of its own, on its own loopback."""

    def __init__(self, s3):
        super().__init__()
        self._s3, self.names = s3, [f"adapterctl-{uuid.uuid4().hex[:8]}-{number}" for number in (0, 1)]
        self.proxies, self.launchers = [], []

    def connect(self):
        for name in self.names:
            _ip(f"netns add {name}")
            self.callback(_ip, f"netns delete {name}")
        _ip(f"-n {self.names[0]} link add wire type veth peer name wire netns {self.names[1]}")
        for name, address in zip(self.names, _ADDRESSES, strict=True):
            for line in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                _ip(f"-n {name} {line}")
            with ThreadPoolExecutor(1) as thread:  # Only this thread enters the namespace.
                self.proxies.append(self.enter_context(thread.submit(self._bind_proxy, name).result()))

    def _bind_proxy(self, name):
        with open(f"/run/netns/{name}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        return buckets.Proxy(self._s3)

    def launch(self, launcher, cases, folder):
        """Starts one process on each host, which runs `cases` as `tests.support.rank_cases` describes."""
        (folder / "cases.json").write_text(json.dumps(cases))
        (folder / "hosts").write_text("".join(f"{address} slots=1\n" for address in _ADDRESSES))
        for number, name in enumerate(self.names):
            flags = {
                "deepspeed": f"--hostfile hosts --no_ssh --node_rank {number} --master_addr {_ADDRESSES[0]}",
                "torchrun": f"--nnodes 2 --node-rank {number} --master-addr {_ADDRESSES[0]}",
            }[launcher]
            settings = buckets.make_settings(self.proxies[number].server_port) | {
                "PATH": str(Path(sys.executable).parent),
                "PYTHONPATH": str(ROOT),
                "HOME": str(folder),
                "OMP_NUM_THREADS": "1",
                "HF_HUB_OFFLINE": "1",
                "GLOO_SOCKET_IFNAME": "wire",
            }
            enter = [shutil.which("ip"), "netns", "exec", name, shutil.which("unshare"), "--uts"]
            command = [launcher, *flags.split(), "--module", "tests.support.rank_cases"]
            with (folder / f"host{number}.log").open("w") as log:
                process = subprocess.Popen(
                    [*enter, sys.executable, "-c", _NAME_AND_RUN, name, *command],
                    cwd=folder,
                    env=settings,
                    stdout=log,
                    stderr=log,
                )
            self.launchers.append(process)
            self.callback(self.kill, number)

    def drop_link(self):
        _ip(f"-n {self.names[1]} link set wire down")

    def kill(self, number):
        launcher = self.launchers[number]
        if launcher.poll() is None:
            for process in psutil.Process(launcher.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            launcher.kill()
            launcher.wait()
