"""`--rounding stochastic`, and what reports and `check --merged` say of either way of rounding."""

import numpy as np
import pytest
import torch

import adapterctl
from adapterctl.compute.cpu import Cpu
from adapterctl.tensors import floats, kernel
from adapterctl.tensors.dtypes import BF16, F16
from adapterctl.tensors.stochastic import pick_neighbours, seed_draws
from tests.support.files import Q, factors, random, read_tensors, write_adapter, write_base

WEIGHT = f"{Q}.weight"
ROWS, COLUMNS = 300, 523
TYPES = (torch.bfloat16, torch.float16)


class Case:
    """An update far below the spacing of the weights."""

    def __init__(self, folder, dtype=torch.bfloat16):
        self.folder, self.weight = folder, (random(ROWS, COLUMNS) / 50).to(dtype)
        scale = torch.finfo(dtype).eps / 64
        # Products of these are exact, so every path has the same float32 values to round.
        tensors = {name: (f * 16).round() / 16 for name, f in factors(Q, ROWS, COLUMNS).items()}
        a, b = tensors.values()
        self.update = scale * b @ a
        self.base = write_base(folder / "base", {WEIGHT: self.weight}, dtype)
        self.adapter = write_adapter(folder / "adapter", tensors, lora_alpha=2 * scale)

    def merge(self, output="out", weight=1.0, **options):
        options = {"base": self.base, "output": self.folder / output, "force": True} | options
        report = adapterctl.merge((self.adapter, weight), **options)
        return report, read_tensors(self.folder / output)[WEIGHT]

    def measure_survival(self, merged):
        change = merged.double() - self.weight.double()
        return float((change * self.update).sum() / self.update.square().sum())

    def audit(self, merged="out"):
        return adapterctl.check(self.adapter, base=self.base, merged=self.folder / merged)


@pytest.mark.parametrize("dtype", TYPES)
def test_stochastic_rounding_keeps_what_nearest_loses(dtype, kernel_path, tmp_path):
    case = Case(tmp_path, dtype)
    report, merged = case.merge(rounding="nearest")
    assert report.rounding.survived == pytest.approx(case.measure_survival(merged), abs=0.01)
    assert report.rounding.survived < 0.6 and "leave out --rounding" in report.warnings[0]
    assert (report.kernel, report.rounding.method, report.rounding.seed) == (kernel_path, "nearest", None)
    report, merged = case.merge()
    assert case.measure_survival(merged) == pytest.approx(1, abs=0.04)
    assert report.rounding.survived == pytest.approx(case.measure_survival(merged), abs=0.01)
    assert (report.rounding.method, report.rounding.seed, report.warnings) == ("stochastic", 0, [])


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_each_value_goes_to_a_neighbour_and_is_kept_on_average(dtype, kernel_path):
    kind = getattr(torch, dtype.name)
    grid = torch.arange(2**15, dtype=torch.int16).view(kind).double()
    grid = grid[grid.isfinite()]
    low, high = (torch.cat([side, -side]) for side in (grid[:-1], grid[1:]))
    for share in (0, 1 / 64, 1 / 2, 7 / 8):
        values = (low + share * (high - low)).float().numpy()[None]
        raw = Cpu().round_tile(values, dtype, seed_draws(0, f"{share}"))
        found = torch.from_numpy(floats.widen(raw, dtype))[0]
        assert ((found == low) | (found == high)).all()
        for chosen in (slice(None), slice(1024)):  # The first are float16's subnormals.
            is_up = (found == high)[chosen].double()
            assert abs(is_up.mean() - share) <= 4 * (share * (1 - share) / len(is_up)) ** 0.5
    above_largest = np.full((1, 999), torch.finfo(kind).max * 1.0002, np.float32)
    raw = Cpu().round_tile(above_largest, dtype, seed_draws(0, ""))
    assert (floats.widen(raw, dtype) == torch.finfo(kind).max).all()


def test_draws_are_unrelated_between_neighbours_rows_names_and_seeds():
    def flip_coins(seed, name):
        halfway = np.full(1 << 18, 1 + 2**-8, np.float32)
        return np.where(pick_neighbours(halfway, BF16, seed_draws(seed, name)) > 1, 1.0, -1.0)

    coins = flip_coins(0, "a")
    others = [np.roll(coins, step) for step in (1, 2, 16, 2048, 4096, 5632)]
    for other in (*others, flip_coins(1, "a"), flip_coins(0, "b")):
        assert abs((coins * other).mean()) < 4 / 2**9


@pytest.mark.parametrize("dtype", TYPES)
def test_bytes_follow_the_seed_alone(dtype, kernel_path, monkeypatch, tmp_path):
    case = Case(tmp_path, dtype)
    _, first = case.merge(rounding="stochastic", seed=5, jobs=1)
    assert not case.merge(rounding="stochastic", seed=6)[1].equal(first)
    monkeypatch.setattr(Cpu, "tile_elements", 5 * COLUMNS)
    assert case.merge(rounding="stochastic", seed=5, jobs=3)[1].equal(first)
    monkeypatch.setenv(kernel.VARIABLE, "numpy")
    kernel.choose_path.cache_clear()
    assert case.merge(rounding="stochastic", seed=5)[1].equal(first)


@pytest.mark.parametrize("dtype", TYPES)
def test_check_accepts_one_merge_of_either_kind_and_no_other(dtype, kernel_path, tmp_path):
    case = Case(tmp_path, dtype)
    for rounding in ("nearest", "stochastic"):
        case.merge(rounding=rounding)
        report = case.audit()
        assert report.ok and report.weights[0].verdict == "once"
        assert report.weights[0].times == pytest.approx(1, abs=0.04)
        case.merge("twice", base=tmp_path / "out", rounding=rounding, again=True)
        assert not case.audit("twice").ok
        for weight in (0.25, 1.5, 2, 3, -1):
            case.merge(rounding=rounding, weight=weight)
            assert not case.audit().ok, (rounding, weight)
    assert not case.audit("base").ok


def test_check_notes_that_other_tools_would_lose_it(tmp_path):
    case = Case(tmp_path)
    findings = adapterctl.check(case.adapter, base=case.base).findings
    assert "adapterctl merge" in next(f.hint for f in findings if f.code == "update-lost")


def test_float32_has_nothing_to_round(tmp_path):
    case = Case(tmp_path)
    report, merged = case.merge(rounding="stochastic", dtype="float32")
    assert merged.equal(case.weight + case.update) and "no effect" in report.notes[-1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rounding nearest --seed 1", "Leave out --rounding nearest"),
        ("--rounding stochastic --seed -1", "negative"),
        ("--rounding up", "nearest"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, words, cli, tmp_path):
    done = cli("merge", "adapter", "-o", tmp_path / "out", *flags.split())
    assert done.status == 2 and words in done.err
