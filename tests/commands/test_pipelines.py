"""Merging into a diffusers pipeline, one of its components, or a single file."""

import peft
import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.support import diffusion as tiny
from tests.support.docs import run_examples, run_guide
from tests.support.files import PROVENANCE, factors, random, read_tensors, snapshot, write_adapter
from tests.support.models import disturb
from tests.support.single_files import from_single_file, single_file


def prepared(folder, family, keep=lambda name: True, **settings):
    """Saves `base` and `lora`, and returns the pipeline with the LoRA on it."""
    pipe = tiny.pipeline(family)
    pipe.save_pretrained(folder / "base")
    tiny.save_lora(pipe, tiny.train(pipe, keep, **settings), folder / "lora")
    return pipe


@pytest.mark.parametrize(
    ("family", "dialect", "use_dora"),
    [("sd", "comfy", False), ("sdxl", "kohya", True), ("flux", "kohya", False), ("flux", "diffusers", True)],
)
def test_merge_into_a_pipeline(tmp_path, family, dialect, use_dora):
    pipe = prepared(tmp_path, family, use_dora=use_dora)
    adapterctl.remap_keys(tmp_path / "lora", to=dialect, output=tmp_path / "converted")
    report = adapterctl.merge(tmp_path / "converted", base=tmp_path / "base", output=tmp_path / "merged")
    assert report.adapters[0].applied == len(read_tensors(tmp_path / "converted"))
    assert snapshot(tmp_path / "merged").keys() == snapshot(tmp_path / "base").keys() | PROVENANCE
    tiny.assert_same_output(tiny.load_pipeline(family, tmp_path / "merged"), pipe)


def test_weighted_adapters_for_different_components(tmp_path):
    expected = tiny.pipeline("sd")
    for name, component in (("one", "unet"), ("two", "text_encoder")):
        prepared(tmp_path / name, "sd", lambda name, component=component: name.startswith(component))
        expected.load_lora_weights(tmp_path / name / "lora", adapter_name=name)
    expected.set_adapters(["one", "two"], [0.5, -1.5])
    adapters = [(tmp_path / "one/lora", 0.5), (tmp_path / "two/lora", -1.5)]
    adapterctl.merge(adapters, base=tmp_path / "one/base", output=tmp_path / "merged")
    tiny.assert_same_output(tiny.load_pipeline("sd", tmp_path / "merged"), expected)


def test_other_components_are_copied_once_and_stale_files_are_not(tmp_path):
    pipe = tiny.pipeline("flux")
    pipe.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="8KB")
    (tmp_path / "base/flux.safetensors").write_bytes(b"the same model again")
    (tmp_path / "base/text_encoder/model.onnx").write_bytes(b"and again")
    tiny.save_lora(pipe, tiny.train(pipe, lambda name: name.startswith("transformer")), tmp_path / "lora")
    report = adapterctl.merge(tmp_path / "lora", base=tmp_path / "base", output=tmp_path / "merged")
    assert any("flux.safetensors" in note for note in report.notes)
    assert not {"flux.safetensors", "text_encoder/model.onnx"} & set(report.files)
    tiny.assert_same_output(tiny.load_pipeline("flux", tmp_path / "merged"), pipe)
    for output in ("base", "base/scheduler"):
        with pytest.raises(AdapterctlError, match="an input"):
            adapterctl.merge(tmp_path / "lora", base=tmp_path / "base", output=tmp_path / output, force=True)


def test_a_component_refuses_the_parts_for_others_until_they_are_excluded(tmp_path, cli):
    pipe = prepared(tmp_path, "sdxl")
    adapterctl.remap_keys(tmp_path / "lora", to="kohya", output=tmp_path / "kohya")
    merge = ("merge", tmp_path / "kohya", "--base", tmp_path / "base/unet", "-o", tmp_path / "unet")
    error = cli(*merge, "--json").json["error"]
    assert error["code"] == "missing-component" and "text_encoder and text_encoder_2" in error["message"]
    assert "--exclude 'lora_te1_*' --exclude 'lora_te2_*'" in error["hint"]
    assert cli(*merge, "--exclude", "lora_te1_*", "--exclude", "lora_te2_*").status == 0
    (tmp_path / "base/text_encoder_2").rename(tmp_path / "clip-g")  # Its class says which one it is.
    adapterctl.merge(
        tmp_path / "kohya", base=tmp_path / "clip-g", include="lora_te2_*", output=tmp_path / "clip"
    )
    merged = tiny.pipeline("sdxl")
    merged.text_encoder = pipe.text_encoder
    merged.unet = type(pipe.unet).from_pretrained(tmp_path / "unet")
    merged.text_encoder_2 = type(pipe.text_encoder_2).from_pretrained(tmp_path / "clip")
    tiny.assert_same_output(merged, pipe)


