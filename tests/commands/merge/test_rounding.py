"""Rounding keeps each update, and `check --merged` tells whether a merge has."""

import gguf
import numpy as np
import pytest
import torch
from bitsandbytes.functional import QuantState, dequantize_4bit

import adapterctl
from adapterctl.compute import worker
from adapterctl.compute.cpu import Cpu
from adapterctl.compute.cuda import TorchDevice
from adapterctl.quantization.codecs.bitsandbytes import LEVELS
from adapterctl.storage.names import RECEIPT
from adapterctl.tensors import BF16, F16, floats, kernel
from adapterctl.tensors.floats import pick_levels, pick_neighbours, seed_draws
from tests.support.files import Q, factors, random, read_tensors, write_adapter, write_base
from tests.support.gguf_files import read_stored, read_values, tiny_family, write_gguf_model
from tests.support.models import lora, save_pair
from tests.support.runtimes import run_llama_program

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
def test_check_accepts_one_merge_that_keeps_the_update_and_no_other(dtype, kernel_path, tmp_path):
    case = Case(tmp_path, dtype)
    for rounding, verdict in (("nearest", "lost"), ("auto", "once")):
        _, merged = case.merge(rounding=rounding)
        report = case.audit()
        assert [finding.code for finding in report.findings if finding.path] == ["update-lost"] * (
            verdict == "lost"
        )
        assert (report.ok, report.weights[0].verdict) == (verdict == "once", verdict)
        assert report.weights[0].times == pytest.approx(case.measure_survival(merged), abs=0.01)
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


def find_share(change, update):
    change, update = (np.asarray(values, np.float64) for values in (change, update))
    return np.vdot(change, update) / np.vdot(update, update)


@pytest.mark.parametrize("dtype", TYPES)
def test_an_update_that_survives_is_rounded_to_nearest(dtype, kernel_path, tmp_path):
    case = Case(tmp_path, dtype)
    report, merged = case.merge(weight=256)
    assert merged.equal((case.weight + 256 * case.update).to(dtype))
    assert (report.rounding.method, report.rounding.stochastic) == ("nearest", 0)


def test_every_path_and_device_makes_the_same_choice(kernel_path, monkeypatch, tmp_path):
    case, weights = Case(tmp_path), [2 ** (power / 2) for power in range(4, 13, 2)]

    def list_results(**options):
        return [case.merge(weight=weight, **options) for weight in weights]

    results = list_results(jobs=1)
    methods = [report.rounding.method for report, _ in results]
    assert (methods[0], methods[-1]) == ("stochastic", "nearest")
    for weight, (_, merged) in zip(weights, results, strict=True):
        assert case.measure_survival(merged) / weight == pytest.approx(1, abs=0.02)
    monkeypatch.setattr(worker, "open_device", lambda name: TorchDevice("cpu"))
    monkeypatch.setenv(kernel.VARIABLE, "numpy")
    kernel.choose_path.cache_clear()
    assert [report.rounding.method for report, _ in list_results(jobs=3)] == methods


