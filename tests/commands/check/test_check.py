import copy
import json
import shlex

import peft
import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from tests.commands.merge.test_kinds import CASES
from tests.support.broken import BROKEN, GOOD, A, B
from tests.support.files import (
    UP,
    P,
    Q,
    factors,
    modules_imported_by,
    random,
    read_tensors,
    write_adapter,
    write_base,
)
from tests.support.models import assert_same_logits, lora, save_pair, tiny_model

HEAD = f"{P}lm_head.weight"


def codes(report, severity=None):
    return [finding.code for finding in report.findings if severity in (None, finding.severity)]


def repaired(cli, finding):
    """Runs a finding's command as it is printed. Returns the output's path."""
    words = shlex.split(finding.command)
    done = cli(*words[1:])
    assert (words[0], done.status) == ("adapterctl", 0), done.err
    return words[-1]


@pytest.fixture
def base(tmp_path):
    return write_base(tmp_path / "base")


@pytest.mark.parametrize("case", BROKEN)
def test_each_broken_adapter_gets_its_diagnosis(case, base, cli, tmp_path):
    tensors, config, code = BROKEN[case]
    done = cli("check", write_adapter(tmp_path / "a", tensors, **config), "--base", base, "--json")
    assert (done.status, done.json["ok"]) == (3, False)
    assert [finding["code"] for finding in done.json["findings"]] == [code] + ["wrapped-keys"] * (
        code == "collision"
    )


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "safe_merge"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)],
    ids=["float32", "bfloat16", "bfloat16-safe-merge"],
)
def test_no_false_alarm_on_healthy_adapters_or_pefts_merges(dtype, safe_merge, case, tmp_path):
    architecture, config = CASES[case]
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture, dtype), copy.deepcopy(config))
    wrapped.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path / "merged")
    merged = None if case == "ia3-conv-inputs" else tmp_path / "merged"  # peft's merge is wrong there.
    report = adapterctl.check(adapter, base=base, merged=merged, for_="peft", strict=True)
    assert report.findings == [] and report.checked[0].bound == report.checked[0].modules > 0
    assert merged is None or {weight.verdict for weight in report.weights} == {"once"}


def test_findings_come_all_at_once(tmp_path):
    tensors = GOOD | {B: torch.zeros(8, 2), f"{P}{UP}.lora_A.weight": random(2, 8)}
    report = adapterctl.check(write_adapter(tmp_path / "a", tensors, init_lora_weights="pissa", future=1))
    assert set(codes(report)) == {"unpaired-tensor", "zero-update", "residual-base", "unknown-field"}


def test_warnings_fail_only_when_strict(cli, tmp_path):
    idle = factors(UP, 12) | {f"{P}{UP}.lora_B.weight": torch.zeros(12, 2)}
    adapter = write_adapter(tmp_path / "a", GOOD | idle, target_modules=["q_proj", "up_proj"])
    assert "warning[zero-modules]" in cli("check", adapter).out
    assert [
        cli("check", adapter, *flags).status for flags in ((), ("--strict",), ("--strict", "--headers-only"))
    ] == [0, 3, 0]


