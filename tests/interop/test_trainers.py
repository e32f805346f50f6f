"""What litgpt and Megatron-Bridge save, and what DeepSpeed leaves under each setting that runs on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import adapterctl
from tests.support.files import read_tensors
from tests.support.launching import launch
from tests.support.models import load
from tests.support.peft_loading import load_strictly
from tests.support.runtimes import CACHE

pytestmark = pytest.mark.interop

PACKAGES = {
    "litgpt": "litgpt==0.5.13 lightning lightning-utilities torchmetrics jsonargparse==4.41.0",
    "megatron": "megatron-bridge==0.8.0 megatron-core==0.21.0 triton",
}
TOKENS = [[3, 14, 15, 9, 26, 5]]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


def run_trainer(name, *folders):
    """Its packages are laid over this environment, whose torch and transformers they share."""
    packages = CACHE / f"{name}-packages"
    if not packages.exists():
        flags = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", packages]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, *PACKAGES[name].split()], check=True)
    script = Path(__file__).parents[1] / f"support/{name}_training.py"
    subprocess.run(
        [sys.executable, "-P", script, *folders], check=True, env=os.environ | {"PYTHONPATH": str(packages)}
    )


def save_base(folder, family, **settings):
    config = tf.AutoConfig.for_model(
        family, **SIZES, vocab_size=48, pad_token_id=0, initializer_range=0.2, **settings
    )
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


LITGPT_CASES = {
    "llama-query-value": ("Llama-2-7b-hf", 2, 4, {"rms_norm_eps": 1e-5}),
    "llama-key-value-projection": ("Llama-2-7b-hf", 1, 8, {"rms_norm_eps": 1e-5, "head_dim": 8}),
    "llama-query-key-value-projection-mlp-head": ("Llama-2-7b-hf", 2, 4, {"rms_norm_eps": 1e-5}),
    "phi-query-value-projection-mlp": ("phi-2", 4, 4, {"partial_rotary_factor": 0.5}),
    "phi3-query-value-projection-mlp": ("Phi-3-mini-4k-instruct", 2, 4, {}),
    "gpt_neox-query-value-projection-mlp-head": ("pythia-14m", 4, 4, {"rotary_pct": 0.5}),
}


@pytest.fixture(scope="module")
def litgpt_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("litgpt")
    for case, (name, groups, size, settings) in LITGPT_CASES.items():
        family, *targets = case.split("-")
        save_base(root / case / "base", family, num_key_value_heads=groups, **settings)
        sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_query_groups": groups, "head_size": size}
        sizes |= {"intermediate_size": 24, "padded_vocab_size": 48, "sliding_window_size": None}
        sizes |= {"rotary_percentage": 0.5} if family in ("phi", "gpt_neox") else {}
        lora = {"lora_r": 2, "lora_alpha": 6} | {f"lora_{target}": True for target in targets}
        (root / case / "case.json").write_text(
            json.dumps({"name": name, "sizes": sizes, "lora": lora, "tokens": TOKENS})
        )
    run_trainer("litgpt", *(root / case for case in LITGPT_CASES))
    return root


@pytest.mark.parametrize("case", LITGPT_CASES)
def test_peft_and_a_merge_compute_what_litgpt_does(litgpt_runs, case, tmp_path):
    run, base = litgpt_runs / case / "run", litgpt_runs / case / "base"
    adapterctl.remap_keys(run, output=tmp_path / "peft")
    adapterctl.merge(run, base=base, output=tmp_path / "merged")
    expected = torch.load(litgpt_runs / case / "logits.pt")
    for model in (load_strictly(load(base), tmp_path / "peft"), load(tmp_path / "merged")):
        torch.testing.assert_close(model(torch.tensor(TOKENS)).logits, expected, atol=1e-3, rtol=0)


def test_peft_gets_the_changes_that_megatrons_layers_compute(tmp_path):
    run_trainer("megatron", tmp_path)
    save_base(tmp_path / "base", "llama", num_key_value_heads=2, head_dim=8)
    expected = read_tensors(tmp_path / "base")
    for name, change in load_file(tmp_path / "changes.safetensors").items():
        assert change.abs().max() > 0.01
        expected[name] = expected[name] + change
    for run in ("stacked", "numbered"):
        for command in (adapterctl.remap_keys, adapterctl.extract):
            output = tmp_path / f"{run}-{command.__name__}"
            command(tmp_path / run, base=tmp_path / "base", output=output)
            merged = load_strictly(load(tmp_path / "base"), output).merge_and_unload()
            torch.testing.assert_close(merged.state_dict(), expected)


ZERO_CASES = (
    *(f"zero{stage}-{setting}" for stage in (1, 2, 3) for setting in ("offload", "elastic", "bf16-narrow")),
    *("zero0-bf16", "zero2-scattered", "zero2-overlap", "zero2-autocast", "zero2-local"),
    *("zero3-offload-parameters", "zero3-hpz", "zero3-persistent", "zero3-gather-bf16"),
    *("zero1-universal-lean-bf16", "zero2-universal-robin", "zero3-universal-lean-tied"),
)


@pytest.fixture(scope="module")
def zero_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    done = launch("deepspeed", 2, "tests.support.sharded_training", folder, *ZERO_CASES, folder=folder)
    assert done.status == 0, done.err
    return folder


@pytest.mark.parametrize("case", ZERO_CASES)
def test_each_zero_setting_gives_the_live_tensors(zero_runs, case, tmp_path):
    dtype = "bfloat16" if "bf16" in case else None
    adapterctl.extract(zero_runs / case / "run", output=tmp_path / "out", dtype=dtype)
    expected = load_file(zero_runs / case / "peft.safetensors")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, rtol=0, atol=0)
