"""Hub ids, against a local server that speaks the Hub's protocol."""

import hashlib
import json
import os
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from adapterctl.integrations.pretrained import Loading, load_config, load_model
from tests.support.files import (
    PROVENANCE,
    Q,
    random,
    read_json,
    read_tensors,
    snapshot,
    write_adapter,
    write_base,
)

COMMITS = {"main": "a" * 40, "step1000": "b" * 40, "refs/pr/1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """`server.faults` lists statuses, `drop` or `cut` for each of `listing`, `range`, `HEAD` and `GET`."""

    def do_GET(self):
        path = urlsplit(self.path).path
        api = re.match(r"/api/models/org/(\w+)(?:/(revision|tree)/([^/]+))?", path)
        found = api or re.match(r"/org/(\w+)/(resolve)/([^/]+)/(.+)", path)
        kind = "listing" if api else "range" if "Range" in self.headers else self.command
        self.fault = self.server.faults[kind].pop(0) if found and self.server.faults.get(kind) else None
        if self.fault == "drop":
            return None
        if isinstance(self.fault, int):
            return self.reply(self.fault, b"{}")
        if not found or found[1] not in ("base", "gated", "flaky"):
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        revision = unquote(found[3] or "main")
        commit = COMMITS.get(revision, revision)
        if commit not in self.server.commits:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if api:
            return self.reply(200, json.dumps(self.listing(found[2], commit)).encode())
        if found[1] == "gated":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        self.fault = "cut" if found[1] == "flaky" else self.fault
        return self.send_file(commit, unquote(found[4]))

    do_HEAD = do_GET

    def listing(self, form, commit):
        files = self.server.commits[commit]
        if form == "tree":
            return [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
        return {"id": "org/base", "sha": commit, "siblings": [{"rfilename": name} for name in files]}

    def send_file(self, commit, name):
        data = self.server.commits[commit].get(name)
        if data is None:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(len(data), int(wanted[2] or len(data)) + 1)
            headers["Content-Range"], data = f"bytes {start}-{stop - 1}/{len(data)}", data[start:stop]
        self.server.sent.append((name, len(data) * (self.command == "GET")))
        return self.reply(206 if wanted else 200, data, headers)

    def reply(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if self.fault == "cut" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(cli, monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    base = write_base(tmp_path / "base", {"model.large": random(500, 500)})
    early = write_base(tmp_path / "early", {"model.large": random(500, 500), f"{Q}.weight": random(8, 8)})
    server.files = snapshot(base) | {"pytorch_model.bin": b"older", "onnx/model.onnx": b"other"}
    server.commits = {COMMITS["main"]: server.files, COMMITS["step1000"]: snapshot(early)}
    server.sent, server.faults = [], {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "cache/assets"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    # transformers makes one client, which would keep this endpoint for later tests.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()

    def run(*arguments, offline=False):
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", offline)
            return cli(*arguments, "--json").json

    server.run = run
    server.merge = lambda *flags, base="org/base", output="out", **options: run(
        "merge", write_adapter(tmp_path / "a"), "--base", base, "-o", output, *flags, **options
    )
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def assert_same_weights(first, second):
    torch.testing.assert_close(read_tensors(first), read_tensors(second), atol=0, rtol=0)


def test_inspect_and_dry_runs_read_headers_by_range(hub, tmp_path):
    assert hub.run("inspect", "org/base")["tensor_count"] == len(read_tensors(tmp_path / "base"))
    assert hub.merge("-n")["ok"]
    assert sum(size for _, size in hub.sent) < len(hub.files["model.safetensors"]) / 5


def test_a_file_whose_values_are_read_crosses_the_network_about_once(hub):
    for _ in range(3):
        assert hub.run("diff", "org/base", "base")["ok"]
    assert sum(size for _, size in hub.sent) < 1.6 * len(hub.files["model.safetensors"])


def test_merge_downloads_one_format_and_then_works_offline(hub, tmp_path):
    adapter = write_adapter(tmp_path / "a", base_model_name_or_path="org/base")
    assert hub.run("merge", adapter, "-o", "online")["base"] == "org/base"
    assert {name for name, _ in hub.sent} == {"config.json", "model.safetensors"}
    assert hub.run("merge", adapter, "-o", "offline", offline=True)["warnings"] == []
    hub.merge(base="base", output="local")
    for name in ("online", "offline"):
        assert_same_weights(tmp_path / name, tmp_path / "local")


@pytest.mark.parametrize(
    ("base", "flags", "offline", "code", "advice"),
    [
        ("org/nothing", [], False, "not-found", "spelling"),
        ("org/gated", [], False, "hub-gated", "terms"),
        ("org/base", ["--revision", "v9"], False, "hub-revision", "branch"),
        ("org/flaky", [], False, "hub-unreachable", "connection"),
        ("org/base", [], True, "hub-unreachable", "local copy"),
    ],
)
def test_errors_are_explained(base, flags, offline, code, advice, hub, tmp_path):
    error = hub.merge(*flags, base=base, offline=offline)["error"]
    assert error["code"] == code and base in error["message"] and advice in error["hint"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("revision", ["step1000", "refs/pr/1", COMMITS["step1000"]])
def test_a_revision_means_itself_online_and_offline(revision, hub, tmp_path):
    assert hub.merge("--revision", revision, output="online")["base_commit"] == COMMITS["step1000"]
    assert hub.merge(offline=True)["error"]["code"] == "hub-unreachable"
    hub.merge(output="main")
    assert hub.merge("--revision", revision, output="offline", offline=True)["base_commit"][0] == "b"
    assert hub.merge(output="main-offline", offline=True)["base_commit"] == COMMITS["main"]
    hub.merge(base="early", output="local")
    assert_same_weights(tmp_path / "online", tmp_path / "local")
    assert_same_weights(tmp_path / "offline", tmp_path / "local")
    assert_same_weights(tmp_path / "main-offline", tmp_path / "main")
    assert huggingface_hub.try_to_load_from_cache("org/base", "config.json", revision=revision)


@pytest.mark.parametrize("offline", [False, True])
def test_a_partial_cache_never_stands_for_the_repository(offline, hub, tmp_path):
    hub.files["tokenizer.model"] = b"pieces"
    assert hub.run("diff", "org/base", "base")["ok"] and hub.run("inspect", "org/base")["ok"]
    huggingface_hub.hf_hub_download("org/base", "config.json")
    hub.faults["listing"] = [429] * 99
    assert hub.run("diff", "org/base", "base", offline=offline)["ok"]
    error = hub.merge(offline=offline)["error"]
    assert error["code"] == "hub-unreachable" and "org/base/tokenizer.model" in error["message"]
    assert not (tmp_path / "out").exists()
    assert hub.merge(base=error["hint"].rpartition(": ")[2], output="without")["ok"]
    hub.faults["listing"] = [429]
    assert hub.merge()["ok"] and (tmp_path / "out/tokenizer.model").read_bytes() == b"pieces"


def test_a_cache_with_no_listing_is_used_only_on_request_and_with_a_warning(hub, tmp_path):
    hub.files["tokenizer_config.json"] = b"{}"
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("org/base", name)
    assert "tokenizer_config.json is not in the cache" in hub.merge(offline=True)["error"]["message"]
    huggingface_hub.hf_hub_download("org/base", "tokenizer_config.json")
    hub.faults["listing"] = [503] * 99
    assert "HF_HUB_OFFLINE=1" in hub.merge()["error"]["hint"]
    (warning,) = hub.merge(offline=True)["warnings"]
    assert "hf download org/base" in warning and (tmp_path / "out/tokenizer_config.json").exists()


def test_the_librarys_own_listing_serves_and_missing_documents_are_named(hub, tmp_path):
    hub.files |= {"README.md": b"card", "vocab.txt": b"a"}
    huggingface_hub.snapshot_download("org/base", ignore_patterns=["*.md", "*.txt"])
    assert "vocab.txt" in hub.merge(offline=True)["error"]["message"]
    huggingface_hub.hf_hub_download("org/base", "vocab.txt")
    (warning,) = hub.merge(offline=True)["warnings"]
    assert "README.md" in warning and (tmp_path / "out/vocab.txt").exists()


@pytest.mark.parametrize("fault", [429, 503, "drop", "cut"])
@pytest.mark.parametrize("kind", ["listing", "range", "HEAD", "GET"])
def test_one_failed_request_is_tried_again(kind, fault, hub, tmp_path):
    hub.faults[kind] = [fault]
    assert hub.merge()["ok"] and not hub.faults[kind]
    hub.merge(base="base", output="local")
    out, local = snapshot(tmp_path / "out"), snapshot(tmp_path / "local")
    assert {name for name in out | local if out.get(name) != local.get(name)} == PROVENANCE
    (merge,) = json.loads(out["adapterctl_receipt.json"])["merges"]
    assert (merge["base"], merge["base_commit"]) == ("org/base", COMMITS["main"])


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("org/base/run/checkpoint-10", []),
        ("org/base/run/checkpoint-10/", []),
        ("org/base/run/checkpoint-10/adapter_config.json", []),
        ("org/base/my style.safetensors", ["--alpha", "4"]),
    ],
)
def test_a_subfolder_or_a_file_of_a_repository_is_an_input(source, flags, hub, tmp_path):
    hub.merge(base="base", output="local")
    files = snapshot(tmp_path / "a")
    hub.files |= {f"run/checkpoint-10/{name}": data for name, data in files.items()}
    hub.files["my style.safetensors"] = files["adapter_model.safetensors"]
    for offline in (False, True):
        assert hub.run("merge", source, "--base", "base", "-o", "out", *flags, offline=offline)["ok"]
        assert_same_weights(tmp_path / "out", tmp_path / "local")
        shutil.rmtree(tmp_path / "out")


def test_a_wrong_path_says_where_it_was_looked_for(hub, tmp_path):
    error = hub.run("inspect", "org/base/checkpoint-11")["error"]
    assert error["code"] == "not-found" and "onnx" in error["details"]
    hub.faults["listing"] = [500]
    assert hub.run("inspect", "base/typo/checkpoint-1")["error"]["code"] == "not-found"
    assert hub.faults["listing"]  # The Hub was not asked.


def test_an_extracted_adapter_keeps_its_bases_revision(hub, tmp_path):
    hub.merge("--dtype", "float32", base="early", output="tuned")
    hub.run("extract", "tuned", "--base", "org/base", "--revision", "step1000", "--rank", "2", "-o", "lora")
    assert read_json(tmp_path / "lora/adapter_config.json")["revision"] == "step1000"
    hub.run("merge", "lora", "--dtype", "float32", "-o", "out")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "tuned"))


def test_transformers_loads_a_base_from_a_subfolder(cli, hub, monkeypatch, tmp_path):
    hub.files |= {f"early/{name}": data for name, data in snapshot(tmp_path / "early").items()}
    done = cli("merge", write_adapter(tmp_path / "a"), "--base", "org/base/early", "-o", "out")
    assert "org/base/early at aaaaaaa" in done.out
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    loading = Loading(dtype="float32")
    model = load_model("org/base/early", load_config("org/base/early", loading), loading)
    assert model.get_parameter(f"{Q}.weight").equal(read_tensors(tmp_path / "early")[f"{Q}.weight"])


def list_cached_files(tmp_path):
    return [path for path in (tmp_path / "cache").glob("hub/*/snapshots/**/*") if path.is_file()]


@pytest.mark.parametrize("faults", [[], [None, "cut", 503, "drop", None, "cut", "cut"]])
def test_no_cache_streams_the_base_into_a_bucket(hub, cli, s3, proxy, tmp_path, faults):
    key = f"from-hub-{len(faults)}"
    merge = ("merge", write_adapter(tmp_path / "streamed"), "--base", "org/base", "-o")
    hub.faults["range"] = list(faults)
    done = cli(*merge, f"s3://models/{key}", "--no-cache")
    assert done.status == 0, done.err
    assert not hub.faults["range"] and not list_cached_files(tmp_path)
    assert cli(*merge, "cached").status == 0 and list_cached_files(tmp_path)
    assert s3.snapshot(key) == snapshot(tmp_path / "cached")
    hub.sent.clear()
    assert cli(*merge, "again", "--no-cache").status == 0
    assert "model.safetensors" not in dict(hub.sent), "what the cache has already is used"


def test_no_cache_gives_up_on_replies_that_always_break(hub, cli, tmp_path):
    adapter = write_adapter(tmp_path / "streamed")
    done = cli("merge", adapter, "--base", "org/flaky", "-o", "out", "--no-cache", "--json")
    assert done.json["error"]["code"] == "hub-unreachable" and not (tmp_path / "out").exists()
