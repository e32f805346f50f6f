"""Every writer stops at what `check` calls an error, unless it is the repair or `--allow` names it."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support.files import read_json, read_tensors
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model, trained

WRITERS = {
    "merge": ["merge"],
    "resize": ["resize", "--rank", 1],
    "combine": ["combine"],
    "remap-keys": ["remap-keys"],
    "extract": ["extract"],
}


def save_named(folder, model, config):
    """An adapter whose config names its base."""
    model.save_pretrained(folder / "base")
    wrapped = trained(load(folder / "base"), config)
    wrapped.save_pretrained(folder / "adapter")
    return folder / "base", folder / "adapter", wrapped


def rewrite(adapter, change):
    save_file(change(read_tensors(adapter)), adapter / "adapter_model.safetensors")


def lose_a_layer(adapter):
    rewrite(adapter, lambda tensors: {key: t for key, t in tensors.items() if "layers.0" in key})


def add_tokens(adapter):
    (adapter / "tokenizer.json").write_text(
        json.dumps({"added_tokens": [{"id": 60}], "model": {"vocab": {}}})
    )


def train_a_norm(adapter):
    shapes = [*(tensor.shape for tensor in read_tensors(adapter).values()), (16,)]
    state = {number: {"exp_avg": torch.ones(shape)} for number, shape in enumerate(shapes)}
    torch.save({"state": state}, adapter / "optimizer.pt")


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lose_a_layer, "missing-modules"),
        (add_tokens, "vocabulary-mismatch"),
        (train_a_norm, "trained-tensors-lost"),
    ],
)
def test_writers_stop_where_check_fails(writer, damage, code, cli, tmp_path):
    _, adapter, _ = save_named(tmp_path, tiny_model(), lora(target_modules=["q_proj"]))
    damage(adapter)
    assert [one.code for one in adapterctl.check(adapter).findings if one.severity == "error"] == [code]
    line = [*WRITERS[writer], *[adapter] * (1 + (writer == "combine")), "-o", tmp_path / "out", "--json"]
    error = cli(*line).json["error"]
    assert error["code"] == code and f"--allow {code}" in error["hint"] and not (tmp_path / "out").exists()
    assert cli(*line, "--allow", code).json["allowed"] == [code]
    if writer == "merge":
        assert read_json(tmp_path / "out/adapterctl_receipt.json")["merges"][0]["options"] == {
            "allow": [code]
        }
        assert adapterctl.check(adapter, merged=tmp_path / "out").weights


def test_a_mistyped_code_is_a_usage_error(cli):
    done = cli("merge", "a", "-o", "out", "--allow", "missing-module")
    assert done.status == 2 and "missing-modules" in done.err


def test_dead_names_are_found_and_repaired_by_the_named_base(cli, tmp_path):
    base, adapter, wrapped = save_named(tmp_path, tiny_model(), lora(task_type="CAUSAL_LM"))
    rewrite(adapter, lambda tensors: {key.replace("model.layers", "layers"): t for key, t in tensors.items()})
    assert cli("check", adapter).status == 3
    assert cli("resize", adapter, "--rank", 1, "-o", tmp_path / "small").status == 1
    adapterctl.remap_keys(adapter, output=tmp_path / "fixed")
    assert_same_logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "fixed"), wrapped)
    base.rename(tmp_path / "gone")
    assert "no base was used" in cli("check", adapter).out


def test_extract_finds_unfrozen_norms_by_the_named_base(tmp_path):
    base, adapter, wrapped = save_named(tmp_path, tiny_model(), lora())
    wrapped.base_model.model.model.norm.weight.data += 0.5
    (run := tmp_path / "run").mkdir()
    torch.save(wrapped.state_dict(), run / "pytorch_model.bin")
    adapterctl.extract(run, config=adapter / "adapter_config.json", output=tmp_path / "out")
    assert_same_logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "out"), wrapped)


def test_a_classifier_without_a_head_is_refused(tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), lora(target_modules=["q_proj"]))
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(read_json(config) | {"task_type": "SEQ_CLS", "auto_mapping": None}))
    with pytest.raises(adapterctl.InputError) as refusal:
        adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert refusal.value.code == "missing-head"


@pytest.mark.parametrize("alpha", [1, 2, 4])
def test_olora_onto_its_residual_base_needs_the_flag(alpha, tmp_path):
    wrapped = trained(tiny_model(), lora(init_lora_weights="olora", lora_alpha=alpha), size=0.01)
    wrapped.save_pretrained(tmp_path / "adapter")
    wrapped.unload().save_pretrained(tmp_path / "residual")
    with pytest.raises(adapterctl.InputError, match="--residual-base"):
        adapterctl.merge(tmp_path / "adapter", base=tmp_path / "residual", output=tmp_path / "out")


def test_qlora_needs_a_word_on_its_base(tmp_path):
    base, adapter, wrapped = save_named(tmp_path, tiny_model(), lora())
    stated = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    (adapter / "config.json").write_text(
        json.dumps(read_json(base / "config.json") | {"quantization_config": stated})
    )
    with pytest.raises(adapterctl.InputError, match="--as-quantized nf4"):
        adapterctl.merge(adapter, output=tmp_path / "out")
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), wrapped)


@pytest.mark.parametrize(("start", "stop"), [(0.5, 1), (0.85, 1), (0.4, 0.8)])
def test_an_unfinished_download_is_found(start, stop, cli, tmp_path):
    base, adapter, _ = save_pair(tmp_path, tiny_model(), lora())
    data = bytearray((base / "model.safetensors").read_bytes())
    start, stop = int(start * len(data)), int(stop * len(data))
    data[start:stop] = bytes(stop - start)
    (base / "model.safetensors").write_bytes(data)
    assert [finding.code for finding in adapterctl.check(base).findings] == ["blank-weights"]
    assert (
        cli("merge", adapter, "--base", base, "-o", tmp_path / "out", "--json").json["error"]["code"]
        == "blank-weights"
    )


def test_weights_that_the_class_does_not_build_are_not_missing(tmp_path):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "head_dim": 8,
        "global_head_dim": 8,
        "num_hidden_layers": 4,
    }
    config = tf.Gemma4TextConfig(
        **sizes,
        vocab_size=48,
        vocab_size_per_layer_input=48,
        hidden_size_per_layer_input=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    base, adapter, _ = save_pair(tmp_path, tf.Gemma4ForCausalLM(config), lora(target_modules=["k_proj"]))
    tensors = read_tensors(base)
    kept = {f"model.layers.{n}.self_attn.k_proj.weight": torch.ones(8, 16) for n in (2, 3)}
    assert not kept.keys() & tensors.keys()
    save_file(tensors | kept, base / "model.safetensors", {"format": "pt"})
    assert adapterctl.check(adapter, base=base, strict=True).ok
