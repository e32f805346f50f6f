"""GPTQ, AWQ and ChatGLM bases. Their libraries are heavy, so `make test` uses values recorded from them."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import adapterctl
from adapterctl.quantization import views
from tests.support.docs import ROOT
from tests.support.files import UP, read_json, read_tensors, write_base
from tests.support.models import load, logits
from tests.support.quantized import arbitrary_layer, decoded_tensors, digest, rewrite
from tests.support.quantizing_libraries import CASES
from tests.support.runtimes import CACHE

RECORDED = {
    "awq-4": "98e6c54dee5f4fd6",
    "gptq-2": "c41bef2ab71e6f59",
    "gptq-3": "9798e8df4d23e785",
    "gptq-4": "caeb71c732ccf056",
    "gptq-8": "8c16dfae26b1c5a5",
}
"""GPTQModel's and AutoAWQ's weights for each `arbitrary_layer`."""

# Installed without their dependencies, which would replace torch and transformers.
LIBRARIES = """
gptqmodel==7.7.0 optimum==2.3.0 defuser==0.0.28 device-smi==0.5.7 dill==0.4.1 logbar==0.4.15 protobuf==7.37.1
pypcre==0.6.4 tokenicer==0.0.14 torchao==0.18.0
auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.13.0 SwissArmyTransformer==0.4.12
"""


@pytest.mark.parametrize("case", RECORDED)
def test_is_decoded_to_the_recorded_bits(case, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_BAND_BYTES", 20_000)
    method, bits = case.split("-")
    tensors = {f"{UP}.{name}": part for name, part in arbitrary_layer(method, int(bits)).items()}
    entry = {"quant_method": method, "bits": bits, "group_size": 32}
    write_base(tmp_path, tensors | {f"{UP}.weight": None}, torch.float16, quantization_config=entry)
    assert digest(decoded_tensors(tmp_path)[f"{UP}.weight"]) == RECORDED[case]


def test_chatglm_int8_is_scaled_by_row(tmp_path):
    codes, scales = torch.tensor([[127, -3], [-127, 64]]).char(), torch.tensor([0.5, 0.25]).half()
    tensors = {f"{UP}.weight": codes, f"{UP}.weight_scale": scales}
    ours = decoded_tensors(
        write_base(tmp_path, tensors, torch.float16, model_type="chatglm", quantization_bit=8)
    )
    assert ours[f"{UP}.weight"].tolist() == [[63.5, -1.5], [-31.75, 16]]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    site, folder = CACHE / "quantizers", tmp_path_factory.mktemp("made")
    if not (site / ".ready").exists():
        install = ["install", "--quiet", "--no-deps", "--upgrade", "--target", site, *LIBRARIES.split()]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        (site / ".ready").touch()
    # AutoAWQ installs a `tests` package, which would win over ours.
    for name in ("test", "tests"):
        shutil.rmtree(site / name, ignore_errors=True)
    environment = os.environ | {"PYTHONPATH": str(site), "TORCHDYNAMO_DISABLE": "1", "TMPDIR": str(folder)}
    command = [sys.executable, "-m", "tests.support.quantizing_libraries", folder]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.interop
def test_the_recorded_values_are_the_libraries(made):
    assert read_json(made / "digests.json") == RECORDED


@pytest.mark.interop
@pytest.mark.parametrize("case", CASES)
def test_gives_the_unmerged_models_logits(case, made, tmp_path):
    expected = read_tensors(made / case / "expected.safetensors")
    unmerged = expected.pop("logits")
    ours = decoded_tensors(made / case / "base")
    for name, weight in expected.items():
        rounding = weight.abs().amax(1, keepdim=True) / 127 * 0.65 if case == "chatglm" else 0
        assert ((ours[name] - weight).abs() <= rounding).all(), name
    adapterctl.merge(made / case / "adapter", base=made / case / "base", output=tmp_path / "out")
    if case == "chatglm":
        assert read_json(tmp_path / "out/config.json")["quantization_bit"] == 0
        rewrite(tmp_path / "out", model_type="llama")
    tolerance = 0.05 if case == "chatglm" else 0.005  # Both models compute in float16.
    torch.testing.assert_close(logits(load(tmp_path / "out")), unmerged, atol=tolerance, rtol=0)
