"""The exit status tells the truth, whatever the environment and the streams are like."""

import json
import os
import resource
import socket
import subprocess
import sys

import pytest

from tests.support.files import Q, random, read_json, write_adapter, write_base

STRAY = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1"}
ADAPTERCTL = [sys.executable, "-m", "adapterctl"]
MERGE = "merge adapter --base base -o out"


@pytest.fixture(autouse=True)
def inputs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_adapter(tmp_path / "adapter")
    write_base(tmp_path / "base")
    write_base(tmp_path / "wrong", {f"{Q}.weight": random(6, 6)})


@pytest.mark.parametrize("variables", [STRAY, STRAY | {"LOCAL_RANK": "1"}])
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check adapter --base wrong", 3),
        ("diff base wrong", 3),
        ("inspect ./nowhere", 1),
        ("check --sideways", 2),
        ("merge adapter", 2),
    ],
)
def test_a_launchers_variables_do_not_turn_a_failure_into_success(line, status, variables, cli, monkeypatch):
    alone = cli(*line.split(), "--json")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli(*line.split(), "--json") == alone and alone.status == status


def test_a_reader_reports_under_stray_variables(cli, monkeypatch, tmp_path):
    for name, value in STRAY.items():
        monkeypatch.setenv(name, value)
    assert cli("inspect", "adapter", "--json", "--report", "r.json").json == read_json(tmp_path / "r.json")


def test_a_writer_says_whom_it_waits_for():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        variables = os.environ | STRAY | {"MASTER_PORT": str(port)}
        with subprocess.Popen(
            [*ADAPTERCTL, *MERGE.split()], env=variables, stderr=subprocess.PIPE
        ) as process:
            line = next(line for line in process.stderr if b"--no-distributed" in line).decode()
            process.terminate()
    assert f"127.0.0.1:{port}" in line and "WORLD_SIZE=2" in line and process.returncode == 143


@pytest.mark.parametrize(
    ("line", "streams", "status"),
    [
        (MERGE, ">&-", 0),
        (f"{MERGE} --json", "<&- >&- 2>&-", 0),
        (MERGE, ">/dev/full", 0),
        ("check adapter --base wrong", ">&-", 3),
        ("inspect ./nowhere", "2>&-", 1),
        ("inspect adapter --json", ">/dev/full", 1),
    ],
)
def test_closed_or_full_streams(line, streams, status, tmp_path):
    done = subprocess.run(
        ["sh", "-c", f'"$@" {streams}', "sh", *ADAPTERCTL, *line.split()], capture_output=True
    )
    assert done.returncode == status and b"Traceback" not in done.stderr
    assert (tmp_path / "out").exists() == line.startswith("merge")


@pytest.mark.parametrize(("line", "status"), [("check adapter --base wrong --json", 3), (MERGE, 0)])
def test_a_pipe_whose_reader_has_left(line, status, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*ADAPTERCTL, *line.split(), "--report", "r.json"]
    done = subprocess.run(command, stdout=writing, stderr=writing, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    os.close(writing)
    assert done.returncode == status and read_json(tmp_path / "r.json")["ok"] == (status == 0)


def test_a_report_that_cannot_be_written_is_absent(cli, tmp_path):
    line = ["inspect", "adapter", "--report", "r.json"]
    assert cli(*line).status == 0
    before = set(os.listdir())
    done = subprocess.run(
        [*ADAPTERCTL, *line],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert done.returncode == 1 and b"r.json cannot be written" in done.stderr
    assert set(os.listdir()) == before - {"r.json"}


def test_a_report_goes_through_a_link_or_a_pipe_and_never_over_the_output(cli, tmp_path):
    (tmp_path / "link.json").symlink_to("r.json")
    cli("inspect", "adapter", "--report", "link.json")
    assert read_json(tmp_path / "r.json")["ok"]

    reading, writing = os.pipe()
    cli("inspect", "adapter", "--report", f"/dev/fd/{writing}")
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert json.load(pipe)["ok"]

    (tmp_path / "out").mkdir()
    done = cli(*MERGE.split(), "--report", "out/config.json")
    assert "is not a report" in done.err and read_json(tmp_path / "out/config.json")["model_type"] == "llama"
