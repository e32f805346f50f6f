"""diffusers and peft load what we write, and compute what the source adapter does."""

import functools

import diffusers
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import adapterctl
from tests.support import diffusion as tiny
from tests.support.files import random, read_tensors
from tests.support.models import disturb


def in_double_blocks(name):
    """All that diffusers reads from a kohya file for a Flux narrower than the real one."""
    return name.startswith(("transformer.transformer_blocks", "text_encoder.")) or name.endswith(
        ("0.proj_out", "1.norm.linear")
    )


def source(folder, family, keep=lambda name: True, **settings):
    pipe = tiny.pipeline(family)
    return pipe, tiny.save_lora(pipe, tiny.train(pipe, keep, **settings), folder / "source")


def converted(path, to, **arguments):
    output = path.with_name(f"{path.stem}-{to}")
    adapterctl.remap_keys(path, to=to, output=output, **arguments)
    return output


def assert_loads_as(family, path, expected, **settings):
    loaded = tiny.with_lora(family, path, **settings)
    torch.testing.assert_close(tiny.deltas(loaded), tiny.deltas(expected), atol=1e-6, rtol=1e-5)
    tiny.assert_same_output(loaded, expected)


@pytest.mark.parametrize("fold_scale", [False, True])
@pytest.mark.parametrize("family", ["sd", "sdxl", "flux"])
def test_diffusers_reads_our_kohya_file(tmp_path, family, fold_scale):
    pipe, path = source(tmp_path, family, in_double_blocks if family == "flux" else lambda name: True)
    kohya = converted(path, "kohya", fold_scale=fold_scale)
    marks = {
        "sd": ("lora_unet_down_blocks_0_attentions_0_proj_in", "lora_te_text_model_encoder_layers_0_mlp_fc1"),
        "sdxl": ("lora_unet_input_blocks_4_1_proj_in", "lora_te2_text_model_encoder_layers_0_mlp_fc1"),
        "flux": ("lora_unet_double_blocks_0_img_attn_qkv", "lora_te1_text_model_encoder_layers_0_mlp_fc1"),
    }
    assert {f"{stem}.lora_up.weight" for stem in marks[family]} <= read_tensors(kohya).keys()
    assert_loads_as(family, kohya, pipe)


@pytest.mark.parametrize(
    ("family", "route"),
    [("sd", ["comfy"]), ("sdxl", ["kohya", "peft"]), ("flux", ["kohya", "comfy", "peft"])],
)
def test_diffusers_reads_our_diffusers_file_after_a_tour(tmp_path, family, route):
    pipe, path = source(tmp_path, family, use_rslora=True)
    path = functools.reduce(converted, [*route, "diffusers"], path)
    assert_loads_as(family, path, pipe)


def test_folded_scale_needs_no_header(tmp_path):
    pipe, path = source(tmp_path, "flux")
    save_file(read_tensors(converted(path, "diffusers", fold_scale=True)), tmp_path / "bare.safetensors")
    assert_loads_as("flux", tmp_path / "bare.safetensors", pipe)


def test_diffusers_reads_our_comfy_file(tmp_path):
    pipe, path = source(tmp_path, "flux", in_double_blocks)
    assert_loads_as("flux", converted(path, "comfy"), pipe)


def test_diffusers_cuts_our_linear1_at_the_real_width(tmp_path):
    block, tensors, expected = "transformer.single_transformer_blocks.0", {}, {}
    for rank, (name, rows) in enumerate({"attn.to_q": 3072, "attn.to_v": 3072, "proj_mlp": 12288}.items(), 1):
        a, b = random(rank, 3072, seed=rank), random(rows, rank, seed=rank)
        tensors |= {f"{block}.{name}.lora_A.weight": a, f"{block}.{name}.lora_B.weight": b}
        expected[name] = 5 / rank * b @ a[:, :8]
    expected["attn.to_k"] = torch.zeros(3072, 8)
    save_file(tensors, tmp_path / "wide.safetensors")
    read = diffusers.FluxPipeline.lora_state_dict(
        read_tensors(converted(tmp_path / "wide.safetensors", "kohya", alpha=5))
    )
    found = {
        name: read[f"{block}.{name}.lora_B.weight"] @ read[f"{block}.{name}.lora_A.weight"][:, :8]
        for name in expected
    }
    torch.testing.assert_close(found, expected)


