"""A family that is defined outside the package works once it is registered."""

import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from adapterctl.architectures.diffusion.family import Denoiser
from adapterctl.architectures.diffusion.registry import list_denoisers
from adapterctl.architectures.diffusion.rules import fuse, nest, rename, swap
from tests.support.files import random, read_tensors

ROWS = {"mix": 24, "out": 8, "gate": 16}


@pytest.fixture
def deltas(tmp_path):
    """Registers the family, and writes a kohya file for it."""
    rules = [fuse("mix", "to_q", "to_kv", shares=(1, 2)), rename("out", "to_out"), swap("gate", "norm")]
    list_denoisers().append(
        Denoiser("Toy", nest("core_blocks.*", "toy_blocks.*", rules), name="toy", classes="Toy")
    )
    tensors, deltas = {}, {}
    for seed, (name, rows) in enumerate(ROWS.items()):
        a, b = random(2, 8, seed=seed), random(rows, 2, seed=seed + 5)
        stem = f"lora_unet_core_blocks_3_{name}"
        tensors |= {f"{stem}.lora_down.weight": a, f"{stem}.lora_up.weight": b}
        deltas[name] = b @ a
    save_file(tensors, tmp_path / "toy.safetensors")
    yield deltas
    list_denoisers().pop()


def test_its_rules_run_both_ways(deltas, tmp_path):
    there, back = tmp_path / "there.safetensors", tmp_path / "back.safetensors"
    adapterctl.remap_keys(tmp_path / "toy.safetensors", to="diffusers", output=there)
    adapterctl.remap_keys(there, to="comfy", output=back)

    tensors = read_tensors(there)
    mix, gate = deltas["mix"], deltas["gate"]
    for name, delta in {
        "to_q": mix[:8],
        "to_kv": mix[8:],
        "to_out": deltas["out"],
        "norm": gate.roll(8, 0),
    }.items():
        stem = f"transformer.toy_blocks.3.{name}"
        torch.testing.assert_close(tensors[f"{stem}.lora_B.weight"] @ tensors[f"{stem}.lora_A.weight"], delta)
    tensors = read_tensors(back)
    for name, delta in deltas.items():
        stem = f"diffusion_model.core_blocks.3.{name}"
        torch.testing.assert_close(
            tensors[f"{stem}.lora_up.weight"] @ tensors[f"{stem}.lora_down.weight"], delta
        )


def test_it_merges_into_a_model_with_its_native_names(deltas, tmp_path):
    base = {f"core_blocks.3.{name}.weight": random(rows, 8) for name, rows in ROWS.items()}
    save_file(base, tmp_path / "base.safetensors")
    output = tmp_path / "merged.safetensors"
    adapterctl.merge(tmp_path / "toy.safetensors", base=tmp_path / "base.safetensors", output=output)
    expected = {key: weight + deltas[key.split(".")[2]] for key, weight in base.items()}
    torch.testing.assert_close(read_tensors(output), expected)
