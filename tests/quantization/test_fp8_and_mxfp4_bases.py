"""FP8 and MXFP4 bases, against transformers' own decoders."""

import pytest
import torch
import transformers as tf
from transformers.integrations.compressed_tensors import quantize_fp8_per_row
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import adapterctl
from adapterctl.quantization import views
from tests.support.files import P, Q, factors, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import load, lora
from tests.support.quantized import (
    assert_merges_like,
    decoded_tensors,
    fp8_quantizer,
    save_quantized,
    tiny_mixture,
    train_on,
    wide_llama,
)

ATTENTION = ["q_proj", "o_proj"]
OTHER = "model.layers.0.other"


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("block", "settings"), [((16, 32), {}), ((32, 32), {"scale_fmt": "ue8m0"}), (None, {})], ids=str
)
def test_fp8_gives_the_unmerged_models_logits(block, settings, tmp_path):
    base = save_quantized(tmp_path / "base", wide_llama(), *fp8_quantizer(block, **settings))
    assert read_tensors(base)[f"{Q}.weight"].dtype == torch.float8_e4m3fn
    report = assert_merges_like(train_on(load(base), tmp_path / "adapter"), tmp_path)
    assert report.base_quantization == "fp8"


def test_fp8_experts_one_by_one(tmp_path):
    base = save_quantized(tmp_path / "base", tiny_mixture("qwen3_moe"), *fp8_quantizer((16, 32)))
    assert "model.layers.0.mlp.experts.2.up_proj.weight_scale_inv" in read_tensors(base)
    assert_merges_like(train_on(load(base), tmp_path / "adapter", lora(target_modules=ATTENTION)), tmp_path)


def test_fp8_experts_in_a_stack(tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    convert, entry = fp8_quantizer((16, 32))
    tensors = convert(name, random(3, 48, 64))
    expected = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.bfloat16)
    tensors[f"{name}_activation_scale"] = torch.ones(3)
    ours = decoded_tensors(write_base(tmp_path, tensors, quantization_config=entry))
    assert torch.equal(ours[name], expected)
    assert not any("scale" in name for name in ours)


def test_fp4_experts_in_an_fp8_model(tmp_path):
    codes, scales = random_bytes(6, 32).view(torch.int8), random_bytes(6, 2, low=120, high=130)
    tensors = {f"{OTHER}.weight": codes, f"{OTHER}.scale": scales}
    ours = decoded_tensors(write_base(tmp_path, tensors, quantization_config={"quant_method": "fp8"}))
    assert torch.equal(ours[f"{OTHER}.weight"], Fp8Dequantize(None)._dequantize_one(codes, scales))


def test_the_configs_block_size_holds_where_the_last_block_is_partial(tmp_path):
    convert, entry = fp8_quantizer((128, 128))
    codes, scales = convert(f"{OTHER}.weight", random(640, 384) * torch.arange(640)[:, None]).values()
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)[:520, :300]
    tensors = {f"{OTHER}.weight": codes[:520, :300].contiguous(), f"{OTHER}.weight_scale_inv": scales}
    ours = decoded_tensors(write_base(tmp_path, tensors, quantization_config=entry))
    assert torch.equal(ours[f"{OTHER}.weight"], expected)


def test_fp8_by_channel(tmp_path):
    codes, scales = quantize_fp8_per_row(random(12, 20) * torch.arange(12)[:, None])
    tensors = {f"{OTHER}.weight": codes, f"{OTHER}.weight_scale": scales[:, None]}
    base = write_base(tmp_path, tensors, quantization_config=tf.FbgemmFp8Config().to_dict())
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales[:, None], torch.bfloat16)
    assert torch.equal(decoded_tensors(base)[f"{OTHER}.weight"], expected)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_fp8_is_scaled_and_rounded_once(dtype, tmp_path):
    codes = (random(8, 8) * 50).to(torch.float8_e4m3fn)
    tensors = {f"{Q}.weight": codes, f"{Q}.weight_scale_inv": torch.tensor([[0.01]])}
    base = write_base(tmp_path / "base", tensors, quantization_config={"quant_method": "FP8"})
    adapterctl.merge(write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out", dtype=dtype)
    a, b = (factors()[f"{P}{Q}.lora_{side}.weight"] for side in "AB")
    expected = (codes.float() * 0.01 + 2 * b @ a).to(getattr(torch, dtype or "bfloat16"))
    merged = read_tensors(tmp_path / "out")
    torch.testing.assert_close(merged[f"{Q}.weight"], expected, atol=1e-6, rtol=0)
    assert f"{Q}.weight_scale_inv" not in merged
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")


def mxfp4(name, weight):
    """Random codes: every byte is a valid pair of values, and transformers packs only on a GPU."""
    experts, inputs, outputs = weight.shape
    return {
        f"{name}_blocks": random_bytes(experts, outputs, inputs // 32, 16),
        f"{name}_scales": random_bytes(experts, outputs, inputs // 32, low=119, high=123),
    }


@pytest.mark.parametrize(
    "config",
    [
        lora(target_modules=ATTENTION),
        lora(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ],
    ids=["attention", "experts"],
)
def test_mxfp4_gives_the_unmerged_models_logits(config, tmp_path):
    base = save_quantized(
        tmp_path / "base", tiny_mixture("gpt_oss"), mxfp4, {"quant_method": "mxfp4"}, "_proj"
    )
    model = load(base, quantization_config=tf.Mxfp4Config(dequantize=True), dtype=torch.float32)
    report = assert_merges_like(train_on(model, tmp_path / "adapter", config), tmp_path, dtype="float32")
    assert report.base_quantization == "mxfp4"


def test_mxfp4_across_tiles_and_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_BAND_BYTES", 100_000)
    name = "model.layers.0.mlp.experts.down_proj"
    tensors = mxfp4(name, torch.empty(2, 704, 450))
    ours = decoded_tensors(write_base(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"}))
    assert torch.equal(ours[name], convert_moe_packed_tensors(*tensors.values()))
