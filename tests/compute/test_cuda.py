"""The torch tiles, on a GPU where there is one and otherwise on torch's CPU."""

import copy

import pytest
import torch

import adapterctl
from adapterctl.compute import worker
from adapterctl.compute.cuda import TorchDevice
from tests.commands.merge.test_kinds import CASES
from tests.support.files import Q, factors, read_tensors, write_adapter, write_base
from tests.support.models import save_pair, tiny_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        "lora-llama",
        "dora-gpt2",
        "dora-vit",
        "lora-bias",
        "tokens",
        "loha",
        "lokr-conv",
        "ia3",
        "saved-modules",
    ],
)
def test_torch_tiles_agree_with_peft(case, dtype, monkeypatch, tmp_path):
    architecture, config = CASES[case]
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(architecture), copy.deepcopy(config))
    monkeypatch.setattr(worker, "open_device", lambda name: TorchDevice(DEVICE))
    monkeypatch.setattr(TorchDevice, "tile_elements", 100)
    report = adapterctl.merge(adapter, base=base, output=tmp_path / "out", device=DEVICE, dtype=str(dtype))
    wrapped.merge_and_unload().to(dtype).save_pretrained(tmp_path / "expected")
    torch.testing.assert_close(read_tensors(tmp_path / "out"), read_tensors(tmp_path / "expected"))
    assert report.changed >= report.updated > 0


def test_torch_tiles_round_stochastically_as_the_cpu_does(monkeypatch, tmp_path):
    # Products of these are exact, so both devices have the same float32 values to round.
    tensors = {name: (factor * 16).round() / 256 for name, factor in factors().items()}
    inputs = {"adapters": write_adapter(tmp_path / "adapter", tensors), "base": write_base(tmp_path / "base")}
    adapterctl.merge(**inputs, output=tmp_path / "cpu", rounding="stochastic")
    adapterctl.merge(**inputs, output=tmp_path / "nearest", rounding="nearest")
    monkeypatch.setattr(worker, "open_device", lambda name: TorchDevice(DEVICE))
    adapterctl.merge(**inputs, output=tmp_path / "torch", rounding="stochastic", device=DEVICE)
    found, cpu, nearest = (read_tensors(tmp_path / n)[f"{Q}.weight"] for n in ("torch", "cpu", "nearest"))
    assert found.equal(cpu) and not found.equal(nearest)
