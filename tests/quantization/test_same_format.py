"""Merges that stay in the base's format. The decoders that judge them are held against their libraries."""

import json

import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from safetensors.torch import save_file

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.quantization.test_compressed_tensors_bases import SCHEMES, observe, save_compressed
from tests.support.files import UP, Q, random, read_json, read_tensors, write_adapter, write_base
from tests.support.models import assert_same_logits, load, logits, lora, tiny_model
from tests.support.quantized import (
    arbitrary_layer,
    decoded_tensors,
    fp8_quantizer,
    load_quantized,
    rewrite,
    save_quantized,
    tiny_mixture,
    train_on,
    wide_llama,
)

F8 = torch.float8_e4m3fn


def same_bytes(first, second):
    return first.dtype == second.dtype and torch.equal(
        *(t.reshape(-1).view(torch.uint8) for t in (first, second))
    )


def write_lora(folder, module, weight, size):
    """Returns its update, which is `size` times as large as `weight`."""
    down, up = random(4, weight.shape[1], seed=3), random(weight.shape[0], 4, seed=4)
    up *= size * weight.float().norm() / (up @ down).norm()
    folder.mkdir(exist_ok=True)
    factors = {f"base_model.model.{module}.lora_{k}.weight": v for k, v in (("A", down), ("B", up))}
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": [module]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return up @ down


