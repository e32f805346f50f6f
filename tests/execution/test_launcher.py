"""Commands under the real launchers. Each result must equal that of a single process."""

import json
import re
import shutil
from collections import Counter

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support.docs import list_unseen
from tests.support.files import read_json, snapshot
from tests.support.launching import ROOT, Cases, launch
from tests.support.models import lora, save_pair, tiny_model
from tests.support.peft_methods import save_trained

TO = "-o {case} --json"
MERGE = f"merge lora --base base {TO}"
MODEL = f"--engine model --base base {TO}"
SHARED = {
    "merge": {"line": MERGE},
    "shards": {"line": f"merge lora:0.5 dora --base base --max-shard-size 3KB --dtype float16 {TO}"},
    "lone": {"line": "merge lora --base base -o {case}.safetensors --json"},
    "quantized": {"line": f"{MERGE} --quantize int8"},
    "faint": {"line": f"merge lora:0.001 --base base {TO}"},
    "remap": {"line": f"remap-keys lora --fold-scale {TO}"},
    "resize": {"line": f"resize lora --rank 1 {TO}"},
    "combine": {"line": f"combine lora lora:2 {TO}"},
    "difference": {"line": f"extract merge --base base --rank 2 {TO}"},
    "merge-apart": {"line": MERGE, "apart": True},
    "model": {"line": f"merge oft {MODEL}"},
    "model-apart": {"line": f"merge oft {MODEL}", "apart": True},
    "several": {"line": f"merge psoft:0.5 kasa dora frod {MODEL} --max-shard-size 3KB"},
    "faint-model": {"line": f"merge oft lora:0.001 {MODEL}"},
    "experts": {"line": f"merge moe/adapter --engine model --base moe/base {TO}"},
    "run": {"train": "qwen2"},
    "tower": {"train": "llava"},
    "extract": {"line": f"extract run {TO}"},
    "extract-apart": {"line": f"extract run {TO}", "apart": True},
    "step-apart": {"line": f"extract run/global_step2 {TO}", "apart": True},
    "split-apart": {"line": f"split-vit tower {TO}", "apart": True},
}
OTHERS = {
    "dry": {"line": f"{MERGE} --dry-run"},
    "inspect": {"line": "inspect lora"},
    "help": {"line": "merge --help"},
    "usage": {"line": "merge --sideways"},
    "failed-check": {"line": "check lora --base moe/base --json"},
    "missing": {"line": f"merge ./nowhere/lora {TO}"},
    "exists": {"line": "merge lora --base base -o merge --json"},
    "full": {"line": MERGE, "full_disk": 1},
    "full-model": {"line": f"merge oft {MODEL}", "full_disk": 1},
    "unseen": {"line": f"merge ./only-first --base base {TO}", "apart": True},
    "stale": {"line": f"merge mixed --base base {TO}", "apart": True},
    "alone": {"line": f"{MERGE} --no-distributed", "apart": True},
    "function": {"line": "merge lora", "python": {"base": "base", "output": "function", "distributed": True}},
    "function-unseen": {
        "line": "merge ./only-first",
        "python": {"base": "base", "output": "function-unseen", "distributed": True},
        "apart": True,
    },
}
PADDED = ("merge-apart", "model", "run", "extract-apart")


