"""A real S3 server on 127.0.0.1, and a proxy that records requests and spoils some. No torch is imported."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import botocore.config
import botocore.exceptions
import botocore.session

KEY, READING_KEY, SECRET = "made-up-key", "made-up-reading-key", "made-up-secret"
BUCKET = "models"
_LISTENERS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def make_settings(port):
    """An environment in which the library looks nowhere else, neither for a server nor for credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def list_foreign_settings():
    return [name for name in os.environ if name.startswith("AWS_")]


class Server:
    """The test's own view of the bucket."""

    def __init__(self, port):
        self.port = port
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(
                retries={"total_max_attempts": 1}, proxies={}, request_checksum_calculation="when_required"
            ),
        )

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def put_folder(self, prefix, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def list_keys(self, prefix):
        entries = self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
        return [entry["Key"] for entry in entries if not entry["Key"].endswith("/")]

    def snapshot(self, prefix):
        return {key.removeprefix(f"{prefix}/"): self.get(key) for key in self.list_keys(f"{prefix}/")}

    def list_uploads(self, prefix):
        uploads = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(prefix)]


@contextlib.contextmanager
def run_server(folder):
    """SeaweedFS, with one bucket. `READING_KEY` may not write."""
    from tests.support.programs import find_program  # `make test-oldest` lacks its library.

    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in ((KEY, ["Admin", "Read", "Write", "List"]), (READING_KEY, ["Read", "List"]))
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    with contextlib.ExitStack() as stack:
        probes = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in _LISTENERS}
        ports = {name: probe.getsockname()[1] for name, probe in probes.items()}
    flags = (
        "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=127.0.0.1 -s3.config=s3.json "
        "-s3.port.iceberg=0 -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=4096 "
        "-volume.max=32 -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock"
    )
    command = [find_program("weed", "seaweedfs"), *flags.split(), *(f"-{n}={p}" for n, p in ports.items())]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={"HOME": str(folder)})
    try:
        yield _wait_for_bucket(Server(ports["s3.port"]), process, folder / "log")
    finally:
        process.kill()
        process.wait()
        for port in ports.values():  # It puts these in /tmp, whatever it is told.
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()


def _wait_for_bucket(server, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not server.client.list_buckets().get("Buckets"):
                server.client.create_bucket(Bucket=BUCKET)
            server.put("ready", b"x" * 4096)
            return server
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


class Request(NamedTuple):
    action: str
    key: str
    range: str | None
    prefix: str
    headers: object


class Proxy(ThreadingHTTPServer):
    """`spoil(request)` gives a status, `drop`, `slow`, `cut` or `mute`, or None to let the request pass.

    `drop` closes the connection at once, `cut` after half of the reply, and `mute` once the server has acted.
    `edit(data)` changes the reply to a listing.
    """

    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.requests, self.sent, self.spoil = server.port, [], [], lambda request: None
        self.edit = lambda data: data

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""

    def list_keys(self, action):
        return [request.key for request in self.requests if request.action == action]


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.describe()
        self.server.requests.append(request)
        fault = self.server.spoil(request)
        self.close_connection = fault in ("drop", "cut", "mute")
        if fault == "drop":
            return
        if isinstance(fault, int):
            self.reply(fault, [("Content-Length", "0")], b"")
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            data = reply.read()
        if request.action == "list":
            data = self.server.edit(data)
            del reply.headers["Content-Length"]
        if fault == "slow":
            threading.Event().wait(0.2)
        headers = [header for header in reply.getheaders() if header[0] != "Transfer-Encoding"]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(data))))
        if request.action == "read":
            self.server.sent.append((request.key, len(data)))
        if fault != "mute":
            self.reply(reply.status, headers, data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def describe(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        if "uploadId" in query:
            action = {"PUT": "part", "POST": "complete", "DELETE": "abort", "GET": "list parts"}[self.command]
        elif "uploads" in query:
            action = {"POST": "begin", "GET": "list uploads"}[self.command]
        else:
            action = (
                "list" if "list-type" in query else {"GET": "read"}.get(self.command, self.command.lower())
            )
        return Request(
            action,
            unquote(url.path).removeprefix(f"/{BUCKET}/"),
            self.headers.get("Range"),
            query.get("prefix", [""])[0],
            self.headers,
        )

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
