"""GGUF files that the gguf package wrote, whole and damaged."""

import struct

import gguf
import numpy as np
import pytest

import adapterctl
from adapterctl.containers.sources import open_checkpoint
from adapterctl.storage import limits
from adapterctl.tensors.floats import read_floats
from tests.support.gguf_files import read_entries, read_stored, write_gguf

VALUES = np.linspace(-1, 1, 256, dtype=np.float32).reshape(4, 64)
TENSORS = {"first.weight": VALUES, "second.weight": -VALUES, "third.bias": VALUES[0]}


def test_every_type_decodes_as_in_the_gguf_package(kernel_path, tmp_path):
    writer, expected = gguf.GGUFWriter(tmp_path / "all.gguf", "flux"), {}
    for kind in gguf.quants._type_traits:
        packed = np.random.default_rng(0).integers(
            256, size=(9, 3 * gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1"
        )
        writer.add_tensor(kind.name, packed, raw_dtype=kind)
        with np.errstate(all="ignore"):
            expected[kind.name] = gguf.dequantize(packed, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for name, tensor in open_checkpoint(tmp_path / "all.gguf").tensors.items():
        np.testing.assert_array_equal(read_floats(tensor), expected.pop(name), name)
        assert tensor.read(20, 12) == tensor.read()[20:32]
    assert not expected


def test_inspect_gives_the_stored_types_and_sizes(tmp_path):
    write_gguf(tmp_path / "m.gguf", "flux", TENSORS, kind="Q8_0")
    report = adapterctl.inspect(tmp_path, keys=True)
    assert (report.format, report.model_type, report.quantization) == ("gguf", "flux", "q8_0")
    assert (report.parameters, report.size_bytes) == (576, 16 * 34 + 256)
    assert (report.keys[0].dtype, report.keys[0].shape) == ("q8_0", [4, 64])


def test_any_file_of_a_split_model_stands_for_all(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", "flux", TENSORS, kind="Q8_0")
    write_gguf(tmp_path / "m.gguf", "flux", TENSORS, kind="Q8_0", split_max_tensors=1)
    assert adapterctl.diff(whole, tmp_path / "m-00002-of-00003.gguf").same == 3
    (tmp_path / "m-00003-of-00003.gguf").rename(tmp_path / "last.gguf")
    for name in ("m-00001-of-00003.gguf", "last.gguf"):
        with pytest.raises(adapterctl.AdapterctlError, match="3 tensors in 3 files"):
            adapterctl.inspect(tmp_path / name)


def test_renaming_keeps_the_bytes_and_moves_the_original_shapes(tmp_path):
    source = write_gguf(
        tmp_path / "m.gguf", "flux", TENSORS, {"comfy.gguf.orig_shape.first.weight": [16, 16]}, "Q4_0"
    )
    adapterctl.remap_keys(source, add_prefix="net.", output=tmp_path / "out.gguf")
    assert read_stored(tmp_path / "out.gguf") == {f"net.{n}": own for n, own in read_stored(source).items()}
    assert read_entries(tmp_path / "out.gguf")["comfy.gguf.orig_shape.net.first.weight"] == [16, 16]


def test_no_command_writes_a_gguf_model_as_safetensors(cli, tmp_path):
    source = write_gguf(tmp_path / "m.gguf", "flux", TENSORS)
    for command in (
        ["remap-keys", source, "--add-prefix", "a."],
        ["combine", source, source, "--method", "mean"],
    ):
        run = cli(*command, "-o", tmp_path / "out")
        assert run.status == 2 and "GGUF" in run.err


def test_a_file_that_is_cut_anywhere_is_truncated(tmp_path):
    data = write_gguf(tmp_path / "m.gguf", "flux", TENSORS, {"names": ["a", "b"]}, "Q8_0").read_bytes()
    for length in (*range(4, 260), len(data) - 1):
        (tmp_path / "m.gguf").write_bytes(data[:length])
        with pytest.raises(adapterctl.AdapterctlError, match="truncated"):
            open_checkpoint(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "more than 2,000,000"),
        (b"names", 4, struct.pack("<I", 9), "of no type"),
        (b"names", 8, struct.pack("<Q", 1 << 62), "truncated inside its header"),
        (b"first.weight", -12, b"\xff", "not UTF-8"),
        (b"first.weight", 0, struct.pack("<I", 99), "99 axes"),
        (b"first.weight", 4, struct.pack("<Q", 48), "whole blocks"),
        (b"first.weight", 20, struct.pack("<I", 999), "type 999"),
        (b"second.weight", 24, struct.pack("<Q", 32), "overlaps"),
    ],
)
def test_damage_is_named(after, skip, new, message, cli, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "flux", TENSORS, {"names": ["a", "b"]}, "Q8_0")
    data = path.read_bytes()
    start = data.index(after) + len(after) + skip
    path.write_bytes(data[:start] + new + data[start + len(new) :])
    run = cli("inspect", path)
    assert run.status == 1 and message in run.err and "m.gguf" in run.err


def test_a_header_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "HEADER_BYTES", 1000)
    with pytest.raises(adapterctl.AdapterctlError, match="a header of more than"):
        adapterctl.inspect(write_gguf(tmp_path / "m.gguf", "flux", TENSORS, {"names": ["name"] * 200}))
