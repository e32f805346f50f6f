"""A DPO stage that TRL trains in bfloat16 survives a merge with no flags."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.files import read_json
from tests.support.runtimes import CACHE

pytestmark = pytest.mark.interop

SCRIPT = Path(__file__).parents[1] / "support/preference_training.py"
# The data sets of datasets 5.2 cannot be made from a list: hashing their table fails in dill.
PACKAGES = "trl==1.21.0 datasets==4.7.0 pyarrow==24.0.0 dill multiprocess xxhash httpx httpcore"
FOR_TABLES = "pandas python-dateutil pytz six"


@pytest.fixture
def trl():
    """Laid over this environment."""
    extra = CACHE / "trl"
    if not (extra / "trl").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", extra]
        subprocess.run([*install, *PACKAGES.split(), *FOR_TABLES.split()], check=True)
    variables = os.environ | {"PYTHONPATH": str(extra)}
    return lambda *arguments: subprocess.run(
        [sys.executable, "-P", SCRIPT, *arguments], env=variables, check=True
    )


def test_the_merged_model_prefers_what_the_adapter_does(trl, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    trl("train", "sft", "HuggingFaceTB/SmolLM2-135M", "sft")
    assert cli("merge", "sft", "-o", "tuned").status == 0
    trl("train", "dpo", "tuned", "dpo")
    assert cli("merge", "dpo", "-o", "default").status == 0
    assert cli("merge", "dpo", "-o", "nearest", "--rounding", "nearest").status == 0
    trl("measure", "margins.json", "tuned", "dpo", "default", "nearest")
    margins = read_json(tmp_path / "margins.json")
    assert margins["live"] > 0.02
    assert margins["default"] == pytest.approx(margins["live"], rel=0.1)
    assert margins["nearest"] < 0.5 * margins["live"]
    assert cli("check", "dpo", "--merged", "default", "--strict").status == 0
    assert cli("check", "dpo", "--merged", "nearest").status == 3
