"""Which family and component an adapter is for, and the spellings that only one trainer has."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import adapterctl
from adapterctl.dialects.diffusion import names
from adapterctl.errors import AdapterctlError
from tests.support import denoisers
from tests.support.files import random, read_tensors, write_base
from tests.support.trainers import save_lora

TO_Q = "transformer.transformer_blocks.{}.attn.to_q"


def lora(stems, rows=16, columns=16, endings=("lora_A.weight", "lora_B.weight")):
    factors = dict(zip(endings, (random(2, columns), random(rows, 2, seed=1)), strict=True))
    return {f"{stem}.{ending}": tensor.clone() for stem in stems for ending, tensor in factors.items()}


def save(tmp_path, tensors, header=None, name="lora"):
    save_file(tensors, tmp_path / f"{name}.safetensors", header)
    return tmp_path / f"{name}.safetensors"


def convert(path, to, **flags):
    adapterctl.remap_keys(path, to=to, output=path.with_name(f"{to}.safetensors"), force=True, **flags)
    return read_tensors(path.with_name(f"{to}.safetensors"))


def refusal(function, *arguments, **flags):
    with pytest.raises(AdapterctlError) as caught:
        function(*arguments, **flags)
    return caught.value


def save_pipeline(name, tmp_path):
    denoisers.pipeline(name).save_pretrained(tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize(
    ("width", "block", "header", "family", "native"),
    [
        (16, 0, None, "sd3", "joint_blocks.0.x_block.attn.qkv"),
        (2432, 0, None, None, "joint_blocks.0.x_block.attn.qkv"),
        (3072, 59, None, None, "transformer_blocks.59.attn.to_q"),
        (16, 0, {"modelspec.architecture": "Qwen-Image/lora"}, None, "transformer_blocks.0.attn.to_q"),
        (16, 0, {"ss_base_model_version": "flux1"}, None, "double_blocks.0.img_attn.qkv"),
        (16, 0, None, None, None),
        (3072, 18, {"ss_base_model_version": "sd_1.5"}, None, None),
    ],
)
def test_attention_alone_needs_a_size_a_header_or_the_flag(tmp_path, width, block, header, family, native):
    path = save(tmp_path, lora([TO_Q.format(block)], width, width), header)
    if native:
        assert f"diffusion_model.{native}.alpha" in convert(path, "comfy", family=family)
    else:
        assert "--family" in refusal(convert, path, "comfy").hint


def test_a_lora_is_not_baked_into_another_family(tmp_path):
    path = save(tmp_path, lora([TO_Q.format(0)]), {"modelspec.architecture": "flux-1-dev/lora"})
    base = save_pipeline("qwen-image", tmp_path)
    assert refusal(adapterctl.merge, path, base=base, output=tmp_path / "out").code == "wrong-family"
    assert [finding.code for finding in adapterctl.check(path, base=base).findings if finding.path] == [
        "wrong-family"
    ]
    assert adapterctl.merge(path, base=base, family="qwen-image", output=tmp_path / "out").updated == 1
    other, _ = save_lora("qwen-image", "diffusers", tmp_path)
    assert refusal(adapterctl.combine, [path, other], output=tmp_path / "sum").code == "wrong-family"
    assert refusal(adapterctl.inspect, path, family="wan").code == "wrong-family"
    assert refusal(adapterctl.inspect, path, family="wen").code == "usage"


def test_the_depth_of_a_released_model_tells_its_family(tmp_path):
    path = save(tmp_path, lora(map(TO_Q.format, range(19)), 3072, 3072))
    base = save_pipeline("qwen-image", tmp_path)
    assert refusal(adapterctl.merge, path, base=base, output=tmp_path / "out").code == "wrong-family"


@pytest.mark.parametrize("component", [None, "transformer_2"])
def test_the_second_transformer(tmp_path, component):
    base = save_pipeline("wan", tmp_path)
    denoisers.pipeline("wan").transformer.save_pretrained(base / "transformer_2")
    index = json.loads((base / "model_index.json").read_text())
    (base / "model_index.json").write_text(json.dumps(index | {"transformer_2": index["transformer"]}))
    path, expected = save_lora("wan", "sd-scripts", tmp_path)
    with pytest.raises(adapterctl.InputError, match="--component transformer_2"):
        adapterctl.merge(path, base=base, output=tmp_path / "out")
    changed = component or "transformer"
    adapterctl.merge(path, base=base, component=changed, output=tmp_path / "out")
    torch.testing.assert_close(
        read_tensors(tmp_path / "out" / changed / "diffusion_pytorch_model.safetensors"), expected
    )
    assert {one.name.partition(".")[0] for one in adapterctl.diff(base, tmp_path / "out").changed} == {
        changed
    }
    described = adapterctl.inspect(base)
    assert (described.families, [part.name for part in described.components]) == (
        ["wan"],
        ["transformer", "transformer_2"],
    )
    adapterctl.merge(path, base=base / "transformer_2", output=tmp_path / "alone")
    adapterctl.extract(
        tmp_path / "out", base=base, rank=2, to="comfy", component=component, output=tmp_path / "again"
    )
    assert adapterctl.diff(path, tmp_path / "again", rtol=1e-4).ok


def test_names_that_no_loader_matches_fail_the_check(tmp_path):
    base = save_pipeline("wan", tmp_path)
    path, _ = save_lora("wan", "onetrainer", tmp_path)
    for flags in ({"base": base}, {"for_": "comfy"}, {"for_": "diffusers"}):
        (finding,) = [one for one in adapterctl.check(path, **flags).findings if one.path]
        assert finding.code == "runtime-ignores" and "remap-keys" in finding.command
    for to in ("comfy", "diffusers"):
        convert(path, to)
        assert adapterctl.check(tmp_path / f"{to}.safetensors", for_=to, base=base).ok


def test_a_table_of_wan_takes_its_difference(tmp_path):
    path = save(tmp_path, {"diffusion_model.blocks.1.diff_m": random(1, 6, 16)})
    adapterctl.merge(
        path,
        base=save(tmp_path, denoisers.single_file("wan"), name="base"),
        output=tmp_path / "out.safetensors",
    )
    expected = denoisers.single_file("wan")["blocks.1.modulation"] + random(1, 6, 16)
    torch.testing.assert_close(read_tensors(tmp_path / "out.safetensors")["blocks.1.modulation"], expected)
    assert convert(path, "comfy").keys() == {"diffusion_model.blocks.1.modulation.diff"}


def assert_converts_as_diffusers_does(name, path):
    convert(path, "diffusers")
    ours = denoisers.fuse_with_diffusers(name, path.with_name("diffusers.safetensors"))
    torch.testing.assert_close(ours, denoisers.fuse_with_diffusers(name, path))
    assert any(
        not torch.equal(ours[key], own)
        for key, own in denoisers.pipeline(name).transformer.state_dict().items()
    )


def test_xlabs(tmp_path):
    endings, double = ("down.weight", "up.weight"), "double_blocks.0.processor"
    tensors = lora(
        [f"{double}.qkv_lora1", f"{double}.qkv_lora2", "single_blocks.0.processor.qkv_lora"], 48, 16, endings
    )
    tensors |= lora([f"{double}.proj_lora1"], 16, 16, endings) | lora(
        ["single_blocks.0.processor.proj_lora"], 16, 80, endings
    )
    path = save(tmp_path, tensors)
    assert_converts_as_diffusers_does("flux", path)
    adapterctl.resize(path, rank=1, output=tmp_path / "small.safetensors")
    assert read_tensors(tmp_path / "small.safetensors").keys() == tensors.keys()


@pytest.mark.parametrize(
    ("name", "stem", "rows"),
    [("z-image", "layers.0.attention.to_q", 16), ("flux2", "double_blocks.0.img_attn.qkv", 48)],
)
@pytest.mark.parametrize("rank", [None, 1, 8])
def test_lokr_goes_to_diffusers(tmp_path, name, stem, rows, rank):
    parts = {"lokr_w1": random(2, 2), "lokr_w2": random(rows // 2, 8)}
    if rank:
        parts = {
            "lokr_w1": random(2, 2),
            "lokr_w2_a": random(rows // 2, rank),
            "lokr_w2_b": random(rank, 8),
            "alpha": torch.tensor(0.5),
        }
    path = save(tmp_path, {f"diffusion_model.{stem}.{ending}": tensor for ending, tensor in parts.items()})
    convert(path, "diffusers", family=name)
    pipe = denoisers.pipeline(name)
    pipe.load_lora_weights(tmp_path, weight_name="diffusers.safetensors")
    (layer,) = (module for module in pipe.transformer.modules() if hasattr(module, "get_delta_weight"))
    w2 = parts["lokr_w2_a"] @ parts["lokr_w2_b"] * 0.5 / rank if rank else parts["lokr_w2"]
    torch.testing.assert_close(
        layer.get_delta_weight(layer.active_adapters[0]), torch.kron(parts["lokr_w1"], w2)
    )
    assert adapterctl.diff(path, tmp_path / "diffusers.safetensors", family=name, rtol=1e-5).ok


def test_diffsynth_interleaves_the_heads_of_minimax(tmp_path):
    tensors = lora(
        ["blocks.0.attn.qkv_proj"], 3 * 256, 10, ("lora_A.default.weight", "lora_B.default.weight")
    )
    tensors |= lora(["blocks.0.adaln_proj.linear"], 12, 8, ("lora_A.default.weight", "lora_B.default.weight"))
    path = save(tmp_path, tensors)
    expected = denoisers.pipeline("minimax-h3").lora_state_dict(dict(tensors))
    torch.testing.assert_close(convert(path, "diffusers"), expected)
    adapterctl.combine([path], output=tmp_path / "same.safetensors")
    torch.testing.assert_close(read_tensors(tmp_path / "same.safetensors"), tensors)


def test_minimax_states_its_alpha_in_the_header(tmp_path):
    path = save(tmp_path, lora(["diffusion_model.blocks.0.adaln_proj.linear"]), {"alpha": "8"})
    assert [group.scale for group in adapterctl.inspect(path).groups] == [4]


def test_a_folder_of_diffusion_pipe_keeps_its_keys_and_its_scale(tmp_path):
    tensors = lora(["diffusion_model.blocks.0.self_attn.q"])
    save(tmp_path, tensors, name="adapter_model")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    adapterctl.resize(tmp_path, rank=2, output=tmp_path.parent / "pipe.safetensors", force=True)
    written = read_tensors(tmp_path.parent / "pipe.safetensors")
    a, b = (written[key] for key in tensors)
    torch.testing.assert_close(b @ a, 2 * random(16, 2, seed=1) @ random(2, 16))


@pytest.mark.parametrize(
    ("name", "stem", "module", "in_comfy"),
    [
        (
            "chroma",
            "lora_te3_encoder_block_0_layer_0_SelfAttention_q",
            "encoder.block.0.layer.0.SelfAttention.q",
            "t5xxl.transformer.",
        ),
        (
            "z-image",
            "lora_te_model_layers_0_self_attn_q_proj",
            "layers.0.self_attn.q_proj",
            "transformer.model.",
        ),
    ],
)
def test_the_only_text_encoder(tmp_path, name, stem, module, in_comfy):
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "chroma":
        encoder = transformers.T5EncoderModel(
            transformers.T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
        )
    else:
        encoder = transformers.Qwen3Model(
            transformers.Qwen3Config(**sizes, head_dim=8, num_key_value_heads=2, intermediate_size=8)
        )
    base = save_pipeline(name, tmp_path)
    encoder.save_pretrained(base / "text_encoder")
    index = json.loads((base / "model_index.json").read_text())
    (base / "model_index.json").write_text(
        json.dumps(index | {"text_encoder": ["transformers", type(encoder).__name__]})
    )
    tensors = read_tensors(save_lora(name, "sd-scripts", tmp_path)[0]) | lora(
        [stem], endings=("lora_down.weight", "lora_up.weight")
    )
    path = save(tmp_path, tensors)
    adapterctl.merge(path, base=base, output=tmp_path / "out")
    merged = type(encoder).from_pretrained(tmp_path / "out/text_encoder").get_submodule(module).weight
    torch.testing.assert_close(
        merged - encoder.get_submodule(module).weight, random(16, 2, seed=1) @ random(2, 16)
    )
    assert f"text_encoders.{in_comfy}{module}.alpha" in convert(path, "comfy")
    assert refusal(convert, path, "diffusers").code == "lossy-conversion"


def test_a_side_model_is_part_of_the_native_denoiser(tmp_path):
    modules = ["blocks.0.self_attn.q_proj", "llm_adapter.blocks.0.cross_attn.k_proj"]
    tensors = lora([f"diffusion_model.{module}" for module in modules])
    path = save(tmp_path, tensors)
    torch.testing.assert_close(
        convert(path, "diffusers"), denoisers.pipeline("anima").lora_state_dict(dict(tensors))
    )
    assert "lora_unet_llm_adapter_blocks_0_cross_attn_k_proj.alpha" in convert(
        tmp_path / "diffusers.safetensors", "kohya"
    )
    base = save(tmp_path, {f"net.{module}.weight": torch.ones(16, 16) for module in modules}, name="base")
    assert adapterctl.merge(path, base=base, output=tmp_path / "out.safetensors").updated == 2


def test_extracting_names_what_a_dialect_cannot_hold(tmp_path):
    base = denoisers.single_file("wan")
    tuned = save(tmp_path, {key: tensor + 0.5 for key, tensor in base.items()}, name="tuned")
    flags = {
        "base": save(tmp_path, base, name="base"),
        "rank": 1,
        "to": "diffusers",
        "output": tmp_path / "out.safetensors",
    }
    assert "--factors-only" in refusal(adapterctl.extract, tuned, **flags).hint
    report = adapterctl.extract(tuned, factors_only=True, **flags)
    assert set(report.left_out) == {
        key for key, t in base.items() if t.ndim == 1 or not key.endswith(".weight")
    }
    assert adapterctl.check(tmp_path / "out.safetensors", for_="diffusers").ok


@pytest.mark.parametrize(("outer", "is_read"), [("attn_proj", True), ("_in", False), ("final_layer", False)])
def test_the_check_follows_diffusers_on_fluxs_outer_layers(tmp_path, outer, is_read):
    """diffusers has code for kohya's outer layers, but does not apply them as they were trained."""
    whole = read_tensors(save_lora("flux", "sd-scripts", tmp_path)[0])
    path = save(tmp_path, {key: one for key, one in whole.items() if outer in key or "attn_proj" in key})
    denoisers.pipeline("flux").save_pretrained(tmp_path / "base")
    adapterctl.merge(path, base=tmp_path / "base", output=tmp_path / "out")
    merged = read_tensors(tmp_path / "out/transformer/diffusion_pytorch_model.safetensors")
    fused = denoisers.fuse_with_diffusers("flux", path)
    assert all(torch.allclose(fused[key], merged[key], atol=2e-4) for key in merged) == is_read
    assert adapterctl.check(path, for_="diffusers", family="flux", headers_only=True).ok == is_read


