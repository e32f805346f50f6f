"""`resize` and `combine` give a diffusion file back under its own keys. diffusers judges them."""

import json

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import adapterctl
from tests.support import diffusion as tiny
from tests.support.files import random, read_tensors


def factors(stems, endings, rank=4, alpha=None, seed=0, dtype=torch.float32):
    """`stems` gives each module's rows and columns."""
    tensors = {}
    for number, (stem, (rows, columns)) in enumerate(stems.items(), 10 * seed):
        tensors[f"{stem}.{endings[0]}"] = random(rank, columns, seed=number, dtype=dtype) / 4
        tensors[f"{stem}.{endings[1]}"] = random(rows, rank, seed=number + 5, dtype=dtype) / 4
        if alpha:
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    return tensors


PEFT, KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
CASES = {
    "Flux2": (
        {
            "diffusion_model.double_blocks.0.img_attn.qkv": (48, 16),
            "diffusion_model.double_blocks.0.txt_attn.qkv": (48, 16),
            "diffusion_model.double_blocks.0.img_attn.proj": (16, 16),
            "diffusion_model.single_blocks.0.linear2": (16, 64),
        },
        PEFT,
        None,
    ),
    "LTX2": ({"diffusion_model.transformer_blocks.0.attn1.to_q": (16, 16)}, PEFT, None),
    "HunyuanVideo": ({"diffusion_model.double_blocks.0.img_attn_qkv": (48, 16)}, PEFT, None),
    "QwenImage": ({"lora_unet_transformer_blocks_0_attn_to_q": (16, 16)}, KOHYA, 2.0),
    "Flux": ({"lora_unet_double_blocks_0_img_attn_qkv": (48, 16)}, KOHYA, 2.0),
}


def updates_in_diffusers(family, path):
    state = getattr(diffusers.loaders, f"{family}LoraLoaderMixin").lora_state_dict(read_tensors(path))
    ups = [key for key in state if key.endswith("lora_B.weight")]
    assert ups
    return {key: state[key].float() @ state[key.replace("lora_B", "lora_A")].float() for key in ups}


@pytest.mark.parametrize("family", CASES)
def test_diffusers_reads_the_result_as_it_read_the_inputs(tmp_path, family):
    stems, endings, alpha = CASES[family]
    a, b, both, small = (tmp_path / f"{name}.safetensors" for name in ("a", "b", "both", "small"))
    save_file(factors(stems, endings, alpha=alpha), a)
    save_file(factors(stems, endings, alpha=alpha, seed=1), b)
    first, second = (updates_in_diffusers(family, path) for path in (a, b))

    adapterctl.combine([a, (b, 0.5)], output=both)
    assert read_tensors(both).keys() == read_tensors(a).keys()
    expected = {key: first[key] + 0.5 * second[key] for key in first}
    torch.testing.assert_close(updates_in_diffusers(family, both), expected)

    adapterctl.combine([a, a], output=both, force=True)
    adapterctl.resize(both, rank=4, output=small)
    assert {key: t.shape for key, t in read_tensors(small).items()} == {
        key: t.shape for key, t in read_tensors(a).items()
    }
    torch.testing.assert_close(updates_in_diffusers(family, small), {key: 2 * first[key] for key in first})


def test_onetrainers_attention_only_file_keeps_its_names(tmp_path):
    tensors = factors({"lora_transformer_transformer_blocks_0_attn_to_q": (16, 16)}, KOHYA, alpha=2.0)
    save_file(tensors, tmp_path / "a.safetensors")
    adapterctl.resize(tmp_path / "a.safetensors", rank=2, output=tmp_path / "small.safetensors")
    assert read_tensors(tmp_path / "small.safetensors").keys() == tensors.keys()


@pytest.mark.parametrize("to", [None, "kohya"])
def test_a_fused_weight_is_resized_whole_in_its_own_dtype(tmp_path, to):
    stems = {
        "lora_unet_double_blocks_0_img_attn_qkv": (48, 16),
        "lora_unet_single_blocks_0_linear1": (112, 16),
    }
    tensors = factors(stems, KOHYA, rank=8, alpha=4.0, dtype=torch.float16)
    words = json.dumps({"photos": {"ohwx": 12}})
    header = {"ss_tag_frequency": words, "ss_network_dim": "8", "sshs_model_hash": "stale"}
    save_file(tensors, tmp_path / "a.safetensors", header)
    adapterctl.resize(tmp_path / "a.safetensors", rank=4, to=to, output=tmp_path / "small.safetensors")
    small = read_tensors(tmp_path / "small.safetensors")
    for stem in stems:
        down, up = (small[f"{stem}.{ending}"] for ending in KOHYA)
        assert (len(down), down.dtype, up.dtype) == (4, torch.float16, torch.float16)
        u, s, vt = torch.linalg.svd(
            tensors[f"{stem}.{KOHYA[1]}"].float() @ tensors[f"{stem}.{KOHYA[0]}"].float()
        )
        best = (u[:, :4] * s[:4]) @ vt[:4] / 2
        torch.testing.assert_close(
            up.float() @ down.float() * small[f"{stem}.alpha"] / 4, best, atol=2e-3, rtol=0
        )
    with safe_open(tmp_path / "small.safetensors", "pt") as file:
        written = file.metadata()
    assert written["ss_network_dim"] == "4" and "sshs_model_hash" not in written
    assert json.loads(written["ss_tag_frequency"]) == {"dataset": {"ohwx": 12}}


@pytest.mark.parametrize("dialect", ["diffusers", "kohya"])
def test_mixed_ranks_reach_a_pipeline_at_their_own_scales(tmp_path, dialect):
    pipe = tiny.pipeline("sd")
    path = tiny.save_lora(
        pipe, tiny.train(pipe, lambda name: "mid_block" in name or "text" in name), tmp_path / "a"
    )
    adapterctl.remap_keys(path, to=dialect, output=tmp_path / "b")
    adapterctl.resize(tmp_path / "b", rank=3, output=tmp_path / "c")
    tiny.assert_same_output(tiny.with_lora("sd", tmp_path / "c"), pipe)
