"""Every kind of adapter on every kind of layer, against peft."""

import copy

import peft
import pytest
import torch

import adapterctl
from tests.support.files import read_tensors
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model

LINEAR = {
    "llama": ["q_proj", "k_proj", "down_proj"],
    "qwen2": ["q_proj", "v_proj"],
    "qwen3": ["q_proj", "o_proj", "up_proj"],
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "gpt_neox": ["query_key_value", "dense_4h_to_h"],
    "bert": ["query", "value", "intermediate.dense"],
    "t5": ["q", "o", "wi"],
    "vit": ["q_proj", "o_proj", "fc1", "fc2", "projection"],
    "whisper": ["q_proj", "fc1"],
}
KINDS = {
    "lora": lambda targets: lora(target_modules=targets),
    "rslora": lambda targets: lora(target_modules=targets, use_rslora=True, r=3),
    "dora": lambda targets: lora(target_modules=targets, use_dora=True),
    "patterns": lambda targets: lora(
        target_modules=targets,
        rank_pattern={targets[0]: 3},
        alpha_pattern={rf".*0\..*{targets[1]}": 1.5, targets[1]: 9},
    ),
    "all-biases": lambda targets: lora(target_modules=targets, bias="all"),
    "own-biases": lambda targets: lora(target_modules=targets, bias="lora_only"),
}
OTHER_CASES = {
    "lora-bias": ("qwen2", lora(target_modules=["q_proj", "k_proj"], lora_bias=True)),
    "lora-bias-conv": ("vit", lora(target_modules=["projection", "fc1"], lora_bias=True)),
    "embedding": ("llama", lora(target_modules=["embed_tokens", "lm_head"])),
    "embedding-dora": ("llama", lora(target_modules=["embed_tokens", "q_proj"], use_dora=True)),
    "saved-modules": ("llama", lora(modules_to_save=["embed_tokens", "lm_head", "input_layernorm"])),
    "saved-renamed": ("vit", lora(target_modules=["q_proj"], modules_to_save=["classifier", "fc2"])),
    "tokens": ("llama", lora(trainable_token_indices=[9, 4, 5])),
    "tokens-by-module": ("llama", lora(trainable_token_indices={"embed_tokens": [5, 3], "lm_head": [7]})),
    "tokens-alone": ("llama", peft.TrainableTokensConfig(token_indices=[9, 4])),
    "renamed-head": ("gpt_neox", lora(target_modules=["lm_head"])),
    "some-layers": ("llama", lora(target_modules=["q_proj"], layers_to_transform=[1])),
    "loha": (
        "llama",
        peft.LoHaConfig(r=2, alpha=3, target_modules=LINEAR["llama"], rank_pattern={"k_proj": 3}),
    ),
    "loha-conv": ("vit", peft.LoHaConfig(r=2, alpha=3, target_modules=["projection", "fc1"])),
    "loha-tucker": (
        "vit",
        peft.LoHaConfig(r=2, alpha=48, target_modules=["projection"], use_effective_conv2d=True),
    ),
    "lokr": ("llama", peft.LoKrConfig(r=1, alpha=3, target_modules=LINEAR["llama"])),
    "lokr-whole": ("llama", peft.LoKrConfig(r=8, alpha=3, target_modules=LINEAR["llama"])),
    "lokr-both": ("llama", peft.LoKrConfig(r=1, alpha=3, target_modules=["up_proj"], decompose_both=True)),
    "lokr-conv": ("vit", peft.LoKrConfig(r=1, alpha=3, target_modules=["projection"])),
    "lokr-conv-whole": ("vit", peft.LoKrConfig(r=8, alpha=3, target_modules=["projection"])),
    "lokr-tucker": (
        "vit",
        peft.LoKrConfig(r=1, alpha=3, target_modules=["projection"], use_effective_conv2d=True),
    ),
    "ia3": (
        "llama",
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ),
    "ia3-bias": ("qwen2", peft.IA3Config(target_modules=["k_proj", "q_proj"], feedforward_modules=[])),
    "ia3-conv1d": ("gpt2", peft.IA3Config(target_modules=["c_attn", "attn.c_proj"], feedforward_modules=[])),
    "ia3-conv": ("vit", peft.IA3Config(target_modules=["projection"], feedforward_modules=[])),
    "ia3-conv-inputs": (
        "vit",
        peft.IA3Config(target_modules=["projection"], feedforward_modules=["projection"]),
    ),
    "adalora": (
        "llama",
        peft.AdaLoraConfig(init_r=3, target_r=2, lora_alpha=5, total_step=9, target_modules=["q_proj"]),
    ),
}
CASES = {
    f"{kind}-{architecture}": (architecture, make(targets))
    for kind, make in KINDS.items()
    for architecture, targets in LINEAR.items()
} | OTHER_CASES


@pytest.mark.parametrize("case", CASES)
def test_float32_gives_the_unmerged_models_logits_and_pefts_weights(case, tmp_path):
    architecture, config = CASES[case]
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture), copy.deepcopy(config))
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    ours = load(tmp_path / "out")
    assert_same_logits(ours, wrapped)
    if case != "ia3-conv-inputs":  # peft's merge also scales the bias there, which its forward pass does not.
        torch.testing.assert_close(
            ours.state_dict(), wrapped.merge_and_unload().state_dict(), atol=1e-5, rtol=1e-5
        )
    assert read_tensors(tmp_path / "out").keys() == read_tensors(base).keys()


@pytest.mark.parametrize("case", [case for case in CASES if case != "ia3-conv-inputs"])
def test_bfloat16_is_within_one_unit_of_pefts_float32_merge(case, tmp_path):
    architecture, config = CASES[case]
    model = tiny_model(architecture, torch.bfloat16)
    _, adapter, wrapped = save_pair(tmp_path, copy.deepcopy(model).float(), copy.deepcopy(config))
    model.save_pretrained(tmp_path / "narrow")
    adapterctl.merge(adapter, base=tmp_path / "narrow", output=tmp_path / "out")
    ours = load(tmp_path / "out", dtype=torch.bfloat16).state_dict()
    for name, exact in wrapped.merge_and_unload().state_dict().items():
        expected = exact.bfloat16().float()
        unit = 2.0 ** (torch.frexp(expected).exponent - 8)
        assert ((ours[name].float() - expected).abs() <= unit.clamp(min=1e-6)).all(), name


@pytest.mark.parametrize(
    "case", ["dora-gpt2", "dora-llama", "embedding-dora", "tokens", "loha", "lokr", "ia3-conv1d"]
)
def test_weights_of_many_tiles(case, monkeypatch, tmp_path):
    architecture, config = CASES[case]
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture), copy.deepcopy(config))
    monkeypatch.setattr("adapterctl.compute.cpu.Cpu.tile_elements", 80)
    monkeypatch.setattr("adapterctl.adapters.update._BLOCK_ELEMENTS", 14)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), wrapped)
