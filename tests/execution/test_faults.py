"""For every writer: whatever goes wrong, inputs are intact and the output is whole or absent."""

import ctypes
import errno
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from adapterctl.cli.main import main
from adapterctl.storage.local import LocalWriter
from tests.support import files
from tests.support.files import P, Q, factors, snapshot, write_adapter, write_base

WRITERS = {
    "merge": "merge in/adapter --base in/base --max-shard-size 1KB",
    "extract": "extract in/whole --alpha 4",
    "split-vit": "split-vit in/vision",
    "remap-keys": "remap-keys in/adapter --fold-scale",
    "load-prefix": "load-prefix in/prefix --base in/chatglm",
    "combine": "combine in/adapter in/adapter:2",
    "resize": "resize in/adapter --rank 1",
}
CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Scene:
    """A folder with inputs, in which a command runs in a child process that a test may disturb."""

    def __init__(self, folder, writer):
        self.folder, self.output = folder, folder / "out"
        self.arguments = [*WRITERS[writer].split(), "-o", "out"]
        inputs = folder / "in"
        write_base(inputs / "base")
        write_adapter(inputs / "adapter")
        write_base(inputs / "whole", factors(prefix=""))
        write_base(inputs / "vision", {"visual.blocks.0.weight": files.random(4, 4)}, model_type="qwen2_vl")
        write_base(
            inputs / "chatglm", model_type="chatglm", num_layers=2, kv_channels=4, multi_query_group_num=1
        )
        (inputs / "prefix").mkdir()
        torch.save(
            {"transformer.prefix_encoder.embedding.weight": files.random(4, 16)},
            inputs / "prefix/pytorch_model.bin",
        )
        self.inputs = snapshot(inputs)

    def start(self, prepare=None, *flags):
        child = os.fork()
        if child:
            return child
        try:
            os.chdir(self.folder)
            sys.argv = ["adapterctl", *self.arguments, *flags]
            sys.stdout = sys.stderr = open(self.log, "w", buffering=1)  # noqa: SIM115
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if prepare:
                prepare()
            main()
        except SystemExit as exit:
            os._exit(exit.code)
        finally:
            os._exit(99)

    def run(self, prepare=None, *flags):
        return wait(self.start(prepare, *flags))

    @property
    def log(self):
        return self.folder / "log"

    def result(self):
        """The output's files, or None."""
        assert snapshot(self.folder / "in") == self.inputs
        return snapshot(self.output) if self.output.exists() else None

    def assert_refused(self, status, text):
        assert (status, self.result()) == (1, None) and text in self.log.read_text()
        assert sorted(os.listdir(self.folder)) == ["in", "log"]

    def put_old_output(self):
        shutil.rmtree(self.output, ignore_errors=True)
        return snapshot(write_adapter(self.output, {f"{P}{Q}.old": files.random(2)}))


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def at_change(number, action, matching=""):
    """Has the child call `action` just before its `number`th change to the file system."""
    counter = itertools.count()

    def hook(event, arguments):
        changes = event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if changes and matching in str(arguments[0]) and next(counter) == number:
            action()

    return lambda: sys.addaudithook(hook)


def send(number):
    return lambda: os.kill(os.getpid(), number)


@pytest.fixture(params=WRITERS)
def scene(request, cli, monkeypatch, tmp_path):
    scene = Scene(tmp_path, request.param)
    monkeypatch.chdir(tmp_path)
    done = cli(*scene.arguments)  # This also imports what the children need.
    assert done.status == 0, done.err
    scene.whole = snapshot(scene.output)
    shutil.rmtree(scene.output)
    return scene


def test_kill_before_each_change_leaves_the_old_output_or_the_new(scene):
    for number in itertools.count():
        old = scene.put_old_output()
        if scene.run(at_change(number, send(signal.SIGKILL)), "--force") == 0:
            break
        if scene.result() is None:  # Between the two renames: the next run puts the old one back.
            assert scene.run() == 1 and scene.result() == old
        assert scene.result() in (old, scene.whole)
    assert number > 8 and scene.result() == scene.whole
    assert sorted(os.listdir(scene.folder)) == ["in", "log", "out"]


