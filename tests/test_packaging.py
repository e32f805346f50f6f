"""Each way of installing gives a command that merges, outside the checkout and without the extras."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from adapterctl.tensors import kernel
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


def unpack(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "checkout", filter="data")
    return next((folder / "checkout").iterdir())


def test_one_wheel_serves_every_later_python(built):
    assert "-cp311-abi3-" in built["wheel"].name


@pytest.mark.parametrize(
    ("source", "has_compiler"), [("wheel", True), ("sdist", False), ("git", True), ("editable", True)]
)
def test_installed_command_merges(source, has_compiler, built, tmp_path):
    """The wheel was built from the sdist, with a compiler."""
    site = tmp_path / "site"
    install = [
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        *([built[source]] if source in built else ["--editable", unpack(built["sdist"], tmp_path)]),
    ]
    compiler = {} if has_compiler else {"CC": str(tmp_path / "no-compiler")}
    subprocess.run(
        [sys.executable, "-m", *install], check=True, capture_output=True, env=os.environ | compiler
    )
    (site / "sitecustomize.py").write_text(WITHOUT_EXTRAS)
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")

    def run(*command):
        # An editable install is a .pth file, which Python reads only in its own site folders.
        folders = [str(site), *(file.read_text().strip() for file in site.glob("*.pth"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True
        ).stdout

    package = Path(run(sys.executable, "-c", "import adapterctl; print(adapterctl.__file__)")).parent
    assert package.is_relative_to(tmp_path) and (package / "py.typed").exists()
    path = kernel.list_paths()[0] if has_compiler else "numpy"
    assert f"(kernel: {path})" in run(site / "bin/adapterctl", "--version")
    run(site / "bin/adapterctl", "merge", adapter, "--base", base, "-o", "out", "--dtype", "float32")
    a, b = read_tensors(adapter).values()
    assert read_tensors(tmp_path / "out")[f"{Q}.weight"].allclose(
        read_tensors(base)[f"{Q}.weight"] + 2 * b @ a
    )