def prepare(folder, ranks):
    model = tiny_model(dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    for method in ("lora", "dora", "oft", "psoft", "kasa", "frod"):
        save_trained(folder / method, model.float(), method.upper())
    experts = lora(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    save_pair(folder / "moe", tiny_model(model_class=tf.MixtralForCausalLM, num_local_experts=3), experts)
    for rank in range(ranks):
        for name in ("base", "lora", "oft"):
            shutil.copytree(folder / name, folder / f"node{rank}" / name)
        stale = shutil.copytree(folder / "lora", folder / f"node{rank}/mixed") / "adapter_model.safetensors"
        save_file({key: value * (1 + rank) for key, value in load_file(stale).items()}, stale)
    shutil.copytree(folder / "lora", folder / "node0/only-first")
    return folder


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    cases = (
        SHARED
        | OTHERS
        | {"killed": {"line": "merge lora --base base -o {case} --report killed.json", "killed": 1}}
    )
    return Cases("deepspeed", 2, cases, prepare(tmp_path_factory.mktemp("two"), 2))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    cases = {name: SHARED[name] for name in PADDED}
    cases["killed"] = {"line": "merge lora --base base -o {case} --report killed.json", "killed": 0}
    return Cases("torchrun", 3, cases, prepare(tmp_path_factory.mktemp("three"), 3))


def contents(path):
    return snapshot(path) if path.is_dir() else path.read_bytes()


def leftovers(folder, name):
    return [
        path.name for path in folder.rglob(f"*{name}*") if re.fullmatch(rf"\.?{name}(\..*-stage)?", path.name)
    ]


@pytest.mark.parametrize(
    ("launched", "name"),
    [
        *(("two", name) for name in SHARED if "line" in SHARED[name]),
        *(("three", name) for name in PADDED if "line" in SHARED[name]),
    ],
)
def test_output_and_report_equal_those_of_one_process(launched, name, request, cli, monkeypatch):
    cases = request.getfixturevalue(launched)
    first, *others = cases[name]
    assert (first["status"], first["err"]) == (0, "")
    assert all((other["status"], other["out"], other["err"]) == (0, "", "") for other in others)

    monkeypatch.chdir(cases.folder)
    report = json.loads(first["out"])
    alone = cli(*SHARED[name]["line"].format(case=f"single-{name}").split()).json
    written = cases.folder / ("node0" if SHARED[name].get("apart") else "") / report["output"]
    assert contents(written) == contents(cases.folder / alone["output"])
    assert json.dumps(report) == json.dumps(alone).replace(f"single-{name}", name)
    assert not leftovers(cases.folder / "node1", name)


@pytest.mark.parametrize("name", ["merge", "model"])
def test_ranks_that_see_the_stage_each_write_a_share(two, name):
    first, second = (record["written"] for record in two[name])
    assert min(first, second) > 1000


def test_a_rank_that_cannot_see_the_stage_writes_through_rank_0(two):
    first, second = (record["written"] for record in two["merge-apart"])
    assert second == 0 and first == sum(record["written"] for record in two["merge"])


@pytest.mark.parametrize("launched", ["two", "three"])
def test_parameters_are_partitioned_before_each_gather(launched, request):
    cases = request.getfixturevalue(launched)
    model = peft.PeftModel.from_pretrained(tiny_model(), cases.folder / "oft")
    adapted = Counter(
        layer.base_layer.weight.numel() for layer in model.modules() if hasattr(layer, "base_layer")
    )
    for record in cases["model"]:
        assert adapted and Counter(whole for _, _, whole in record["gathered"]) >= adapted
        assert all((held, own) == (0, -(-whole // cases.ranks)) for held, own, whole in record["gathered"])
        assert cases.ranks == 2 or any(whole % 3 for _, _, whole in record["gathered"])


def test_no_node_alone_could_have_recovered_the_run(two, cli, tmp_path):
    assert cli("extract", two.folder / "node0/run", "-o", tmp_path / "out").status == 1


@pytest.mark.parametrize(("name", "status"), [("dry", 0), ("inspect", 0), ("help", 0)])
def test_only_rank_0_prints(two, name, status):
    first, second = two[name]
    assert first["status"] == status and first["out"] + first["err"]
    assert (second["status"], second["out"], second["err"]) == (0, "", "")
    assert not leftovers(two.folder, name)


@pytest.mark.parametrize(("name", "status"), [("usage", 2), ("failed-check", 3)])
def test_a_process_that_fails_alone_says_why(two, name, status):
    first, second = two[name]
    assert first == second and first["status"] == status and first["out"] + first["err"]


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("missing", "not-found", "nowhere/lora"),
        ("exists", "output-exists", "merge already exists"),
        ("full", "disk-full", "(in process 1)"),
        ("full-model", "disk-full", "(in process 1)"),
        ("unseen", "not-found", "(in process 1)"),
        ("stale", "ranks-disagree", "process 1"),
    ],
)
def test_a_failure_on_any_rank_ends_all_with_one_message(two, name, code, words):
    first, second = two[name]
    assert (first["status"], second["status"], second["out"], second["err"]) == (1, 1, "", "")
    assert json.loads(first["out"])["error"]["code"] == code
    assert words in first["err"] and first["err"].count("error:") == 1
    assert not {name, f".{name}.adapterctl-stage"} & {
        p.name for f in ("", "node0") for p in (two.folder / f).iterdir()
    }


def test_no_distributed_leaves_each_rank_to_itself(two):
    assert [json.loads(record["out"])["ok"] for record in two["alone"]] == [True, True]
    assert snapshot(two.folder / "node1/alone") == snapshot(two.folder / "merge")


def test_functions_return_or_raise_the_same_on_every_rank(two):
    first, second = two["function"]
    assert first["report"] == second["report"] and first["report"]["changed"] == 8
    assert snapshot(two.folder / "function") == snapshot(two.folder / "merge")
    assert [record["error"] for record in two["function-unseen"]] == ["not-found"] * 2


@pytest.mark.parametrize(("launched", "rank"), [("two", 1), ("three", 0)])
def test_a_killed_rank_ends_the_launch(launched, rank, request):
    cases = request.getfixturevalue(launched)
    assert cases.launched.status and not (cases.folder / "killed").exists()
    assert cases.launched.ended - float((cases.folder / "killed-at").read_text()) < 30
    assert re.findall(r"^error: (.*?) was killed", cases.launched.err, re.M) == [
        f"process {rank} of {cases.ranks}"
    ]
    assert len(re.findall(r"^error: ", cases.launched.err, re.M)) == 1
    if rank:  # Rank 0 owns the stage and the report.
        assert not leftovers(cases.folder, "killed")
        assert read_json(cases.folder / "killed.json")["error"]["code"] == "rank-lost"


def test_the_manuals_first_example(tmp_path, cli, monkeypatch):
    page = (ROOT / "docs/guides/cluster.md").read_text()
    line, shown = re.search(r"^\$ deepspeed .*--module adapterctl (.*)\n([^`]*)", page, re.M).groups()
    model = tiny_model()
    model.save_pretrained(tmp_path / "base")
    save_trained(tmp_path / "adapter", model, "LORA")
    launched = launch("deepspeed", 2, "adapterctl", *line.split(), folder=tmp_path)
    assert launched.status == 0, launched.err
    assert not list_unseen(shown, launched.out)
    assert launched.out.count("\nwrote ") == 1 and read_json(tmp_path / "report.json")["changed"] == 8
    monkeypatch.chdir(tmp_path)
    assert cli("merge", "adapter", "--base", "base", "-o", "single").status == 0
    assert snapshot(tmp_path / "merged") == snapshot(tmp_path / "single")
