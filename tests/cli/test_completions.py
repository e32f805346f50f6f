"""The completion scripts, in their real shells."""

import os
import pty
import re
import select
import subprocess
import time

import pytest

from docs.generate import ROOT, generate_files
from tests.support.programs import find_program

# What is typed before Tab, and the line afterwards.
CASES = {
    "remap": "remap-keys",
    "merge a --max-sh": "merge a --max-shard-size",
    "merge a --dtype bf": "merge a --dtype bfloat16",
    "merge a --engine=st": "merge a --engine=stream",
    "check a --for ll": "check a --for llama.cpp",
    "inspect my": "inspect my adapter/",
    "merge a --base we": "merge a --base weights.safetensors",
    "merge a --revision we": "merge a --revision we",
    "completions f": "completions fish",
}


@pytest.mark.parametrize(("path", "text"), generate_files().items(), ids=lambda value: value[:30])
def test_generated_file_is_current(path, text):
    assert (ROOT / path).read_text(encoding="utf-8") == text, "run `make generate`"


def test_command_prints_the_script(cli):
    assert cli("completions", "zsh").out == (ROOT / "completions/_adapterctl").read_text()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my adapter").mkdir()
    (tmp_path / "weights.safetensors").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("shell", "flags", "start"),
    [
        ("bash", ["--norc", "--noprofile"], f"source {ROOT}/completions/adapterctl.bash"),
        (
            "zsh",
            ["-f"],
            f"fpath+=({ROOT}/completions); autoload -U compinit; compinit -uD; unsetopt autoremoveslash",
        ),
    ],
)
def test_tab_in_a_terminal(shell, flags, start, folder):
    terminal, inside = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)
    process = subprocess.Popen(
        [find_program(shell), *flags, "-i"], cwd=folder, env=environment, start_new_session=True, **streams
    )

    def answer(typed):
        os.write(terminal, f"{typed}\r".encode())
        seen, deadline = "", time.monotonic() + 60
        while not (found := re.search(r"<<(.*)>>.*READY", seen, re.S)) and time.monotonic() < deadline:
            seen += os.read(terminal, 4096).decode() if select.select([terminal], [], [], 1)[0] else ""
        assert found, seen
        return found[1]

    try:
        answer(f"PS1=REA''DY; {start}; adapterctl() {{ echo '<'\"<$*>\"'>'; }}; adapterctl")
        assert {typed: answer(f"adapterctl {typed}\t") for typed in CASES} == CASES
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(inside)


def test_fish(folder):
    for typed, line in CASES.items():
        commands = f"source {ROOT}/completions/adapterctl.fish; complete -C 'adapterctl {typed}'"
        done = subprocess.run(
            [find_program("fish"), "-Nc", commands], cwd=folder, capture_output=True, text=True, check=True
        )
        offered = [text.partition("\t")[0] for text in done.stdout.splitlines()]
        expected = [line[typed.rfind(" ") + 1 :]] if line != typed else []
        assert (offered[:1], done.stderr) == (expected, ""), typed