@pytest.mark.parametrize(
    ("stem", "dialect"),
    [
        ("lycoris_odd_block_0", "kohya"),
        ("lora_unet_odd_blocks_0_mix", "kohya"),
        ("lora_transformer_odd_blocks_0_mix", "kohya"),
        ("diffusion_model.odd_blocks.0.mix", "comfy"),
    ],
)
def test_an_unknown_family_is_rewritten_in_its_own_dialect(tmp_path, stem, dialect):
    tensors = lora([stem], endings=("lora_down.weight", "lora_up.weight"))
    path = save(tmp_path, tensors | {f"{stem}.alpha": torch.tensor(4.0)})
    adapterctl.remap_keys(path, to=dialect, fold_scale=True, output=tmp_path / "out.safetensors")
    found = read_tensors(tmp_path / "out.safetensors")
    assert found.pop(f"{stem}.alpha", 2) == 2
    torch.testing.assert_close(
        found, tensors | {f"{stem}.lora_up.weight": 2 * tensors[f"{stem}.lora_up.weight"]}
    )


@pytest.mark.parametrize("to", ["kohya", "comfy", "diffusers", "peft"])
def test_names_are_resolved_once(tmp_path, monkeypatch, to):
    path, passes = save(tmp_path, lora([TO_Q.format(0)]), {"ss_base_model_version": "flux1"}), []
    weight = {"transformer_blocks.0.attn.to_q.weight": random(16, 16)}
    base = write_base(tmp_path / "base", weight, _class_name="FluxTransformer2DModel")
    find = names._find_readings
    monkeypatch.setattr(names, "_find_readings", lambda one, *rest: passes.append(one) or find(one, *rest))
    adapterctl.merge(path, base=base, output=tmp_path / "merged")
    assert len(passes) == 1
    adapterctl.remap_keys(path, base=base, to=to, output=tmp_path / "out")
    assert len(passes) == 3  # It reads its input twice: to check it, and to convert it.