@pytest.mark.parametrize("engine", ["stream", "model"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_small_adapter_is_kept_beside_a_large_one(engine, order, tmp_path):
    """The large one leaves most rows alone, so that the small one meets the bare base there."""
    model = tiny_family("llama", hidden_size=512, head_dim=128, num_hidden_layers=1)[1].bfloat16()
    model.save_pretrained(tmp_path / "base")
    weight, updates = model.state_dict()[WEIGHT].double(), {}
    for seed, (name, alpha) in enumerate([("large", 2), ("small", 1e-3)]):
        tensors = factors(Q, *weight.shape, seed=2 * seed)
        a, b = tensors.values()
        b[16:] *= name == "small"
        updates[write_adapter(tmp_path / name, tensors, lora_alpha=alpha)] = alpha / 2 * (b @ a).double()
    adapters, (large, small) = list(updates)[::order], updates.values()
    for rounding, is_kept in (("auto", True), ("nearest", False)):
        places = {"base": tmp_path / "base", "output": tmp_path / rounding}
        report = adapterctl.merge(adapters, engine=engine, rounding=rounding, **places)
        share = find_share(read_tensors(tmp_path / rounding)[WEIGHT] - weight - large, small)
        assert share > 0.98 if is_kept else share < 0.7
        assert report.rounding.survived == pytest.approx(share, abs=0.02)
        assert ("small" in "".join(report.warnings)) != is_kept
        audited = adapterctl.check(adapters, base=tmp_path / "base", merged=tmp_path / rounding)
        assert [f.code for f in audited.findings if f.severity == "error"] == ["update-lost"] * (not is_kept)


def test_an_update_in_rows_that_the_sample_misses_is_kept(tmp_path):
    case = Case(tmp_path)
    tensors = read_tensors(case.adapter)
    a, b = (tensors[name] for name in sorted(tensors))
    b[25:], case.update[25:] = 0, 0
    write_adapter(case.adapter, tensors, lora_alpha=2 * torch.finfo(torch.bfloat16).eps / 64)
    assert a.any() and case.measure_survival(case.merge()[1]) == pytest.approx(1, abs=0.1)


def test_a_loss_that_the_sample_hides_is_refused(tmp_path):
    case = Case(tmp_path)
    # bfloat16 is fine near zero, and these are the rows that the sample takes.
    for start in (33, 108, 183, 258):
        case.weight[start : start + 8] = 0
    write_base(case.base, {WEIGHT: case.weight})
    with pytest.raises(adapterctl.InputError, match="loses") as caught:
        case.merge()
    assert "--rounding stochastic" in caught.value.hint and not (tmp_path / "out").exists()
    assert case.measure_survival(case.merge(rounding="stochastic")[1]) > 0.98


def test_ties_of_a_finer_base_do_not_blow_the_update_up(tmp_path):
    case = Case(tmp_path, torch.float16)
    exact = case.weight.float() + case.update
    assert case.measure_survival(exact.bfloat16()) > 2
    assert case.measure_survival(case.merge(dtype="bfloat16")[1]) == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize("is_same_adapter", [False, True])
def test_merges_in_a_row_do_not_share_their_draws(is_same_adapter, tmp_path):
    """Independent errors add up in their squares."""
    case, scale = Case(tmp_path), torch.finfo(torch.bfloat16).eps / 64
    base, before, errors = case.base, case.weight.double(), []
    for turn in range(6):
        tensors = factors(Q, ROWS, COLUMNS, seed=0 if is_same_adapter else 2 * turn)
        a, b = tensors.values()
        write_adapter(case.adapter, tensors, lora_alpha=2 * scale)
        after = case.merge(f"{turn}", base=base, again=True)[1].double()
        errors.append(after - before - scale * b @ a)
        base, before = tmp_path / f"{turn}", after
        if not is_same_adapter:
            (base / RECEIPT).unlink()
    assert float(sum(errors).norm() / torch.stack(errors).norm()) == pytest.approx(1, abs=0.03)


def test_each_value_goes_to_a_level_beside_it_and_is_kept_on_average():
    e4m3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    for levels in (e4m3[e4m3.isfinite()].unique().tolist(), range(-127, 128), sorted(LEVELS["nf4"])):
        ordered = np.array(levels, np.float32)
        low, high = (side.repeat(2000).reshape(-1, 2000) for side in (ordered[:-1], ordered[1:]))
        for share in (0, 1 / 64, 1 / 2, 63 / 64, 1):
            values = low * np.float32(1 - share) + high * np.float32(share)
            found = pick_levels(values, tuple(levels), seed_draws("", f"{share}"))
            assert ((found == low) | (found == high)).all()
            assert abs((found == high).mean(1) - share).max() <= 5 * (share * (1 - share) / 2000) ** 0.5
        beyond = pick_levels(ordered[[0, -1]] * np.float32(1.1), tuple(levels), seed_draws("", ""))
        assert (beyond == ordered[[0, -1]]).all()


def decode(folder):
    tensors = read_tensors(folder)
    if f"{WEIGHT}.absmax" in tensors:
        state = {name: tensor for name, tensor in tensors.items() if name.startswith(f"{WEIGHT}.")}
        return dequantize_4bit(tensors[WEIGHT], QuantState.from_dict(state, "cpu")).float()
    if f"{Q}.SCB" in tensors:
        return tensors[WEIGHT] * tensors[f"{Q}.SCB"][:, None] / 127
    scales = tensors[f"{WEIGHT}_scale_inv"]
    return tensors[WEIGHT].float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


@pytest.mark.parametrize("format", ["nf4", "int8", "fp8"])
def test_a_base_on_the_levels_of_a_format_keeps_its_update(format, tmp_path):
    model = tiny_family("llama", hidden_size=1024, head_dim=256, num_hidden_layers=1)[1].bfloat16()
    model.save_pretrained(tmp_path / "original")
    tensors = factors(Q, 1024, 1024)
    a, b = tensors.values()
    scale = 1e-2 if format == "nf4" else 1e-3
    adapter, update = write_adapter(tmp_path / "adapter", tensors, lora_alpha=2 * scale), scale * b @ a

    def merge(base, output, **options):
        places = {"base": tmp_path / base, "output": tmp_path / output}
        report = adapterctl.merge(adapter, quantize=format, again=True, **places, **options)
        return report, adapterctl.check(adapter, base=places["base"], merged=places["output"])

    report, audited = merge("original", "base")
    assert not report.warnings and audited.ok
    usual = merge("original", "usual", rounding="nearest")[0].rounding.error
    assert report.rounding.error == pytest.approx(usual, rel=0.03)
    report, audited = merge("base", "kept")
    assert find_share(decode(tmp_path / "kept") - decode(tmp_path / "base"), update) > 0.98
    assert (report.rounding.stochastic, report.warnings, audited.ok) == (1, [], True)
    report, audited = merge("base", "lost", rounding="nearest")
    assert find_share(decode(tmp_path / "lost") - decode(tmp_path / "base"), update) < 0.5
    assert "loses most of the update" in report.warnings[0] and not audited.ok


def test_a_weight_in_which_few_values_move_passes_the_audit(tmp_path):
    _, adapter, _ = save_pair(tmp_path, tiny_family("llama", hidden_size=256)[1], lora())
    base, merged = tmp_path / "nf4", tmp_path / "out"
    adapterctl.merge((adapter, 0.01), base=tmp_path / "base", quantize="nf4", output=base)
    for seed in range(3):
        options = {"quantize": "nf4", "seed": seed, "again": True, "force": True}
        adapterctl.merge((adapter, 1e-5), base=base, output=merged, **options)
        assert adapterctl.check((adapter, 1e-5), base=base, merged=merged).ok
    assert not adapterctl.check((adapter, 1e-5), base=base, merged=base).ok


class GgufCase:
    """A bfloat16 model, and an adapter on one large weight."""

    def __init__(self, folder, size):
        self.folder = folder
        _, self.model = tiny_family("llama", hidden_size=256, intermediate_size=2048, num_hidden_layers=1)
        self.model.bfloat16().save_pretrained(folder / "base")
        tensors = factors("model.layers.0.mlp.up_proj", 2048, 256)
        a, b = tensors.values()
        scale = float(size * self.model.model.layers[0].mlp.up_proj.weight.detach().norm() / (b @ a).norm())
        self.update = scale * b @ a
        self.adapter = write_adapter(
            folder / "adapter", tensors, lora_alpha=2 * scale, target_modules=["up_proj"]
        )

    def write(self, kind):
        return write_gguf_model(self.model, "llama", self.folder / f"{kind}.gguf", kind)

    def merge(self, base, weight=1.0, **options):
        output = self.folder / "out.gguf"
        report = adapterctl.merge((self.adapter, weight), base=base, output=output, force=True, **options)
        after, before = (read_values(path)["blk.0.ffn_up.weight"] for path in (output, base))
        return report, find_share(after - before, self.update), self.audit(base, output)

    def audit(self, base, merged):
        findings = adapterctl.check(self.adapter, base=base, merged=merged).findings
        return [finding.code for finding in findings if finding.severity != "note"]


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "BF16"])
def test_a_gguf_base_keeps_its_type_and_its_update(kind, tmp_path):
    case = GgufCase(tmp_path, 1e-3 if kind in ("Q8_0", "BF16") else 1e-2)
    base, options = case.write(kind), {} if kind == "BF16" else {"quantize": "same"}
    report, share, errors = case.merge(base, **options)
    assert share == pytest.approx(1, abs=0.02) and not errors and not report.warnings
    assert read_stored(tmp_path / "out.gguf")["blk.0.ffn_up.weight"][0] == kind
    assert case.merge(base, weight=2, **options)[2] == ["update-twice"]
    report, share, errors = case.merge(base, rounding="nearest", **options)
    assert share < 0.8 and errors and report.warnings


