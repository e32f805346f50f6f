"""Tiny quantized models, made by each format's own library."""

import hashlib
import json

import numpy as np
import peft
import torch
import transformers as tf
from safetensors.torch import save_file

import adapterctl
from adapterctl.models.model import open_model
from tests.support.files import read_json, read_tensors
from tests.support.models import assert_same_logits, disturb, load, lora, tiny_model

WIDE = {"hidden_size": 64, "intermediate_size": 128}
"""Rows of whole blocks: bitsandbytes' AVX-512 kernel misreads a block that runs across two rows."""


def bitsandbytes_config(format, **settings):
    if format == "int8":
        return tf.BitsAndBytesConfig(load_in_8bit=True)
    return tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=format, **settings)


def load_quantized(folder, format=None, dtype="auto", **settings):
    arguments = {"quantization_config": bitsandbytes_config(format, **settings)} if format else {}
    return with_plain_kernels(load(folder, device_map="cpu", dtype=dtype, **arguments))


def with_plain_kernels(model):
    """On some CPUs bitsandbytes would repack the weights and compute in bfloat16."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def train_on(model, folder, config=None, size=0.1):
    """Wraps `model` itself, as quantized layers do not survive a copy, and saves the adapter."""
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(model, config or lora())
    disturb((parameter for parameter in wrapped.parameters() if parameter.requires_grad), size)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


def save_quantized(folder, model, convert, entry, ending="_proj.weight"):
    """Saves `model` with `convert(name, weight)`'s tensors for each projection, and `entry` in its config."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        tensors |= convert(name, tensor) if name.endswith(ending) else {name: tensor}
    rewrite(folder, tensors, quantization_config=entry)
    return folder


def rewrite(folder, tensors=None, **config):
    if tensors is not None:
        tensors = {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | config))


def fp8_quantizer(block, **settings):
    """transformers' own conversion, as a `convert` for `save_quantized`, and its config entry."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = tf.FineGrainedFP8Config(weight_block_size=block, **settings)
    operation = Fp8Quantize(FineGrainedFP8HfQuantizer(config))
    return (lambda name, weight: operation.convert({name: [weight]})), config.to_dict()


def tiny_mixture(family, dtype=torch.float32):
    sizes = {"vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 1, "pad_token_id": 0, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    model_class, experts = {
        "gpt_oss": (tf.GptOssForCausalLM, {"num_local_experts": 3, "intermediate_size": 96}),
        "qwen3_moe": (tf.Qwen3MoeForCausalLM, {"num_experts": 3, "moe_intermediate_size": 128}),
    }[family]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes, **heads, **experts))
    disturb(model.parameters(), 0.05)
    return model.to(dtype).eval()


def wide_llama(dtype=torch.float32):
    return tiny_model("llama", dtype, **WIDE)


def assert_merges_like(wrapped, folder, tolerance=1e-4, **options):
    """Merges `folder`'s `adapter` onto its `base`, and compares the plain model with `wrapped`."""
    report = adapterctl.merge(folder / "adapter", base=folder / "base", output=folder / "out", **options)
    assert "quantization_config" not in read_json(folder / "out/config.json")
    assert all(tensor.dtype.itemsize > 1 for tensor in read_tensors(folder / "out").values())
    assert_same_logits(load(folder / "out"), wrapped, tolerance)
    return report


def decoded_tensors(folder):
    tensors = open_model(folder).decoded.tensors
    return {
        name: torch.frombuffer(tensor.read(), dtype=getattr(torch, tensor.dtype.name)).reshape(tensor.shape)
        for name, tensor in tensors.items()
    }


def arbitrary_layer(method, bits, inputs=256, outputs=640, group=32):
    """A GPTQ or AWQ layer of several tiles. Any words are valid codes, and these are the same everywhere."""
    state, groups = np.random.RandomState(bits), inputs // group
    packed = (inputs * bits // 32, outputs) if method == "gptq" else (inputs, outputs * bits // 32)
    parts = {
        "qweight": state.randint(-(2**31), 2**31, packed, np.int32),
        "qzeros": state.randint(-(2**31), 2**31, (groups, outputs * bits // 32), np.int32),
        "scales": state.uniform(0.001, 0.01, (groups, outputs)).astype(np.float16),
    }
    if method == "gptq":
        parts["g_idx"] = (state.permutation(inputs) // group).astype(np.int32)
    return {name: torch.from_numpy(part) for name, part in parts.items()}


def digest(weight):
    return hashlib.sha256(weight.half().contiguous().numpy().tobytes()).hexdigest()[:16]