def assert_stays(folder, module=Q, sizes=(0.03, 0.7)):
    base, out, name = folder / "base", folder / "out", f"{module}.weight"
    before, stored = decoded_tensors(base)[name].float(), read_tensors(base)
    for size in sizes:
        update = write_lora(folder / "adapter", module, before, size)
        report = adapterctl.merge(folder / "adapter", base=base, output=out, quantize="same", force=True)
        written, after = read_tensors(out), decoded_tensors(out)[name].float()
        assert {n: (t.dtype, t.shape) for n, t in written.items()} == {
            n: (t.dtype, t.shape) for n, t in stored.items()
        }
        assert all(same_bytes(written[n], stored[n]) for n in stored if not n.startswith(module))
        assert read_json(out / "config.json") == read_json(base / "config.json")
        assert float(((after - before) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.04)
        noise = float((after - before - update).norm() / update.norm())
        assert report.rounding.error == pytest.approx(noise, rel=0.1, abs=0.02) and noise < 1.3 / size**0.5
        assert adapterctl.check(folder / "adapter", base=base, merged=out).ok
    return after


def assert_loads(folder, model):
    """The library's model of the output computes what the decoded weights do."""
    plain = wide_llama()
    plain.load_state_dict(decoded_tensors(folder / "out"))
    torch.testing.assert_close(logits(model).float(), logits(plain), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("format", "nested"), [("nf4", False), ("nf4", True), ("fp4", False), ("int8", False)]
)
def test_bitsandbytes(format, nested, tmp_path):
    wide_llama().save_pretrained(tmp_path / "float")
    load_quantized(tmp_path / "float", format, bnb_4bit_use_double_quant=nested).save_pretrained(
        tmp_path / "base"
    )
    assert_stays(tmp_path)
    assert_loads(tmp_path, load_quantized(tmp_path / "out"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(scheme, tmp_path):
    save_compressed(tmp_path / "base", SCHEMES[scheme], torch.float32)
    assert_stays(tmp_path)


@pytest.mark.parametrize("case", ["awq-4", "gptq-2", "gptq-3", "gptq-4", "gptq-8"])
def test_gptq_and_awq(case, tmp_path):
    method, bits = case.split("-")
    tensors = {f"{UP}.{name}": part for name, part in arbitrary_layer(method, int(bits)).items()}
    entry = {"quant_method": method, "bits": int(bits), "group_size": 32}
    write_base(tmp_path / "base", tensors | {f"{UP}.weight": None}, torch.float16, quantization_config=entry)
    assert_stays(tmp_path, UP, [0.03, 0.2])


def test_fp8_by_block(tmp_path):
    save_quantized(tmp_path / "base", wide_llama(), *fp8_quantizer((32, 32)))
    assert_stays(tmp_path)
    assert_loads(tmp_path, load(tmp_path / "out"))


def test_a_scale_that_divides(tmp_path):
    codes, scales = (random(12, 8) * 50).to(F8), torch.arange(1000.0, 1012)
    entry = {"quant_method": "fp8", "weight_scale_semantics": "inverse", "weight_scale_method": "row"}
    tensors = {f"{UP}.weight": codes, f"{UP}.weight_scale_inv": scales}
    base = write_base(tmp_path / "base", tensors, quantization_config=entry, torch_dtype="float32")
    torch.testing.assert_close(decoded_tensors(base)[f"{UP}.weight"], codes.float() / scales[:, None])
    assert_stays(tmp_path, UP, [0.5])


def test_packed_experts_are_copied_unless_a_type_is_named(tmp_path):
    convert, entry = fp8_quantizer((32, 32))
    entry["modules_to_not_convert"] = ["lm_head", "model.layers.0.self_attn"]
    base = save_quantized(
        tmp_path / "base",
        tiny_mixture("qwen3_moe"),
        lambda n, w: convert(n, w) if "experts" in n else {n: w},
        entry,
    )
    wrapped = train_on(load(base), tmp_path / "adapter", lora(target_modules=["q_proj"]))
    report = adapterctl.merge(tmp_path / "adapter", base=base, output=tmp_path / "out")
    stored, written = read_tensors(base), read_tensors(tmp_path / "out")
    assert [name for name in stored if not same_bytes(stored[name], written[name])] == [f"{Q}.weight"]
    assert report.quantization == "same"
    assert_same_logits(load(tmp_path / "out"), wrapped, 1e-4)
    assert adapterctl.check(tmp_path / "adapter", base=base, merged=tmp_path / "out").ok
    adapterctl.merge(tmp_path / "adapter", base=base, output=tmp_path / "plain", dtype="float32")
    assert "quantization_config" not in read_json(tmp_path / "plain/config.json")


def test_a_floating_point_base_has_no_format_to_keep(tmp_path):
    with pytest.raises(AdapterctlError, match="is not one"):
        adapterctl.merge(
            write_adapter(tmp_path / "a"),
            base=write_base(tmp_path / "b"),
            output=tmp_path / "out",
            quantize="same",
        )


@pytest.mark.parametrize(("setting", "tensor"), [({"smoothing": 2}, "bias"), ({}, "pre_quant_scale")])
def test_what_is_not_understood_stops_only_a_writer_of_weights(setting, tensor, tmp_path):
    convert, entry = fp8_quantizer((32, 32))
    base = save_quantized(tmp_path / "base", wide_llama(), convert, entry | setting)
    rewrite(base, read_tensors(base) | {f"{Q}.{tensor}": torch.ones(32)})
    write_lora(tmp_path / "adapter", Q, decoded_tensors(base)[f"{Q}.weight"], 0.1)
    with pytest.raises(AdapterctlError) as caught:
        adapterctl.merge(tmp_path / "adapter", base=base, output=tmp_path / "out")
    assert caught.value.code == "quantized-base"
    assert adapterctl.check(tmp_path / "adapter", base=base).ok


@pytest.mark.parametrize(("named", "fits"), [("org/Model-AWQ", True), (None, True), ("org/Model", False)])
def test_awq_takes_only_an_adapter_that_was_trained_on_it(named, fits, tmp_path, cli):
    tensors = {f"{UP}.{name}": part for name, part in arbitrary_layer("awq", 4).items()}
    base = write_base(
        tmp_path / "base", tensors | {f"{UP}.weight": None}, quantization_config={"quant_method": "awq"}
    )
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=named)
    run = cli("merge", adapter, "--base", base, "-o", tmp_path / "out", "--json")
    assert (run.status == 0) == fits and ("rescaled" in run.out) != fits


def test_shapes_need_no_decoder(tmp_path):
    def convert(name, weight):
        module = name.removesuffix("weight")
        return {f"{module}W_q": torch.ones(weight.numel() // 128, 64).byte(), f"{module}zero": torch.ones(3)}

    base = save_quantized(tmp_path / "base", wide_llama(), convert, {"quant_method": "hqq"})
    train_on(wide_llama(), tmp_path / "adapter")
    assert adapterctl.check(tmp_path / "adapter", base=base).ok
    adapterctl.inspect(tmp_path / "adapter", base=base)
    adapterctl.remap_keys(tmp_path / "adapter", base=base, to="mlx", output=tmp_path / "mlx")
    write_lora(tmp_path / "other", Q, torch.ones(8, 8), 1)
    assert not adapterctl.check(tmp_path / "other", base=base).ok


@pytest.mark.parametrize("scheme", ["int4", "int4-asymmetric", "int8-packed", "fp8-block"])
def test_dense_weights_are_rounded_as_the_library_does_when_it_runs(scheme, tmp_path):
    model, base = wide_llama(torch.bfloat16), tmp_path / "base"
    config = quantization.QuantizationConfig(config_groups={"all": SCHEMES[scheme][0]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            observe(layer)
    model.save_pretrained(base)
    rewrite(
        base,
        quantization_config=config.model_dump(mode="json")
        | {"format": "dense", "quantization_status": "frozen"},
    )
    layer = model.get_submodule(Q)
    expected = fake_quantize(
        layer.weight, layer.weight_scale, layer.weight_zero_point, layer.quantization_scheme.weights
    )
    assert torch.equal(decoded_tensors(base)[f"{Q}.weight"], expected)
    assert_stays(tmp_path, sizes=[0.1])


def test_mxfp4_experts(tmp_path):
    base, name = tmp_path / "base", "model.layers.0.mlp.experts.down_proj"
    model = tiny_mixture("gpt_oss")
    model.save_pretrained(base)
    tensors = read_tensors(base)
    experts, inputs, outputs = tensors.pop(name).shape
    tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
    tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32)).byte()
    rewrite(base, tensors, quantization_config={"quant_method": "mxfp4"})
    train_on(
        model, tmp_path / "adapter", lora(target_modules=[], target_parameters=["experts.down_proj"]), 0.03
    )
    for flags in ({"output": tmp_path / "exact"}, {"output": tmp_path / "out", "quantize": "same"}):
        adapterctl.merge(tmp_path / "adapter", base=base, **flags)
    before, exact, after = (decoded_tensors(tmp_path / own)[name] for own in ("base", "exact", "out"))
    assert read_tensors(tmp_path / "out").keys() == tensors.keys()
    share = ((after - before) * (exact - before)).sum() / (exact - before).square().sum()
    assert float(share) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
@pytest.mark.parametrize("is_in_config", [True, False])
def test_modelopt(algorithm, is_in_config, tmp_path):
    """Its NVFP4 has compressed-tensors' codes and scales, and multiplies where that library divides."""
    scheme = SCHEMES["nvfp4" if algorithm == "NVFP4" else "fp8-tensor"]
    expected = save_compressed(base := tmp_path / "base", scheme, torch.bfloat16).state_dict()[f"{Q}.weight"]
    tensors = {
        name.replace("_packed", "").replace("global_scale", "scale_2"): 1 / tensor
        if "global" in name
        else tensor
        for name, tensor in read_tensors(base).items()
    }
    settings = {"quant_algo": algorithm, "group_size": 16, "exclude_modules": ["lm_head"]}
    rewrite(
        base, tensors, quantization_config=settings | {"quant_method": "modelopt"} if is_in_config else None
    )
    (base / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    torch.testing.assert_close(decoded_tensors(base)[f"{Q}.weight"], expected)
    assert_stays(tmp_path, sizes=[0.2])
    adapterctl.merge(tmp_path / "adapter", base=base, output=tmp_path / "plain")
    assert (tmp_path / "out/hf_quant_config.json").exists() and not (
        tmp_path / "plain/hf_quant_config.json"
    ).exists()


@pytest.mark.parametrize(("architecture", "engine"), [("gpt2", "stream"), ("llama", "model")])
def test_transposed_layers_and_the_model_engine(architecture, engine, tmp_path):
    (wide_llama() if architecture == "llama" else tiny_model("gpt2")).save_pretrained(tmp_path / "float")
    load_quantized(tmp_path / "float", "int8").save_pretrained(base := tmp_path / "base")
    train_on(load(tmp_path / "float"), tmp_path / "adapter")
    for flags in ({"output": tmp_path / "exact"}, {"output": tmp_path / "out", "quantize": "same"}):
        adapterctl.merge(tmp_path / "adapter", base=base, engine=engine, **flags)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(base).keys()
    torch.testing.assert_close(
        decoded_tensors(tmp_path / "out"), read_tensors(tmp_path / "exact"), atol=0.005, rtol=0
    )


def test_an_mlx_base_with_folded_multipliers_takes_no_peft_adapter(tmp_path):
    base = write_base(tmp_path / "base", model_type="falcon_h1", quantization={"group_size": 32, "bits": 4})
    with pytest.raises(AdapterctlError, match="rescaled"):
        adapterctl.merge(write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out")
