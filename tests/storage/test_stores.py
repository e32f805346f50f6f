"""A store that is registered from outside the package serves as an input and as an output."""

import pytest
import safetensors.torch
import torch

import adapterctl
from adapterctl.storage import registry
from adapterctl.storage.files import InputFile, ListedFolder
from adapterctl.storage.store import Output, Store, Writer, order_for_commit
from tests.support.files import read_tensors, snapshot, write_adapter, write_base


class Bucket(Store):
    """Objects under flat keys, with no renaming."""

    schemes = ("bucket",)

    def __init__(self):
        self.objects = {}

    def list_under(self, address):
        prefix = f"{address}/"
        return {
            key.removeprefix(prefix): data for key, data in self.objects.items() if key.startswith(prefix)
        }

    def find(self, address, revision):
        root, _, path = address.removeprefix("bucket://").partition("/")
        return open_prefix(self, f"bucket://{root}").find(path)

    def open_output(self, address, is_file):
        return Upload(self, address, is_file)


def open_prefix(bucket, address):
    objects = bucket.list_under(address)
    return ListedFolder(
        address,
        lambda prefix: objects,
        lambda path: Object(f"{address}/{path}", objects[path]),
    )


class Object(InputFile):
    def __init__(self, label, data):
        self.label, self.data, self.size = label, data, len(data)

    def read_into(self, buffer, offset):
        buffer[:] = self.data[offset : offset + len(buffer)]


class Upload(Output, Writer):
    def __init__(self, bucket, address, is_file):
        self.bucket, self.address, self.is_file, self.parts = bucket, address, is_file, {}

    def find_existing(self):
        if self.address in self.bucket.objects:
            return "file"
        return "folder" if self.bucket.list_under(self.address) else None

    def open_folder(self):
        return open_prefix(self.bucket, self.address)

    def claim(self):
        self.parts.clear()

    def create_files(self, sizes):
        self.parts = {name: bytearray(b"\xff" * size) for name, size in sizes.items()}

    def open_writer(self):
        return self

    def write(self, name, offset, data):
        self.parts[name][offset : offset + len(data)] = data

    def flush(self, names):
        assert set(names) == self.parts.keys()

    def commit(self, replaced):
        for name in reversed(order_for_commit(filter(None, replaced))):
            del self.bucket.objects[f"{self.address}/{name}"]
        for name in order_for_commit(self.parts):
            key = self.address if self.is_file else f"{self.address}/{name}"
            self.bucket.objects[key] = bytes(self.parts[name])

    def close(self):
        pass


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_BY_SCHEME", {})
    monkeypatch.chdir(tmp_path)
    registry.register(store := Bucket())
    for folder in (write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")):
        store.objects |= {f"bucket://b/{folder.name}/{name}": data for name, data in snapshot(folder).items()}
    return store


def merge_into(output, **options):
    return adapterctl.merge("bucket://b/adapter", base="bucket://b/base", output=output, **options)


@pytest.fixture(autouse=True)
def accounted_writers():
    """The suite's own accounting looks at local folders."""


def test_a_merge_within_the_store_equals_a_local_one(bucket, tmp_path):
    merge_into("bucket://b/out", max_shard_size="1KB")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
    adapterctl.merge("adapter", base="base", output="out", max_shard_size="1KB")
    assert bucket.list_under("bucket://b/out") == snapshot(tmp_path / "out")
    merge_into("bucket://b/lone.safetensors", config="bucket://b/adapter")
    loaded = safetensors.torch.load(bucket.objects["bucket://b/lone.safetensors"])
    torch.testing.assert_close(loaded, read_tensors(tmp_path / "out"), atol=0, rtol=0)


def test_the_guards_on_an_output_hold_in_any_store(bucket):
    def find_refusal(output, **options):
        before = dict(bucket.objects)
        with pytest.raises(adapterctl.OutputError) as caught:
            merge_into(output, **options)
        assert bucket.objects == before
        return caught.value.code

    merge_into("bucket://b/out")
    assert find_refusal("bucket://b/out") == "output-exists"
    assert "bucket://b/out/config.json" in merge_into("bucket://b/out", force=True).replaced_paths
    assert find_refusal("bucket://b/base", force=True) == "output-is-input"
    bucket.objects["bucket://b/out/thesis.txt"] = b"the only copy"
    assert find_refusal("bucket://b/out", force=True) == "output-protected"
