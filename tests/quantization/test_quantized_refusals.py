"""Codes and scales never reach a float model, and damage is named."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.support.files import UP, read_json, read_tensors, write_adapter, write_base
from tests.support.quantized import decoded_tensors

I8, U8, I32, F8, F16 = torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float16


def layer(**parts):
    """Tensors in the place of a weight that the adapter does not touch."""
    made = {f"{UP}.{name}": torch.ones(shape).to(dtype) for name, (dtype, *shape) in parts.items()}
    return {f"{UP}.weight": None} | made


def entry(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


GPTQ = {"qweight": (I32, 4, 8), "qzeros": (I32, 2, 1), "scales": (F16, 2, 8)}
AWQ = {"qweight": (I32, 32, 1), "qzeros": (I32, 2, 1), "scales": (F16, 2, 8)}
BY_ROW = {"weight": (I8, 12, 8), "weight_scale": (F16, 12)}
ASYMMETRIC = {"config_groups": {"a": {"weights": {"num_bits": 8, "symmetric": False}}}}
UNKNOWN = {
    "hqq": ({}, entry("hqq")),
    "an unnamed method": ({}, {"quantization_config": "4 bits"}),
    "aqlm": ({}, {"text_config": entry("aqlm")}),
    "up_proj.weight (float8_e4m3fn)": (layer(weight=(F8, 12, 8)), entry("fp8")),
    "no config that says how": (layer(weight=(F8, 12, 8), weight_scale_inv=(F16, 1, 1)), {}),
    "up_proj.weight (int8)": (layer(weight=(I8, 12, 8)), entry("bitsandbytes")),
    "up_proj.weight (uint32)": (layer(weight=(torch.uint32, 12, 1), scales=(F16, 12, 1)), {}),
    "weight_scale_inv (float16)": (layer(weight=(F16, 12, 8), weight_scale_inv=(F16, 1, 1)), entry("fp8")),
    "weight.absmax": (layer(**{"weight": (F16, 24, 1), "weight.absmax": (F16, 2)}), entry("bitsandbytes")),
    "qweight (int32)": (layer(**GPTQ), {}),
    "marlin": (layer(**GPTQ), entry("gptq", checkpoint_format="marlin")),
    "rotated": (layer(**GPTQ), entry("gptq", rotation="hadamard")),
    "gemv": (layer(**AWQ), entry("awq", version="GEMV")),
    "scaled activations": (layer(**AWQ, **{"act.scales": (F16, 8)}), entry("awq")),
    "tiled int8": (layer(weight=(I8, 12, 8), SCB=(F16, 12), weight_format=(U8,)), entry("bitsandbytes")),
    "marlin-24": (layer(**BY_ROW), entry("compressed-tensors", format="marlin-24")),
    "sparse-bitmask": ({}, entry("compressed-tensors", sparsity_config={"format": "sparse-bitmask"})),
    "transform_config": (layer(**BY_ROW), entry("compressed-tensors", transform_config={"a": {}})),
    "ChatGLM's int4": (layer(**BY_ROW), {"model_type": "chatglm", "quantization_bit": 4}),
}
DAMAGED = {
    "qzeros is missing": (layer(qweight=(I32, 4, 8)), entry("gptq")),
    "g_idx is missing": (layer(**GPTQ), entry("gptq", desc_act="true")),
    "weight is stored beside": (layer(**GPTQ, weight=(F16, 8, 32)), entry("gptq")),
    "no scale": (layer(**GPTQ) | {f"{UP}.g_idx": torch.arange(32, dtype=I32)}, entry("gptq")),
    "SCB has the shape [8], not [12, 1]": (layer(weight=(I8, 12, 8), SCB=(F16, 8)), entry("bitsandbytes")),
    "weight_scale_inv has the shape [5, 1]": (
        layer(weight=(F8, 12, 8), weight_scale_inv=(F16, 5, 1)),
        entry("fp8"),
    ),
    "zero_point is missing": (layer(**BY_ROW), entry("compressed-tensors", **ASYMMETRIC)),
    "weight is float16": (layer(weight=(F16, 12, 8), weight_scale=(F16, 1)), entry("compressed-tensors")),
}


@pytest.mark.parametrize("words", [*UNKNOWN, *DAMAGED])
def test_is_refused_by_name(words, tmp_path, cli):
    tensors, config = (UNKNOWN | DAMAGED)[words]
    base = write_base(tmp_path / "base", tensors, **config)
    flags = ("--base", base, "-o", tmp_path / "out", "--dtype", "float16", "--json")
    run = cli("merge", write_adapter(tmp_path / "adapter"), *flags)
    assert run.status == 1 and words in run.out
    assert run.json["error"]["code"] == ("quantized-base" if words in UNKNOWN else "bad-quantization")
    assert not (tmp_path / "out").exists()


def test_masks_ids_and_learned_scales_are_not_quantization(tmp_path):
    tensors = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=U8),
        "embeddings.position_ids": torch.arange(4)[None],
        "logit_scale": torch.ones(()),
        "h.0.norm.scale": torch.ones(8),
    }
    assert decoded_tensors(write_base(tmp_path, tensors)).keys() >= tensors.keys()


def test_an_entry_left_over_from_quantization_is_dropped(tmp_path):
    base = write_base(tmp_path / "base", quantization_config={"load_in_4bit": True})
    report = adapterctl.merge(write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out")
    assert "quantization_config" not in read_json(tmp_path / "out/config.json")
    assert report.base_quantization is None and "no weight is quantized" in " ".join(report.notes)


def test_an_early_gptq_model_loses_its_settings_file_and_added_biases(tmp_path):
    base = write_base(tmp_path / "base", layer(**GPTQ) | {f"{UP}.bias": torch.zeros(8)})
    (base / "quantize_config.json").write_text('{"bits": "4", "group_size": "16"}', "utf-16")
    report = adapterctl.merge(
        write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out", dtype="float16"
    )
    assert report.base_quantization == "gptq" and "quantize_config.json" in report.left_out_files
    assert not (tmp_path / "out/quantize_config.json").exists()
    assert [name for name in read_tensors(tmp_path / "out") if UP in name] == [f"{UP}.weight"]


SOUND = [
    (GPTQ | {"g_idx": (I32, 32)}, "gptq"),
    (AWQ, "awq"),
    ({"weight": (F8, 4, 8), "weight_scale_inv": (F16, 2, 2)}, "fp8"),
    ({"weight": (F8, 4, 8), "weight_scale": (F16, 4, 1)}, "fbgemm_fp8"),
    ({"w_blocks": (U8, 2, 4, 1, 16), "w_scales": (U8, 2, 4, 1)}, "mxfp4"),
    ({"weight": (I8, 4, 8), "SCB": (F16, 4)}, "bitsandbytes"),
    (BY_ROW | {"weight_zero_point": (I8, 12)}, "compressed-tensors"),
    (
        {"weight_packed": (I32, 1, 1), "weight_shape": (I32, 2), "weight_scale": (F16, 1)},
        "compressed-tensors",
    ),
]
TENSORS = st.builds(
    lambda dtype, shape: (dtype, *shape),
    st.sampled_from([I8, U8, I32, F8, F16]),
    st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 32]), max_size=3),
)
VALUES = st.recursive(
    st.none() | st.integers(-1, 8) | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(["weights", "num_bits", "group_size", "format"]), values)
    ),
    max_leaves=4,
)
FIELDS = st.sampled_from(["group_size", "weight_block_size", "config_groups", "sparsity_config", "version"])


@pytest.mark.parametrize(("parts", "method"), SOUND)
@given(data=st.data())
def test_any_shapes_and_settings_are_decoded_or_refused(parts, method, tmp_path_factory, data):
    changes = data.draw(st.dictionaries(st.sampled_from(list(parts)), TENSORS, max_size=2))
    settings = ASYMMETRIC | data.draw(st.dictionaries(FIELDS, VALUES, max_size=2))
    base = write_base(tmp_path_factory.mktemp("base"), layer(**parts | changes), **entry(method, **settings))
    try:
        assert all(tensor.dtype.itemsize > 1 for tensor in decoded_tensors(base).values())
    except AdapterctlError as error:
        assert error.code in ("bad-quantization", "quantized-base")
