"""Hub ids, against a local server that speaks the Hub's protocol."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.support.files import random, read_tensors, snapshot, write_adapter, write_base

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        api = re.match(r"/api/models/org/(\w+)(/revision/(\w+))?", self.path)
        found = api or re.match(r"/org/(\w+)/resolve/\w+/(.+)", self.path)
        repository = found[1] if found else ""
        if repository not in ("base", "gated", "flaky"):
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if api and api[3] not in (None, "main"):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if api:
            siblings = [{"rfilename": name} for name in self.server.files]
            return self.reply(
                200, json.dumps({"id": f"org/{repository}", "sha": COMMIT, "siblings": siblings}).encode()
            )
        if repository == "gated":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        data = self.server.files[found[2]]
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(len(data), int(wanted[2] or len(data)) + 1)
            headers["Content-Range"], data = f"bytes {start}-{stop - 1}/{len(data)}", data[start:stop]
        self.server.sent.append((found[2], len(data) * (self.command == "GET")))
        return self.reply(206 if wanted else 200, data, headers, dropped=repository == "flaky")

    do_HEAD = do_GET

    def reply(self, status, data, headers=None, dropped=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if dropped else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    base = write_base(tmp_path / "base", {"model.large": random(500, 500)})
    server.files, server.sent = (
        snapshot(base) | {"pytorch_model.bin": b"older", "onnx/model.onnx": b"other"},
        [],
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def run(*arguments, **variables):
        inherited = {
            name: value for name, value in os.environ.items() if not re.match(r"(?i)HF_|.*_proxy", name)
        }
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "adapterctl", *map(str, arguments), "--json"]
        done = subprocess.run(
            command, cwd=tmp_path, env=inherited | own | variables, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout)

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


def test_inspect_and_dry_runs_read_headers_by_range(hub, tmp_path):
    assert hub.run("inspect", "org/base")["tensor_count"] == len(read_tensors(tmp_path / "base"))
    assert hub.run("merge", write_adapter(tmp_path / "a"), "--base", "org/base", "-o", "out", "-n")["ok"]
    assert sum(size for _, size in hub.sent) < len(hub.files["model.safetensors"]) / 5


def test_merge_downloads_one_format_and_then_works_offline(hub, tmp_path):
    adapter = write_adapter(tmp_path / "a", base_model_name_or_path="org/base")
    assert hub.run("merge", adapter, "-o", "online")["base"] == "org/base"
    assert {name for name, _ in hub.sent} == {"config.json", "model.safetensors"}
    assert hub.run("merge", adapter, "-o", "offline", HF_HUB_OFFLINE="1")["ok"]
    hub.run("merge", adapter, "--base", "base", "-o", "local")
    for name in ("online", "offline"):
        torch.testing.assert_close(
            read_tensors(tmp_path / name), read_tensors(tmp_path / "local"), atol=0, rtol=0
        )


@pytest.mark.parametrize(
    ("arguments", "variables", "code", "advice"),
    [
        (["org/nothing"], {}, "not-found", "spelling"),
        (["org/gated"], {}, "hub-gated", "terms"),
        (["org/base", "--revision", "v9"], {}, "hub-revision", "branch"),
        (["org/flaky"], {}, "hub-unreachable", "connection"),
        (["org/base"], {"HF_HUB_OFFLINE": "1"}, "hub-unreachable", "local copy"),
    ],
)
def test_errors_are_explained(arguments, variables, code, advice, hub, tmp_path):
    error = hub.run("merge", write_adapter(tmp_path / "a"), "-o", "out", "--base", *arguments, **variables)[
        "error"
    ]
    assert error["code"] == code and arguments[0] in error["message"] and advice in error["hint"]
    assert not (tmp_path / "out").exists()
