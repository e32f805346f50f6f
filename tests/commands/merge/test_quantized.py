"""`--as-quantized` and `--quantize`, against transformers and bitsandbytes."""

from dataclasses import replace

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl.errors import InputError, UnsupportedError, UsageError
from adapterctl.quantization import list_encoders
from tests.support.docs import run_examples
from tests.support.files import Q, factors, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import ARCHITECTURES, assert_same_logits, load, logits, lora, save_pair, tiny_model
from tests.support.quantized import (
    assert_merges_like,
    decoded_tensors,
    fp8_quantizer,
    load_quantized,
    tiny_mixture,
    train_on,
    wide_llama,
)


def merged(folder, name="out", base="base", **options):
    return adapterctl.merge(folder / "adapter", base=folder / base, output=folder / name, **options)


@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_as_quantized_gives_the_logits_that_training_saw(format, tmp_path):
    wide_llama().save_pretrained(tmp_path / "base")
    wrapped = train_on(load_quantized(tmp_path / "base", format), tmp_path / "adapter")
    report = assert_merges_like(wrapped, tmp_path, as_quantized=format)
    assert (report.base_quantization, report.as_quantized) == (format, True)
    assert merged(tmp_path, "plain").base_quantization is None
    assert (logits(load(tmp_path / "plain")) - logits(wrapped)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("architecture", "format"),
    [*((name, "nf4") for name in ARCHITECTURES), ("llama", "int8"), ("gpt2", "int8")],
)
def test_as_quantized_equals_merging_onto_the_quantized_copy(architecture, format, tmp_path):
    save_pair(tmp_path, tiny_model(architecture, torch.bfloat16), lora())
    load_quantized(tmp_path / "base", format).save_pretrained(tmp_path / "copy")
    merged(tmp_path, "ours", as_quantized=format)
    merged(tmp_path, "theirs", "copy")
    ours, theirs = (read_tensors(tmp_path / name) for name in ("ours", "theirs"))
    if architecture == "vit":  # transformers means to skip the last layer, and misses it if it has a bias.
        theirs["classifier.weight"] = ours["classifier.weight"]
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("format", ["nf4", "fp4", "int8"])
def test_the_bases_error_is_set_beside_the_update(format, tmp_path, cli):
    wide_llama().save_pretrained(tmp_path / "base")
    model = load_quantized(tmp_path / "base", format)
    model.save_pretrained(tmp_path / "copy")
    train_on(model, tmp_path / "adapter", size=0.001)
    merged(tmp_path, "plain")
    original, plain, restored = (decoded_tensors(tmp_path / name) for name in ("base", "plain", "copy"))
    error, update = (
        sum((model[name] - original[name]).square().sum().item() for name in original) ** 0.5
        for model in (restored, plain)
    )
    measured, estimated = merged(tmp_path, "a", as_quantized=format), merged(tmp_path, "b", "copy")
    assert measured.base_error.error == pytest.approx(error / update, rel=0.01)
    assert estimated.base_error.error == pytest.approx(error / update, rel=0.1)
    assert estimated.base_error.estimated and not measured.base_error.estimated
    run = cli("merge", tmp_path / "adapter", "--base", tmp_path / "copy", "-o", tmp_path / "c")
    assert f"from {format}" in run.out and "of the update's size" in run.out


def test_as_quantized_refuses_a_quantized_base(tmp_path):
    save_pair(tmp_path, wide_llama(), lora())
    merged(tmp_path, "copy", quantize="nf4")
    with pytest.raises(UsageError, match="quantized already"):
        merged(tmp_path, base="copy", as_quantized="nf4", again=True)


def test_initial_values_are_not_computed_from_quantized_weights(tmp_path):
    write_base(tmp_path / "base")
    write_adapter(tmp_path / "adapter", init_lora_weights="pissa")
    with pytest.raises(UnsupportedError, match="--residual-base"):
        merged(tmp_path, as_quantized="nf4")
    assert merged(tmp_path, as_quantized="nf4", residual_base=True).as_quantized