def test_kill_at_random_moments(scene):
    started = time.monotonic()
    assert scene.run() == 0
    duration, moments = time.monotonic() - started, random.Random(0)
    for _ in range(6):
        shutil.rmtree(scene.output, ignore_errors=True)
        child = scene.start()
        time.sleep(moments.uniform(0.3, 1) * duration)
        os.kill(child, signal.SIGKILL)
        wait(child)
        assert scene.result() in (None, scene.whole)
    assert scene.run(None, "--force") == 0 and sorted(os.listdir(scene.folder)) == ["in", "log", "out"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_clears_the_stage(scene, number):
    old = scene.put_old_output()
    for change in (0, 2, 4):
        assert scene.run(at_change(change, send(number), "stage"), "--force") == 128 + number
        assert scene.result() == old and sorted(os.listdir(scene.folder)) == ["in", "log", "out"]


def test_force_replaces_the_commands_own_output(scene, cli):
    assert [cli(*scene.arguments, "--force").status for _ in range(2)] == [0, 0]
    assert scene.result() == scene.whole


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_status_after_a_signal_says_whether_the_output_is_new(number, tmp_path):
    scene = Scene(tmp_path, "remap-keys")
    statuses = []
    for change in range(24):
        old = scene.put_old_output()
        statuses.append(scene.run(at_change(change, send(number)), "--force", "--report", "report.json"))
        assert statuses[-1] == (128 + number if scene.result() == old else 0)
    assert statuses[0] and statuses[-8:] == [0] * 8 and files.read_json(tmp_path / "report.json")["ok"]


def test_an_old_output_that_cannot_be_removed_does_not_fail_the_new_one(tmp_path):
    def refuse():
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    scene = Scene(tmp_path, "remap-keys")
    old = scene.put_old_output()
    assert scene.run(at_change(0, refuse, "stage/old"), "--force") == 0 and scene.result() != old


def test_full_disk(scene):
    def fill_while_writing():
        def write(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        LocalWriter.write = write

    def fill_before():
        usage = shutil.disk_usage(".")
        shutil.disk_usage = lambda _: usage._replace(free=10)

    for prepare in (
        fill_while_writing,
        fill_before,
        lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
    ):
        scene.assert_refused(scene.run(prepare), "Free some space")


def test_read_only_folder(scene):
    def lose_the_right_to_write():
        scene.folder.chmod(0o555)
        if os.geteuid() == 0:  # root writes anywhere until it drops its capabilities.
            assert (
                ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
            )

    status = scene.run(lose_the_right_to_write)
    scene.folder.chmod(0o755)
    scene.assert_refused(status, "Permission denied")


@pytest.mark.parametrize("shrinks", [False, True])
def test_input_that_changes_during_the_run(scene, shrinks):
    (path,) = (path for path in Path(scene.arguments[1]).iterdir() if path.suffix != ".json")
    data = path.read_bytes()
    status = scene.run(at_change(1, lambda: path.write_bytes(data[: -40 if shrinks else None]), "stage/new"))
    path.write_bytes(data)
    scene.assert_refused(status, "changed while it was being read")


def test_two_runs_with_one_output(scene):
    first = scene.start(at_change(1, send(signal.SIGSTOP), "stage/new"))
    os.waitpid(first, os.WUNTRACED)
    try:
        assert scene.run(None, "--force") == 1 and "another run is writing" in scene.log.read_text()
    finally:
        os.kill(first, signal.SIGCONT)
    assert wait(first) == 0 and scene.result() == scene.whole


def test_folder_that_cannot_be_renamed_gets_its_config_last(tmp_path):
    scene = Scene(tmp_path, "merge")
    assert scene.run() == 0
    whole = scene.result()
    for number in itertools.count():
        old = scene.put_old_output()

        def mounted(number=number):
            os.path.ismount = lambda path: True
            at_change(number, send(signal.SIGKILL))()

        if scene.run(mounted, "--force") == 0:
            break
        visible = {name: data for name, data in scene.result().items() if not name.startswith(".")}
        assert visible in (old, whole) or not any(name.endswith("config.json") for name in visible)
        assert scene.run() == 1 and scene.result() in (old, whole)
    assert scene.result() == whole