@pytest.mark.parametrize("size", [1e-5, 2e-4, 3e-3])
@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_very_small_update_into_q4_0_passes_the_audit(kind, size, tmp_path):
    case = GgufCase(tmp_path, size)
    for format in ("q4_0", "q8_0", None):
        report, _, errors = case.merge(case.write(kind), quantize=format)
        assert not errors and not report.warnings, format


def test_a_tiny_update_is_quantized_as_it_would_be_after_a_plain_merge(tmp_path):
    """Rounding to nearest at once tips each tie, and stores the update about one and a half times."""
    case = GgufCase(tmp_path, 2e-4)
    base, name = case.write("F16"), "blk.0.ffn_up.weight"

    def quantize(values):
        kind = gguf.GGMLQuantizationType.Q4_0
        return gguf.dequantize(gguf.quantize(values, kind), kind)

    before = read_values(base)[name]
    never, shares, errors = quantize(before), {}, {}
    for rounding in ("auto", "nearest"):
        case.merge(base, quantize="q4_0", rounding=rounding)
        after = read_values(tmp_path / "out.gguf")[name]
        shares[rounding], errors[rounding] = (
            find_share(after - never, case.update),
            np.linalg.norm(after - before),
        )
    assert shares["auto"] == pytest.approx(1, abs=0.25) and shares["nearest"] > 1.4
    assert errors["auto"] == pytest.approx(errors["nearest"], rel=0.01)