def test_an_adapter_that_names_a_quantized_base_gets_a_note(tmp_path):
    write_base(tmp_path / "base")
    write_adapter(tmp_path / "adapter", base_model_name_or_path="someone/llama-bnb-4bit")
    assert "--as-quantized" in " ".join(merged(tmp_path).notes)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nf4_output_is_what_transformers_makes_of_the_float_merge(architecture, tmp_path):
    save_pair(tmp_path, tiny_model(architecture), lora())
    merged(tmp_path, "float")
    report = merged(tmp_path, quantize="nf4", max_shard_size="2KB")
    ours = load_quantized(tmp_path / "out")
    skipped = {"llm_int8_skip_modules": ["classifier"]} if architecture == "vit" else {}
    assert_same_logits(ours, load_quantized(tmp_path / "float", "nf4", **skipped))
    assert report.quantization == "nf4" and any(isinstance(m, bnb.nn.Linear4bit) for m in ours.modules())


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_int8_output_loads_and_is_within_half_a_step(architecture, tmp_path):
    _, _, wrapped = save_pair(tmp_path, tiny_model(architecture), lora())
    merged(tmp_path, quantize="int8")
    ours = load_quantized(tmp_path / "out")
    assert_same_logits(ours, wrapped, 0.1)
    exact = wrapped.merge_and_unload()
    layers = {name: m for name, m in ours.named_modules() if isinstance(m, bnb.nn.Linear8bitLt)}
    assert len(layers) >= 8
    for name, layer in layers.items():
        weight = exact.get_submodule(name).weight.data
        restored = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.state.SCB)
        steps = (restored - (weight.T if architecture == "gpt2" else weight)) * 127 / layer.state.SCB[:, None]
        assert steps.abs().max() < 0.501


def test_fp8_output_is_what_transformers_makes_of_the_float_merge(tmp_path):
    model, block = tiny_model(hidden_size=256, intermediate_size=640, num_key_value_heads=4, head_dim=32), 128
    _, _, wrapped = save_pair(tmp_path, model, lora())
    merged(tmp_path, "float")
    merged(tmp_path, quantize="fp8")
    assert read_json(tmp_path / "out/config.json")["quantization_config"]["weight_block_size"] == [block] * 2
    convert, _ = fp8_quantizer((block, block))
    expected = {}
    for name, tensor in read_tensors(tmp_path / "float").items():
        expected |= convert(name, tensor) if name.endswith("_proj.weight") else {name: tensor}
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, atol=0, rtol=0)
    assert torch.cosine_similarity(logits(load(tmp_path / "out")), logits(wrapped), -1).mean() > 0.9


