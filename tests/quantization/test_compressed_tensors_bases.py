"""compressed-tensors bases, against that library through transformers."""

import pytest
import torch
import transformers as tf
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.support.files import Q, read_tensors
from tests.support.models import load
from tests.support.quantized import assert_merges_like, decoded_tensors, train_on, wide_llama


def weights(bits, strategy, kind="int", **more):
    arguments = quantization.QuantizationArgs(num_bits=bits, type=kind, strategy=strategy, **more)
    return quantization.QuantizationScheme(targets=["Linear"], weights=arguments)


def preset(name):
    return quantization.preset_name_to_scheme(name, ["Linear"])


SCHEMES = {
    "int4": [weights(4, "group", group_size=32)],
    "int4-asymmetric": [weights(4, "group", group_size=16, symmetric=False)],
    "int3-asymmetric": [weights(3, "channel", symmetric=False)],
    "int2": [weights(2, "group", group_size=32)],
    "int8-packed": [weights(8, "channel")],
    "int8-one-zero-point": [weights(8, "tensor", symmetric=False)],
    "int8": [preset("W8A8")],
    "fp8-tensor": [preset("FP8")],
    "fp8-channel": [preset("FP8_DYNAMIC")],
    "fp8-block": [weights(8, "block", "float", block_structure=[40, 32])],
    "nvfp4": [preset("NVFP4A16")],
    "mxfp4": [preset("MXFP4A16")],
    "mxfp8": [preset("MXFP8A16")],
    "mixed": [
        weights(4, "group", group_size=32).model_copy(update={"targets": ["re:.*mlp.*proj"]}),
        weights(8, "channel").model_copy(update={"targets": ["re:.*attn.*proj"]}),
    ],
}


def observe(layer):
    """Sets a layer's scales from its extremes, as llm-compressor does."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = weight.shape
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": arguments.block_structure,
    }.get(arguments.strategy, (1, arguments.group_size))
    blocks = torch.nn.functional.pad(weight, (0, 0, 0, -rows % height)).reshape(
        -1, height, columns // width, width
    )
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).to(layer.weight_scale.dtype)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.01)


def save_compressed(folder, schemes, dtype):
    model = wide_llama(dtype)
    groups = {f"group_{index}": scheme.model_copy(deep=True) for index, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert any(not t.dtype.is_floating_point or t.dtype.itemsize == 1 for t in read_tensors(folder).values())
    if len(schemes) > 1:  # transformers decodes every layer by the first scheme.
        compressor.decompress_model(model)
        plain = wide_llama(dtype)
        assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
        return plain
    decoding = tf.CompressedTensorsConfig(dequantize=True)
    return load(folder, quantization_config=decoding, allow_unexpected=read_tensors(folder))


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "nvfp4"])
def test_gives_the_unmerged_models_logits(scheme, tmp_path):
    model = save_compressed(tmp_path / "base", SCHEMES[scheme], torch.float32)
    assert_merges_like(train_on(model, tmp_path / "adapter"), tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bfloat16_is_decoded_to_the_same_bits(scheme, tmp_path):
    expected = save_compressed(tmp_path, SCHEMES[scheme], torch.bfloat16).state_dict()
    torch.testing.assert_close(decoded_tensors(tmp_path), expected, atol=0, rtol=0)
    assert (
        torch.cosine_similarity(
            *(m[f"{Q}.weight"].flatten() for m in (expected, wide_llama().state_dict())), 0
        )
        > 0.8
    )
