"""`check --for comfy`, and what is written for ComfyUI, against ComfyUI's own loader on a small Flux."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import adapterctl
from tests.support import denoisers
from tests.support.judges import ask_comfy
from tests.support.trainers import SPELLINGS, save_lora
from tests.support.verdicts import assert_agreed

pytestmark = pytest.mark.interop
_SIZES = {
    "in_channels": 1,
    "out_channels": 1,
    "patch_size": 2,
    "hidden_size": 16,
    "num_heads": 2,
    "mlp_ratio": 4,
    "depth": 2,
    "depth_single_blocks": 1,
    "axes_dim": [2, 2, 4],
    "theta": 10000,
    "qkv_bias": True,
}


def flatten(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.fixture(scope="module")
def patch(tmp_path_factory):
    """A function from a LoRA's file to the weights that ComfyUI computes with."""
    folder, weights = tmp_path_factory.mktemp("comfy"), denoisers.single_file("flux")
    save_file(weights, folder / "base.safetensors")
    sizes = _SIZES | {
        "context_in_dim": weights["txt_in.weight"].shape[1],
        "vec_in_dim": weights["vector_in.in_layer.weight"].shape[1],
        "guidance_embed": "guidance_in.in_layer.weight" in weights,
    }
    with ask_comfy() as ask:

        def run(lora):
            ask("patch", folder / "base.safetensors", sizes, lora, folder / "patched.safetensors")
            return {name: one.clone() for name, one in load_file(folder / "patched.safetensors").items()}

        yield run


def judge(patch, file, tuned):
    plain = flatten(denoisers.pipeline("flux").transformer.state_dict())
    run = lambda: flatten(denoisers.convert("flux", patch(file)))  # noqa: E731
    assert_agreed("comfy", file, None, run, flatten(tuned), plain, tolerance=1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_check_agrees_on_each_trainers_file_and_passes_its_conversion(patch, spelling, tmp_path):
    file, tuned = save_lora("flux", spelling, tmp_path)
    judge(patch, file, tuned)
    adapterctl.remap_keys(file, to="comfy", output=tmp_path / "out.safetensors")
    assert adapterctl.check(tmp_path / "out.safetensors", for_="comfy", strict=True).ok
    judge(patch, tmp_path / "out.safetensors", tuned)


def test_an_alpha_of_zero_has_no_effect(patch, tmp_path):
    file, tuned = save_lora("flux", "sd-scripts", tmp_path)
    tensors = {k: v * 0 if k.endswith(".alpha") else v / 2**0.5 for k, v in load_file(file).items()}
    save_file(tensors, tmp_path / "zero.safetensors")
    torch.testing.assert_close(patch(tmp_path / "zero.safetensors"), denoisers.single_file("flux"))
    judge(patch, tmp_path / "zero.safetensors", tuned)
    adapterctl.remap_keys(tmp_path / "zero.safetensors", to="comfy", output=tmp_path / "out.safetensors")
    assert adapterctl.check(tmp_path / "out.safetensors", for_="comfy", strict=True).ok
    judge(patch, tmp_path / "out.safetensors", tuned)


@pytest.mark.parametrize("modules", [("img_in", "single_blocks.0.linear2"), ("single_blocks.0.linear2",)])
def test_a_control_lora_is_read_if_comfyui_knows_it_for_one(patch, modules, tmp_path):
    torch.manual_seed(0)
    tuned, norm = dict(denoisers.single_file("flux")), "single_blocks.0.norm.key_norm.scale"
    tuned[norm] = tuned[norm] + 1
    tensors = {norm: tuned[norm]}
    for module in modules:
        rows, columns = tuned[f"{module}.weight"].shape
        a, b, bias = torch.randn(2, columns), torch.randn(rows, 2), torch.randn(rows)
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b, f"{module}.lora_B.bias": bias}
        tuned[f"{module}.weight"] = tuned[f"{module}.weight"] + b @ a
        tuned[f"{module}.bias"] = tuned[f"{module}.bias"] + bias
    save_file(tensors, tmp_path / "control.safetensors")
    judge(patch, tmp_path / "control.safetensors", denoisers.convert("flux", tuned))
