"""Bad input: exit 1, a message with the cause and the fix, and no output."""

import json

import pytest
import torch

from tests.support.broken import BROKEN, GOOD, A, B
from tests.support.files import P, Q, factors, random, read_tensors, write_adapter, write_base

UNMERGEABLE = {
    "zero": (GOOD | {B: torch.zeros(8, 2)}, {}, "no-change"),
    "random pissa": (GOOD, {"init_lora_weights": "pissa_niter_4"}, "residual-base"),
    "corda": (GOOD, {"init_lora_weights": "corda"}, "residual-base"),
    "activated": (GOOD, {"alora_invocation_tokens": [1]}, "not-mergeable"),
    "replicated": (GOOD, {"layer_replication": [[0, 1], [0, 1]]}, "not-mergeable"),
    "prompt": ({"prompt_embeddings": random(4, 8)}, {"peft_type": "P_TUNING"}, "prompt-method"),
    "no bias": (GOOD | {B.replace("weight", "bias"): random(8)}, {"lora_bias": True}, "missing-bias"),
}


@pytest.fixture
def refusal(cli, tmp_path):
    def run(*flags):
        before = set(tmp_path.iterdir())
        done = cli(
            "merge",
            tmp_path / "adapter",
            "--base",
            tmp_path / "base",
            "-o",
            tmp_path / "new/out",
            "--json",
            *flags,
        )
        error = done.json["error"]
        assert (done.status, done.json["ok"]) == (1, False)
        assert error["hint"] and error["message"] in done.err and "Traceback" not in done.err
        assert set(tmp_path.iterdir()) == before
        return error

    write_base(tmp_path / "base")
    write_adapter(tmp_path / "adapter")
    return run


@pytest.mark.parametrize("case", BROKEN | UNMERGEABLE)
def test_broken_adapter(case, refusal, tmp_path):
    tensors, config, code = (BROKEN | UNMERGEABLE)[case]
    write_adapter(tmp_path / "adapter", tensors, **config)
    error = refusal()
    assert error["code"] == code and str(tmp_path / "adapter") in error["message"]


@pytest.mark.parametrize("name", ["adapter/adapter_model.safetensors", "base/model.safetensors"])
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"x", "bad-header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "lfs-pointer"),
        (lambda data: b"<!DOCTYPE html><html>", "bad-format"),
    ],
)
def test_damaged_file(name, damage, code, refusal, tmp_path):
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    error = refusal()
    assert error["code"] == code and name in error["message"]


@pytest.mark.parametrize(
    ("shard", "code"), [("gone.safetensors", "missing-shard"), ("../x.safetensors", "bad-index")]
)
def test_bad_index(shard, code, refusal, tmp_path):
    (tmp_path / "base/model.safetensors").rename(tmp_path / "base/one.safetensors")
    index = {"weight_map": {f"{Q}.weight": "one.safetensors", "other": shard}}
    (tmp_path / "base/model.safetensors.index.json").write_text(json.dumps(index))
    error = refusal()
    assert (error["code"], error["details"]) == (code, [shard])


def test_every_offender_is_listed(refusal, tmp_path):
    strays = [Q.replace("0", str(layer)) for layer in range(1, 30)]
    write_adapter(
        tmp_path / "adapter", {key: value for name in strays for key, value in factors(name).items()}
    )
    assert {line.split()[0] for line in refusal()["details"]} == set(strays)


def test_two_fits_are_an_error(refusal, tmp_path):
    twins = {Q.replace("model", name) + ".weight": random(8, 8) for name in ("teacher", "student")}
    write_base(tmp_path / "base", twins | {f"{Q}.weight": None})
    error = refusal()
    assert error["code"] == "ambiguous-binding" and all(
        name in error["details"][0] for name in ("teacher", "student")
    )


def test_language_update_never_lands_on_a_tower(refusal, tmp_path):
    write_base(
        tmp_path / "base", {Q.replace("model", "vision_tower") + ".weight": random(8, 8), f"{Q}.weight": None}
    )
    assert refusal()["code"] == "unmatched"


