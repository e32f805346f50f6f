"""The kernel as a library: that it is built, what it refuses, and that it stays inside its buffers."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import hatch_build
from adapterctl.tensors import kernel
from tests.support.docs import ROOT

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def test_kernel_is_built():
    assert len(kernel.list_paths()) > 1, "Run `make kernel`. Without it, the tests see only the numpy path."


def test_version_names_the_path(kernel_path, cli):
    assert cli("--version").out.endswith(f"(kernel: {kernel_path})\n")


def test_a_path_that_cannot_run_is_refused(kernel_path, cli, monkeypatch):
    monkeypatch.setenv(kernel.VARIABLE, "quantum")
    done = cli("--version")
    assert done.status == 2 and "ADAPTERCTL_KERNEL is quantum" in done.err


def test_every_buffer_of_the_wrong_size_is_refused():
    def floats(count):
        return np.ones(count, np.float32)

    calls = {
        "convert": [floats(6), "F32", floats(3), "BF16", None],
        "add_product": [floats(12), "F32", floats(6), floats(8), 2, floats(6), "F16", (1, 2)],
        "rescale_rows": [floats(15), floats(5)],
        "decode": [np.ones(8, np.uint8), floats(512), floats(2), 8, floats(16), "F32"],
        "audit": [floats(6), floats(6), floats(3), "BF16", "BF16"],
        "compare": [floats(6), "F32", floats(3), "F16", 0.0, 0.0],
        "find_largest": [floats(15), floats(5)],
        "encode": [floats(30), floats(5), np.ones(15, np.uint8), floats(15)],
        "elect_signs": [floats(12), floats(3), floats(3), floats(4)],
    }
    for name, arguments in calls.items():
        function = getattr(kernel.compiled, name)
        function(*arguments)
        for index, good in enumerate(arguments):
            if isinstance(good, np.ndarray):
                shorter = [good[:-1], good.view(np.uint8)[:-1]]
                spoiled = [*shorter, np.append(good, good[:1]), good.repeat(2)[::2]]
            else:
                spoiled = {str: ["F64", 1], int: [0, -1, 2**62]}.get(type(good), [])
            for bad in spoiled:
                with pytest.raises((ValueError, TypeError)):
                    function(*arguments[:index], bad, *arguments[index + 1 :])


def test_other_threads_run_during_a_product():
    """With the interpreter's switching turned off, only the kernel itself can let this thread go on."""
    tile, factor = np.zeros((512, 512), np.float32), np.ones((512, 512), np.float32)
    stop, calls = threading.Event(), []

    def multiply():
        while not stop.is_set() and len(calls) < 500:
            calls.append(kernel.compiled.add_product(tile, "F32", factor, factor, 512, tile, "F32", None))

    interval, thread = sys.getswitchinterval(), threading.Thread(target=multiply)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        stop.set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(calls) < 500


def test_sanitizers_find_nothing(tmp_path):
    library = hatch_build.compile_kernel(tmp_path, ["-O0", *SANITIZERS], SANITIZERS)
    runtime = subprocess.run(
        ["cc", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True
    )
    environment = {
        "LD_PRELOAD": runtime.stdout.strip(),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": str(library.parent),
    }
    done = subprocess.run(
        [sys.executable, ROOT / "tests/support/kernel_sweep.py"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.split() == kernel.list_paths()[:-1]
