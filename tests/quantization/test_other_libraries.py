"""MLX's and ComfyUI's formats, against those libraries."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from tests.quantization.test_same_format import assert_stays
from tests.support.files import random, read_json, read_tensors
from tests.support.quantized import decoded_tensors, rewrite, tiny_mixture, wide_llama
from tests.support.runtimes import CACHE, mlx_logits, mlx_python

pytestmark = pytest.mark.interop
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])

_MLX_QUANTIZE = """
import sys
from pathlib import Path
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
source, target, mode, bits, size = sys.argv[1:]
own = lambda path, module: {"bits": 8, "group_size": 32} if "v_proj" in path else True
model, config = quantize_model(*load_model(Path(source)), int(size), int(bits), mode, quant_predicate=own)
save_model(target, model)
save_config(config, Path(target, "config.json"))
"""
_MLX_LOGITS = """
import json, sys
import mlx.core as mx
from pathlib import Path
from mlx_lm.utils import load_model
tokens = mx.array(json.loads(sys.argv[1]))
print(json.dumps([load_model(Path(one))[0](tokens).tolist() for one in sys.argv[2:]]))
"""


@pytest.mark.parametrize(
    "case", ["affine 4 64", "affine 3 32", "affine 6 32", "mxfp4 4 32", "mxfp8 8 32", "nvfp4 4 16"]
)
def test_mlx(case, tmp_path):
    wide_llama().save_pretrained(tmp_path / "float")
    mlx_python("-c", _MLX_QUANTIZE, tmp_path / "float", tmp_path / "base", *case.split())
    assert_stays(tmp_path)
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "plain")
    folders = [tmp_path / name for name in ("base", "out", "plain")]
    found = json.loads(mlx_python("-c", _MLX_LOGITS, json.dumps(TOKENS.tolist()), *folders))
    for folder, own in zip(folders, found, strict=True):
        model = wide_llama()
        model.load_state_dict(decoded_tensors(folder))
        torch.testing.assert_close(torch.tensor(own), model(TOKENS).logits.detach(), atol=2e-3, rtol=0)
    assert not any("quantization" in key for key in read_json(tmp_path / "plain/config.json"))


@pytest.fixture(scope="module")
def kitchen_path():
    site = CACHE / "comfy-kitchen"
    if not (site / ".ready").exists():
        install = ["install", "--quiet", "--no-deps", "--upgrade", "--target", site, "comfy-kitchen==0.2.44"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        (site / ".ready").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield


@pytest.mark.parametrize("case", ["int8", "rows", "rotated", "nvfp4", "mxfp8"])
def test_comfy(case, kitchen_path, tmp_path):
    from comfy_kitchen.backends.eager import quantization as kitchen

    weight, layer = random(288, 512) / 20, {"format": case if "fp" in case else "int8_tensorwise"}
    if case == "nvfp4":
        overall = weight.abs().max() / 448 / 6
        parts = (*kitchen.quantize_nvfp4(weight, overall), overall)
    elif case == "rotated":
        parts, layer["convrot"] = kitchen.quantize_int8_convrot_weight(weight, 256), True
    else:
        kind = {"int8": "int8_tensorwise", "rows": "int8_rowwise"}.get(case, case)
        parts = getattr(kitchen, f"quantize_{kind}")(weight)
    decode = {
        "nvfp4": lambda codes, scales, whole: kitchen.dequantize_nvfp4(codes, whole, scales, torch.float32),
        "mxfp8": lambda *own: kitchen.dequantize_mxfp8(*own, torch.float32),
        "rotated": lambda *own: kitchen.dequantize_int8_convrot_weight(*own, 256),
    }.get(case, kitchen.dequantize_int8_simple)
    module, stem = "model.diffusion_model.blocks.0.self_attn.q", "lora_unet_blocks_0_self_attn_q"
    names = [f"{module}.weight{end}" for end in ("", "_scale", "_scale_2")][: len(parts)]
    tensors = dict(zip(names, parts, strict=True)) | {f"{module}.bias": random(288)}
    tensors[f"{module}.comfy_quant"] = torch.tensor(list(json.dumps(layer).encode())).byte()
    base, lora, out = (tmp_path / f"{name}.safetensors" for name in ("base", "lora", "out"))
    save_file(tensors, base)
    down, up, before = random(4, 512) / 30, random(288, 4, seed=1) / 30, decode(*parts)
    save_file({f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}, lora)
    adapterctl.merge(lora, base=base, output=out)
    torch.testing.assert_close(read_tensors(out)[names[0]], before + up @ down)
    adapterctl.merge(lora, base=base, output=out, quantize="same", force=True)
    written = read_tensors(out)
    change = decode(*map(written.get, names)) - before
    assert written.keys() == tensors.keys() and change.norm() < 4 * (up @ down).norm()
    assert float((change * (up @ down)).sum() / (up @ down).square().sum()) == pytest.approx(1, abs=0.03)
    assert adapterctl.check(lora, base=base, merged=out).ok


_MLX_TRAIN = """
import json, sys
import mlx.core as mx
from pathlib import Path
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
model, settings = load_model(Path(sys.argv[1]))[0], {"rank": 2, "scale": 2.0, "dropout": 0.0}
settings["keys"] = sys.argv[3:]
model.freeze()
linear_to_lora_layers(model, 1, settings)
trained = {name: mx.random.normal(one.shape) / 10 for name, one in tree_flatten(model.trainable_parameters())}
Path(sys.argv[2]).mkdir()
mx.save_safetensors(sys.argv[2] + "/adapters.safetensors", trained)
config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": settings}
Path(sys.argv[2], "adapter_config.json").write_text(json.dumps(config))
"""


def test_an_mlx_adapter_on_its_quantized_mixture(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tiny_mixture("qwen3_moe").save_pretrained(tmp_path / "float")
    rewrite(tmp_path / "float", rope_theta=1e4, num_experts=3)
    mlx_python("-c", _MLX_QUANTIZE, tmp_path / "float", base, "affine", 8, 32)
    mlx_python("-c", _MLX_TRAIN, base, adapter, "self_attn.q_proj")
    adapterctl.merge(adapter, base=base, output=tmp_path / "plain")
    adapterctl.merge(adapter, base=base, output=tmp_path / "same", quantize="same")
    found = mlx_python(
        "-c", _MLX_LOGITS, json.dumps(TOKENS.tolist()), base, tmp_path / "plain", tmp_path / "same"
    )
    unmerged = mlx_logits(base, adapter, TOKENS)
    before, plain, same = ((one - unmerged).norm() for one in torch.tensor(json.loads(found)))
    assert plain < before / 100 and same < before / 5