@pytest.mark.parametrize(
    ("rename", "config", "code"),
    [
        (lambda key: f"_orig_mod.{key}", {}, "wrapped-keys"),
        (lambda key: key.replace("layers.0", "layers.0._fsdp_wrapped_module"), {}, "wrapped-keys"),
        (lambda key: P + key, {}, "wrapped-keys"),
        (lambda key: key.removeprefix(P), {}, "wrapped-keys"),
        (lambda key: key.replace(".weight", ".default.weight"), {}, "wrapped-keys"),
        (lambda key: key, {"target_modules": ["v_proj"]}, "untargeted-modules"),
        (lambda key: key, {"layers_to_transform": [1]}, "untargeted-modules"),
        (lambda key: key.replace("model.layers", "model.language_model.layers"), {}, "wrong-names"),
        (lambda key: key.replace("model.layers", "layers"), {"task_type": "CAUSAL_LM"}, "wrong-names"),
    ],
)
def test_printed_repair_gives_an_adapter_that_passes_and_loads(rename, config, code, cli, tmp_path):
    model = tiny_model()
    base, adapter, wrapped = save_pair(tmp_path, model, lora(target_modules=["q_proj"]))
    tensors = {rename(key): tensor for key, tensor in read_tensors(adapter).items()}
    broken = write_adapter(tmp_path / "it's; a $name", tensors, **{"lora_alpha": 6, **config})
    (finding,) = adapterctl.check(broken, base=base).findings
    assert finding.code == code
    fixed = repaired(cli, finding)
    assert adapterctl.check(fixed, base=base, strict=True).findings == []
    assert_same_logits(peft.PeftModel.from_pretrained(model, fixed), wrapped)


def test_whole_wrapped_model_is_repaired_by_extract(cli, tmp_path):
    base, _, wrapped = save_pair(tmp_path, tiny_model(), lora())
    torch.save(wrapped.state_dict(), tmp_path / "whole.pt")
    report = adapterctl.check(tmp_path / "whole.pt")
    assert codes(report) == ["no-alpha", "wrapped-keys"] and not any(f.command for f in report.findings)
    (finding,) = adapterctl.check(tmp_path / "whole.pt", alpha=6).findings
    assert adapterctl.check(repaired(cli, finding), base=base).findings == []


def test_run_folder_is_checked_whole(tmp_path):
    run = write_adapter(tmp_path / "run")
    write_adapter(run / "checkpoint-10")
    write_adapter(run / "checkpoint-10/other")
    write_adapter(run / "checkpoint-2", {f"_orig_mod.{key}": tensor for key, tensor in GOOD.items()})
    (write_adapter(run / "checkpoint-3") / "adapter_model.safetensors").write_bytes(b"")
    (run / "checkpoint-4").mkdir()
    report = adapterctl.check(run)
    names = ["", "checkpoint-2", "checkpoint-3", "checkpoint-4", "checkpoint-10", "checkpoint-10/other"]
    assert [entry.path for entry in report.checked] == [str(run / name) for name in names]
    assert codes(report) == ["wrapped-keys", "truncated", "no-weights"]


def test_promises_of_the_config_against_the_base(tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), lora(target_modules=["q_proj"]))
    first_layer = {key: tensor for key, tensor in read_tensors(adapter).items() if "layers.0" in key}
    report = adapterctl.check(
        write_adapter(tmp_path / "a", first_layer, modules_to_save=["lm_head"]), base=base
    )
    assert codes(report) == ["missing-modules", "missing-head"]


def test_tokenizer_larger_than_the_embedding(base, tmp_path):
    adapter = write_adapter(tmp_path / "a")
    (adapter / "tokenizer.json").write_text(
        json.dumps({"added_tokens": [{"id": 17}], "model": {"vocab": {}}})
    )
    assert codes(adapterctl.check(adapter, base=base)) == ["vocabulary-mismatch"]
    write_adapter(adapter, GOOD | {HEAD: random(18, 8), f"{P}model.embed_tokens.weight": random(18, 8)})
    assert adapterctl.check(adapter, base=base).findings == []


def test_update_that_the_dtype_would_lose(tmp_path):
    base = write_base(tmp_path / "base", {f"{Q}.weight": torch.ones(8, 8, dtype=torch.bfloat16)})
    adapter = write_adapter(tmp_path / "a", {A: torch.full((2, 8), 0.01), B: torch.full((8, 2), 0.025)})
    assert codes(adapterctl.check(adapter, base=base), "note") == ["update-lost"]


