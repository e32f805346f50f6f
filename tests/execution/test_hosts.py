"""Both launchers on two hosts: with a shared folder, without one, and with a bucket."""

import json
import shutil
import time
import uuid

import pytest
import torch

from tests.support.files import snapshot
from tests.support.hosts import Hosts
from tests.support.models import tiny_model
from tests.support.peft_methods import save_trained

pytestmark = pytest.mark.interop

JOBS = {
    "merge": "merge {0}lora --base {0}base --max-shard-size 3KB",
    "model": "merge {0}oft --base {0}base --max-shard-size 3KB --engine model",
    "extract": "extract {0}run",
}
WAYS = ("shared", "apart", "bucket")


@pytest.fixture
def hosts(s3):
    with Hosts(s3) as hosts:
        hosts.connect()
        yield hosts


@pytest.fixture
def key(s3, tmp_path):
    """The inputs are in the shared folder, in each host's own, and under this key in the bucket."""
    key, model = uuid.uuid4().hex, tiny_model(dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "base")
    for method in ("lora", "oft"):
        save_trained(tmp_path / method, model.float(), method.upper())
    for name in ("base", "lora", "oft"):
        s3.put_folder(f"{key}/{name}", tmp_path / name)
        for number in (0, 1):
            shutil.copytree(tmp_path / name, tmp_path / f"node{number}" / name)
    return key


def make_case(job, way, key):
    place = f"s3://models/{key}/" if way == "bucket" else ""
    return {"line": f"{JOBS[job].format(place)} -o {place}{{case}}", "apart": way != "shared"}


def wait_for(paths, hosts, folder):
    deadline = time.monotonic() + 600
    while not all((folder / path).exists() for path in paths):
        is_running = all(launcher.poll() is None for launcher in hosts.launchers)
        assert is_running and time.monotonic() < deadline, [log.read_text() for log in folder.glob("*.log")]
        time.sleep(0.05)


def assert_clean_end(hosts, survivors, s3, key, folder):
    """Call it at the moment of the failure."""
    deadline = time.monotonic() + 30
    for number in survivors:
        assert hosts.launchers[number].wait(deadline - time.monotonic()) != 0
        message = f"process {1 - number} of 2 was killed or cannot be reached"
        assert message in (folder / f"host{number}.log").read_text()
    shown = [name for name in s3.snapshot(f"{key}/lost") if not name.startswith(".journal-")]
    assert not shown and not list(folder.rglob("lost"))


@pytest.fixture
def assert_rerun_completes(s3, key, proxy, cli, tmp_path, monkeypatch):
    """The interrupted merge has kept its stage, which the same command finishes and clears."""

    def rerun(way):
        folder = tmp_path / ("node0" if way == "apart" else "")
        monkeypatch.chdir(folder)
        assert cli(*make_case("merge", way, key)["line"].format(case="lost").split()).status == 0
        assert cli(*JOBS["merge"].format("").split(), "-o", "whole").status == 0
        found = s3.snapshot(f"{key}/lost") if way == "bucket" else snapshot(folder / "lost")
        assert found == snapshot(folder / "whole")
        assert not s3.list_uploads(key) and not list(tmp_path.rglob(".lost*"))

    return rerun


@pytest.mark.parametrize(("launcher", "last_way"), [("deepspeed", "bucket"), ("torchrun", "shared")])
def test_results_equal_one_process_until_the_link_drops(
    hosts, s3, key, tmp_path, cli, monkeypatch, assert_rerun_completes, launcher, last_way
):
    cases = {"run": {"train": "qwen2"}}
    cases |= {f"{job}-{way}": make_case(job, way, key) for job in JOBS for way in WAYS}
    cases["extract-bucket"]["after"] = "uploaded"
    cases["lost"] = make_case("merge", last_way, key) | {"stalls": True}
    hosts.launch(launcher, cases, tmp_path)
    wait_for(["node0/run", "node1/run"], hosts, tmp_path)
    s3.put_folder(f"{key}/run", tmp_path / "run")
    (tmp_path / "uploaded").touch()
    wait_for(["stalled-0", "stalled-1"], hosts, tmp_path)
    hosts.drop_link()
    assert_clean_end(hosts, (0, 1), s3, key, tmp_path)
    assert_rerun_completes(last_way)

    monkeypatch.chdir(tmp_path)
    for job, line in JOBS.items():
        assert cli(*line.format("").split(), "-o", job).status == 0
        expected = snapshot(tmp_path / job)
        for way in WAYS:
            records = [json.loads(path.read_text()) for path in tmp_path.glob(f"records/{job}-{way}-*")]
            assert [record["status"] for record in records] == [0, 0], records
        assert snapshot(tmp_path / f"{job}-shared") == expected
        assert snapshot(tmp_path / f"node0/{job}-apart") == expected
        assert s3.snapshot(f"{key}/{job}-bucket") == expected
    for job in ("merge", "model"):
        first, second = (
            {name for name in proxy.list_keys("part") if f"/{job}-bucket/model-" in name}
            for proxy in hosts.proxies
        )
        assert first and second and first.isdisjoint(second), "each process uploads shards of its own"


@pytest.mark.parametrize(("launcher", "way", "dead"), [("deepspeed", "apart", 1), ("torchrun", "bucket", 0)])
def test_the_other_host_ends_when_one_dies(
    hosts, s3, key, tmp_path, assert_rerun_completes, launcher, way, dead
):
    hosts.launch(launcher, {"lost": make_case("merge", way, key) | {"stalls": True}}, tmp_path)
    wait_for(["stalled-0", "stalled-1"] if way == "bucket" else ["stalled-0"], hosts, tmp_path)
    hosts.kill(dead)
    assert_clean_end(hosts, [1 - dead], s3, key, tmp_path)
    assert_rerun_completes(way)