def test_a_controlnets_adapter_is_not_merged_into_the_unet(tmp_path):
    tiny.pipeline("sd").save_pretrained(tmp_path / "base")
    module = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
    mapping = {"base_model_class": "ControlNetModel", "parent_library": "diffusers.models.controlnets"}
    adapter = write_adapter(tmp_path / "peft", factors(module), target_modules=["to_q"], auto_mapping=mapping)
    with pytest.raises(AdapterctlError, match="has a part for controlnet"):
        adapterctl.merge(adapter, base=tmp_path / "base", output=tmp_path / "merged")


def test_inspect_counts_what_binds(tmp_path):
    pipe = prepared(tmp_path, "sdxl")
    report = adapterctl.inspect(tmp_path / "lora", base=tmp_path / "base")
    assert (report.base.bound, report.findings) == (len(tiny.deltas(pipe)), [])
    tiny.pipeline("sdxl", layers_per_block=1).save_pretrained(tmp_path / "other")
    assert "unmatched" in [
        f.code for f in adapterctl.inspect(tmp_path / "lora", base=tmp_path / "other").findings
    ]


def test_t5_is_the_second_encoder_of_flux(tmp_path):
    tiny.pipeline("flux").save_pretrained(tmp_path / "base")
    stem, a, b = "lora_te3_encoder_block_0_layer_1_DenseReluDense_wi", random(2, 12), random(16, 2)
    save_file({f"{stem}.lora_down.weight": a, f"{stem}.lora_up.weight": b}, tmp_path / "t5.safetensors")
    adapterctl.merge(tmp_path / "t5.safetensors", base=tmp_path / "base", output=tmp_path / "merged")
    before, after = (
        read_tensors(tmp_path / name / "text_encoder_2")["encoder.block.0.layer.1.DenseReluDense.wi.weight"]
        for name in ("base", "merged")
    )
    torch.testing.assert_close(after, before + b @ a)


@pytest.mark.parametrize(("family", "use_dora"), [("sd", False), ("sdxl", False), ("sdxl", True)])
def test_merge_into_an_sgm_file(tmp_path, family, use_dora):
    pipe = prepared(tmp_path, family, lambda name: not name.endswith("k_proj"), use_dora=use_dora)
    save_file(single_file(tiny.pipeline(family)), tmp_path / "base.safetensors")
    adapterctl.merge(
        tmp_path / "lora", base=tmp_path / "base.safetensors", output=tmp_path / "merged.safetensors"
    )
    tiny.assert_same_output(from_single_file(family, read_tensors(tmp_path / "merged.safetensors")), pipe)


@pytest.mark.parametrize("config", [peft.LoraConfig, peft.LoKrConfig, peft.LoHaConfig])
def test_merge_into_a_bfl_file(tmp_path, config):
    pipe = tiny.pipeline("flux")
    save_file(single_file(pipe), tmp_path / "base.safetensors")
    targets = [name for name in tiny.layers(pipe.transformer) if not name.endswith("to_k")]
    wrapped = peft.get_peft_model(pipe.transformer, config(r=2, target_modules=targets))
    disturb((parameter for parameter in wrapped.parameters() if parameter.requires_grad), 0.05)
    wrapped.save_pretrained(tmp_path / "peft")
    adapterctl.merge(
        tmp_path / "peft", base=tmp_path / "base.safetensors", output=tmp_path / "merged.safetensors"
    )
    tiny.assert_same_output(from_single_file("flux", read_tensors(tmp_path / "merged.safetensors")), pipe)


def test_the_manual(tmp_path):
    prepared(tmp_path, "flux", keep=lambda name: "blocks" in name or name.startswith("text_encoder"))
    (tmp_path / "base").rename(tmp_path / "flux")
    adapterctl.remap_keys(tmp_path / "lora", to="kohya", output=tmp_path / "style.safetensors")
    save_file(single_file(tiny.pipeline("flux")), tmp_path / "flux1-dev.safetensors")
    (tmp_path / "loras").mkdir()
    for name in ("ink", "old-ink"):
        header = f"modelspec.trigger_phrase={name} drawing"
        adapterctl.remap_keys(
            tmp_path / "style.safetensors", set_header=header, output=tmp_path / f"loras/{name}.safetensors"
        )
    run_guide("image-loras", tmp_path)
    assert run_examples("docs/diffusion.md", tmp_path) == 12