@pytest.mark.parametrize("times", [0, 1])
def test_loralib_weights_that_may_hold_their_update(times, base, cli, tmp_path):
    tensors = read_tensors(base)
    tensors[f"{Q}.weight"] = (tensors[f"{Q}.weight"] + times * 2 * GOOD[B] @ GOOD[A]).bfloat16()
    (tmp_path / "run").mkdir()
    torch.save(tensors | {f"{Q}.lora_A": GOOD[A], f"{Q}.lora_B": GOOD[B]}, path := tmp_path / "run/model.pt")
    assert "maybe-merged" in codes(adapterctl.check(path, alpha=4))
    assert ("already-merged" in codes(adapterctl.check(path, alpha=4, base=base))) == bool(times)
    assert cli("merge", path, "--alpha", 4, "--base", base, "-o", tmp_path / "one").status == times
    assert "eval()" in cli("merge", path, "--alpha", 4, "-o", tmp_path / "two").err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("alpha", [6, 0.02])
@pytest.mark.parametrize(
    ("merges", "verdict"),
    [([], "absent"), ([1], "once"), ([1, 1], "twice"), ([0.5], "scaled"), ([-1], "scaled")],
)
def test_audit_counts_the_update(dtype, alpha, merges, verdict, tmp_path):
    model = tiny_model(dtype=dtype, hidden_size=64, intermediate_size=96, num_hidden_layers=1)
    base, adapter, _ = save_pair(tmp_path, model, lora(lora_alpha=alpha))
    for factor in merges:
        config = peft.LoraConfig.from_pretrained(adapter)
        config.lora_alpha *= factor
        model = peft.PeftModel.from_pretrained(model, adapter, config=config).merge_and_unload()
    model.float().save_pretrained(tmp_path / "merged")
    report = adapterctl.check(adapter, base=base, merged=tmp_path / "merged")
    if (dtype, alpha, verdict) == (torch.bfloat16, 0.02, "once"):
        verdict = "lost"
    assert {weight.verdict for weight in report.weights} == {verdict}
    assert codes(report, "error") == ([] if verdict == "once" else [f"update-{verdict}"])


def test_audit_sees_tensors_changed_lost_and_never_replaced(base, tmp_path):
    adapter = write_adapter(tmp_path / "a", GOOD | {HEAD: random(16, 8)}, modules_to_save=["lm_head"])
    adapterctl.merge(adapter, base=base, output=tmp_path / "merged")
    tensors = read_tensors(tmp_path / "merged") | {"lm_head.weight": read_tensors(base)["lm_head.weight"]}
    tensors["model.norm.weight"][3] += 1
    tensors[f"{Q}.weight"] += random(8, 8, seed=9) / 16
    del tensors[f"{UP}.weight"]
    save_file(tensors, tmp_path / "merged/model.safetensors")
    report = adapterctl.check(adapter, base=base, merged=tmp_path / "merged")
    assert [finding.details[0].split()[0] for finding in report.findings] == [
        f"{Q}.weight",
        "lm_head.weight",
        "model.norm.weight",
        f"{UP}.weight",
    ]
    assert codes(report)[1:] == ["saved-tensor-absent", "untouched-changed", "tensor-lost"]


def test_audit_catches_pefts_merge_of_tied_weights(tmp_path):
    base, adapter, wrapped = save_pair(
        tmp_path, tiny_model(tie_word_embeddings=True), lora(target_modules=["lm_head"])
    )
    wrapped.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert not adapterctl.check(adapter, base=base, merged=tmp_path / "merged").ok


def test_vllm_lists_all_blockers_and_the_rank_flag(cli, tmp_path):
    tensors = factors(rank=20) | {f"{P}{Q}.lora_magnitude_vector": random(8)}
    adapter = write_adapter(
        tmp_path / "a", tensors, r=20, use_dora=True, bias="all", init_lora_weights="nora"
    )
    report = adapterctl.check(adapter, for_="vllm")
    assert report.findings[0].details == ["use_dora is set", "bias is all", "init_lora_weights is nora"]
    assert report.checked[0].max_lora_rank == 32
    assert "--max-lora-rank 32" in cli("check", adapter, "--for", "vllm").out


