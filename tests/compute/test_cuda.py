"""The torch tiles, on a GPU where there is one and otherwise on torch's CPU."""

import copy

import pytest
import torch

import adapterctl
from adapterctl.compute import worker
from adapterctl.compute.cuda import TorchDevice
from tests.operations.merge.test_kinds import CASES
from tests.support.files import read_tensors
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
