"""`--quantize fp8` leaves out what vLLM would not load."""

import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.files import read_json, read_tensors
from tests.support.models import load, logits, lora
from tests.support.quantized import train_on

SIZES = {"vocab_size": 48, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}


def quantize(folder, model, target):
    """Returns the unmerged model, and the names of the quantized layers."""
    model.save_pretrained(folder / "base")
    wrapped = train_on(model, folder / "adapter", lora(target_modules=[target]), 0.03)
    adapterctl.merge(folder / "adapter", base=folder / "base", output=folder / "out", quantize="fp8")
    tensors = read_tensors(folder / "out")
    return wrapped, {name.removesuffix(".weight") for name in tensors if tensors[name].itemsize == 1}


def deepseek():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
    return tf.DeepseekV3ForCausalLM(tf.DeepseekV3Config(**SIZES, **heads))


def qwen3_5():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "layer_types": ["linear_attention"]}
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
    config = tf.Qwen3_5Config(text_config=SIZES | heads, vision_config=tower)
    return tf.Qwen3_5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "attention"),
    [(deepseek, {"q_b_proj", "kv_b_proj", "o_proj"}), (qwen3_5, {"in_proj_qkv", "in_proj_z", "out_proj"})],
)
def test_narrow_layers_their_fused_partners_and_towers_stay_in_floats(make, attention, tmp_path):
    _, layers = quantize(tmp_path, make(), "down_proj")
    assert {name.rpartition(".")[2] for name in layers} == attention | {"gate_proj", "up_proj", "down_proj"}
    assert read_json(tmp_path / "out/config.json")["quantization_config"]["weight_block_size"] == [128, 128]
    load(tmp_path / "out")


def test_a_model_that_does_not_divide_into_blocks_gets_a_scale_for_each_row(tmp_path):
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES | {"hidden_size": 192}, num_attention_heads=3))
    wrapped, layers = quantize(tmp_path, model.eval(), "down_proj")
    assert len(layers) == 7
    found = logits(
        load(
            tmp_path / "out",
            quantization_config=tf.CompressedTensorsConfig(dequantize=True),
            allow_unexpected=read_tensors(tmp_path / "out"),
        )
    )
    assert torch.cosine_similarity(found, logits(wrapped), -1).mean() > 0.99
    assert adapterctl.check(tmp_path / "adapter", base=tmp_path / "base", merged=tmp_path / "out").ok
