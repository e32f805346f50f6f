"""Configs for older releases of peft, which under `interop` load them."""

import dataclasses
import json
import subprocess
import sys

import peft
import pytest
import torch

import adapterctl
from tests.support.files import P, Q, factors, random, read_json, write_adapter
from tests.support.models import logits, lora, save_pair, tiny_model
from tests.support.runtimes import CACHE

NEWER = {"eva_config": None, "corda_config": None, "trainable_token_indices": None, "lora_bias": False}
# Old releases import names that transformers 5 no longer has, and need none of them for LoRA.
_LOAD = """
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[2])
sys.modules["transformers"].HybridCache = None
sys.path.insert(0, sys.argv[1])
import peft
assert peft.__file__.startswith(sys.argv[1])
peft.LoraConfig(**json.load(open(sys.argv[3] + "/adapter_config.json")))
model = peft.PeftModel.from_pretrained(model, sys.argv[3]).eval()
print(json.dumps(model(input_ids=torch.arange(3, 15).reshape(2, 6)).logits.tolist()))
"""


def written(source, version, tmp_path, **options):
    adapterctl.remap_keys(source, peft_version=version, output=tmp_path / "out", force=True, **options)
    return read_json(tmp_path / "out/adapter_config.json")


def test_only_the_fields_that_the_release_lacks_are_dropped(tmp_path):
    source = write_adapter(tmp_path / "in", use_dora=False, qalora_group_size=16, **NEWER)
    old = written(source, "0.10", tmp_path)
    assert old.keys().isdisjoint([*NEWER, "qalora_group_size"]) and old["use_dora"] is False
    assert written(source, "0.14.0", tmp_path).keys() & NEWER.keys() == {"eva_config", "lora_bias"}


@pytest.mark.parametrize(
    ("tensors", "fields", "blocker"),
    [
        ({f"{P}{Q}.lora_B.bias": random(8)}, {"lora_bias": True}, "lora_bias is True, and needs peft 0.14"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "pissa needs peft 0.11"),
        ({}, {"peft_type": "HRA"}, "HRA needs peft 0.12"),
    ],
)
def test_an_active_field_is_refused(tensors, fields, blocker, tmp_path):
    with pytest.raises(adapterctl.UnsupportedError) as caught:
        written(write_adapter(tmp_path / "in", factors() | tensors, **fields), "0.10", tmp_path)
    assert caught.value.details == [blocker] and not (tmp_path / "out").exists()


def test_folding_makes_rslora_needless(tmp_path):
    source = write_adapter(tmp_path / "in", use_rslora=True)
    with pytest.raises(adapterctl.UnsupportedError, match="use_rslora"):
        written(source, "0.7", tmp_path)
    assert "use_rslora" not in written(source, "0.7", tmp_path, fold_scale=True)


def test_every_field_of_the_installed_peft_has_its_release(tmp_path):
    _, adapter, _ = save_pair(tmp_path, tiny_model(), lora())
    assert set(written(adapter, "0.3", tmp_path)) == {
        *("peft_type", "base_model_name_or_path", "task_type", "inference_mode", "r", "target_modules"),
        *("lora_alpha", "lora_dropout", "fan_in_fan_out", "bias", "modules_to_save", "init_lora_weights"),
    }
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)} - {"runtime_config"}
    assert set(written(adapter, peft.__version__, tmp_path)) == known


@pytest.mark.parametrize("version", ["new", "0.2", "10"])
def test_a_bad_version_is_a_usage_error(version, tmp_path):
    with pytest.raises(adapterctl.UsageError):
        written(write_adapter(tmp_path / "in"), version, tmp_path)


@pytest.mark.interop
@pytest.mark.parametrize("version", ["0.10.0", "0.13.2", "0.17.1"])
def test_that_release_loads_it(version, tmp_path):
    site = CACHE / f"peft-{version}"
    if not (site / "peft").exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", site, f"peft=={version}"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    config = lora(rank_pattern={"k_proj": 3}, alpha_pattern={r"layers\.0\.self_attn\.[qk]_proj": 9})
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), config)
    written(adapter, version, tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", _LOAD, site, base, tmp_path / "out"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), logits(wrapped))
