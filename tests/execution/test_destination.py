import errno
import os

import pytest

import adapterctl
from tests.support.files import snapshot, write_adapter, write_base


@pytest.fixture
def merge(tmp_path):
    base, adapter = write_base(tmp_path / "in/base"), write_adapter(tmp_path / "in/adapter")
    return lambda output, **flags: adapterctl.merge(
        adapter, **{"base": base, "output": tmp_path / output, **flags}
    )


def refusal(merge, output, tmp_path, **flags):
    before = snapshot(tmp_path)
    with pytest.raises(adapterctl.OutputError) as caught:
        merge(output, **flags)
    assert snapshot(tmp_path) == before
    return caught.value.code


@pytest.mark.parametrize(
    "output", ["in/base", "in/adapter", "in", "link", "in/base/model.safetensors", "in/x/../base"]
)
def test_output_is_never_an_input(output, merge, tmp_path):
    (tmp_path / "link").symlink_to("in/base")
    assert refusal(merge, output, tmp_path, force=True) == "output-is-input"


def test_output_is_never_what_an_input_links_to(merge, tmp_path):
    (tmp_path / "linked").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "linked" / name).symlink_to(tmp_path / "in/base" / name)
    assert refusal(merge, "in/base", tmp_path, base=tmp_path / "linked", force=True) == "output-is-input"
    merge("out", base=tmp_path / "linked")
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "precious", ["optimizer.pt", "global_step5/x", "checkpoint-1/x", ".git/HEAD", "a/b/c/optimizer.bin"]
)
def test_force_spares_training_state(precious, merge, tmp_path):
    path = write_adapter(tmp_path / "out") / precious
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    assert refusal(merge, "out", tmp_path, force=True) == "output-protected"


def test_force_replaces_only_a_finished_output(merge, tmp_path):
    (tmp_path / "out").mkdir()
    merge("out")
    assert refusal(merge, "out", tmp_path) == "output-exists"
    merge("out", force=True, max_shard_size="1KB")
    assert "model.safetensors" not in os.listdir(tmp_path / "out")
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/chapter.tex").touch()
    assert refusal(merge, "thesis", tmp_path, force=True) == "output-protected"


def test_files_get_the_umasks_mode(merge, tmp_path):
    previous = os.umask(0o027)
    try:
        merge("out")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o640}
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o750


def test_same_bytes_without_linuxs_calls(merge, monkeypatch, tmp_path):
    merge("usual")

    def across_devices(*_):
        raise OSError(errno.EXDEV, "")

    monkeypatch.setattr(os, "copy_file_range", across_devices, raising=False)
    merge("other-device")
    for name in ("copy_file_range", "posix_fadvise", "sched_getaffinity", "O_DIRECT"):
        monkeypatch.delattr(os, name, raising=False)
    merge("portable")
    assert (
        snapshot(tmp_path / "usual") == snapshot(tmp_path / "other-device") == snapshot(tmp_path / "portable")
    )


def test_force_spares_a_folder_of_models(merge, tmp_path):
    for name in "ab":
        write_base(tmp_path / "models" / name)
    assert refusal(merge, "models", tmp_path, force=True) == "output-protected"


def test_output_never_shadows_an_inputs_weights(merge, tmp_path):
    merge("shards", max_shard_size="1KB")
    assert refusal(merge, "shards/model.safetensors", tmp_path, base=tmp_path / "shards") == "output-is-input"
