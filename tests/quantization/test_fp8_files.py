"""Single-file diffusion models in FP8. torch's own FP8 types say what the codes mean."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.support.files import random, read_tensors

ROOT = "model.diffusion_model."
LAYERS = [f"{ROOT}blocks.0.self_attn.{name}" for name in "qk"]
UPDATE = random(16, 2, seed=1) @ random(2, 16)


def write_inputs(folder, dtype, scale_name, format="float8_e4m3fn"):
    """Returns the weights that the base stands for."""
    tensors, weights, header = {f"{ROOT}blocks.0.norm3.weight": random(16)}, {}, None
    for seed, layer in enumerate(LAYERS):
        codes, scale = (random(16, 16, seed=seed) * 8).to(dtype), torch.tensor(0.25 if scale_name else 1.0)
        tensors[f"{layer}.weight"], weights[f"{layer}.weight"] = codes, codes.float() * scale
        if scale_name:
            tensors[f"{layer}.{scale_name}"] = scale
    if scale_name == "scale_weight":
        tensors |= {f"{ROOT}scaled_fp8": torch.zeros(2).to(dtype), f"{LAYERS[0]}.scale_input": torch.ones(())}
    elif scale_name:
        description = {"format": format}
        tensors[f"{LAYERS[0]}.comfy_quant"] = torch.tensor(
            list(json.dumps(description).encode()), dtype=torch.uint8
        )
        header = {"_quantization_metadata": json.dumps({"layers": {LAYERS[1]: description}})}
    save_file(tensors, folder / "base.safetensors", header)
    stem = "lora_unet_blocks_0_self_attn_q"
    save_file(
        {f"{stem}.lora_down.weight": random(2, 16), f"{stem}.lora_up.weight": random(16, 2, seed=1)},
        folder / "lora.safetensors",
    )
    return weights | {f"{ROOT}blocks.0.norm3.weight": random(16)}


def merge(folder, **flags):
    output = folder / "out.safetensors"
    adapterctl.merge(
        folder / "lora.safetensors", base=folder / "base.safetensors", output=output, force=True, **flags
    )
    with safe_open(output, "pt") as file:
        assert "_quantization_metadata" not in file.metadata()
    return read_tensors(output)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
def test_decoded_merged_and_written_again(tmp_path, dtype, scale_name):
    expected = write_inputs(tmp_path, dtype, scale_name)
    expected[f"{LAYERS[0]}.weight"] += UPDATE
    torch.testing.assert_close(merge(tmp_path), expected)
    written = merge(tmp_path, quantize="fp8")
    assert (f"{ROOT}scaled_fp8" in written) == bool(scale_name)
    for layer in LAYERS:
        weight = expected[f"{layer}.weight"]
        scale = written[f"{layer}.scale_weight"] if scale_name else torch.tensor(1.0)
        if scale_name:
            torch.testing.assert_close(scale, weight.abs().max() / 448)
        assert torch.equal(
            written[f"{layer}.weight"].float(), (weight / scale).to(torch.float8_e4m3fn).float()
        )


@pytest.mark.parametrize("has_scale", [False, True])
@pytest.mark.parametrize("size", [0.001, 0.01, 0.03])
def test_a_small_update_survives_on_the_levels_of_fp8(has_scale, size, tmp_path):
    name, stem = f"{LAYERS[0]}.weight", "lora_unet_blocks_0_self_attn_q"
    weight, down, up = random(1024, 1536) / 8, random(16, 1536), random(1024, 16)
    scale = weight.abs().max() / 448 if has_scale else torch.tensor(1.0)
    tensors = {name: (weight / scale).to(torch.float8_e4m3fn), f"{ROOT}blocks.0.norm3.weight": random(16)}
    if has_scale:
        marker = torch.zeros(2).to(torch.float8_e4m3fn)
        tensors |= {f"{LAYERS[0]}.scale_weight": scale, f"{ROOT}scaled_fp8": marker}
    up *= size * weight.norm() / (up @ down).norm()
    save_file(tensors, tmp_path / "base.safetensors")
    save_file({f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}, tmp_path / "lora.safetensors")
    for rounding, is_kept in (("auto", True), ("nearest", False)):
        written = merge(tmp_path, quantize="fp8", rounding=rounding)
        after = written[name].float() * written.get(f"{LAYERS[0]}.scale_weight", 1.0)
        share = float(
            ((after - tensors[name].float() * scale) * (up @ down)).sum() / (up @ down).square().sum()
        )
        assert (abs(share - 1) < 0.02) == is_kept
        places = {"base": tmp_path / "base.safetensors", "merged": tmp_path / "out.safetensors"}
        assert adapterctl.check(tmp_path / "lora.safetensors", **places).ok == is_kept


def test_a_floating_point_file_gains_scales(tmp_path):
    weights = write_inputs(tmp_path, torch.float32, None)
    written = merge(tmp_path, quantize="fp8")
    restored = written[f"{LAYERS[0]}.weight"].float() * written[f"{LAYERS[0]}.scale_weight"]
    torch.testing.assert_close(restored, weights[f"{LAYERS[0]}.weight"] + UPDATE, rtol=1 / 16, atol=1e-3)


@pytest.mark.parametrize(
    ("format", "code"),
    [("convrot_w4a4", "quantized-base"), ("mxfp8", "bad-quantization"), (None, "quantized-base")],
)
def test_other_formats_are_refused(tmp_path, format, code):
    write_inputs(tmp_path, torch.float8_e4m3fn, "weight_scale", format)
    with pytest.raises(AdapterctlError) as caught:
        merge(tmp_path)
    assert caught.value.code == code
