"""NF4, FP4 and int8 bases, against bitsandbytes."""

import json

import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.support.files import Q, modules_imported_by, random, read_tensors, write_adapter, write_base
from tests.support.models import assert_same_logits, load, lora, tiny_model
from tests.support.quantized import (
    assert_merges_like,
    decoded_tensors,
    load_quantized,
    train_on,
    wide_llama,
)

OTHER = "model.layers.0.other.weight"
ENTRY = {"quant_method": "bitsandbytes"}


def packed(name, weight, **settings):
    codes, state = bnb.quantize_4bit(weight, **settings)
    parts = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    with torch.compiler.set_stance("force_eager"):  # Odd shapes would be compiled, which takes a minute.
        return {name: codes, **parts}, bnb.dequantize_4bit(codes, state)


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_4_bits_give_the_unmerged_models_logits(format, nested, tmp_path):
    wide_llama().save_pretrained(tmp_path / "original")
    model = load_quantized(tmp_path / "original", format, bnb_4bit_use_double_quant=nested)
    model.save_pretrained(tmp_path / "base")
    report = assert_merges_like(train_on(model, tmp_path / "adapter"), tmp_path)
    assert (report.base_quantization, report.as_quantized, report.quantization) == (format, False, None)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(tmp_path / "original").keys()


def test_int8_gives_the_unmerged_models_logits(tmp_path):
    wide_llama().save_pretrained(tmp_path / "original")
    model = load_quantized(tmp_path / "original", "int8")
    model.save_pretrained(tmp_path / "base")
    # Its kernels quantize the activations too, which no float model repeats.
    assert_merges_like(train_on(model, tmp_path / "adapter"), tmp_path, tolerance=0.1)
    restored = load_quantized(tmp_path / "base").dequantize()
    assert_same_logits(load(tmp_path / "out"), train_on(restored, tmp_path / "same adapter"))


def test_dora_and_saved_modules(tmp_path):
    wide_llama().save_pretrained(tmp_path / "original")
    model = load_quantized(tmp_path / "original", "nf4")
    model.save_pretrained(tmp_path / "base")
    config = lora(use_dora=True, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    assert_merges_like(train_on(model, tmp_path / "adapter", config), tmp_path)


@pytest.mark.parametrize(("format", "tolerance"), [("nf4", 1e-4), ("int8", 0.1)])
def test_gpt2_gets_its_conv1d_orientation_back(format, tolerance, tmp_path):
    tiny_model("gpt2", n_embd=64).save_pretrained(tmp_path / "original")
    model = load_quantized(tmp_path / "original", format)
    model.save_pretrained(tmp_path / "base")
    config = lora(target_modules=["c_attn", "c_proj"])
    assert_merges_like(train_on(model, tmp_path / "adapter", config), tmp_path, tolerance)


def test_scales_may_lie_in_another_shard(tmp_path):
    wide_llama().save_pretrained(tmp_path / "original")
    model = load_quantized(tmp_path / "original", "nf4", bnb_4bit_use_double_quant=True)
    model.save_pretrained(tmp_path / "base", max_shard_size="3KB")
    shard_of = json.loads((tmp_path / "base/model.safetensors.index.json").read_text())["weight_map"]
    assert any(shard_of[name] != shard_of[name[:-7]] for name in shard_of if name.endswith(".absmax"))
    assert_merges_like(train_on(model, tmp_path / "adapter"), tmp_path)


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((1100, 384), torch.bfloat16, {"compress_statistics": True}),
        ((515, 331), torch.float16, {"compress_statistics": True, "blocksize": 128}),
        ((3, 5), torch.float32, {}),
        ((64, 64), torch.bfloat16, {"quant_storage": torch.bfloat16}),
        ((4, 32, 64), torch.float32, {"blocksize": 32}),
    ],
)
def test_nf4_is_decoded_to_the_same_bits(shape, dtype, settings, kernel_path, tmp_path):
    tensors, expected = packed(OTHER, random(*shape, dtype=dtype), quant_type="nf4", **settings)
    ours = decoded_tensors(write_base(tmp_path, tensors, dtype, quantization_config=ENTRY))[OTHER]
    assert torch.equal(ours, expected)


def test_ties_round_to_even_in_bfloat16(kernel_path, tmp_path):
    tensors, _ = packed(OTHER, torch.ones(256, 64, dtype=torch.bfloat16), quant_type="nf4")
    scales = tensors[f"{OTHER}.absmax"] = 1 + torch.arange(256) / 256
    assert torch.equal(decoded_tensors(write_base(tmp_path, tensors))[OTHER][:, 0], scales.bfloat16())


def test_the_update_goes_onto_the_16_bit_values_that_training_saw(tmp_path):
    tensors, restored = packed(f"{Q}.weight", random(8, 8, dtype=torch.bfloat16), quant_type="nf4")
    base = write_base(tmp_path / "base", tensors, quantization_config=ENTRY)
    plain = write_base(tmp_path / "plain", {f"{Q}.weight": restored})
    adapter = write_adapter(tmp_path / "adapter")
    for source in (base, plain):
        adapterctl.merge(adapter, base=source, output=source.with_suffix(".out"), dtype="float32")
    torch.testing.assert_close(*(read_tensors(s.with_suffix(".out")) for s in (base, plain)), atol=0, rtol=0)


def test_a_lone_file_describes_itself(tmp_path):
    tensors, expected = packed(OTHER, random(2, 64, dtype=torch.bfloat16), quant_type="nf4")
    (write_base(tmp_path, tensors) / "config.json").unlink()
    assert torch.equal(decoded_tensors(tmp_path)[OTHER], expected)


def test_looking_at_a_quantized_base_imports_no_numeric_library(tmp_path):
    tensors, _ = packed(f"{Q}.weight", random(8, 8), quant_type="nf4", compress_statistics=True)
    base, adapter = write_base(tmp_path / "base", tensors), write_adapter(tmp_path / "adapter")
    assert not {"numpy", "torch"} & modules_imported_by("inspect", adapter, "--base", base)
    dry_run = ("merge", adapter, "--base", base, "-o", tmp_path / "out", "-n", "--quantize", "nf4")
    assert not {"numpy", "torch"} & modules_imported_by(*dry_run)


VALUES = st.recursive(
    st.none() | st.integers(-2, 70) | st.integers() | st.floats() | st.sampled_from(["nf4", "float16", "8"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.just("a"), values),
    max_leaves=3,
)
FIELDS = ["quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_offset"]


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2) | st.binary(max_size=9))
def test_any_state_is_decoded_or_refused(tmp_path_factory, change):
    tensors, _ = packed(OTHER, random(8, 16), quant_type="nf4", compress_statistics=True)
    key = f"{OTHER}.quant_state.bitsandbytes__nf4"
    state = json.loads(bytes(tensors[key].tolist()))
    text = change if isinstance(change, bytes) else json.dumps(state | change).encode()
    tensors[key] = torch.tensor(list(text), dtype=torch.uint8)
    try:
        assert decoded_tensors(write_base(tmp_path_factory.mktemp("base"), tensors))[OTHER].numel() in (
            127,
            128,
        )
    except AdapterctlError as error:
        assert error.code == "bad-quantization" and OTHER in error.message
