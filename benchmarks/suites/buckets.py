"""A merge into a bucket, from a bucket and from a mock of the Hub, beside rclone's copy of the base."""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target
from tests.support import buckets
from tests.support.programs import find_program

_COMMIT = "a" * 40


class _Figures(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: float
    disk: float


def run(bench: Bench) -> None:
    base, adapter = models.base(bench), models.adapter(bench)
    bench.time([*ADAPTERCTL, "merge", adapter, "--base", base, "-o", bench.output])
    expected = bench.output.rename(bench.folder / f"expected-{os.getpid()}")
    with _serve(bench, base, adapter) as (rclone, merge), tempfile.NamedTemporaryFile("w") as names:
        print(*os.listdir(base), sep="\n", file=names, flush=True)
        contests = {
            "bucket": ([f"s3://models/{base.name}"], [f"from:models/{base.name}"]),
            "Hub": (["org/base", "--no-cache"], ["hub:", "--files-from", names.name, "--no-traverse"]),
        }
        for source, (ours, theirs) in contests.items():
            runs: dict[str, list[_Figures]] = {"adapterctl": [], "rclone": []}
            for _ in range(bench.repeats):
                runs["adapterctl"].append(_measure(bench, [*merge, *ours]))
                _check_and_delete(rclone, expected, "--download", "--include", "*.safetensors")
                runs["rclone"].append(_measure(bench, [*rclone, "copy", *theirs, "to:models/out"]))
                _check_and_delete(rclone, base, "--size-only")
            own, peer = _report(f"merge from the {source} into a bucket: 1.1B base, r=16", runs)
            target("time over rclone's", own.seconds / peer.seconds, at_most=1.25)
    shutil.rmtree(expected)


def run_large(bench: Bench) -> None:
    """The server holds the base and the output, so this needs another 45 GB."""
    base, adapter = models.base(bench, "11B"), models.adapter(bench, "11B")
    with _serve(bench, base, adapter) as (_, merge):
        runs = {"adapterctl": [_measure(bench, [*merge, f"s3://models/{base.name}"])]}
        _report("merge from the bucket into a bucket: 11B base, r=16", runs)


@contextlib.contextmanager
def _serve(bench: Bench, base: Path, adapter: Path) -> Iterator[tuple[Command, Command]]:
    """The starts of rclone's commands and of the merge, which lacks only its base."""
    with (
        tempfile.TemporaryDirectory(dir=bench.folder) as scratch,
        buckets.run_server(Path(scratch)) as server,
        _serve_as_hub(base) as hub,
    ):
        env = _make_environment(server.port, hub, Path(scratch))
        rclone = [*env, find_program("rclone"), "--quiet"]
        for folder in (base, adapter):
            subprocess.run([*rclone, "copy", folder, f"from:models/{folder.name}"], check=True)
        merge = ["merge", f"s3://models/{adapter.name}", "-o", "s3://models/out", "--base"]
        yield rclone, [*env, *ADAPTERCTL, *merge]


def _check_and_delete(rclone: Command, expected: Path, *flags: str) -> None:
    subprocess.run([*rclone, "check", *flags, expected, "to:models/out"], check=True)
    subprocess.run([*rclone, "delete", "to:models/out"], check=True)


def _measure(bench: Bench, command: Command) -> _Figures:
    """The kernel's count of written blocks includes files that were deleted again."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock
    seconds, memory, cpu = bench.time(command)
    disk = (resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock - before) * 512 / 1e6
    return _Figures(seconds, cpu, memory, disk)


def _report(title: str, runs: dict[str, list[_Figures]]) -> list[_Figures]:
    """Returns the median times and the highest needs of each command. The first is ours."""
    print(f"\n### {title}\n\n| | Seconds | Range | CPU seconds | Peak MB | MB written to disk |")
    print("|---|--:|--:|--:|--:|--:|")
    rows = []
    for name, results in runs.items():
        seconds, cpu, memory, disk = zip(*results, strict=True)
        rows.append(
            row := _Figures(statistics.median(seconds), statistics.median(cpu), max(memory), max(disk))
        )
        times = f"{row.seconds:.1f} | {min(seconds):.1f}–{max(seconds):.1f} | {row.cpu_seconds:.1f}"
        print(f"| {name} | {times} | {row.memory:,.0f} | {row.disk:,.1f} |")
    print()
    target("MB of memory", rows[0].memory, at_most=400)
    target("MB of disk", rows[0].disk, at_most=50)
    return rows


def _make_environment(port: int, hub: str, home: Path) -> list[str]:
    """rclone gets two remotes, since within one it would let the server copy."""
    settings = buckets.make_settings(port) | {"HOME": str(home), "HF_ENDPOINT": hub}
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": settings["AWS_ENDPOINT_URL"]}
    remote |= {"ACCESS_KEY_ID": buckets.KEY, "SECRET_ACCESS_KEY": buckets.SECRET}
    settings |= {f"RCLONE_CONFIG_{name}_{key}": remote[key] for name in ("FROM", "TO") for key in remote}
    settings["RCLONE_CONFIG_HUB_TYPE"] = "http"
    settings["RCLONE_CONFIG_HUB_URL"] = f"{hub}/org/base/resolve/{_COMMIT}/"
    settings["PYTHONPATH"] = str(Path(__file__).parents[2])
    return ["env", "-i", *(f"{name}={value}" for name, value in settings.items())]


@contextlib.contextmanager
def _serve_as_hub(folder: Path) -> Iterator[str]:
    class Handler(_HubHandler):
        files = folder

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _HubHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    files: Path

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client may hang up.
            super().handle()

    def do_GET(self) -> None:
        path = self.files / self.path.rpartition("/")[2]
        if self.path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in os.listdir(self.files)]
            listing = json.dumps({"sha": _COMMIT, "siblings": siblings}).encode()
            self._send_headers(200, len(listing))
            self.wfile.write(listing)
        elif path.is_file():
            self._send_file(path)
        else:
            self._send_headers(404, 0)

    do_HEAD = do_GET

    def _send_file(self, path: Path) -> None:
        size = path.stat().st_size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            span = range(int(wanted[1]), min(size, int(wanted[2] or size) + 1))
            self._send_headers(206, len(span), f"bytes {span.start}-{span.stop - 1}/{size}")
        else:
            span = range(size)
            self._send_headers(200, size)
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file, span.start, len(span))

    def _send_headers(self, status: int, length: int, content_range: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
