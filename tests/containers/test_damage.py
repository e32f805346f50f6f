"""One flipped bit in a torch file's data is found by whichever command reads it."""

import io
import random as randomness
import zipfile

import pytest
import torch

import adapterctl
from adapterctl.containers.sources import open_checkpoint
from adapterctl.storage.files import LocalFile
from tests.support.files import factors, random, read_tensors, snapshot, write_adapter, write_base


def flip_a_bit(path, tensor, position=0):
    """The lowest bit of one value, which nothing but the checksum could tell."""
    data = bytearray(path.read_bytes())
    data[data.index(tensor.contiguous().view(torch.uint8).numpy().tobytes()) + position] ^= 1
    path.write_bytes(data)
    assert zipfile.ZipFile(io.BytesIO(data)).testzip()


def as_torch_file(folder, name):
    tensors = read_tensors(folder)
    next(folder.glob("*.safetensors")).unlink()
    torch.save(tensors, folder / name)
    return folder / name, tensors


@pytest.mark.parametrize(
    "line",
    [
        "merge bad --base base -o out",
        "check bad",
        "check bad --base base",
        "inspect bad --stats",
        "diff bad good",
        "remap-keys bad --add-prefix x -o out",
        "remap-keys bad --dtype float16 -o out",
        "extract bad -o out",
        "resize bad --rank 1 -o out",
        "combine bad good -o out",
    ],
)
def test_a_damaged_adapter_is_refused(line, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_base(tmp_path / "base")
    write_adapter(tmp_path / "good")
    path, tensors = as_torch_file(write_adapter(tmp_path / "bad"), "adapter_model.bin")
    assert cli(*line.replace("out", "sound").split()).status == 0
    flip_a_bit(path, next(iter(tensors.values())))
    done = cli(*line.split(), "--json")
    assert done.status in (1, 3) and "bad-checksum" in done.out and not (tmp_path / "out").exists()


@pytest.mark.parametrize("in_side_file", [False, True])
def test_damage_is_found_in_what_is_only_copied(in_side_file, tmp_path):
    large = random(600, 600)
    base = write_base(tmp_path / "base", {"model.large": large})
    path, _ = as_torch_file(base, "pytorch_model.bin")
    if in_side_file:
        path, large = base / "spk_dict.pt", random(9)
        torch.save(large, path)
    flip_a_bit(path, large)
    with pytest.raises(adapterctl.InputError, match=f"{path.name} is damaged"):
        adapterctl.merge(write_adapter(tmp_path / "adapter"), base=base, output=tmp_path / "out")


@pytest.mark.parametrize("seed", range(4))
def test_a_shared_storage_is_checked_in_any_order_and_despite_padding(seed, tmp_path):
    flat = random(1 << 20)
    torch.save({str(i): part for i, part in enumerate(flat[:-3].chunk(40))}, tmp_path / "flat.pt")
    names = [str(i) for i in range(40)]
    if seed:
        randomness.Random(seed).shuffle(names)

    def read_all():
        tensors = open_checkpoint(tmp_path / "flat.pt").tensors
        return {name: tensors[name].read() for name in names}

    assert read_all()["7"] == flat[:-3].chunk(40)[7].numpy().tobytes()
    flip_a_bit(tmp_path / "flat.pt", flat, position=seed * 1_000_000)
    with pytest.raises(adapterctl.InputError, match="checksum"):
        read_all()


def test_the_check_reads_little_twice_and_a_glance_reads_little(monkeypatch, tmp_path):
    torch.save({"large": random(1 << 21)}, tmp_path / "in.pt")
    lengths, read_into = [], LocalFile.read_into

    def counting(file, buffer, offset):
        lengths.append(len(buffer))
        read_into(file, buffer, offset)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    open_checkpoint(tmp_path / "in.pt").tensors["large"].read(1 << 22, 4096)
    assert sum(lengths) < 1 << 18
    adapterctl.remap_keys(tmp_path / "in.pt", add_prefix="x", output=tmp_path / "out.safetensors")
    assert 1 << 23 < sum(lengths) < 1.15 * (1 << 23)


def test_a_file_saved_without_checksums_is_read(tmp_path):
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "adapter")
    adapterctl.merge(adapter, base=base, output=tmp_path / "clean")
    (adapter / "adapter_model.safetensors").unlink()
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(factors(), adapter / "adapter_model.bin")
    finally:
        torch.serialization.set_crc32_options(True)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")