@pytest.mark.parametrize("format", ["q4_k_m", "q2_k"])
@pytest.mark.parametrize("size", [1e-2, 0.3])
def test_the_usual_noise_of_a_k_quant_is_no_loss(format, size, with_llama_cpp, tmp_path):
    case = GgufCase(tmp_path, size)
    base = case.write("F16")
    report, share, errors = case.merge(base, quantize=format)
    assert share > 0.8 and not errors and not report.warnings
    with pytest.raises(adapterctl.UsageError, match="cannot be used for q"):
        case.merge(base, quantize=format, rounding="stochastic")


def test_each_route_that_a_refused_k_quant_names_works(with_llama_cpp, tmp_path):
    case, base = GgufCase(tmp_path, 1e-2), tmp_path / "k.gguf"
    run_llama_program("llama-quantize", case.write("F16"), base, "q4_k_m", 1)
    for format in ("same", "q4_k_m"):
        with pytest.raises(adapterctl.InputError, match="loses most of the update"):
            case.merge(base, quantize=format)
    assert case.merge(base, quantize="same", rounding="nearest")[2]
    for format in (None, "q8_0"):
        _, share, errors = case.merge(base, quantize=format)
        assert share == pytest.approx(1, abs=0.02) and not errors


@pytest.mark.parametrize("size", [2e-4, 2e-3, 5e-2])
def test_our_merge_passes_the_audit_once_llama_cpp_has_quantized_it(size, tmp_path):
    case = GgufCase(tmp_path, size)
    adapterctl.merge(case.adapter, base=tmp_path / "base", output=tmp_path / "merged")
    base = case.write("BF16")
    case.model.load_state_dict(read_tensors(tmp_path / "merged"))
    run_llama_program("llama-quantize", case.write("F16"), tmp_path / "q8.gguf", "q8_0", 1)
    for original in (base, tmp_path / "base"):
        assert case.audit(original, tmp_path / "q8.gguf") == []
    assert case.audit(base, tmp_path / "F16.gguf") == []
    run_llama_program("llama-quantize", base, tmp_path / "never.gguf", "q8_0", 1)
    assert size < 1e-3 or case.audit(base, tmp_path / "never.gguf") == ["update-absent"]


def test_a_float64_base_is_audited(tmp_path):
    base, adapter, wrapped = save_pair(tmp_path, tiny_family("llama")[1].double(), lora())
    wrapped.merge_and_unload().save_pretrained(tmp_path / "peft")
    for dtype in ("float32", "bfloat16"):
        adapterctl.merge(adapter, base=base, output=tmp_path / dtype, dtype=dtype)
    for merged in ("peft", "float32", "bfloat16", "base"):
        assert adapterctl.check(adapter, base=base, merged=tmp_path / merged).ok == (merged != "base")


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
