"""Random adapters through every pair of dialects and back, with peft as the judge of each update."""

import itertools
import random

import numpy as np
import peft
import pytest
import torch

import adapterctl
from adapterctl.dialects.registry import READABLE, WRITABLE
from tests.dialects.test_gguf import updates_in
from tests.support.files import read_tensors, write_base
from tests.support.models import trained
from tests.support.peft_loading import delta_weights, load_strictly

DIFFUSION = ("peft", "diffusers", "kohya", "comfy")
LANGUAGE = ("peft", "mlx", "gguf")
_ATTENTION = "down_blocks.1.attentions.0.transformer_blocks.0.attn2"
# Outputs and inputs, and a kernel for a convolution.
FAMILIES = {
    "flux": {
        **{f"transformer_blocks.{n}.attn.to_{x}": (8, 8) for n in (0, 11) for x in "qkv"},
        **{f"single_transformer_blocks.3.attn.to_{x}": (8, 8) for x in "qkv"},
        "single_transformer_blocks.3.proj_mlp": (32, 8),
        "single_transformer_blocks.3.proj_out": (8, 40),
        "transformer_blocks.0.attn.to_out.0": (8, 8),
        "transformer_blocks.0.ff.net.2": (8, 32),
        "norm_out.linear": (16, 8),
    },
    "unet": {
        f"{_ATTENTION}.to_k": (8, 6),
        f"{_ATTENTION}.to_q": (8, 8),
        f"{_ATTENTION}.to_out.0": (8, 8),
        "mid_block.resnets.1.conv1": (6, 4, 3),
        "up_blocks.0.resnets.2.time_emb_proj": (6, 10),
    },
    "language": {
        f"model.layers.0.{name}_proj": shape
        for name, shape in {
            "self_attn.q": (8, 8),
            "self_attn.k": (8, 8),
            "mlp.up": (12, 8),
            "mlp.down": (8, 12),
        }.items()
    },
}
PAIRS = [
    (family, first, second)
    for family in FAMILIES
    for first, second in itertools.product(LANGUAGE if family == "language" else DIFFUSION, repeat=2)
    if first in READABLE
]


def skeleton(shapes):
    root = torch.nn.Module()
    root.prepare_inputs_for_generation = None  # peft looks for it in a CAUSAL_LM.
    for name, (outputs, inputs, *kernel) in shapes.items():
        *path, last = name.split(".")
        parent = root
        for segment in path:
            if not hasattr(parent, segment):
                parent.add_module(segment, torch.nn.Module())
            parent = getattr(parent, segment)
        parent.add_module(last, (torch.nn.Conv2d if kernel else torch.nn.Linear)(inputs, outputs, *kernel))
    return root


def random_adapter(family, seed, folder):
    """Some of the family's modules, at mixed ranks and alphas. Returns the model and peft's updates."""
    draw, model = random.Random(seed), skeleton(FAMILIES[family])
    modules = draw.sample(list(FAMILIES[family]), draw.randint(2, len(FAMILIES[family])))
    if family == "flux" and not any(name.startswith("single") for name in modules):
        modules.append("single_transformer_blocks.3.proj_out")  # Other families have all the other names.
    config = peft.LoraConfig(
        r=draw.randint(1, 4),
        lora_alpha=draw.choice([1, 2.5, 7, 16]),
        target_modules=modules,
        use_rslora=draw.random() < 0.3,
        rank_pattern={name: draw.randint(1, 5) for name in modules if draw.random() < 0.4},
        alpha_pattern={name: draw.uniform(0.3, 20) for name in modules if draw.random() < 0.4},
    )
    wrapped = trained(model, config, draw.randrange(1000))
    wrapped.save_pretrained(folder)
    return model, delta_weights(wrapped)


def assert_same_updates(model, folder, expected):
    found = delta_weights(load_strictly(model, folder))
    # Fusing q, k and v gives the ones without an update a zero one.
    zeros = {name: torch.zeros_like(update) for name, update in found.items()}
    torch.testing.assert_close(found, zeros | expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("family", "first", "second"), PAIRS)
