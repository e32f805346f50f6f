import peft
import pytest
import torch

import adapterctl
from tests.support.broken import GOOD, A, B
from tests.support.files import UP, P, Q, factors, random, read_tensors, write_adapter, write_base
from tests.support.models import lora, save_pair, tiny_model, trained


def test_models_by_tensor(cli, tmp_path):
    first = write_base(tmp_path / "a", dtype=torch.float32)
    weight = read_tensors(first)[f"{Q}.weight"]
    moved = weight + random(8, 8, seed=7) / 100
    changes = {
        f"{Q}.weight": moved,
        "model.norm.weight": None,
        "extra": random(2),
        "lm_head.weight": random(18, 8),
    }
    second = write_base(tmp_path / "b", changes, dtype=torch.float32)
    done = cli("diff", first, second, "--json")
    assert (done.status, done.json["added"], done.json["removed"]) == (3, ["extra"], ["model.norm.weight"])
    head, query = done.json["changed"]
    assert head["cause"] == "[16, 8] → [18, 8]"
    assert query["largest"] == pytest.approx(float((moved - weight).abs().max()))
    assert query["relative"] == pytest.approx(
        float((moved - weight).norm() / max(moved.norm(), weight.norm()))
    )
    assert f"{Q}.weight" in cli("diff", first, second).out
    statuses = [
        cli("diff", first, second, "--include", "*q_proj*", "--atol", atol).status for atol in (0.001, 0.1)
    ]
    assert statuses == [3, 0]


def test_containers_dtypes_and_ties_are_no_difference(tmp_path):
    model = tiny_model(dtype=torch.bfloat16, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "a", max_shard_size="4KB")
    torch.save(
        {f"module.{name}": tensor for name, tensor in model.float().state_dict().items()}, tmp_path / "b.pt"
    )
    report = adapterctl.diff(tmp_path / "a", tmp_path / "b.pt")
    assert report.ok and report.same == len(model.state_dict())


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (torch.tensor([torch.nan, torch.inf]), torch.tensor([torch.nan, torch.inf]).half(), True),
        (torch.tensor([torch.nan, 1]), torch.tensor([1.0, 1]), False),
        (torch.tensor([2**40]), torch.tensor([2**40 + 1]), False),
        (torch.tensor([1.0]).double(), torch.tensor([1.0]).double() + 1e-12, False),
    ],
)
def test_unusual_values(first, second, same, tmp_path):
    folders = [write_base(tmp_path / name, {"x": value}) for name, value in (("a", first), ("b", second))]
    assert adapterctl.diff(*folders).ok is same


@pytest.mark.parametrize(
    "other", [lora(r=3, use_rslora=True), peft.LoHaConfig(r=2, alpha=3, target_modules=["q_proj"])]
)
def test_adapters_by_effective_update(other, tmp_path):
    model = tiny_model()
    _, adapter, first = save_pair(tmp_path, model, lora())
    second = trained(model, other, seed=5)
    second.save_pretrained(tmp_path / "other")
    report = adapterctl.diff(adapter, tmp_path / "other")
    assert report.updates and not report.ok
    for update in report.updates:
        a, b = (
            side.get_submodule(P + update.module).get_delta_weight("default").detach()
            for side in (first, second)
        )
        expected = [
            a.norm(),
            b.norm(),
            (a - b).norm() / max(a.norm(), b.norm()),
            (a * b).sum() / a.norm() / b.norm(),
        ]
        found = [update.norm_a, update.norm_b, update.relative, update.cosine]
        assert found == pytest.approx([float(value) for value in expected], abs=1e-5)


def test_same_update_at_another_rank_and_alpha(tmp_path):
    padded = {A: torch.cat([GOOD[A], GOOD[A]]), B: torch.cat([GOOD[B], GOOD[B]], 1) / 3}
    assert adapterctl.diff(
        write_adapter(tmp_path / "a"), write_adapter(tmp_path / "b", padded, r=4, lora_alpha=12)
    ).ok
    assert not adapterctl.diff(tmp_path / "a", write_adapter(tmp_path / "c", lora_alpha=4.001)).ok


def test_what_lies_beside_the_updates(tmp_path):
    magnitude = f"{P}{Q}.lora_magnitude_vector"
    first = write_adapter(tmp_path / "a", GOOD | {magnitude: random(8)}, use_dora=True)
    second = write_adapter(tmp_path / "b", GOOD | factors(UP, 12) | {f"{P}model.norm.weight": random(8)})
    report = adapterctl.diff(first, second)
    assert (report.added, report.removed, report.same) == ([UP, "model.norm.weight"], [f"{Q}.magnitude"], 1)


def test_across_dialects(tmp_path):
    module = "single_transformer_blocks.0.proj_out"
    adapter = write_adapter(tmp_path / "a", factors(module), target_modules=["proj_out"])
    for dialect in ("diffusers", "kohya"):
        adapterctl.remap_keys(adapter, to=dialect, output=tmp_path / f"{dialect}.safetensors")
        assert adapterctl.diff(adapter, tmp_path / f"{dialect}.safetensors").ok


def test_methods_without_a_formula_are_compared_by_their_configs_too(tmp_path):
    folders = [write_adapter(tmp_path / str(n), alora_invocation_tokens=[1], lora_alpha=n) for n in (4, 64)]
    assert [change.name for change in adapterctl.diff(*folders).changed] == ["lora_alpha"]


def test_adapter_beside_a_model_is_pointed_to_the_audit(tmp_path):
    adapter, base = write_adapter(tmp_path / "a"), write_base(tmp_path / "base")
    for pair in ((adapter, base), (base, adapter)):
        (warning,) = adapterctl.diff(*pair).warnings
        assert f"adapterctl check {adapter} --base BASE --merged {base}" in warning
    assert adapterctl.diff(base, base).warnings == []
