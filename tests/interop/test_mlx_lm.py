"""`check --for mlx`, and the stored sweep, against mlx-lm itself."""

import json
from functools import partial

import pytest
import torch

import adapterctl
from adapterctl.dialects.mlx import read_sweep
from tests.support.files import read_json
from tests.support.judges import ask_mlx
from tests.support.models import assert_same_logits, load
from tests.support.peft_loading import load_strictly
from tests.support.verdicts import (
    CASES,
    TOKENS,
    assert_agreed,
    compute_table,
    make_llama,
    save_case,
    save_model,
)
from tests.sweep.mlx import _is_merged, _make_base, find_right_keys

pytestmark = pytest.mark.interop
_CONVERTIBLE = (
    "all-linear",
    "one-module",
    "pattern",
    "rslora",
    "ranks",
    "alphas",
    "gaussian",
    "dora",
    "embedding",
    "head",
)
_EDITS = {
    "last-layer-only": lambda config: config.update(num_layers=1),
    "older": lambda config: config.update(lora_layers=config.pop("num_layers")),
    "fewer-keys": lambda config: config["lora_parameters"]["keys"].pop(),
    "no-keys": lambda config: config["lora_parameters"].pop("keys"),
    "no-dropout": lambda config: config["lora_parameters"].pop("dropout"),
}


@pytest.fixture(scope="module")
def ask():
    with ask_mlx() as ask:
        yield ask


def compute(ask, base, adapter=None):
    ask("load_strictly", base)
    return torch.tensor(ask("logits", base, TOKENS, adapter)).log_softmax(-1)


@pytest.mark.parametrize(
    ("case", "edit"), [*((c, None) for c in CASES), *(("all-linear", e) for e in _EDITS)]
)
def test_check_agrees_before_and_after_the_conversion(ask, case, edit, tmp_path):
    model, (base, adapter, output) = make_llama(), (tmp_path / name for name in ("base", "peft", "mlx"))
    model.save_pretrained(base)
    tables = compute_table(save_case(model, case, adapter)), compute_table(model)
    assert_agreed("mlx", adapter, base, partial(compute, ask, base, adapter), *tables)
    if case not in _CONVERTIBLE:
        with pytest.raises(adapterctl.AdapterctlError):
            adapterctl.remap_keys(adapter, to="mlx", base=base, output=output)
        return
    adapterctl.remap_keys(adapter, to="mlx", base=base, output=output)
    assert adapterctl.check(output, base=base, for_="mlx", strict=True).ok
    if edit:
        _EDITS[edit](config := read_json(output / "adapter_config.json"))
        (output / "adapter_config.json").write_text(json.dumps(config))
    assert_agreed("mlx", output, base, partial(compute, ask, base, output), *tables)


@pytest.mark.parametrize("form", ["folder", "lone-file", "pickle", "bitsandbytes"])
def test_check_agrees_on_a_whole_model(ask, form, tmp_path):
    path, *tables = save_model(form, tmp_path)
    assert_agreed("mlx", path, None, partial(compute, ask, path), *tables)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gemma2", "falcon_h1"])
def test_the_stored_sweep_holds(ask, model_type, tmp_path):
    assert find_right_keys(ask, model_type, tmp_path) == read_sweep()["families"][model_type]


@pytest.mark.parametrize("roles", ["gate up down", "up", "down"])
def test_gpt_oss_experts_become_pefts_fused_parameters(ask, roles, tmp_path):
    base, adapter, merged = (tmp_path / name for name in ("base", "mlx", "merged"))
    model = _make_base("gpt_oss", False, base)
    ask("train", base, [f"mlp.experts.{role}_proj" for role in roles.split()], adapter)
    adapterctl.merge(adapter, base=base, output=merged)
    assert _is_merged(ask, base, tmp_path)
    adapterctl.remap_keys(adapter, base=base, to="peft", output=tmp_path / "peft")
    assert_same_logits(load_strictly(model, tmp_path / "peft"), load(merged))
