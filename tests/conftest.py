import json
import os
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import adapterctl
from adapterctl.tensors import kernel
from tests.support import buckets
from tests.support.accounting import WRITERS, accounted

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.pop("GITHUB_ACTIONS", None)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process."""
    from adapterctl.cli.main import run

    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Run(status, *capsys.readouterr())

    return call


@pytest.fixture(params=kernel.list_paths())
def kernel_path(request, monkeypatch):
    """Runs a test with numpy, and with each instruction set of the kernel that this processor has."""
    monkeypatch.setenv(kernel.VARIABLE, request.param)
    kernel.choose_path.cache_clear()
    yield request.param
    kernel.choose_path.cache_clear()


@pytest.fixture(autouse=True)
def accounted_writers(monkeypatch):
    """Behind every call of a writer in this process stands the assertion that it lost nothing unsaid."""
    for name in WRITERS:
        monkeypatch.setitem(vars(adapterctl), name, accounted(name))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with buckets.run_server(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def proxy(s3, monkeypatch):
    """adapterctl reaches the server through this."""
    with buckets.Proxy(s3) as proxy:
        for name in buckets.list_foreign_settings():
            monkeypatch.delenv(name)
        for name, value in buckets.make_settings(proxy.server_port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def with_llama_cpp(monkeypatch):
    """llama.cpp's programs and its converter are found."""
    from tests.support.runtimes import find_llama_checkout, find_llama_program

    monkeypatch.setenv("PATH", str(find_llama_program("llama-quantize").parent), prepend=os.pathsep)
    monkeypatch.setenv("ADAPTERCTL_LLAMA_CPP", str(find_llama_checkout()))