def test_update_lost_in_rounding(refusal, cli, tmp_path):
    write_base(tmp_path / "base", {f"{Q}.weight": torch.ones(8, 8, dtype=torch.bfloat16)})
    write_adapter(tmp_path / "adapter", {A: torch.full((2, 8), 0.01), B: torch.full((8, 2), 0.025)})
    error = refusal("--rounding", "nearest")
    assert error["code"] == "update-lost" and "--dtype float32" in error["hint"]
    paths = (tmp_path / "adapter", "--base", tmp_path / "base", "-o", tmp_path / "out")
    assert cli("merge", *paths, "--dtype", "float32").status == 0
    torch.testing.assert_close(read_tensors(tmp_path / "out")[f"{Q}.weight"], torch.full((8, 8), 1.001))


def test_overflow_in_float16(refusal, tmp_path):
    write_adapter(tmp_path / "adapter", lora_alpha=1e8)
    assert refusal("--dtype", "float16")["code"] == "overflow"
    write_adapter(tmp_path / "adapter")
    write_base(tmp_path / "base", {"model.norm.weight": torch.full((8,), 1e6, dtype=torch.bfloat16)})
    assert "model.norm.weight" in refusal("--dtype", "float16")["message"]


def test_pattern_that_matches_nothing(refusal):
    assert refusal("--exclude", "lm_head")["code"] == "unused-pattern"


def test_missing_gpu(refusal):
    assert refusal("--device", "cuda:99")["code"] == "no-device"


def test_unknown_fields_pass_when_unset_or_ignored(cli, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", later=None, off=False, empty={}, use_future=True)
    flags = ("--base", write_base(tmp_path / "base"), "-o", tmp_path / "out", "--ignore-field", "use_future")
    assert cli("merge", adapter, *flags).status == 0


def test_alpha_does_not_overrule_the_config(cli, tmp_path):
    flags = ("--base", write_base(tmp_path / "base"), "-o", tmp_path / "out", "--alpha", "8")
    done = cli("merge", write_adapter(tmp_path / "adapter"), *flags)
    assert done.status == 2 and "states alpha 4" in done.err


def test_named_adapters_must_be_chosen(refusal, cli, tmp_path):
    names = ("default", "default_1", "lora")
    tensors = {
        k.replace(".weight", f".{n}.weight"): v
        for i, n in enumerate(names)
        for k, v in factors(seed=i).items()
    }
    write_adapter(tmp_path / "adapter", tensors)
    assert sorted(refusal()["details"]) == list(names)
    flags = ("--base", tmp_path / "base", "--dtype", "float32", "--adapter-name", "lora", "--alpha", "4")
    assert cli("merge", tmp_path / "adapter", *flags, "-o", tmp_path / "out").status == 0
    a, b = factors(seed=2).values()
    expected = read_tensors(tmp_path / "base")[f"{Q}.weight"] + 2 * b @ a
    torch.testing.assert_close(read_tensors(tmp_path / "out")[f"{Q}.weight"], expected)


@pytest.mark.parametrize(
    "spelled",
    [
        f"_orig_mod.{P}{Q}",
        f"{P}{P}{Q}",
        Q,
        f"module.{P}model.layers.0._checkpoint_wrapped_module.self_attn.q_proj",
    ],
)
def test_wrapped_keys_still_merge(spelled, cli, tmp_path):
    base = write_base(tmp_path / "base")
    for name, tensors in (("clean", GOOD), ("wrapped", factors(spelled, prefix=""))):
        assert (
            cli(
                "merge",
                write_adapter(tmp_path / name, tensors),
                "--base",
                base,
                "-o",
                tmp_path / f"{name}-out",
            ).status
            == 0
        )
    torch.testing.assert_close(
        read_tensors(tmp_path / "wrapped-out"), read_tensors(tmp_path / "clean-out"), atol=0, rtol=0
    )
