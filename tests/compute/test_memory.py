"""Factorising takes memory for a block of rows, and not for the tensor or for each adapter."""

import tracemalloc

import pytest
import torch

import adapterctl
from adapterctl.compute import lowrank
from adapterctl.surgery import factorise
from tests.support.files import P, Q, factors, random, read_tensors, write_adapter, write_base


def measure_peak(function, *arguments, **options):
    tracemalloc.start()
    try:
        function(*arguments, **options, jobs=1, force=True)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_extract_never_holds_a_large_difference(tmp_path):
    weight, update = random(4096, 2048), random(4096, 2) @ random(2, 2048)
    base = write_base(tmp_path / "base", {f"{Q}.weight": weight})
    tuned = write_base(tmp_path / "tuned", {f"{Q}.weight": weight + update})
    adapterctl.extract(tuned, base=base, rank=2, output=tmp_path / "out")  # Imports would count too.
    peak = measure_peak(adapterctl.extract, tuned, base=base, rank=2, output=tmp_path / "out")
    assert peak < update.nbytes / 2
    a, b = read_tensors(tmp_path / "out").values()
    torch.testing.assert_close(b @ a, update, atol=1e-3, rtol=1e-3)


def test_ties_holds_no_tile_for_each_adapter(monkeypatch, tmp_path):
    monkeypatch.setattr(lowrank, "_HELD_ELEMENTS", 1 << 17)
    monkeypatch.setattr(factorise, "_IN_MEMORY", 1)
    adapters = [write_adapter(tmp_path / f"{n}", factors(Q, 512, 512, seed=2 * n)) for n in range(16)]
    options = {"method": "ties", "density": 0.5, "rank": 2, "output": tmp_path / "out"}
    _, few, many = (measure_peak(adapterctl.combine, adapters[:count], **options) for count in (2, 2, 16))
    assert many < 1.2 * few


@pytest.mark.parametrize("rank", [None, 2])
def test_a_sum_of_high_ranks_takes_memory_in_proportion(rank, tmp_path):
    tensors = {f"{P}{Q}.lora_A.weight": random(256, 64), f"{P}{Q}.lora_B.weight": random(48, 256)}
    adapters = [write_adapter(tmp_path / f"{n}", tensors, r=256, lora_alpha=256) for n in range(12)]
    report = adapterctl.combine(adapters, rank=rank, output=tmp_path / "out")
    a, b = tensors.values()
    assert report.modules[0].norm == pytest.approx(12 * float((b @ a).norm()), rel=1e-5)
    assert measure_peak(adapterctl.combine, adapters, rank=rank, output=tmp_path / "out") < 20e6
