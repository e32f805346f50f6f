"""`--scale`, and globs that match the names in reports."""

import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.support.files import random, read_tensors

STEM = "lora_unet_double_blocks_0_img_attn_qkv"
WEIGHT = "double_blocks.0.img_attn.qkv.weight"
KINDS = {
    "lora": {"lora_down.weight": random(2, 8), "lora_up.weight": random(24, 2), "alpha": torch.tensor(1.0)},
    "lokr": {"lokr_w1": random(4, 2), "lokr_w2": random(6, 4)},
    "dense": {"diff": random(24, 8)},
}
DELTAS = {
    "lora": random(24, 2) @ random(2, 8) / 2,
    "lokr": torch.kron(random(4, 2), random(6, 4)),
    "dense": random(24, 8),
}


def write(tmp_path, tensors):
    save_file({f"{STEM}.{ending}": tensor for ending, tensor in tensors.items()}, tmp_path / "a.safetensors")
    save_file({WEIGHT: torch.zeros(24, 8)}, tmp_path / "base.safetensors")
    return tmp_path / "a.safetensors"


def merge(path, **flags):
    output = path.with_name("merged.safetensors")
    adapterctl.merge(path, base=path.with_name("base.safetensors"), output=output, **flags)
    return read_tensors(output)[WEIGHT]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ({"scale": "lora_unet_double*=0.5"}, [0.5, 0.5, 0.5]),
        ({"scale": ["*=2", "*.to_k=0", "*.to_v.*=-1"]}, [2, 0, -1]),
        ({"exclude": "transformer.*.to_k"}, [1, 0, 1]),
        ({"include": "*to_q", "scale": {"*": 3}}, [3, 0, 0]),
    ],
)
def test_globs_reach_the_parts_of_a_fused_weight(tmp_path, kind, flags, weights):
    path = write(tmp_path, KINDS[kind])
    expected = DELTAS[kind] * torch.tensor(weights).repeat_interleave(8)[:, None]
    torch.testing.assert_close(merge(path, **flags), expected)
    if kind != "lokr" or len(set(weights)) == 1:
        adapterctl.remap_keys(path, output=tmp_path / "b.safetensors", **flags)
        torch.testing.assert_close(merge(tmp_path / "b.safetensors", force=True), expected)


@pytest.mark.parametrize(
    ("scale", "code"),
    [
        ("*none*=2", "unused-pattern"),
        ("*", "usage"),
        ("*=nan", "usage"),
        ("=2", "usage"),
        ("*=2", "not-additive"),
    ],
)
def test_refusals(tmp_path, scale, code):
    path = write(tmp_path, KINDS["lora"] | {"dora_scale": random(24, 1)})
    with pytest.raises(AdapterctlError) as caught:
        merge(path, scale=scale)
    assert caught.value.code == code
