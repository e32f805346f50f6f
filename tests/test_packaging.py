"""Each way of installing gives a command that merges, outside the checkout and without the extras."""

import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT
from tests.support.files import Q, read_tensors, write_adapter, write_base

WITHOUT_EXTRAS = "import sys; sys.modules.update(dict.fromkeys(['deepspeed', 'gguf', 'bitsandbytes']))"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT], check=True, capture_output=True
    )
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_installed_command_merges(source, built, tmp_path):
    site = tmp_path / "site"
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        built[source],
    ]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    (site / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True
        ).stdout

    assert run(sys.executable, "-c", "import adapterctl; print(adapterctl.__file__)").startswith(str(site))
    assert (site / "adapterctl/py.typed").exists()
    run(site / "bin/adapterctl", "merge", adapter, "--base", base, "-o", "out", "--dtype", "float32")
    a, b = read_tensors(adapter).values()
    assert read_tensors(tmp_path / "out")[f"{Q}.weight"].allclose(
        read_tensors(base)[f"{Q}.weight"] + 2 * b @ a
    )
