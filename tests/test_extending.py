"""A kind, a dialect and a container, registered from outside the package."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.files import UP, P, random, read_tensors, write_adapter, write_base

SHIFT = random(12, 1)


def with_toys(*arguments):
    command = [sys.executable, "-m", "tests.support.toys", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def in_peft_folder(folder):
    tensors = {f"{P}{UP}.shift_by": SHIFT}
    return write_adapter(folder / "adapter", tensors, peft_type="SHIFT", target_modules=["up_proj"])


def in_toy_file(folder):
    table = json.dumps({"toy/" + UP.replace(".", "/"): [12, 1]}).encode()
    (folder / "a.toy").write_bytes(b"TOY!" + struct.pack("<I", len(table)) + table + SHIFT.numpy().tobytes())
    return folder / "a.toy"


@pytest.mark.parametrize(
    ("write", "container", "dialect"),
    [(in_peft_folder, "safetensors", "peft"), (in_toy_file, "toy", "slashes")],
)
def test_inspect_and_merge_use_what_is_registered(write, container, dialect, tmp_path):
    adapter, base = write(tmp_path), write_base(tmp_path / "base", dtype=torch.float32)
    report = with_toys("inspect", adapter)
    assert (report["format"], report["dialect"], report["groups"][0]["kind"]) == (container, dialect, "shift")
    with_toys("merge", f"{adapter}:2", "--base", base, "-o", tmp_path / "out")
    expected = read_tensors(base)
    expected[f"{UP}.weight"] += 2 * SHIFT
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected)


def test_merge_writes_a_registered_container(tmp_path):
    base = write_base(tmp_path / "base", dtype=torch.float32)
    with_toys("merge", in_toy_file(tmp_path), "--base", base, "-o", tmp_path / "out.toy")
    merged = read_tensors(base)[f"{UP}.weight"] + SHIFT
    written = (tmp_path / "out.toy").read_bytes()
    assert written.startswith(b"TOY!") and merged.numpy().tobytes() in written
