"""Files that safetensors and torch write, read by us; and ours, read by them."""

import json
import struct
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import adapterctl
from adapterctl.containers.sources import open_checkpoint
from adapterctl.storage import limits
from adapterctl.tensors import F32, MemoryTensor, views
from adapterctl.tensors.floats import read_floats
from tests.support.files import factors, random, read_tensors, write_adapter

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.bool,
    torch.float8_e4m3fn,
]
SHAPES = st.lists(st.integers(0, 4), max_size=3)


def as_bytes(tensor):
    return bytes(tensor.contiguous().reshape(-1).view(torch.uint8).tolist())


@given(
    st.lists(st.tuples(SHAPES, st.sampled_from(DTYPES)), min_size=1, max_size=5),
    st.sampled_from(["safetensors", "zip", "legacy"]),
)
def test_any_tensors_pass_through_unchanged(entries, container):
    tensors = {f"t{i}": (random(*shape, 1)[..., 0] * 9).to(dtype) for i, (shape, dtype) in enumerate(entries)}
    tensors = {
        name: t for name, t in tensors.items() if container != "legacy" or t.dtype != torch.float8_e4m3fn
    }
    tensors["last"] = random(2)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in"), Path(folder, "out.safetensors")
        if container == "safetensors":
            save_file(tensors, source)
        else:
            torch.save(tensors, source, _use_new_zipfile_serialization=container == "zip")
        adapterctl.remap_keys(source, add_prefix="x", output=output)
        written = {name: (t.dtype, t.shape, as_bytes(t)) for name, t in read_tensors(output).items()}
    assert written == {f"x.{name}": (t.dtype, t.shape, as_bytes(t)) for name, t in tensors.items()}


@pytest.mark.parametrize("is_zip", [False, True])
def test_pickled_views_keep_their_strides_and_offsets(is_zip, tmp_path):
    whole = random(6, 5, 4)
    tensors = {
        "turned": whole.permute(2, 0, 1),
        "slice": whole[1:5:2, 2:],
        "repeated": whole[3, 1].expand(3, 4),
    }
    torch.save(tensors, tmp_path / "views.pt", _use_new_zipfile_serialization=is_zip)
    read = open_checkpoint(tmp_path / "views.pt").tensors
    assert {name: bytes(tensor.read()) for name, tensor in read.items()} == {
        n: as_bytes(t) for n, t in tensors.items()
    }


@given(st.lists(st.integers(1, 5), min_size=2, max_size=3), st.data())
def test_views_agree_with_torch_on_any_byte_range(shape, data):
    tensor = random(*shape)
    view = MemoryTensor(F32, shape, as_bytes(tensor))
    axes, axis = data.draw(st.permutations(range(len(shape)))), data.draw(st.integers(0, len(shape) - 1))
    view, tensor = views.permute(view, axes), tensor.permute(axes)
    view, tensor = views.join([view, views.scaled(view, 2)], axis), torch.cat([tensor, tensor * 2], axis)
    start = data.draw(st.integers(0, tensor.numel() - 1))
    length = data.draw(st.integers(1, tensor.numel() - start))
    assert (
        read_floats(views.window(view, start, (length,))).tolist()
        == tensor.flatten()[start : start + length].tolist()
    )


def test_limits_are_refused_by_name(monkeypatch, tmp_path):
    def code(path):
        with pytest.raises(adapterctl.InputError) as caught:
            adapterctl.inspect(path)
        return caught.value.code

    (tmp_path / "huge.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")
    deep = write_adapter(tmp_path / "deep", extra=json.loads("[" * 70 + "1" + "]" * 70))
    slow = write_adapter(tmp_path / "slow", factors("a" * 60 + "!"), alpha_pattern={"(a|aa)+": 1})
    unrolled = write_adapter(tmp_path / "unrolled", target_modules="((a{999}){999}){999}")
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    assert [code(path) for path in (tmp_path / "huge.safetensors", deep, slow, unrolled)] == ["limit"] * 4
    monkeypatch.setattr(limits, "TENSORS", 1)
    assert code(write_adapter(tmp_path / "many")) == "limit"
