"""`combine --method mean`, against means that torch takes of peft's own merges."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from tests.support import multimodal
from tests.support.files import read_json, read_tensors
from tests.support.models import VOCABULARY, disturb, load, lora, tiny_model, trained
from tests.support.peft_loading import delta_weights, load_strictly

SHARES = (0.25, 0.75)
TOKENS = [3, VOCABULARY, VOCABULARY + 1]
CONFIGS = {
    "token rows": lambda: lora(trainable_token_indices=TOKENS),
    "only token rows": lambda: peft.TrainableTokensConfig(token_indices=TOKENS),
    "saved embeddings": lambda: lora(modules_to_save=["embed_tokens", "lm_head"]),
    "biases": lambda: lora(bias="all"),
    "head": lambda: lora(task_type="SEQ_CLS"),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


def average(states):
    return {
        name: sum(share * state[name] for share, state in zip(SHARES, states, strict=True))
        for name in states[0]
    }


def combine(tmp_path, **options):
    inputs = [(tmp_path / "0", 1), (tmp_path / "1", 3)]
    return adapterctl.combine(inputs, method="mean", output=tmp_path / "out", **options)


def save_two(tmp_path, model, make_config):
    lives = [trained(model, make_config(), seed) for seed in (1, 2)]
    for number, live in enumerate(lives):
        live.save_pretrained(tmp_path / str(number))
    return lives


@pytest.mark.parametrize("case", CONFIGS)
def test_the_mean_loads_and_gives_the_mean_of_the_merged_models(case, tmp_path):
    model_class = tf.Qwen2ForSequenceClassification if case == "head" else None
    tiny_model("qwen2", model_class=model_class).save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    lives = save_two(tmp_path, model, CONFIGS[case])
    assert combine(tmp_path).warnings == []
    torch.testing.assert_close(
        load_strictly(model, tmp_path / "out").merge_and_unload().state_dict(),
        average([live.merge_and_unload().state_dict() for live in lives]),
    )


def test_dora_is_averaged_part_by_part_and_says_so(tmp_path):
    lives = save_two(tmp_path, tiny_model(), lambda: lora(use_dora=True))
    with pytest.raises(adapterctl.InputError, match="not exactly the mean"):
        combine(tmp_path)
    combine(tmp_path, allow="inexact-mean")
    result = load_strictly(tiny_model(), tmp_path / "out")
    torch.testing.assert_close(delta_weights(result), average(list(map(delta_weights, lives))))
    found, *parts = ({n: t for n, t in m.state_dict().items() if "magnitude" in n} for m in (result, *lives))
    assert found
    torch.testing.assert_close(found, average(parts))


def test_towers_beside_the_adapters_are_averaged(tmp_path):
    model = multimodal.tiny_multimodal("llava")
    lives = [multimodal.tuned(model, size) for size in (0.1, 0.2)]
    for number, live in enumerate(lives):
        multimodal.save_with_tower(live, tmp_path / str(number))
    combine(tmp_path)
    torch.testing.assert_close(
        multimodal.load_with_tower(model, tmp_path / "out").merge_and_unload().state_dict(),
        average([live.merge_and_unload().state_dict() for live in lives]),
    )


@pytest.mark.parametrize(
    "second", [{}, {"trainable_token_indices": [4]}, {"trainable_token_indices": [3], "use_dora": True}]
)
def test_what_only_some_adapters_replace_has_no_mean(second, tmp_path):
    configs = iter([lora(trainable_token_indices=[3]), lora(**second)])
    save_two(tmp_path, tiny_model(), lambda: next(configs))
    with pytest.raises(adapterctl.InputError, match="do not hold the same tensors"):
        combine(tmp_path)


def test_a_sum_of_heads_points_to_the_mean(tmp_path):
    save_two(tmp_path, tiny_model(), CONFIGS["saved embeddings"])
    with pytest.raises(adapterctl.InputError) as caught:
        adapterctl.combine([tmp_path / "0", tmp_path / "1"], output=tmp_path / "out")
    assert "--method mean" in caught.value.hint and "--exclude" not in caught.value.hint
    with pytest.raises(adapterctl.UsageError, match="add up to 0"):
        adapterctl.combine([tmp_path / "0", (tmp_path / "1", -1)], method="mean", output=tmp_path / "out")


def save_models(tmp_path):
    states = []
    for number in range(2):
        model = tiny_model(vocab_size=20_000)  # Its tables span several tiles.
        torch.manual_seed(number)
        disturb(model.parameters())
        model.bfloat16().save_pretrained(tmp_path / str(number), max_shard_size="1MB")
        states.append(model.float().state_dict())
    return states


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_whole_models_are_averaged_and_rounded_once(dtype, tmp_path):
    states = save_models(tmp_path)
    assert combine(tmp_path, dtype=dtype).content == "model"
    stored = getattr(torch, dtype or "bfloat16")
    expected = {name: tensor.to(stored) for name, tensor in average(states).items()}
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("code", ["not-finite", "conflicting-tensors", "quantized-base", "not-an-adapter"])
def test_models_without_a_mean_are_refused(code, tmp_path):
    tiny_model().save_pretrained(tmp_path / "0")
    second = tiny_model(num_hidden_layers=3 if code == "conflicting-tensors" else 2)
    (trained(second, lora()) if code == "not-an-adapter" else second).save_pretrained(tmp_path / "1")
    if code == "not-finite":
        tensors = read_tensors(tmp_path / "1") | {"model.norm.weight": torch.full((16,), torch.nan)}
        save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "1/model.safetensors")
    if code == "quantized-base":
        config = read_json(tmp_path / "1/config.json") | {"quantization_config": {"quant_method": "fp8"}}
        (tmp_path / "1/config.json").write_text(json.dumps(config))
    with pytest.raises(adapterctl.AdapterctlError) as caught:
        combine(tmp_path)
    assert caught.value.code == code and not (tmp_path / "out").exists()
