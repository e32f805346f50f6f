import codecs
import inspect
import json
import os
import re
import subprocess
import sys

import pytest

import adapterctl
from adapterctl.cli import commands
from adapterctl.cli.completions import list_flags
from adapterctl.tensors import kernel
from tests.support.files import Q, read_json, read_tensors, snapshot, write_adapter, write_base

COMMANDS = {command.name: command for command in commands.COMMANDS}


@pytest.fixture
def merge(cli, tmp_path):
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")
    return lambda *flags, output="out": cli("merge", adapter, "--base", base, "-o", tmp_path / output, *flags)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_examples(name, cli):
    done = cli(name, "-h")
    assert (
        done.status == 0
        and f"$ adapterctl {name} " in done.out.partition("Options")[0].partition("Examples:")[2]
    )
    assert not re.search(r"<(bool|str|int|float|list.*)>", done.out + cli("-h").out)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "completions"])
def test_function_takes_the_flags_as_keywords(name):
    keywords = {
        keyword.rstrip("_")
        for keyword in inspect.signature(getattr(adapterctl, name.replace("-", "_"))).parameters
    }
    flags = {flag.names[-1][2:].replace("-", "_") for flag in list_flags(COMMANDS[name])}
    assert flags - keywords == {"json", "report", "quiet", "no_distributed", "help"}


def test_version_and_the_launchers_flag(cli):
    version = f"adapterctl {adapterctl.__version__} (kernel: {kernel.choose_path()})\n"
    assert cli("--local_rank=0", "--version") == (0, version, "")


@pytest.mark.parametrize(
    "flags", [["--nonsense"], ["--dtype", "int3"], ["--max-shard-size", "big"], ["-j", "0"]]
)
def test_bad_usage_exits_2_with_json_too(flags, merge):
    done = merge(*flags, "--json")
    assert (done.status, done.json["command"], done.json["error"]["code"]) == (2, "merge", "usage")


def test_quiet_json_and_report_agree(merge, tmp_path):
    assert merge("-q") == (0, f"{tmp_path / 'out'}\n", "")
    done = merge("-f", "--json", "--report", tmp_path / "report.json")
    assert done.json == read_json(tmp_path / "report.json")
    report = adapterctl.merge(
        tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out", force=True
    )
    assert done.json == {"schema": 1, "command": "merge", "ok": True, **report.to_dict()}
    assert report.bytes_written == sum(map(len, snapshot(tmp_path / "out").values()))


def test_report_never_replaces_another_file(merge, tmp_path):
    before = snapshot(tmp_path)
    assert merge("--report", tmp_path / "base/config.json").status == 1
    assert snapshot(tmp_path) == before


def test_dry_run_writes_nothing(merge, tmp_path):
    planned = merge("-n", "--json", output="a/b").json
    assert not (tmp_path / "a").exists()
    assert planned["bytes_written"] == merge("--json").json["bytes_written"]


def test_debug_shows_the_traceback(monkeypatch, cli, tmp_path):
    monkeypatch.setenv("ADAPTERCTL_DEBUG", "1")
    with pytest.raises(adapterctl.InputError):
        cli("inspect", tmp_path / "nothing")


def test_awkward_paths_in_an_ascii_terminal(tmp_path):
    base, adapter = write_base(tmp_path / "bäse: 模型"), write_adapter(tmp_path / "my adapter:2")
    command = [
        sys.executable,
        "-m",
        "adapterctl",
        "merge",
        adapter,
        "--base",
        base,
        "-o",
        tmp_path / "ö u:t",
        "--dtype",
        "float32",
    ]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    a, b = read_tensors(adapter).values()
    assert read_tensors(tmp_path / "ö u:t")[f"{Q}.weight"].allclose(
        read_tensors(base)[f"{Q}.weight"] + 2 * b @ a
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("LORA", "LoRA").replace('"llama"', '"Llama"').encode(),
        lambda text: (
            text.replace(": 4,", ': "4.0",').replace(": 2,", ': "2",').replace("false", '"False"').encode()
        ),
    ],
)
def test_ordinary_text_files_give_the_clean_result(saved, merge, tmp_path):
    write_adapter(tmp_path / "adapter", use_rslora=False)
    (tmp_path / "base/model.safetensors").rename(tmp_path / "base/one.safetensors")
    index = {"weight_map": dict.fromkeys(read_tensors(tmp_path / "base"), "one.safetensors")}
    (tmp_path / "base/model.safetensors.index.json").write_text(json.dumps(index))
    assert merge(output="clean").status == 0
    for path in [*tmp_path.glob("base/*.json"), *tmp_path.glob("adapter/*.json")]:
        path.write_bytes(saved(json.dumps(read_json(path), indent=2)))
    assert merge().status == 0
    assert (
        snapshot(tmp_path / "out")["model.safetensors"] == snapshot(tmp_path / "clean")["model.safetensors"]
    )
    assert read_json(tmp_path / "out/config.json").keys() == read_json(tmp_path / "clean/config.json").keys()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--scale", "0.5"], "'*=0.5'"),
        (["--weight", "0.5"], "style:0.5"),
        (["--model", "base"], "with --base"),
        (["--quantize", "4bit"], "4 bits are nf4"),
    ],
)
def test_a_likely_mistake_is_answered_with_the_right_form(flags, advice, merge):
    done = merge(*flags)
    assert done.status == 2 and advice in done.err