def test_fp8_rounds_every_value_as_torch_does():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    halves = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([levels, halves, halves * 1.0000002, halves * 0.9999998])
    values = torch.stack([values, -values])
    codes = replace(list_encoders()["fp8"], block=1024).encode(values.numpy()).codes
    np.testing.assert_array_equal(codes.reshape(2, -1), values.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("shape", [(700, 331), (1030, 256)])
def test_nf4_blocks_run_on_across_rows_and_tiles(shape, tmp_path):
    weight = random(*shape)
    weight[:3] = 0
    write_base(tmp_path / "base", {f"{Q}.weight": weight}, torch.float32)
    write_adapter(tmp_path / "adapter", factors(Q, *shape))
    merged(tmp_path, "float")
    merged(tmp_path, quantize="nf4")
    codes, state = bnb.functional.quantize_4bit(
        read_tensors(tmp_path / "float")[f"{Q}.weight"], quant_type="nf4"
    )
    ours = read_tensors(tmp_path / "out")
    assert torch.equal(ours[f"{Q}.weight"], codes) and torch.equal(ours[f"{Q}.weight.absmax"], state.absmax)
    merged(tmp_path, "twice", "out", again=True)
    merged(tmp_path, "trip", "float", as_quantized="nf4", again=True)
    torch.testing.assert_close(*(read_tensors(tmp_path / name) for name in ("twice", "trip")), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", "nf4"), ("qwen3_moe", "fp8"), ("gpt_oss", "fp8")]
)
def test_a_mixture_of_experts_loads(family, format, tmp_path):
    _, _, wrapped = save_pair(tmp_path, tiny_mixture(family), lora(target_modules=["q_proj"]))
    report = merged(tmp_path, quantize=format)
    left_alone = (family, format) != ("qwen3_moe", "fp8")
    assert ("mlp.experts" in " ".join(report.notes)) == left_alone
    assert torch.cosine_similarity(logits(load_quantized(tmp_path / "out")), logits(wrapped), -1).mean() > 0.9


def test_quantizing_again_keeps_a_small_update_that_nearest_erases(tmp_path, cli):
    wide_llama().save_pretrained(tmp_path / "original")
    model = load_quantized(tmp_path / "original", "nf4")
    model.save_pretrained(tmp_path / "base")
    wrapped = train_on(model, tmp_path / "adapter", size=0.0005)
    assert assert_merges_like(wrapped, tmp_path).rounding.survived == pytest.approx(1, abs=0.01)
    kept = merged(tmp_path, "kept", quantize="nf4")
    assert kept.rounding.survived > 0.98 and not kept.warnings
    again = merged(tmp_path, "again", quantize="nf4", rounding="nearest")
    assert again.rounding.survived < 0.1 and "loses most of the update" in again.warnings[0]
    run = cli(
        "merge", tmp_path / "adapter", "--base", tmp_path / "base", "-o", tmp_path / "8", "--quantize", "int8"
    )
    assert "survived" in run.out


def test_a_large_update_survives(tmp_path):
    save_pair(tmp_path, wide_llama(), lora())
    report = merged(tmp_path, quantize="int8")
    assert report.rounding.survived == pytest.approx(1, abs=0.01) and not report.warnings


def test_what_cannot_be_quantized_is_refused(tmp_path):
    write_base(tmp_path / "base")
    write_adapter(tmp_path / "adapter")
    with pytest.raises(UsageError, match="a transformers model"):
        merged(tmp_path, "out.safetensors", quantize="nf4")
    write_adapter(tmp_path / "adapter", {name: tensor * 0 for name, tensor in factors().items()})
    with pytest.raises(InputError, match="changes no value"):
        merged(tmp_path, quantize="nf4")
    write_adapter(tmp_path / "adapter", {name: tensor / 0 for name, tensor in factors().items()})
    with pytest.raises(InputError, match="NaN or infinite"):
        merged(tmp_path, quantize="int8")
    save_pair(tmp_path / "gpt2", tiny_model("gpt2"), lora())
    with pytest.raises(UnsupportedError, match="no linear layer"):
        merged(tmp_path / "gpt2", quantize="fp8")


def test_qlora_on_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = tf.AutoTokenizer.from_pretrained(name)(
        "The capital of France is Paris, and", return_tensors="pt"
    )
    # In float32, as the rounding of bfloat16 activations would hide an error in the weights.
    model = load_quantized(name, "nf4", torch.float32, bnb_4bit_use_double_quant=True)
    model.save_pretrained(tmp_path / "base")
    with torch.no_grad():
        plain = model(**tokens).logits
        unmerged = train_on(model, tmp_path / "adapter", lora(r=8), size=0.03)(**tokens).logits
        merged(tmp_path)
        ours = load(tmp_path / "out")(**tokens).logits
    assert (ours - unmerged).norm() < 1e-3 * (plain - unmerged).norm()


def test_the_manual(tmp_path):
    wide_llama(torch.bfloat16).save_pretrained(tmp_path / "llama")
    model = load_quantized(tmp_path / "llama", "nf4")
    model.save_pretrained(tmp_path / "llama-nf4")
    train_on(model, tmp_path / "qlora")
    assert run_examples("docs/quantization.md", tmp_path) == 6
