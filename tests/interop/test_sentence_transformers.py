"""sentence-transformers opens each writer's output, with the adapter's prompt, length and further layers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import adapterctl
from adapterctl.containers.sidecars import is_library_file
from tests.support.files import read_json
from tests.support.runtimes import CACHE

pytestmark = pytest.mark.interop

SCRIPT = Path(__file__).parents[1] / "support/sentence_embedding.py"


@pytest.fixture
def embedder():
    """Laid over this environment, where SciPy and scikit-learn would slow the import of transformers."""
    extra = CACHE / "sentence-transformers"
    if not (extra / "sentence_transformers").exists():
        packages = (
            "sentence-transformers==6.3.0",
            "scikit-learn",
            "scipy",
            "joblib",
            "narwhals",
            "cloudpickle",
        )
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", extra]
        subprocess.run([*install, *packages], check=True)
    variables = os.environ | {"PYTHONPATH": str(extra)}
    return lambda *arguments: subprocess.run(
        [sys.executable, "-P", SCRIPT, *arguments], env=variables, check=True
    )


def test_each_output_embeds_as_the_trained_model_did(embedder, tmp_path):
    embedder("save", tmp_path)
    adapter, outputs = tmp_path / "adapter", tmp_path / "outputs"
    merged = adapterctl.merge(adapter, output=outputs / "merged")
    adapterctl.resize(adapter, rank=2, output=outputs / "resized")
    adapterctl.combine([(adapter, 3), (adapter, -2)], output=outputs / "combined")
    adapterctl.remap_keys(adapter, fold_scale=True, output=outputs / "remapped")
    adapterctl.extract(adapter, output=outputs / "extracted")
    adapterctl.extract(merged.output, base=merged.base, rank=2, output=outputs / "difference")
    assert [one.code for one in adapterctl.check(adapter, merged=merged.output).findings] == ["input-chosen"]
    embedder("compare", tmp_path)
    errors = read_json(tmp_path / "errors.json")
    assert len(errors) == 6 and {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("package", ["sentence-transformers==6.3.0", "timm==1.0.32"])
def test_every_config_that_the_library_names_is_known(package, tmp_path):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path,
    ]
    subprocess.run([*install, package], check=True)
    sources = "".join(path.read_text() for path in tmp_path.rglob("*.py"))
    names = set(re.findall(r"""["']([\w-]*(?:config|modules|idf)[\w-]*\.json)["']""", sources))
    assert "config.json" in names and [name for name in names if not is_library_file(name)] == []
