"""`check MODEL`. Where transformers can show a fault too, it is asked."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support.files import modules_imported_by, read_json, read_tensors
from tests.support.live_models import save_base, tokenizer
from tests.support.models import ARCHITECTURES, load, tiny_model

INDEX = "model.safetensors.index.json"


def edit(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def rewrite(folder, changes):
    tensors = read_tensors(folder) | changes
    save_file(
        {n: t.clone() for n, t in tensors.items() if t is not None},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def find_codes(folder, **options):
    return [f"{finding.severity} {finding.code}" for finding in adapterctl.check(folder, **options).findings]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_sound_model_passes(architecture, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path, max_shard_size="8KB")
    assert find_codes(tmp_path) == []


def test_it_needs_no_torch(tmp_path):
    save_base(tmp_path)
    assert not modules_imported_by("check", tmp_path, "--strict") & {
        "torch",
        "transformers",
        "huggingface_hub",
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"vocab_size": 50},
        {"hidden_size": 32},
        {"intermediate_size": 32},
        {"num_key_value_heads": 4},
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
    ],
    ids=str,
)
def test_a_config_that_transformers_trips_over(fields, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", **fields)
    with pytest.raises((AssertionError, RuntimeError)):
        load(tmp_path)
    (finding,) = adapterctl.check(tmp_path, headers_only=True).findings
    assert (finding.severity, finding.code) == ("error", "stale-config")


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_tensor_that_would_be_random(name, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    rewrite(tmp_path, {name: None})
    assert tf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"] == {
        name
    }
    (finding,) = adapterctl.check(tmp_path).findings
    assert finding.code == "tensor-lost" and name in finding.details[0]


def test_values_that_are_not_finite(cli, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    rewrite(tmp_path, {"model.norm.weight": torch.full((16,), torch.inf)})
    assert find_codes(tmp_path) == ["error not-finite"] and find_codes(tmp_path, headers_only=True) == []
    assert cli("check", tmp_path).status == 3


def test_an_index_that_does_not_match_its_shards(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="8KB")
    listed = read_json(tmp_path / INDEX)["weight_map"]
    edit(tmp_path / INDEX, weight_map={k: v for k, v in listed.items() if "0.input_layernorm" not in k})
    assert find_codes(tmp_path) == ["error bad-index"]
    (tmp_path / INDEX).rename(tmp_path / "kept")
    assert find_codes(tmp_path) == ["error bad-index"]
    (tmp_path / "kept").rename(tmp_path / INDEX)
    (tmp_path / listed["lm_head.weight"]).unlink()
    assert find_codes(tmp_path) == ["error missing-shard"]


def test_the_tokenizer_and_the_special_ids(tmp_path):
    save_base(tmp_path)
    chat = tokenizer()
    chat.add_special_tokens({"eos_token": "<end>"})
    chat.save_pretrained(tmp_path)
    assert find_codes(tmp_path) == ["warning stale-token-id"]
    chat.chat_template = "{{ messages[0].content }} <end>"
    chat.save_pretrained(tmp_path)
    assert find_codes(tmp_path) == ["error stale-token-id"]
    edit(tmp_path / "generation_config.json", eos_token_id=[chat.eos_token_id, 2])
    assert find_codes(tmp_path) == []
    chat.add_tokens([f"<{number}>" for number in range(40)])
    chat.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", pad_token_id=48)
    assert find_codes(tmp_path) == ["error vocabulary-mismatch", "error stale-token-id"]
    (tmp_path / "config.json").unlink()
    assert find_codes(tmp_path) == ["error no-config"]