def test_clip_attention_without_out_proj_loads_and_comes_back_alone(tmp_path):
    pipe, path = source(tmp_path, "sd", lambda name: name.endswith(("q_proj", "to_q")))
    kohya = converted(path, "kohya")
    assert_loads_as("sd", kohya, pipe)
    assert not any("out_proj" in key for key in read_tensors(converted(kohya, "diffusers")))


@pytest.mark.parametrize("with_base", [False, True])
def test_a_unet_of_another_depth(tmp_path, with_base):
    pipe = tiny.pipeline("sdxl", layers_per_block=1)
    pipe.save_pretrained(tmp_path / "base")
    path = tiny.save_lora(pipe, tiny.train(pipe), tmp_path / "source")
    base = tmp_path / "base" if with_base else None
    kohya = converted(path, "kohya", base=base)
    assert any("input_blocks" in key for key in read_tensors(kohya)) == with_base
    assert_loads_as("sdxl", kohya, pipe, layers_per_block=1)
    assert_loads_as("sdxl", converted(kohya, "diffusers", base=base), pipe, layers_per_block=1)


@pytest.mark.parametrize("family", ["sd", "flux"])
def test_dora_survives_kohya(tmp_path, family):
    pipe, path = source(tmp_path, family, lambda name: "text_encoder" not in name, use_dora=True)
    tiny.assert_same_output(tiny.with_lora(family, converted(converted(path, "kohya"), "diffusers")), pipe)


def test_a_lora_bias_survives_comfy(tmp_path):
    pipe, path = source(tmp_path, "flux", lambda name: "text_encoder" not in name, lora_bias=True)
    comfy = converted(path, "comfy")
    assert "diffusion_model.single_blocks.0.linear1.diff_b" in read_tensors(comfy)
    tiny.assert_same_output(tiny.with_lora("flux", converted(comfy, "diffusers")), pipe)


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_peft_reads_each_component(tmp_path, family, with_base):
    # Flux has a proj_out of its own, and one in each single block.
    pipe, path = source(tmp_path, family, lambda name: not ("single" in name and name.endswith("proj_out")))
    loaded = tiny.pipeline(family)
    loaded.save_pretrained(tmp_path / "base")
    output = converted(converted(path, "kohya"), "peft", base=tmp_path / "base" if with_base else None)
    for folder in output.iterdir():
        wrapped = peft.PeftModel.from_pretrained(getattr(loaded, folder.name), folder)
        assert peft.get_peft_model_state_dict(wrapped).keys() == read_tensors(folder).keys()
    torch.testing.assert_close(tiny.deltas(loaded), tiny.deltas(pipe), atol=1e-6, rtol=1e-5)


def test_a_peft_adapter_keeps_its_alpha_and_its_bytes(tmp_path):
    pipe = tiny.pipeline("flux")
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["to_q", "to_k"], rank_pattern={"to_k": 3})
    wrapped = peft.get_peft_model(pipe.transformer, config)
    disturb(parameter for parameter in wrapped.parameters() if parameter.requires_grad)
    wrapped.save_pretrained(tmp_path / "peft")
    output = converted(tmp_path / "peft", "diffusers")
    assert_loads_as("flux", output, pipe)
    with safe_open(output / "pytorch_lora_weights.safetensors", "pt") as file:
        for key, tensor in read_tensors(tmp_path / "peft").items():
            assert torch.equal(file.get_tensor(key.replace("base_model.model", "transformer")), tensor)


def test_a_models_own_save_gains_the_prefix_that_pipelines_need(tmp_path):
    pipe = tiny.pipeline("sd")
    tiny.train(pipe, lambda name: name.startswith("unet"))
    pipe.unet.save_lora_adapter(tmp_path / "own")
    assert adapterctl.inspect(tmp_path / "own").dialect == "diffusers"
    assert_loads_as("sd", converted(tmp_path / "own", "diffusers"), pipe)


def test_pefts_loha_survives_kohya(tmp_path):
    pipe, loaded = tiny.pipeline("sd"), tiny.pipeline("sd")
    config = peft.LoHaConfig(r=2, alpha=5, target_modules=["to_q", "conv1"], use_effective_conv2d=True)
    wrapped = peft.get_peft_model(pipe.unet, config)
    disturb((parameter for parameter in wrapped.parameters() if parameter.requires_grad), 0.2)
    wrapped.save_pretrained(tmp_path / "peft")
    peft.PeftModel.from_pretrained(loaded.unet, converted(converted(tmp_path / "peft", "kohya"), "peft"))
    tiny.assert_same_output(loaded, pipe)
