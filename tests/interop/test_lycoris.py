"""LyCORIS's forward pass is the oracle for its LoRA, LoHa and LoKr, with Tucker cores and DoRA."""

import subprocess
from pathlib import Path

import pytest

import adapterctl
from benchmarks.harness import TORCH, Bench
from tests.support.files import read_json
from tests.support.runtimes import CACHE

pytestmark = pytest.mark.interop

SCRIPT = Path(__file__).parents[1] / "support/lycoris_training.py"


@pytest.fixture
def lycoris():
    python = Bench(CACHE).environment("lycoris", f"--no-compile {TORCH} lycoris-lora==4.1.3") / "python"
    return lambda *arguments: subprocess.run([python, "-I", SCRIPT, *arguments], check=True)


def test_merged_models_and_rewritten_files_compute_what_lycoris_trained(lycoris, tmp_path):
    lycoris("save", tmp_path)
    adapters = sorted(tmp_path.glob("adapters/*"))
    for adapter in adapters:
        base = tmp_path / "base.safetensors"
        adapterctl.merge(adapter, base=base, output=tmp_path / "merged" / adapter.name)
        adapterctl.remap_keys(
            adapter, to="kohya", fold_scale=True, output=tmp_path / "rewritten" / adapter.name
        )
    lycoris("compare", tmp_path)
    errors = read_json(tmp_path / "errors.json")
    assert len(errors) == 2 * len(adapters) > 0
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
