"""Run as `-m tests.support.quantizing_libraries FOLDER`, with the heavy quantizers importable.

Leaves a folder for each case: a `base` that the format's own library packed, an `adapter` trained on it, and
`expected.safetensors`, with the unmerged model's logits and the weights as the library decodes them.
`digests.json` has what the libraries make of each `arbitrary_layer`.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.models import load, logits, lora, tiny_model
from tests.support.quantized import arbitrary_layer, digest, rewrite, save_quantized, train_on

GROUP = 32
HALF = torch.float16


def llama():
    return tiny_model("llama", HALF, hidden_size=64, intermediate_size=96)


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.data = weight
    return layer


def ranges(weight, bits, order):
    """Scales and zero points, [out, groups], for groups of columns taken in `order`."""
    groups = weight[:, order].reshape(len(weight), -1, GROUP).float()
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 2)).to(HALF)
    return scales, (-groups.amin(2) / scales).ceil().clamp(1, 2**bits - 1)


def columns_in(weight, shuffled):
    return torch.randperm(weight.shape[1]) if shuffled else torch.arange(weight.shape[1])


def submodule(package, name):
    """Without running the package's root, which imports far more than its layers need."""
    sys.modules.setdefault(package, importlib.util.module_from_spec(importlib.util.find_spec(package)))
    return importlib.import_module(f"{package}.{name}")


def tensors_of(name, layer, parts):
    return {f"{name.removesuffix('weight')}{part}": getattr(layer, part) for part in parts.split()}


def finish(folder, model, weights):
    wrapped = train_on(model, folder / "adapter", lora(target_modules=["q_proj", "o_proj", "down_proj"]))
    weights = {name: weight.contiguous() for name, weight in weights.items()}
    save_file({"logits": logits(wrapped), **weights}, folder / "expected.safetensors")


def through_transformers(folder, backend):
    """transformers loads both formats into GPTQModel's layers."""
    import transformers as tf

    config = tf.AutoConfig.from_pretrained(folder / "base")
    config.quantization_config["backend"] = backend
    model = load(folder / "base", config=config, device_map="cpu")
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "qweight")}
    with torch.no_grad():
        weights = {f"{n}.weight": m(torch.eye(m.in_features, dtype=HALF)).T for n, m in layers.items()}
    finish(folder, model, weights)


def gptq(folder, bits, shuffled=False, layout="gptq", packer="gptqmodel"):
    def convert(name, weight):
        order = columns_in(weight, shuffled)
        scales, zeros = ranges(weight, bits, order)
        groups = (order.argsort() // GROUP).int()
        if packer == "auto_gptq":
            layer = submodule(packer, "nn_modules.qlinear.qlinear_cuda").QuantLinear(
                bits, GROUP, *weight.shape[::-1], False
            )
            layer.pack(linear(weight), scales.float(), zeros, groups)
        else:
            from gptqmodel import QuantizeConfig
            from gptqmodel.nn_modules.qlinear.torch import TorchLinear
            from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

            # A row with no negative value has a zero point of 0, which borrows from its neighbour.
            weight[1], zeros[1] = weight[1].abs() / 2, 0
            layer = TorchLinear(bits, GROUP, False, shuffled, *weight.shape[::-1], register_buffers=True)
            layer.pack_original(linear(weight), scales.float(), zeros, groups)
            if layout == "gptq":
                convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
        return tensors_of(name, layer, "qweight qzeros scales g_idx")

    entry = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": shuffled, "sym": False}
    entry |= {"checkpoint_format": layout, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    save_quantized(folder / "base", llama(), convert, entry)
    through_transformers(folder, "torch")


def awq(folder):
    def convert(name, weight):
        scales, zeros = ranges(weight, 4, columns_in(weight, False))
        layer = submodule("awq", "modules.linear.gemm").WQLinear_GEMM.from_linear(
            linear(weight), 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        return tensors_of(name, layer, "qweight qzeros scales")

    entry = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    save_quantized(folder / "base", llama(), convert, entry)
    through_transformers(folder, "torch_awq")


def with_weights(weights):
    model = llama()
    model.load_state_dict(weights, strict=False)
    return model


def reordered_compressed_tensors(folder):
    """Activation ordering, which later releases of compressed-tensors no longer read."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    settings = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "actorder": "group"}
    arguments, compressor, weights = QuantizationArgs(**settings), PackedQuantizationCompressor(), {}

    def convert(name, weight):
        order = columns_in(weight, True)
        scales = weight[:, order].reshape(len(weight), -1, GROUP).abs().amax(2) / 7
        groups = (order.argsort() // GROUP).int()
        parts = compressor.compress_weight(weight, scales, arguments, g_idx=groups)
        parts |= {"weight_scale": scales, "weight_g_idx": groups}
        weights[name] = compressor.decompress_weight(parts, arguments)
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}

    entry = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": settings}}}
    save_quantized(folder / "base", llama(), convert, entry)
    finish(folder, with_weights(weights), weights)


def chatglm(folder):
    """Its makers quantize on the CPU but decode only with CUDA, so the original weights are expected."""
    weights = {}

    def convert(name, weight):
        weights[name] = weight
        inputs, outputs = weight.shape[::-1]
        layer = submodule("sat", "quantization.kernels").QuantizedLinear(
            8, weight, in_features=inputs, out_features=outputs, device="cpu"
        )
        return tensors_of(name, layer, "weight weight_scale")

    save_quantized(folder / "base", llama(), convert, None)
    rewrite(folder / "base", model_type="chatglm", quantization_bit=8)
    finish(folder, llama(), weights)


def digests():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    weights = {
        "awq-4": submodule("awq", "utils.packing_utils").dequantize_gemm(
            *arbitrary_layer("awq", 4).values(), 4, GROUP
        )
    }
    for bits in (2, 3, 4, 8):
        parts = arbitrary_layer("gptq", bits)
        layer = TorchLinear(
            bits, GROUP, False, True, len(parts["g_idx"]), parts["scales"].shape[1], register_buffers=True
        )
        layer.load_state_dict(parts)
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.post_init()
        weights[f"gptq-{bits}"] = layer.dequantize_weight()
    return {name: digest(weight.T) for name, weight in weights.items()}


CASES = {
    **{f"gptq-{bits}": (gptq, {"bits": bits}) for bits in (2, 3, 4, 8)},
    "gptq-act-order": (gptq, {"bits": 4, "shuffled": True}),
    "gptq-v2": (gptq, {"bits": 4, "layout": "gptq_v2"}),
    **{
        f"autogptq-{bits}": (gptq, {"bits": bits, "shuffled": True, "packer": "auto_gptq"}) for bits in (3, 4)
    },
    "awq": (awq, {}),
    "compressed-tensors-act-order": (reordered_compressed_tensors, {}),
    "chatglm": (chatglm, {}),
}

if __name__ == "__main__":
    Path(sys.argv[1], "digests.json").write_text(json.dumps(digests()))
    for case, (make, settings) in CASES.items():
        make(Path(sys.argv[1], case), **settings)
