"""Folders and files as people really have them, and inputs past a limit."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from adapterctl.storage import limits
from tests.support.files import random, read_tensors, write_adapter, write_base


@pytest.fixture
def merge(tmp_path):
    """Merges `adapter` into `base`, and requires the result of the folders as they first were."""
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")
    adapterctl.merge(adapter, base=base, output=tmp_path / "clean")

    def call(source=adapter):
        report = adapterctl.merge(source, base=base, output=tmp_path / "out", force=True)
        torch.testing.assert_close(
            read_tensors(tmp_path / "out"), read_tensors(tmp_path / "clean"), atol=0, rtol=0
        )
        return report

    return call


def refusal(function, *arguments, **keywords):
    with pytest.raises(adapterctl.InputError) as caught:
        function(*arguments, **keywords)
    return caught.value


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_to_be_unpacked(kind, merge, tmp_path):
    archive = shutil.make_archive(tmp_path / "downloads/lora", kind, tmp_path, "adapter")
    for source in (archive, tmp_path / "downloads"):
        assert refusal(merge, source).hint.startswith("Unpack ")


def test_endings_in_upper_case_are_found(merge, tmp_path):
    for path in (tmp_path / "adapter/adapter_model.safetensors", tmp_path / "base/model.safetensors"):
        path.rename(path.with_suffix(".SAFETENSORS"))
    assert merge().files == merge(tmp_path / "adapter/adapter_model.SAFETENSORS").files
    assert merge().files == ["README.md", "adapterctl_receipt.json", "config.json", "model.safetensors"]
    (tmp_path / "adapter/adapter_model.SAFETENSORS").rename(tmp_path / "adapter/Style.SAFETENSORS")
    merge()


def test_the_attribute_files_of_macos_are_ignored(merge, tmp_path):
    (tmp_path / "adapter/adapter_model.safetensors").rename(tmp_path / "adapter/style.safetensors")
    for name in (
        "adapter/._style.safetensors",
        "adapter/._adapter_model.safetensors",
        "base/._model.safetensors",
    ):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07")
    assert merge().warnings == []
    assert adapterctl.check(tmp_path / "adapter", strict=True).ok


@pytest.mark.parametrize("name", ["adapter/adapter_config.json", "base/config.json"])
def test_a_config_with_a_second_ending_is_named(name, merge, tmp_path):
    (tmp_path / name).rename(tmp_path / f"{name}.txt")
    error = refusal(merge)
    assert f"{name}.txt" in error.message and "Rename" in error.hint


@pytest.mark.parametrize("numbers", [(1, 2, 3), (0, 1, 2)])
def test_shards_without_an_index_are_read_if_all_are_there(numbers, merge, tmp_path):
    tensors = list(read_tensors(tmp_path / "base").items())
    (tmp_path / "base/model.safetensors").rename(tmp_path / "base/consolidated.safetensors")
    paths = [tmp_path / f"base/model-{number:05d}-of-{numbers[-1]:05d}.safetensors" for number in numbers]
    for index, path in enumerate(paths):
        save_file(dict(tensors[index::3]), path)
    assert "model.safetensors.index.json" in merge().files
    paths[1].rename(tmp_path / f"base/model-{numbers[1]:05d}-of-00009.safetensors")
    assert refusal(merge).code == "missing-shard"
    (tmp_path / f"base/model-{numbers[1]:05d}-of-00009.safetensors").unlink()
    assert refusal(merge).code == "missing-shard"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        # The flaw at the end shows that the parser stopped long before it.
        ("rules.yaml", "- add_prefix: a\n" * 180_000 + "]"),
        ("rules.yaml", "rename:\n" + "".join(f"  a{i}: b\n" for i in range(180_000)) + "]"),
        ("rules.json", json.dumps([{"add_prefix": "a"}] * 180_000)),
        ("rules.yaml", "[" * 5000 + "]" * 5000),
        ("rules.yaml", "- " * 5000 + "a"),
        ("rules.json", "[" * 5000 + "]" * 5000),
    ],
    ids=range(6),
)
def test_rules_past_a_limit(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    flags = {"rules": tmp_path / name, "output": tmp_path / "out"}
    assert refusal(adapterctl.remap_keys, write_adapter(tmp_path / "adapter"), **flags).code == "limit"


@pytest.mark.parametrize("container", ["safetensors", "zip", "legacy"])
def test_too_many_axes(container, tmp_path):
    tensors = {"a": torch.ones([1] * (limits.TENSOR_AXES + 1))}
    if container == "safetensors":
        save_file(tensors, tmp_path / "in")
    else:
        torch.save(tensors, tmp_path / "in", _use_new_zipfile_serialization=container == "zip")
    assert refusal(adapterctl.inspect, tmp_path / "in").code == "limit"


def test_pickles_past_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 5000)
    for is_zip in (False, True):
        for name, large in {"text": "x" * 6000, "list": list(range(3000))}.items():
            path = tmp_path / f"{name}-{is_zip}.pt"
            torch.save({"a": random(2), "b": large}, path, _use_new_zipfile_serialization=is_zip)
    (tmp_path / "framed.pkl").write_bytes(pickle.dumps(list(range(3000))))
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(list(range(3000)), 2))
    assert {refusal(adapterctl.inspect, path).code for path in tmp_path.iterdir()} == {"limit"}

    monkeypatch.setattr(limits, "LEGACY_PICKLE_OPCODES", 100)
    assert "opcodes" in refusal(adapterctl.inspect, tmp_path / "list-False.pt").message
