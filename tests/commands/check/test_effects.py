"""Sound tensors that would not have the effect that training saw, and what cures each case."""

import json
import re
import shlex
import shutil

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.commands.check.test_check import codes
from tests.support.files import UP, P, Q, factors, read_json, read_tensors, write_adapter, write_base
from tests.support.models import (
    _DECODER,
    assert_same_logits,
    load,
    logits,
    lora,
    save_pair,
    tiny_model,
    trained,
)
from tests.support.peft_loading import load_strictly


def edit_config(adapter, *dropped, **fields):
    config = read_json(adapter / "adapter_config.json") | fields
    (adapter / "adapter_config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in dropped})
    )


@pytest.mark.parametrize(
    ("config", "role"),
    [
        (lora(), "1.mlp.up_proj.lora_B"),
        (lora(use_dora=True), "lora_B"),
        (lora(use_dora=True), "1.mlp.up_proj.lora_magnitude_vector"),
        (peft.LoHaConfig(r=2, alpha=2, target_modules=["q_proj"]), "hada_w1_a"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "ia3_l"),
    ],
)
def test_update_that_dwarfs_its_weight(config, role, tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), config)
    tensors = {key: tensor * (10_000 if role in key else 1) for key, tensor in read_tensors(adapter).items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert codes(adapterctl.check(adapter, base=base), "warning") == ["update-too-large"]
    (warning,) = adapterctl.merge(adapter, base=base, output=tmp_path / "out").warnings
    assert "times as large as the weight" in warning


def test_embedding_that_an_old_peft_updated_after_its_scale(monkeypatch, tmp_path):
    model = tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**_DECODER, head_dim=4))
    config = lora(target_modules=["embed_tokens", "q_proj"], alpha_pattern={"q_proj": 3})
    base, adapter, wrapped = save_pair(tmp_path, model, config)
    assert adapterctl.check(adapter, base=base, strict=True).ok
    edit_config(adapter, "peft_version")
    assert codes(adapterctl.check(adapter, base=base, headers_only=True), "error") == ["embedding-scale"]
    with pytest.raises(adapterctl.InputError) as refusal:
        adapterctl.merge(adapter, base=base, output=tmp_path / "guess")
    edit_config(adapter, **json.loads(re.search(r"\{.*\}", refusal.value.hint)[0]))
    assert adapterctl.merge(adapter, base=base, output=tmp_path / "out").warnings == []
    monkeypatch.setattr(peft.tuners.lora.Embedding, "_get_embed_scale", lambda self: None)  # As in 0.17.
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_layer_that_the_model_never_calls(cli, tmp_path):
    model = tf.MambaForCausalLM(tf.MambaConfig(vocab_size=48, hidden_size=16, num_hidden_layers=1))
    base, adapter, wrapped = save_pair(tmp_path, model, lora(target_modules=["dt_proj", "in_proj"]))
    (finding,) = adapterctl.check(adapter, base=base).findings
    assert (finding.code, finding.details) == ("bypassed-modules", ["backbone.layers.0.mixer.dt_proj"])
    hint = cli("merge", adapter, "--base", base, "-o", tmp_path / "all", "--json").json["error"]["hint"]
    flags = shlex.split(re.search("--exclude.*", hint)[0])
    assert cli("merge", adapter, "--base", base, "-o", tmp_path / "out", *flags).status == 0
    assert torch.allclose(logits(load(tmp_path / "out")), logits(wrapped), atol=1e-5)


def test_base_that_holds_the_adapter_itself(cli, tmp_path):
    model = tiny_model()
    wrapped = trained(model, lora(), adapter_name="speech")
    wrapped.add_adapter("vision", lora(init_lora_weights=False))
    wrapped.save_pretrained(tmp_path / "adapters")
    (base := tmp_path / "base").mkdir()
    save_file(wrapped.base_model.model.state_dict(), base / "model.safetensors", {"format": "pt"})
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(base)
    speech = tmp_path / "adapters/speech"
    assert codes(adapterctl.check(speech, base=base), "note") == ["wrapped-base"]
    with pytest.raises(adapterctl.UnsupportedError, match="--base-out"):
        adapterctl.merge(speech, base=base, output=tmp_path / "out")
    done = cli("extract", base, "-o", tmp_path / "own", "--base-out", tmp_path / "plain", "--alpha", 6)
    assert done.status == 0, done.err
    adapterctl.merge(speech, base=tmp_path / "plain", output=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), wrapped)