@pytest.mark.parametrize("runtime", ["vllm", "llama.cpp"])
@pytest.mark.parametrize("changed", [False, True])
def test_whole_tensors_are_dropped_only_if_equal_to_the_bases(runtime, changed, base, cli, tmp_path):
    head = read_tensors(base)["lm_head.weight"] + changed
    skipped = write_adapter(tmp_path / "a", GOOD | {f"{P}lm_head.base_layer.weight": head})
    assert codes(adapterctl.check(skipped, for_=runtime), "warning") == ["runtime-ignores"]
    assert codes(adapterctl.check(skipped, base=base, for_=runtime)) == ["runtime-ignores"] * changed
    (finding,) = adapterctl.check(
        write_adapter(tmp_path / "b", GOOD | {HEAD: head}), base=base, for_=runtime
    ).findings
    assert finding.code == "whole-tensors" and (finding.command is None) == changed
    assert changed or adapterctl.check(repaired(cli, finding), base=base, for_=runtime).findings == []


def test_scale_that_llama_cpp_would_ignore(cli, tmp_path):
    adapter = write_adapter(tmp_path / "a", factors(rank=4), r=4, use_rslora=True)
    assert codes(adapterctl.check(adapter), "note") == ["special-scale"]
    (finding,) = adapterctl.check(adapter, for_="llama.cpp").findings
    assert finding.details == [f"{Q} has scale 2, not 1"]
    fixed = repaired(cli, finding)
    assert adapterctl.check(fixed, for_="llama.cpp").findings == [] and adapterctl.diff(adapter, fixed).ok


def test_other_dialect_is_converted_for_a_runtime(cli, tmp_path):
    save_file(GOOD, tmp_path / "lone.safetensors")
    (finding,) = adapterctl.check(tmp_path / "lone.safetensors", alpha=4, for_="vllm").findings
    assert adapterctl.check(repaired(cli, finding), for_="vllm").findings == []


def test_annotations_are_escaped(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.chdir(tmp_path)
    write_adapter(
        tmp_path / "a,b:c", GOOD | {"::stop-commands::100%\n##[error]x.lora_A.weight": random(2, 8)}
    )
    done = cli("check", "a,b:c")
    assert done.err.startswith("::error file=a%2Cb%3Ac,title=adapterctl unpaired-tensor::a,b:c: 1 tensor is")
    assert "100%25\\n" in done.err and all(line.startswith("::error ") for line in done.err.splitlines())
    assert "##[" not in done.out and not any(line.lstrip().startswith("::") for line in done.out.splitlines())


def test_headers_only_needs_no_numeric_library(base, tmp_path):
    modules = modules_imported_by(
        "check", write_adapter(tmp_path / "a"), "--base", base, "--headers-only", "--for", "vllm"
    )
    assert "adapterctl" in modules and modules.isdisjoint({"torch", "numpy"})


def test_audit_reads_the_config_and_minds_a_wholly_lost_update(base, tmp_path):
    grown = write_adapter(
        tmp_path / "a", GOOD | {HEAD: random(18, 8), f"{P}model.embed_tokens.weight": random(18, 8)}
    )
    adapterctl.merge(grown, base=base, output=tmp_path / "merged")
    (tmp_path / "merged/config.json").write_bytes((base / "config.json").read_bytes())
    assert codes(adapterctl.check(grown, base=base, merged=tmp_path / "merged")) == ["stale-config"]
    faint = write_adapter(tmp_path / "b", lora_alpha=1e-6)
    assert codes(adapterctl.check(faint, base=base, merged=base), "error") == ["update-absent"]


def test_audit_of_a_merge_onto_the_residual_base(base, tmp_path):
    adapter = write_adapter(tmp_path / "a", init_lora_weights="pissa")
    adapterctl.merge(adapter, base=base, residual_base=True, output=tmp_path / "merged")
    assert adapterctl.check(adapter, base=base, merged=tmp_path / "merged", residual_base=True).ok
