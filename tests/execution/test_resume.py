"""A merge that was killed goes on from what it had finished, and gives the bytes of one that was not."""

import json
import os
import signal
import sys
import time

import pytest
from safetensors.torch import load_file, save_file

import adapterctl
from adapterctl.cli import progress
from adapterctl.cli.main import main
from adapterctl.compute.worker import Worker
from adapterctl.execution import runner
from tests.support.files import factors, random, snapshot, write_adapter, write_base

MODULES = [f"model.layers.0.large{number}" for number in range(8)]


@pytest.fixture(autouse=True)
def accounted_writers():
    """The suite's own accounting looks at local folders."""


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """Each updated weight takes half a part of an upload."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "_MOST_SECONDS", 0)
    write_base(
        tmp_path / "base", {f"{name}.weight": random(1024, 1024, seed=n) for n, name in enumerate(MODULES)}
    )
    tensors = {key: value for name in MODULES for key, value in factors(name, 1024, 1024).items()}
    write_adapter(tmp_path / "adapter", tensors, target_modules="all-linear")
    return adapterctl.merge("adapter", base="base", output="whole")


def kill_at_last_weight(output, number):
    if child := os.fork():
        return os.waitpid(child, 0)
    compute = Worker.compute_pieces

    def stop(worker, step):
        if step.name.startswith(MODULES[-1]):
            os.kill(os.getpid(), number)
            time.sleep(0.5)
        return compute(worker, step)

    Worker.compute_pieces = stop
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["adapterctl", "merge", "adapter", "--base", "base", "-o", output, "-j", "1"]
    try:
        main()
    finally:
        os._exit(1)


def count_computed(monkeypatch):
    names, compute = [], Worker.compute_pieces
    monkeypatch.setattr(
        Worker, "compute_pieces", lambda worker, step: names.append(step.name) or compute(worker, step)
    )
    return names


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("number", "change", "computed"),
    [
        (signal.SIGKILL, None, 1),
        (signal.SIGTERM, None, 1),
        (signal.SIGINT, None, 8),
        (signal.SIGKILL, "base", 8),
        (signal.SIGKILL, "option", 8),
        (signal.SIGKILL, "values", 8),
        (signal.SIGKILL, "cut", 8),
        (signal.SIGKILL, "gone", 8),
        (signal.SIGKILL, "journal", 8),
    ],
)
def test_a_local_merge_goes_on(number, change, computed, inputs, monkeypatch, tmp_path):
    kill_at_last_weight("out", number)
    assert not (tmp_path / "out").exists()
    weights, stage = tmp_path / "base/model.safetensors", tmp_path / ".out.adapterctl-stage"
    if change == "base":
        os.utime(weights)
    elif change == "values":
        status = weights.stat()
        save_file({name: -t for name, t in load_file(weights).items()}, weights, {"format": "pt"})
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert weights.stat().st_size == status.st_size
    elif change == "gone":
        (stage / "new/model.safetensors").unlink()
    elif change in ("cut", "journal"):
        next(stage.glob("new/*.safetensors" if change == "cut" else "journals/*")).write_bytes(b"")
    names = count_computed(monkeypatch)
    report = adapterctl.merge(
        "adapter", base="base", output="out", **({"seed": 1} if change == "option" else {})
    )
    assert len(names) == computed and sorted(os.listdir()) == ["adapter", "base", "out", "whole"]
    if change not in ("option", "values"):
        assert (
            snapshot(tmp_path / "out") == snapshot(tmp_path / "whole") and report.rounding == inputs.rounding
        )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_merge_into_a_bucket_goes_on(inputs, s3, proxy, monkeypatch, tmp_path):
    kill_at_last_weight("s3://models/resumed", signal.SIGKILL)
    assert all(key.endswith(".adapterctl-part") for key in s3.list_keys("resumed/"))
    names, proxy.requests = count_computed(monkeypatch), []
    adapterctl.merge("adapter", base="base", output="s3://models/resumed")
    assert s3.snapshot("resumed") == snapshot(tmp_path / "whole") and not s3.list_uploads("resumed")
    assert len(names) <= 3 and proxy.list_keys("part").count("resumed/model.safetensors") == 2


@pytest.mark.parametrize("fault", [503, "drop"])
def test_an_outage_of_two_minutes_is_survived(fault, inputs, s3, proxy, monkeypatch, tmp_path):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    proxy.spoil = lambda request: fault if proxy.list_keys("part") and sum(pauses) < 120 else None
    adapterctl.merge("adapter", base="base", output=f"s3://models/outage-{fault}", jobs=1)
    assert sum(pauses) >= 120 and s3.snapshot(f"outage-{fault}") == snapshot(tmp_path / "whole")


def test_buckets_with_rules_of_their_own(inputs, s3, proxy, monkeypatch, tmp_path):
    def refuse(request):
        """As Object Lock, S3 Express and a bucket whose readers pay do."""
        lacks_checksum = request.action == "part" and "Content-MD5" not in request.headers
        is_partial = request.prefix and not request.prefix.endswith("/")
        return (
            403
            if "x-amz-request-payer" not in request.headers
            else 400
            if lacks_checksum or is_partial
            else None
        )

    proxy.spoil = refuse
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    adapterctl.merge("adapter", base="base", output="s3://models/ruled")
    assert s3.snapshot("ruled") == snapshot(tmp_path / "whole")
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "1")
    proxy.requests = []
    with pytest.raises(adapterctl.InputError):  # This server has no public bucket.
        adapterctl.inspect("s3://models/ruled")
    assert proxy.requests and not any("Authorization" in request.headers for request in proxy.requests)


def test_a_job_that_stalls_keeps_printing(inputs, cli, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.02)
    monkeypatch.setattr(runner.Journal, "record", lambda *_: time.sleep(0.05))
    done = cli("merge", "adapter", "--base", "base", "-o", "out", "--json")
    assert json.loads(done.out)["ok"] and done.err.count("writing out: ") > 5