def test_alpha_of_zero_is_named_and_can_be_supplied(tmp_path):
    model = tiny_model()
    base, adapter, wrapped = save_pair(tmp_path, model, lora(use_rslora=True))
    edit_config(adapter, lora_alpha=0)
    assert codes(adapterctl.check(adapter), "error") == ["zero-alpha"]
    writers = {"merge": {"base": base}, "resize": {"rank": 2}, "remap_keys": {}, "extract": {}}
    for name, flags in writers.items():
        with pytest.raises(adapterctl.InputError, match="its alpha is 0"):
            getattr(adapterctl, name)(adapter, output=tmp_path / name, **flags)
        getattr(adapterctl, name)(adapter, output=tmp_path / name, alpha=6, **flags)
        result = load(tmp_path / name) if name == "merge" else load_strictly(model, tmp_path / name)
        assert_same_logits(result, wrapped)


def test_second_download_takes_its_own_config_or_asks(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), lora(lora_alpha=24))
    second = shutil.copy(adapter / "adapter_model.safetensors", adapter / "adapter_model (1).safetensors")
    with pytest.raises(adapterctl.InputError, match=r"may belong to adapter_model\.safetensors alone"):
        adapterctl.merge(second, base=base, output=tmp_path / "out")
    shutil.copy(adapter / "adapter_config.json", adapter / "adapter_config (1).json")
    edit_config(adapter, lora_alpha=12)
    report = adapterctl.merge(second, base=base, output=tmp_path / "out")
    assert report.notes == [f"the config of {second} is {adapter / 'adapter_config (1).json'}"]
    assert_same_logits(load(tmp_path / "out"), wrapped)
    renamed = second.rename(adapter / "best.safetensors")
    with pytest.raises(adapterctl.InputError, match="any of them may be its config"):
        adapterctl.merge(renamed, base=base, output=tmp_path / "guess")
    (adapter / "adapter_config (1).json").unlink()
    assert adapterctl.check(renamed).notes == [
        f"the config of {renamed} is {adapter / 'adapter_config.json'}"
    ]


def test_misspelt_method_is_an_error_and_a_later_one_is_not(tmp_path):
    (finding,) = adapterctl.check(write_adapter(tmp_path / "a", peft_type="LORRA")).findings
    assert (finding.severity, finding.details) == ("error", ["peft_type is LORRA, perhaps for LORA"])
    later = write_adapter(tmp_path / "b", {f"{P}{Q}.novel_m": torch.ones(8)}, peft_type="NOVEL")
    assert codes(adapterctl.check(later)) == ["no-formula"]


@pytest.mark.parametrize(
    ("tensors", "is_blamed"),
    [
        (factors(Q.replace("0", "7")), True),
        (factors(Q, 32, 32), True),
        (factors("transformer.h.0.attn.c_attn", 96, 32), True),
        (factors() | factors(UP.replace("up_proj", "fc1"), 12), False),
        (factors("layers.0.attention.wq"), False),
        (factors(UP, 8, 12), False),
    ],
)
def test_base_is_blamed_only_on_evidence(tensors, is_blamed, tmp_path):
    adapter = write_adapter(tmp_path / "a", tensors, target_modules=".*")
    with pytest.raises(adapterctl.InputError) as refusal:
        adapterctl.merge(adapter, base=write_base(tmp_path / "base"), output=tmp_path / "out")
    assert ("the base it was trained on" in refusal.value.hint) == is_blamed


def test_model_in_memory_is_no_path(tmp_path):
    wrapped = trained(tiny_model(), lora())
    adapter = write_adapter(tmp_path / "a")
    calls = [
        (wrapped, {}),
        ([wrapped], {}),
        (adapter, {"base": wrapped}),
        (adapter, {"config": lora()}),
    ]
    for paths, flags in calls:
        with pytest.raises(adapterctl.UsageError, match="a path or a Hub id is expected"):
            adapterctl.check(paths, **flags)