def test_updates_survive(family, first, second, tmp_path):
    base = write_base(tmp_path / "base", model_type="qwen2") if second == "gguf" else None
    for seed in range(3):
        folder = tmp_path / str(seed)
        model, expected = random_adapter(family, f"{family} {first} {second} {seed}", folder / "0")
        route = [first, second] if second == "gguf" else [first, second, first, "peft"]
        for step, dialect in enumerate(route):
            options = {"to": dialect, "base": base, "fold_scale": seed == 2 and step == 1}
            options |= {"allow": ["unsupported-architecture"]} if "mlx" in (first, second) else {}
            options |= {"allow": ["family-assumed"]} if (family, dialect) == ("unet", "comfy") else {}
            options |= {"family": family} if family == "flux" else {}
            adapterctl.remap_keys(folder / str(step), output=folder / str(step + 1), **options)
        if second != "gguf":
            assert_same_updates(model, folder / "4", expected)
            continue
        found = updates_in(folder / "2/adapter.gguf")
        assert len(found) == len(expected)
        for name, update in expected.items():
            kind, projection = name.removesuffix("_proj").split(".")[-2:]
            own = found[f"blk.0.{'ffn' if kind == 'mlp' else 'attn'}_{projection}.weight"]
            np.testing.assert_allclose(own, update.detach(), atol=1e-5, rtol=1e-5)


def test_the_remaining_pairs_are_for_different_kinds_of_model_and_are_refused(tmp_path):
    assert {*DIFFUSION, *LANGUAGE} == set(WRITABLE)
    base = write_base(tmp_path / "base")
    for family, sources, targets in (("flux", DIFFUSION, LANGUAGE), ("language", LANGUAGE[:2], DIFFUSION)):
        random_adapter(family, 0, tmp_path / family)
        for first in sources:
            source = tmp_path / f"{family}-{first}"
            adapterctl.remap_keys(
                tmp_path / family, to=first, allow=["unsupported-architecture"], output=source
            )
            for second in targets[1:]:
                with pytest.raises(adapterctl.UnsupportedError, match="cannot be written"):
                    adapterctl.remap_keys(
                        source, to=second, base=base if second == "gguf" else None, output=tmp_path / "out"
                    )


def test_a_diffusers_header_follows_its_keys(tmp_path):
    model, expected = random_adapter("unet", 7, tmp_path / "in")
    first, second = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    adapterctl.remap_keys(tmp_path / "in", to="diffusers", output=first)
    report = adapterctl.remap_keys(first, strip_prefix="unet", output=second)
    assert not report.inputs[0].recomputed
    assert set(read_tensors(second)) == {key.removeprefix("unet.") for key in read_tensors(first)}
    adapterctl.remap_keys(second, to="peft", output=tmp_path / "out")
    assert_same_updates(model, tmp_path / "out", expected)


def test_a_training_folder_of_named_adapters_converts_either_way(tmp_path):
    made = {name: random_adapter("flux", name, tmp_path / "run" / name) for name in ("style", "subject")}
    (tmp_path / "run/optimizer.bin").write_bytes(b"state")
    adapterctl.remap_keys(tmp_path / "run", to="diffusers", output=tmp_path / "flux")
    adapterctl.remap_keys(tmp_path / "flux", to="peft", output=tmp_path / "back")
    for name, (model, expected) in made.items():
        assert (tmp_path / "flux" / name / "pytorch_lora_weights.safetensors").is_file()
        assert_same_updates(model, tmp_path / "back" / name, expected)


@pytest.mark.parametrize("dialect", DIFFUSION[1:])
def test_a_rule_on_a_diffusion_file_keeps_each_scale(dialect, tmp_path):
    model, expected = random_adapter("unet", 7, tmp_path / "in")
    adapterctl.remap_keys(
        tmp_path / "in", to=dialect, allow="family-assumed", output=tmp_path / "a.safetensors"
    )
    adapterctl.remap_keys(
        tmp_path / "a.safetensors", rename=r"attn2=attn1", output=tmp_path / "b.safetensors"
    )
    assert not any("attn2" in key for key in read_tensors(tmp_path / "b.safetensors"))
    adapterctl.remap_keys(
        tmp_path / "b.safetensors", rename=r"attn1=attn2", to="peft", output=tmp_path / "out"
    )
    assert_same_updates(model, tmp_path / "out", expected)
