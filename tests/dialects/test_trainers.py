"""Adapters as Tinker, unsloth and mistral-finetune save them. transformers computes what they should give."""

import copy
import json

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from transformers.core_model_loading import PermuteForRope

import adapterctl
from tests.support.files import P, factors, random, read_json, read_tensors, write_adapter
from tests.support.models import assert_same_logits, load, lora, tiny_model, trained
from tests.support.peft_loading import load_strictly
from tests.sweep import tiny

SCALE = 2  # That of `write_adapter`.


def product(tensors, module):
    return SCALE * tensors[f"{P}{module}.lora_B.weight"] @ tensors[f"{P}{module}.lora_A.weight"]


def merged_weights(model, tensors, folder):
    model.save_pretrained(folder / "base")
    adapter = write_adapter(folder / "adapter", tensors, target_modules="all-linear")
    assert adapterctl.check(adapter, base=folder / "base").ok
    adapterctl.merge(adapter, base=folder / "base", output=folder / "out")
    return load(folder / "out").state_dict()


def test_tinkers_unembedding_updates_the_head_of_a_tied_model_alone(tmp_path):
    model, tensors = tiny_model("qwen3", tie_word_embeddings=True), factors("model.unembed_tokens", 48, 16)
    expected = model.state_dict()
    expected["lm_head.weight"] = expected["lm_head.weight"] + product(tensors, "model.unembed_tokens")
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)
    adapterctl.remap_keys(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "peft")
    assert_same_logits(load_strictly(model, tmp_path / "peft"), load(tmp_path / "out"))


def test_tinkers_three_projections_are_stacked_by_rows(tmp_path):
    model = tiny.tiny_model("qwen3_5")
    name, expected = (
        "model.language_model.layers.0.linear_attn.in_proj_qkv.weight",
        copy.deepcopy(model.state_dict()),
    )
    rows, columns = expected[name].shape
    heights = {"q": rows // 4, "k": rows // 4, "v": rows // 2}
    modules = {f"model.layers.0.linear_attn.in_proj_{part}": height for part, height in heights.items()}
    tensors = {}
    for seed, (module, height) in enumerate(modules.items()):
        tensors |= factors(module, height, columns, seed=10 * seed)
    expected[name] += torch.cat([product(tensors, module) for module in modules])
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)


def test_tinkers_stacks_of_experts_may_share_a_factor(tmp_path):
    model, owner = tiny.tiny_model("qwen3_moe"), "model.layers.1.mlp.experts"
    shapes = {"w1": ((1, 2, 32), (4, 24, 2)), "w3": ((1, 2, 32), (4, 24, 2)), "w2": ((4, 2, 24), (1, 32, 2))}
    tensors = {
        f"{P}{owner}.{layer}.lora_{role}.weight": random(*shape, seed=ord(layer[1])) / 4
        for layer, pair in shapes.items()
        for role, shape in zip("AB", pair, strict=True)
    }
    expected = copy.deepcopy(model.state_dict())
    expected[f"{owner}.gate_up_proj"] += torch.cat(
        [product(tensors, f"{owner}.{w}") for w in ("w1", "w3")], 1
    )
    expected[f"{owner}.down_proj"] += product(tensors, f"{owner}.w2")
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)


def test_unsloths_listed_experts_go_transposed_into_their_slices(tmp_path):
    model, owner = tiny.tiny_model("gpt_oss"), "model.layers.0.mlp.experts"
    expected, tensors = copy.deepcopy(model.state_dict()), {}
    for fused in ("gate_up_proj", "down_proj"):
        for index in (0, 3):
            weight, module = expected[f"{owner}.{fused}"][index], f"{owner}.{fused}s.{index}"
            tensors |= factors(module, *weight.T.shape, seed=index)
            weight += product(tensors, module).T
    torch.testing.assert_close(merged_weights(model, tensors, tmp_path), expected)


_NATIVE = {
    "base_model.model.": "",
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{part}_proj": f"w{part}" for part in "qkvo"},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def save_natively(tensors, path):
    """transformers' own permutation, reversed, gives the rows the order of Mistral's code."""
    native = {}
    for name, tensor in tensors.items():
        heads = 4 if "q_proj" in name else 2 if "k_proj" in name else None
        if heads and "lora_A" not in name:
            tensor = PermuteForRope(inverse=True)._permute_for_rope(
                tensor, tf.PreTrainedConfig(num_attention_heads=heads)
            )
        for old, new in _NATIVE.items():
            name = name.replace(old, new)
        native[name] = tensor.contiguous()
    path.parent.mkdir()
    save_file(native, path)
    params = {"n_heads": 4, "n_kv_heads": 2} | (
        {"lora": {"rank": 2, "scaling": 3.0}} if "lora" in path.name else {}
    )
    (path.parent / "params.json").write_text(json.dumps(params))
    return path


@pytest.fixture
def mistral(tmp_path):
    model = tiny_model(model_class=tf.MistralForCausalLM, head_dim=8)
    wrapped = trained(model, lora())
    wrapped.save_pretrained(tmp_path / "peft")
    save_natively(read_tensors(tmp_path / "peft"), tmp_path / "run/lora.safetensors")
    return model, wrapped


def test_mistral_finetune_converts_with_its_rows_reordered(mistral, tmp_path):
    model, wrapped = mistral
    adapterctl.remap_keys(tmp_path / "run", to="peft", output=tmp_path / "out")
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


@pytest.mark.parametrize("adapter", ["run/lora.safetensors", "peft"])
@pytest.mark.parametrize("base", ["base", "base/consolidated.safetensors"])
def test_merge_keeps_mistrals_own_layout(adapter, base, mistral, tmp_path):
    model, wrapped = mistral
    save_natively(model.state_dict(), tmp_path / "base/consolidated.safetensors")
    report = adapterctl.merge(tmp_path / adapter, base=tmp_path / base, output=tmp_path / "out")
    expected = save_natively(
        wrapped.merge_and_unload().state_dict(), tmp_path / "right/consolidated.safetensors"
    )
    torch.testing.assert_close(
        read_tensors(tmp_path / "out/consolidated.safetensors"), read_tensors(expected)
    )
    assert read_json(tmp_path / "out/params.json") == read_json(tmp_path / "base/params.json")
    assert not report.warnings
